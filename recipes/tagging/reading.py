"""From a file in any of the layouts to sentences."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_loader.data_files import DataFiles
from data_loader.readers import EXTENSIONS, Record, is_empty, read_records
from data_loader.text_loader import group_of
from recipes.tagging import standoff
from recipes.tagging.cells import is_whole_number, parsed_cell
from recipes.tagging.conll import DOCUMENT, Column, are_entity_tags, columns_of, looks_like_conll, read_conll
from recipes.tagging.layouts import Layout, find_layout, stored_tag_names
from recipes.tagging.offsets import Offsets, Overlaps, tag_spans
from recipes.tagging.schemes import Scheme, is_entity_tag
from recipes.tagging.sentences import Sentence, SplitOn
from recipes.tagging.spans import SpanParser, annotated_records
from utils.errors import ConfigError, DataError, shorten
from utils.log import log
from utils.text.compression import data_file_of, extension
from utils.text.records import clean, fold, select
from utils.types import Json, JsonObject

CONLL_FORMATS = ("conll", "conllu")
_LINES_TO_SURVEY = 1000

InputRecords = Callable[..., Iterator[Record]]  # TextLoader.input_records


@dataclass
class SentenceReader:
    """Its fields are the loader's settings. Unless it `is_strict`, it guesses where it would otherwise refuse."""

    files: DataFiles
    format: str | None
    columns: dict[str, Column]
    label_names: list[str] | None
    split_on: SplitOn
    scheme: Scheme | None = None
    offsets: Offsets | None = None
    overlapping_spans: Overlaps = "refuse"
    ignore_keys: Sequence[str] = ()
    is_strict: bool = True

    # Labelled files

    def read(self, split: str, group_columns: Sequence[str]) -> list[Sentence]:
        paths = list(map(data_file_of, self.files.paths(split)))
        if any(map(standoff.annotation_file, paths)):
            return _with_words(self._read_brat(paths), paths[0])
        if self._are_words_and_tags(paths):
            found = standoff.read_pair(*(list(self._lines(path)) for path in paths))
            _name_numbered_tags(found, self.label_names)
            return _with_words(found, paths[0])

        sentences = []
        for path in paths:
            if self._kind_of(path) == "table":
                found = self._read_table(path, split, group_columns)
            else:
                found = list(self._read_conll(path, labelled=True))
                _name_documents(found, group_columns)
                _name_numbered_tags(found, self.label_names)
            sentences += _with_words(found, path)
        return sentences

    def _kind_of(self, path: Path) -> str:
        """One of "conll", "conllu", and "table" for whatever `read_records` reads by its columns."""
        usual = EXTENSIONS.get(extension(path), "text")
        if path.is_dir() or self.format not in (None, "text", *CONLL_FORMATS):
            return "table"
        if self.format in CONLL_FORMATS and usual in ("text", "tsv"):
            return self.format
        if usual == "tsv" and not self.files.options["header"]:  # a table has its header where CoNLL has a first tag
            columns = columns_of([line["text"] for line in self._first_lines(path)])
            tags = [values for values in columns if are_entity_tags(values)]
            return "conll" if tags and all(map(is_entity_tag, tags[0])) else "table"
        if usual != "text":
            return "table"
        return "conllu" if extension(path) == ".conllu" else "conll"

    def _are_words_and_tags(self, paths: list[Path]) -> bool:
        is_two_texts = len(paths) == 2 and all(self._kind_of(path) == "conll" for path in paths)
        return is_two_texts and standoff.holds_tags_of(*map(self._first_lines, paths))

    def _first_lines(self, path: Path) -> list[Record]:
        return list(itertools.islice(self._lines(path), _LINES_TO_SURVEY))

    def _options_for(self, path: Path, **changes: Json) -> JsonObject:
        """Return the settings for `read_records`. A JSON row that is a list is one of spaCy's pairs."""
        options: JsonObject = self.files.options | changes
        if self._is_json(path) and not options["header"]:
            options["header"] = ["text", "spans"]
        return options

    def _is_json(self, path: Path) -> bool:
        return (self.files.options["format"] or EXTENSIONS.get(extension(path))) in ("json", "jsonl")

    def _lines(self, path: Path) -> Iterator[Record]:
        options: JsonObject = self.files.options | {"format": "text"}
        return read_records(path, columns=["text"], verbatim=["text"], keep_blank=True, **options)

    def _read_conll(self, path: Path, labelled: bool) -> Iterator[Sentence]:
        is_conllu = self._kind_of(path) == "conllu"
        token_column, tag_column = self.columns["token_column"], self.columns["tag_column"]
        if not self.is_strict and not is_conllu:
            token_column = token_column if isinstance(token_column, int) else 1
            tag_column = tag_column if isinstance(tag_column, int) else -1
        return read_conll(self._lines(path), is_conllu, token_column, tag_column, labelled)

    def _read_table(self, path: Path, split: str, group_columns: Sequence[str]) -> list[Sentence]:
        options = self._options_for(path, split=split)
        layout = find_layout(path, self.columns, True, options, self.is_strict)
        assert layout.labels
        columns = [*layout.columns, *group_columns]
        keep_raw = self.files.keeps_columns
        if self._is_json(path) and (layout.kind == "text" or (layout.kind == "lists" and self.is_strict)):
            whole = read_records(path, may_mix_splits=not self.is_strict, **options)
            annotated = annotated_records(whole, layout.labels, self.is_strict)
            records = select(annotated, columns, [layout.source], keep_raw)
        else:
            records = self.files.records(path, columns, **options, verbatim=[layout.source], keep_raw=keep_raw)

        if layout.kind == "text":
            return self._from_spans(self.files.filled(records, [layout.source, *group_columns]), layout)
        if layout.kind == "lists":
            filled = self.files.filled(records, columns)
            sentences = [_from_lists(record, layout) for record in filled]
        else:
            filled = self.files.filled(_with_sentence_ids(records, layout), [layout.source, layout.labels])
            sentences = list(_from_token_rows(filled, layout, self.is_strict))
        stored_names = stored_tag_names(path, layout.labels, split, self.format)
        _name_numbered_tags(sentences, stored_names or self.label_names)
        return sentences

    def _from_spans(self, records: Iterable[Record], layout: Layout) -> list[Sentence]:
        assert layout.labels
        parser = SpanParser(self.ignore_keys, self.is_strict)
        sentences = []
        for record in records:
            sentences.append(self._from_text(record, layout))
            sentences[-1].spans = parser.spans_in(record, layout.labels, sentences[-1].text)
        return self._tagged(sentences)

    def _read_brat(self, paths: list[Path]) -> list[Sentence]:
        parser = SpanParser(self.ignore_keys)
        encoding = self.files.options["encoding"]
        sentences = []
        for path in dict.fromkeys(path.with_suffix(".txt") if path.suffix == ".ann" else path for path in paths):
            sentences.append(standoff.brat_text(path, encoding, self.split_on))
            sentences[-1].spans = list(standoff.brat_spans(path, sentences[-1].text, encoding, parser))
        return self._tagged(sentences)

    def _tagged(self, sentences: list[Sentence]) -> list[Sentence]:
        offsets = self.offsets or (None if self.is_strict else "characters")
        tag_spans(sentences, offsets, self.overlapping_spans, "io" if self.scheme == "io" else "bio")
        if not self.is_strict:  # it learns and scores a span as the whole words that it touches
            for sentence in sentences:
                sentence.inexact = []
        return sentences

    def _from_text(self, record: Record, layout: Layout) -> Sentence:
        text = record[layout.source]
        if isinstance(text, dict):  # Label Studio's full export has {"data": {"text": ...}}
            text = text.get("text", text)
        if isinstance(text, list | dict | bytes):
            raise DataError(f"{record.place}: {layout.source!r} should be text, but is {shorten(repr(text))}.")
        sentence = Sentence.from_text("" if text is None else str(text), record, self.split_on)
        sentence.other_columns = _other_columns(record, layout)
        return sentence

    # Inputs to predict on

    def inputs(self, path: Path, input_records: InputRecords, is_tag: Callable[[str], bool]) -> Iterator[Sentence]:
        """One for each row or sentence, even an empty one. `is_tag` says whether a text is one of the model's tags."""
        path = data_file_of(path)
        if path.suffix == ".txt" and standoff.annotation_file(path):
            return iter([standoff.brat_text(path, self.files.options["encoding"], self.split_on)])
        if self._kind_of(path) == "table":
            options = self._options_for(path, split="test", split_column=None)
            layout = find_layout(path, self.columns, False, options, self.is_strict)
            if layout.kind == "text" and self._is_json(path):
                records = select(read_records(path, **options), [layout.source], [layout.source], keep_raw=True)
                return (self._from_text(record, layout) for record in records)
        elif self._holds_raw_lines(path, is_tag):
            layout = Layout("text", "text", None)
        else:
            return self._read_conll(path, labelled=False)

        unchecked = [layout.sentence] if layout.sentence else []
        records = input_records(str(path), [layout.source], unchecked, verbatim=[layout.source])
        if layout.kind == "text":
            return (self._from_text(record, layout) for record in records)
        if layout.kind == "lists":
            return (_from_lists(record, layout) for record in records)
        return _from_token_rows(_with_sentence_ids(records, layout), layout, self.is_strict)

    def _holds_raw_lines(self, path: Path, is_tag: Callable[[str], bool]) -> bool:
        """A .txt file to predict on may be CoNLL, or may have a text on each line."""
        if self.format == "text":
            return True
        if extension(path) in (".conll", ".conllu"):
            return False
        if extension(path) in (".tsv", ".tab"):  # or it would have been taken for a table
            return False
        if looks_like_conll([line["text"] for line in self._first_lines(path)], is_tag):
            log.info('%s is read as CoNLL. If it has a text a line, set data_loader.args.format to "text".', path)
            return False
        return True


def _with_words(sentences: list[Sentence], path: Path) -> list[Sentence]:
    if not any(map(len, sentences)):
        raise DataError(f"{path} is empty: it has no tagged words.")
    return sentences


def _list_in(record: Record, column: str) -> list[Json]:
    values = parsed_cell(record, column)
    if not isinstance(values, list):
        raise DataError(
            f"{record.place}: {column!r} should be a list, but is {shorten(repr(record[column]))}. "
            "A table with a token a row needs a sentence id: name its column in data_loader.args.sentence_column."
        )
    return values


def _from_lists(record: Record, layout: Layout) -> Sentence:
    tokens = [] if is_empty(record[layout.source]) else _list_in(record, layout.source)
    words = [_word(token, record) for token in tokens]
    tags = None
    if layout.labels:
        tags = [_tag(value, record) for value in _list_in(record, layout.labels)]
        if len(tags) != len(words):
            raise DataError(f"{record.place}: there are {len(words)} tokens but {len(tags)} tags. Each needs one.")
    sentence = Sentence.from_words(words, record, tags)
    sentence.other_columns = _other_columns(record, layout)
    return sentence


def _other_columns(record: Record, layout: Layout) -> JsonObject:
    """As the file has them, but for those that a prediction shows in its own way."""
    shown = [name for name in (layout.source, layout.labels) if name and not isinstance(record[name], dict)]
    return {name: value for name, value in (record.raw or {}).items() if name not in shown}


def _with_sentence_ids(records: Iterable[Record], layout: Layout) -> Iterator[Record]:
    """Many tables give the id only beside a sentence's first word."""
    assert layout.sentence
    current = ""
    for record in records:
        current = group_of(record, layout.sentence) or current
        if not current:
            raise DataError(f"{record.place}: {layout.sentence!r} is empty, so this token is in no sentence.")
        record[layout.sentence] = current
        yield record


def _from_token_rows(records: Iterable[Record], layout: Layout, is_strict: bool) -> Iterator[Sentence]:
    """A sentence is a run of rows with one id. Each of its other columns is a list, with a value for each token."""
    column = layout.sentence
    assert column
    seen = set()
    for name, run in itertools.groupby(records, key=lambda record: record[column]):
        rows = list(run)
        if is_strict and name in seen:
            raise DataError(
                f"{rows[0].place}: the sentence {shorten(name)!r} comes back after other rows, as in a sorted table. "
                "Put each sentence's rows together and in order, under an id of its own in "
                "data_loader.args.sentence_column."
            )
        seen.add(name)
        words = [_word(row[layout.source], row).strip(" ") for row in rows]
        tags = None
        if layout.labels:
            tags = [_tag(row[layout.labels], row) for row in rows]
        sentence = Sentence.from_words(words, rows[0], tags, [row.line for row in rows])
        others = [_other_columns(row, layout) for row in rows]
        sentence.other_columns = {key: [values.get(key) for values in others] for key in others[0]}
        if column in others[0]:
            sentence.other_columns[column] = others[0][column]
        yield sentence


def _word(token: Json, record: Record) -> str:
    if token is None:
        return ""
    if not isinstance(token, str | int | float):
        raise DataError(f"{record.place}: a token should be text, not {shorten(repr(token))}.")
    return str(token)


def _tag(value: Json, record: Record) -> str:
    if not isinstance(value, str) and is_whole_number(value):
        return str(int(value))
    if not isinstance(value, str) or not clean(value):
        raise DataError(f"{record.place}: a tag should be a name or a whole number, not {shorten(repr(value))}.")
    return clean(value)


def _name_numbered_tags(sentences: list[Sentence], names: list[str] | None) -> None:
    if not names:
        return
    name_of = {str(number): name for number, name in enumerate(names)}
    for sentence in sentences:
        tags = sentence.tags or []
        for index, tag in enumerate(tags):
            if tag in name_of:
                tags[index] = name_of[tag]
            elif is_whole_number(tag.removeprefix("-")):
                raise DataError(
                    f"{sentence.place_of(index)}: the tag {tag} has no name. "
                    f"The {len(names)} label names are numbered from 0 to {len(names) - 1}."
                )


def _name_documents(sentences: list[Sentence], group_columns: Sequence[str]) -> None:
    """Under the config's own spelling of the column."""
    for column in group_columns:
        if fold(column) != DOCUMENT:
            raise ConfigError(
                f'data_loader.args.group_column: a CoNLL file has no column {shorten(column)!r}. Use "{DOCUMENT}", '
                "which keeps together the sentences after each -DOCSTART- or # newdoc line."
            )
        for sentence in sentences:
            sentence.record[column] = sentence.record[DOCUMENT]
