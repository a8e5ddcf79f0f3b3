"""The tags that a model can give: learning them from the data, checking a file against them, and numbering them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from recipes.tagging import schemes
from recipes.tagging.schemes import OUTSIDE, Scheme
from recipes.tagging.sentences import Sentence
from utils.errors import ConfigError, DataError, format_names, shorten
from utils.log import log

_MARKS_A_START = re.compile(r"[Bb][-_].+|.+[-_]B")  # B-place, and other spellings of it


class TagSet:
    """`types` are the kinds of entity, or with the scheme "plain" the tags themselves."""

    def __init__(self, scheme: Scheme, types: list[str]) -> None:
        if not types or "" in types or len(set(types)) < len(types):
            raise ConfigError("data_loader.args.types needs at least one name, and each name once.")
        self.scheme = scheme
        self.types = types
        self.output_names = schemes.output_names(types, scheme)

    @classmethod
    def learn(
        cls, sentences: Sequence[Sentence], scheme: Scheme | None, types: list[str] | None, label_names: list[str]
    ) -> "TagSet":
        """Whichever of `scheme` and `types` the config or the checkpoint does not give."""
        if scheme and types:
            return cls(scheme, types)
        if not sentences:
            raise ConfigError("data_loader.args needs scheme and types, as there is no data to take them from.")
        all_tags = [sentence.tags or [] for sentence in sentences]
        counts = Counter(tag for tags in all_tags for tag in tags)
        if scheme is None:
            scheme = schemes.detect_scheme(all_tags)
            if scheme == "plain":
                _check_meant_as_plain(counts, sentences[0])
        _check_tags(sentences, scheme)

        if not types:
            types = _commonest_spellings(Counter(label_names) + counts, scheme)
            if len(schemes.output_names(types, scheme)) < 2:
                path = sentences[0].record.path
                raise DataError(f"{path} has no tag but {format_names(counts)}, so there is nothing to learn.")
        log.info("Tag scheme: %s. Types: %s.", scheme, format_names(types, 20))
        return cls(scheme, types)

    def is_tag(self, text: str) -> bool:
        has_form = self.scheme in ("io", "plain") or schemes.is_entity_tag(text)
        is_outside = text == OUTSIDE and self.scheme != "plain"
        return is_outside or (has_form and schemes.type_of(text, self.scheme) in self.types)

    def respell(self, sentences: Sequence[Sentence]) -> None:
        """Give the model's spelling to each entity type that differs from it only in case, width or a full stop."""
        own = {_folded(kind): kind for kind in self.types}
        tags = {tag for sentence in sentences for tag in sentence.tags or []}
        others = [kind for kind in _types_in(tags, self.scheme) if kind not in self.types and _folded(kind) in own]
        if not others or self.scheme == "plain":
            return
        log.info("These types are read as one: %s.", format_names(f"{kind} as {own[_folded(kind)]}" for kind in others))
        spelling = {kind: own[_folded(kind)] for kind in others}
        cut = 0 if self.scheme == "io" else 2
        for row in sentences:
            row.tags = [tag[:cut] + spelling.get(tag[cut:], tag[cut:]) for tag in row.tags or []]
            row.spans = [span._replace(label=spelling.get(span.label, span.label)) for span in row.spans]

    def numbers(self, sentences: Sequence[Sentence]) -> list[list[int]]:
        """Return the output for each word. Entities that the model cannot give are numbered on, to count as missed."""
        _check_tags(sentences, self.scheme)
        _note_invalid_sequences(sentences, self.scheme)
        found = _types_in({tag for sentence in sentences for tag in sentence.tags or []}, self.scheme)
        new_types = [kind for kind in found if kind not in self.types]
        names = schemes.output_names([*self.types, *new_types], self.scheme)
        number_of = {name: number for number, name in enumerate(names)}

        numbers = []
        for sentence in sentences:
            outputs = schemes.to_outputs(sentence.tags or [], self.scheme)
            numbers.append([number_of[name] for name in outputs])
        if new_types:
            self._report_new_types(new_types, found, sentences, numbers)
        for sentence, row in zip(sentences, numbers, strict=True):
            for _, words in sentence.inexact:
                for word in words:
                    row[word] += 2 * len(names)  # an even number, so that a B stays a B
        return numbers

    def _report_new_types(
        self, new_types: list[str], found: list[str], sentences: Sequence[Sentence], numbers: list[list[int]]
    ) -> None:
        places = []
        for sentence, row in zip(sentences, numbers, strict=True):
            places += [sentence.place_of(word) for word, number in enumerate(row) if number >= len(self.output_names)]
        if new_types == found:
            raise DataError(
                f"{places[0]}: the model has none of this file's types ({format_names(new_types)}). "
                f"It has {format_names(self.types)}."
            )
        log.info(
            f"{len(places)} words have a type that the model lacks ({format_names(new_types)}), "
            f"the first at {places[0]}. They are left out of the loss, and count as missed in the scores."
        )


def _types_in(tags: Collection[str], scheme: Scheme) -> list[str]:
    if scheme == "plain":
        return sorted(set(tags))
    return sorted({schemes.type_of(tag, scheme) for tag in tags if tag != OUTSIDE and _fits(tag, scheme)})


def _fits(tag: str, scheme: Scheme) -> bool:
    if scheme == "io":
        return bool(tag) and not _MARKS_A_START.fullmatch(tag)
    return scheme == "plain" or schemes.is_entity_tag(tag)


def _folded(kind: str) -> str:
    return unicodedata.normalize("NFKC", kind).casefold().removesuffix(".")


def _commonest_spellings(counts: Counter[str], scheme: Scheme) -> list[str]:
    """Return the types, sorted, with one spelling for those that differ only in case, width or a full stop."""
    by_type = Counter[str]()
    for tag, count in counts.items():
        by_type.update(dict.fromkeys(_types_in([tag], scheme), count))
    chosen: dict[str, str] = {}
    for kind, _ in by_type.most_common():
        first = chosen.setdefault(_folded(kind), kind)
        if first != kind and scheme == "plain":  # some sets of parts of speech do have both
            raise DataError(
                f"The tags {shorten(first)!r} and {shorten(kind)!r} differ only in case, width or a full stop. "
                "Correct one, or to learn both, list all the tags in data_loader.args.types."
            )
    return sorted(chosen.values())


def _check_tags(sentences: Sequence[Sentence], scheme: Scheme) -> None:
    tags = {tag for sentence in sentences for tag in sentence.tags or []}
    odd = {tag for tag in tags if not _fits(tag, scheme)}
    if not odd:
        return
    sentence = next(sentence for sentence in sentences if odd.intersection(sentence.tags or []))
    word, tag = next((word, tag) for word, tag in enumerate(sentence.tags or []) if tag in odd)
    form = "a bare type, such as place" if scheme == "io" else "a prefix and a type, such as B-place"
    # A setting helps only if the odd tags are the rule, and not a slip.
    remedy = _remedy(odd) if 2 * len(odd) > len(tags - {OUTSIDE}) and scheme != "io" else "Correct it."
    raise DataError(f"{sentence.place_of(word)}: the tag {shorten(tag)!r} is neither O nor {form}. {remedy}")


def _check_meant_as_plain(tags: Collection[str], first: Sentence) -> None:
    may_be_entities = OUTSIDE in tags or all(map(str.isdecimal, tags)) or any(map(_MARKS_A_START.fullmatch, tags))
    if may_be_entities and len(tags) > 1:
        raise DataError(f"{first.record.path}: no tag starts with B- or I- ({format_names(tags)}). {_remedy(tags)}")


def _remedy(tags: Collection[str]) -> str:
    """Return the advice for tags that have no prefixes."""
    if all(map(str.isdecimal, tags)):
        advice = "To find entities, list the names of these numbers, in order, in data_loader.args.label_names."
    elif any(map(_MARKS_A_START.fullmatch, tags)):
        advice = "To find entities, write the tags as B-place and I-place."
    else:
        advice = 'If a run of one tag is one entity, set data_loader.args.scheme to "io".'
    return f'{advice} To tag each word on its own, set data_loader.args.scheme to "plain".'


def _note_invalid_sequences(sentences: Sequence[Sentence], scheme: Scheme) -> None:
    invalid = [row for row in sentences if row.is_split and not schemes.is_valid(row.tags or [], scheme)]
    if invalid:
        log.info(
            f"{len(invalid)} of {len(sentences)} sentences have tags that are not valid {scheme.upper()}, the first at "
            f"{invalid[0].record.place}. Their entities are read as conlleval reads them."
        )
