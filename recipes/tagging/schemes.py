"""Tag schemes: from tags to entities and back.

Whatever the file's scheme, the model learns BIO, which transformers' pipeline can group. Its outputs are numbered
O, B-first, I-first, B-second and so on. Plain tags, such as parts of speech, are its outputs as they stand.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Scheme = Literal["bio", "iob1", "io", "bioes", "bilou", "bmes", "plain"]

OUTSIDE = "O"
NO_TYPE = "_"  # the type of an entity whose tags are a bare B and I, as seqeval calls it

_ENTITY_TAG = re.compile(r"O|[BIESLUM](-.+)?")
_TYPED_PREFIXES = ("B-", "I-", "S-", "U-")
MIDDLE_LAST_SINGLE = {"bioes": "IES", "bilou": "ILU", "bmes": "MES"}  # the schemes that mark where an entity ends


class Entity(NamedTuple):
    """The words from `start` up to, and not including, `end`."""

    start: int
    end: int
    type: str


def is_entity_tag(tag: str) -> bool:
    return bool(_ENTITY_TAG.fullmatch(tag))


def type_of(tag: str, scheme: Scheme) -> str:
    return tag if scheme in ("io", "plain") else tag[2:] or NO_TYPE


def entities_of(tags: Sequence[str], scheme: Scheme) -> list[Entity]:
    """As conlleval reads them, so an I that continues nothing starts an entity. A plain tag covers one word."""
    if scheme == "plain":
        return [Entity(index, index + 1, tag) for index, tag in enumerate(tags) if tag != OUTSIDE]

    entities: list[Entity] = []
    open_type = None  # that of the entity which the next word could continue
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_type = None
            continue
        prefix = "I" if scheme == "io" else tag[0]
        kind = type_of(tag, scheme)
        if prefix in "IMEL" and kind == open_type:
            entities[-1] = entities[-1]._replace(end=index + 1)
        else:
            entities.append(Entity(index, index + 1, kind))
        open_type = kind if prefix in "BIM" else None
    return entities


def tags_of(entities: Sequence[Entity], length: int, scheme: Scheme) -> list[str]:
    """The one valid way to write these entities, which are in order, over `length` words."""
    tags = [OUTSIDE] * length
    previous = None
    for entity in entities:
        if scheme in ("io", "plain"):
            tags[entity.start : entity.end] = [entity.type] * (entity.end - entity.start)
            continue
        suffix = "" if entity.type == NO_TYPE else f"-{entity.type}"
        prefixes = _prefixes(entity, previous, scheme)
        tags[entity.start : entity.end] = [prefix + suffix for prefix in prefixes]
        previous = entity
    return tags


def _prefixes(entity: Entity, previous: Entity | None, scheme: Scheme) -> str:
    """A letter for each of the entity's words."""
    length = entity.end - entity.start
    if scheme in MIDDLE_LAST_SINGLE:
        middle, last, single = tuple(MIDDLE_LAST_SINGLE[scheme])
        if length == 1:
            return single
        return "B" + middle * (length - 2) + last

    # IOB1 has a B only where two entities of one type would otherwise run together.
    touches_previous = previous is not None and previous.end == entity.start and previous.type == entity.type
    if scheme == "iob1" and not touches_previous:
        return "I" * length
    return "B" + "I" * (length - 1)


def detect_scheme(sentences: Sequence[Sequence[str]]) -> Scheme:
    """From the tags of each sentence. Between BIO and IOB1 the majority decides, as real files have a few slips."""
    names = {tag for tags in sentences for tag in tags}
    is_typed = any(name.startswith(_TYPED_PREFIXES) for name in names)
    is_bare = all(map(is_entity_tag, names)) and bool(names & {"B", "I"})
    if not is_typed and not is_bare:
        return "plain"

    prefixes = {name[0] for name in names if is_entity_tag(name)}
    if "M" in prefixes:
        return "bmes"
    if prefixes & {"L", "U"}:
        return "bilou"
    if prefixes & {"E", "S"}:
        return "bioes"
    fit_iob1 = sum(is_valid(tags, "iob1") for tags in sentences)
    fit_bio = sum(is_valid(tags, "bio") for tags in sentences)
    return "iob1" if fit_iob1 > fit_bio else "bio"


def is_valid(tags: Sequence[str], scheme: Scheme) -> bool:
    return tags_of(entities_of(tags, scheme), len(tags), scheme) == list(tags)


def output_names(types: Sequence[str], scheme: Scheme) -> list[str]:
    """What each of the model's outputs stands for."""
    if scheme == "plain":
        return list(types)
    names = [OUTSIDE]
    for kind in types:
        names += [f"B-{kind}", f"I-{kind}"]
    return names


def to_outputs(tags: Sequence[str], scheme: Scheme) -> list[str]:
    """A file's tags as names of the model's outputs."""
    if scheme == "plain":
        return list(tags)
    names = [OUTSIDE] * len(tags)
    for start, end, kind in entities_of(tags, scheme):
        names[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return names
