"""The spans in a row, as doccano, Label Studio, Prodigy, spaCy and other tools write them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from data_loader.readers import Record, is_empty
from recipes.tagging.cells import is_whole_number, parsed_cell
from recipes.tagging.layouts import USUAL_NAMES, plain_name
from recipes.tagging.sentences import Span
from utils.errors import DataError, shorten
from utils.log import log
from utils.text.records import clean, look_up
from utils.types import Json, JsonObject

# What the tools call each part of a span, as `plain_name` spells it.
_START_KEYS = ("start", "startoffset", "begin", "startchar", "charstart", "startindex", "startidx", "startpos")
_END_KEYS = ("end", "endoffset", "endchar", "charend", "endindex", "endidx", "endpos")
_NESTED_KEYS = ("span", "offsets", "offset", "points", "position")
_LABEL_KEYS = ("label", "labels", "type", "tag", "entitygroup", "entitytype", "entity")
_QUOTE_KEYS = ("text", "name", "surface", "mention")
_VALUE_KEYS = ("word", "value", "entity")  # a quote in some files, and a normal form in others
_NEARBY = 200  # characters to each side of a span, in which such a value is looked for
# These say nothing of where an entity is, or of its type.
_HARMLESS_KEYS = (
    *("id", "index", "kbid", "normalized", "tokenstart", "tokenend", "score", "confidence", "prob", "pattern"),
    *("source", "inputhash", "user", "example", "createdat", "updatedat", "comment", "meta", "answer"),
)
_KNOWN_KEYS = {*_START_KEYS, *_END_KEYS, *_NESTED_KEYS, *_LABEL_KEYS, *_QUOTE_KEYS, *_VALUE_KEYS, *_HARMLESS_KEYS}


def annotated_records(records: Iterable[Record], label_column: str, is_strict: bool) -> Iterator[Record]:
    """Yield the rows of a JSON export, but not those that were passed over, which would teach that they have none."""
    left_out = []
    for record in records:
        is_unfinished = "data" in record and _is_unfinished(record.get("annotations"))  # Label Studio
        is_marked = record.get("train") is False or 0 in (record.get("weight"), record.get("loss_weight"))
        if _is_declined(record) or is_unfinished or (is_marked and is_strict):
            left_out.append(record.place)
            continue
        if look_up(record, label_column, missing=...) is ...:  # some tools leave out the key where there are no spans
            record[label_column] = None
        yield record
    if left_out:
        log.info(f"{len(left_out)} rows are left out as rejected or never annotated, the first at {left_out[0]}.")


def _is_declined(values: JsonObject) -> bool:
    """Return whether Prodigy marks a row or a span as wrong."""
    return values.get("answer") in ("reject", "ignore")


def _is_unfinished(annotations: Json) -> bool:
    if not isinstance(annotations, list):
        return False
    return not annotations or (isinstance(annotations[-1], dict) and bool(annotations[-1].get("was_cancelled")))


@dataclass
class SpanParser:
    """Unless it `is_strict`, it passes over the keys that it does not need."""

    ignore_keys: Collection[str] = ()
    is_strict: bool = True

    def spans_in(self, record: Record, column: str, text: str) -> list[Span]:
        """Return a row's spans, with the offsets that the file gives."""
        values = parsed_cell(record, column)
        if isinstance(values, dict):  # spaCy has {"entities": [...]}
            values = next((values[key] for key in USUAL_NAMES["span_column"] if key in values), values or None)
        if is_empty(values):
            return []
        if not isinstance(values, list):
            raise DataError(f"{record.place}: {column!r} should be a list of spans, but is {shorten(repr(values))}.")
        values = self._without_label_studio_wrapping(values, record.place)
        return [span for value in values for span in self.parse(value, record.place, text)]

    def _without_label_studio_wrapping(self, values: list[Json], place: str) -> list[Json]:
        """Its full export has a list of annotations, each with its spans under "result". The last annotation counts."""
        last = values[-1] if values else None
        if not isinstance(last, dict) or not isinstance(last.get("result"), list):
            return values
        results = [(str(each.get("type")), each.get("value")) for each in last["result"] if isinstance(each, dict)]
        spans = [value for kind, value in results if kind.endswith("labels")]  # "hypertextlabels" is refused later

        # The others are relations, and choices or comments about the text or about one of those spans.
        starts = {str(span.get("start")) for span in spans if isinstance(span, dict)} | {"None"}
        for kind, value in results:
            is_apart = isinstance(value, dict) and str(value.get("start")) not in starts
            if is_apart and self.is_strict and kind not in self.ignore_keys:
                raise DataError(
                    f"{place}: a span has {shorten(kind)!r} and no labels. "
                    "Give it labels, or list that name in data_loader.args.ignore_keys to learn it as no entity."
                )
        return spans

    def parse(self, value: Json, place: str, text: str = "") -> list[Span]:
        """Return a span for each of an annotation's parts and labels. Most have one of each."""
        if isinstance(value, dict):
            return [] if _is_declined(value) else self._from_object(self._fields(value, place), place, text)
        if not isinstance(value, list | tuple) or len(value) != 3:
            raise _malformed(value, place)
        return self._from_object(dict(zip(("start", "end", "label"), value, strict=True)), place, text)

    def _fields(self, value: JsonObject, place: str) -> JsonObject:
        fields = {}
        for key, item in value.items():
            is_ignored = key in self.ignore_keys or plain_name(str(key)) in self.ignore_keys
            if item is None or is_ignored:  # Parquet gives every span the keys of all the others
                continue
            if self.is_strict and plain_name(str(key)) not in _KNOWN_KEYS:
                raise DataError(
                    f"{place}: a span has the unknown key {shorten(str(key))!r}. "
                    "If it changes neither the entity's place nor its type, list it in data_loader.args.ignore_keys."
                )
            fields[plain_name(str(key))] = item
        return fields

    def _from_object(self, fields: JsonObject, place: str, text: str) -> list[Span]:
        labels = _first_of(fields, _LABEL_KEYS)
        names = [key for key in _LABEL_KEYS if key in fields and key not in _VALUE_KEYS]
        if self.is_strict and any(fields[key] not in (labels, [labels]) for key in names):
            raise DataError(
                f"{place}: a span's type could be under {' or '.join(map(repr, names))}. "
                "List those that are not its type in data_loader.args.ignore_keys."
            )
        spans = []
        for part in self._parts(fields, place):
            start, end = _first_of(part, _START_KEYS), _first_of(part, _END_KEYS)
            quote = _first_of(part, _QUOTE_KEYS if self.is_strict else ("text",))
            for label in labels if isinstance(labels, list) and labels else [labels]:
                is_label = isinstance(label, str | int) and clean(str(label))
                if not (is_whole_number(start) and is_whole_number(end) and is_label):
                    raise _malformed(fields, place)
                if quote is None and self.is_strict:
                    quote = _quoted_value(part, labels, text, int(start), int(end))
                name = " ".join(clean(str(label)).split())
                spans.append(Span(int(start), int(end), name, quote if isinstance(quote, str) else None, place))
        return spans

    def _parts(self, fields: JsonObject, place: str) -> Iterator[JsonObject]:
        """Yield what holds the offsets: the span itself, or each object or [start, end] that is nested in it."""
        nested = _first_of(fields, _NESTED_KEYS)
        if not nested or _first_of(fields, _START_KEYS) is not None:
            yield fields
            return
        is_several = isinstance(nested, list | tuple) and isinstance(nested[0], list | tuple | dict)
        parts = nested if is_several else [nested]
        quotes = _first_of(fields, _QUOTE_KEYS)
        quotes = quotes if isinstance(quotes, list) else [quotes]
        for part, quote in zip(parts, quotes if len(quotes) == len(parts) else [None] * len(parts), strict=True):
            if isinstance(part, dict):
                yield {"text": quote} | self._fields(part, place)
            elif isinstance(part, list | tuple) and len(part) == 2:
                yield {"start": part[0], "end": part[1], "text": quote}
            else:
                raise _malformed(fields, place)


def _quoted_value(fields: JsonObject, label: Json, text: str, start: int, end: int) -> str | None:
    """Return the span's value if the text nearby has it, unless it is only a part of the span, as a stem is."""
    nearby, covered = text[max(0, start - _NEARBY) : end + _NEARBY], text[start:end]
    for value in map(fields.get, _VALUE_KEYS):
        if isinstance(value, str) and value != label and value in nearby:
            return value if value == covered or value not in covered else None
    return None


def _first_of(fields: JsonObject, keys: tuple[str, ...]) -> Json:
    return next((fields[key] for key in keys if key in fields), None)


def _malformed(value: Json, place: str) -> DataError:
    return DataError(
        f'{place}: a span should be [start, end, label] or {{"start": 0, "end": 5, "label": "place"}}, '
        f"not {shorten(repr(value))}."
    )
