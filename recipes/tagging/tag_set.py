"""The tags that a model can give: learning them from the data, checking a file against them, and numbering them."""

from collections import Counter
from collections.abc import Sequence

from recipes.tagging import schemes
from recipes.tagging.schemes import OUTSIDE, Scheme
from recipes.tagging.sentences import Sentence
from utils.errors import ConfigError, DataError, format_names, shorten
from utils.log import log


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
                _warn_if_not_meant_as_plain(counts)
        _check_tags(sentences, scheme)

        if not types:
            types = _types_in([*label_names, *counts], scheme)
            if len(schemes.output_names(types, scheme)) < 2:
                path = sentences[0].record.path
                raise DataError(f"{path} has no tag but {format_names(counts)}, so there is nothing to learn.")
            _warn_about_case(types)
        log.info("Tag scheme: %s. Types: %s.", scheme, format_names(types, 20))
        return cls(scheme, types)

    def is_tag(self, text: str) -> bool:
        if self.scheme == "plain":
            return text in self.types
        return text == OUTSIDE or (schemes.is_entity_tag(text) and (text[2:] or schemes.NO_TYPE) in self.types)

    def numbers(self, sentences: Sequence[Sentence]) -> list[list[int]]:
        """The output for each word. Types that the model lacks are numbered on from its own, to count as missed."""
        _check_tags(sentences, self.scheme)
        _warn_about_invalid_sequences(sentences, self.scheme)
        found = _types_in(list({tag for sentence in sentences for tag in sentence.tags or []}), self.scheme)
        new_types = [kind for kind in found if kind not in self.types]
        names = schemes.output_names([*self.types, *new_types], self.scheme)
        number_of = {name: number for number, name in enumerate(names)}

        numbers = []
        for sentence in sentences:
            outputs = schemes.to_outputs(sentence.tags or [], self.scheme)
            numbers.append([number_of[name] for name in outputs])
        if new_types:
            self._report_new_types(new_types, found, sentences, numbers)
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
        log.warning(
            f"{len(places)} words have a type that the model lacks ({format_names(new_types)}), "
            f"the first at {places[0]}. They are left out of the loss, and count as missed in the scores."
        )


def _types_in(tags: Sequence[str], scheme: Scheme) -> list[str]:
    if scheme == "plain":
        return sorted(set(tags))
    return sorted({tag[2:] or schemes.NO_TYPE for tag in tags if tag != OUTSIDE and schemes.is_entity_tag(tag)})


def _check_tags(sentences: Sequence[Sentence], scheme: Scheme) -> None:
    if scheme == "plain":
        return
    for sentence in sentences:
        for word, tag in enumerate(sentence.tags or []):
            if schemes.is_entity_tag(tag):
                continue
            remedy = 'For tags that mark no entities, set data_loader.args.scheme to "plain".'
            if tag.isdecimal():
                remedy = "If the tags are numbers, list their names in order in data_loader.args.label_names."
            raise DataError(
                f"{sentence.place_of(word)}: the tag {shorten(tag)!r} is neither O nor a prefix and a type, "
                f"such as B-place. {remedy}"
            )


def _warn_about_invalid_sequences(sentences: Sequence[Sentence], scheme: Scheme) -> None:
    invalid = [row for row in sentences if row.is_split and not schemes.is_valid(row.tags or [], scheme)]
    if invalid:
        log.warning(
            f"{len(invalid)} of {len(sentences)} sentences have tags that are not valid {scheme.upper()}, the first at "
            f"{invalid[0].record.place}. Their entities are read as conlleval reads them."
        )


def _warn_if_not_meant_as_plain(counts: Counter[str]) -> None:
    confirm = 'Set data_loader.args.scheme to "plain" if that is meant.'
    if all(tag.isdecimal() for tag in counts):
        log.warning(
            "The tags are numbers with no names, so each word is scored alone. To find entities, list the names in "
            f"order in data_loader.args.label_names. {confirm}"
        )
    elif len(counts) > 1 and 2 * counts[OUTSIDE] > counts.total():
        log.warning(
            f"No tag starts with B- or I- ({format_names(counts)}), so each word is scored alone, "
            f"and not as part of an entity. {confirm}"
        )


def _warn_about_case(types: list[str]) -> None:
    folded = Counter(kind.casefold() for kind in types)
    alike = [kind for kind in types if folded[kind.casefold()] > 1]
    if alike:
        log.warning("These types differ only in case, and are learnt as different ones: %s.", format_names(alike))
