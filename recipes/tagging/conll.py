"""CoNLL and CoNLL-U: a word a line, in columns with no header, and a blank line after each sentence."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from data_loader.readers import Record
from recipes.tagging.schemes import OUTSIDE, is_entity_tag
from recipes.tagging.sentences import Sentence
from utils.errors import ConfigError, DataError, format_names, shorten
from utils.log import log
from utils.text.records import clean, fold

DOCUMENT = "document"  # the one group_column that these files have
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

Column = str | int | None  # a name, a place from 1 (from -1 at the end), or None for the usual one

_LINES_TO_SURVEY = 5000

# "#" is a token too. So a comment has one of the usual forms, or has the mark and does not fit the file's columns.
_COMMENT = re.compile(r"# (\w[\w .]* =( |$)|id |newdoc|newpar)|#(begin|end) document")
_COMMENT_MARK = re.compile(r"#+(\s|$)")
_NEW_DOCUMENT = re.compile(r"-DOCSTART-(\s|$)|# newdoc")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # the CoNLL-U id of a contraction or of an empty node


@dataclass
class _Line:
    record: Record
    fields: list[str]


def read_conll(
    lines: Iterable[Record], is_conllu: bool, token_column: Column, tag_column: Column, labelled: bool
) -> Iterator[Sentence]:
    """`lines` have the file's lines under "text", untrimmed and with the blank ones."""
    lines = iter(lines)
    first_lines = list(itertools.islice(lines, _LINES_TO_SURVEY))
    columns = columns_of([line["text"] for line in first_lines])
    tag_like = [index for index, values in enumerate(columns) if are_entity_tags(values)]

    def is_comment(text: str, is_in_sentence: bool) -> bool:
        if is_conllu or not text.startswith("#"):
            return text.startswith("#")
        fields = _split_fields(text)
        fits = len(fields) == len(columns) and " " not in fields[0] and all(is_entity_tag(fields[i]) for i in tag_like)
        is_marked = bool(columns and _COMMENT_MARK.match(text))
        return not is_in_sentence and bool(_COMMENT.match(text) or (is_marked and not fits))

    token_index = _index_of(token_column, "token_column", is_conllu)
    tag_index = _index_of(tag_column, "tag_column", is_conllu)
    first_line = None
    document = ""
    for block, starts_document in _blocks(itertools.chain(first_lines, lines), is_conllu, is_comment):
        if first_line is None:
            first_line = block[0]
            if token_index is None:
                token_index = 1 if is_conllu else _first_column(columns, first_line)
            if tag_index is None and labelled:
                is_standard = is_conllu and len(columns) == len(CONLLU_COLUMNS)
                tag_index = 3 if is_standard else _find_tags(columns, token_index, first_line)
            _check_columns(first_line, token_index, tag_index if labelled else None)
        for line in block:
            _check_width(line, first_line)

        words = [line.fields[token_index or 0] for line in block]
        tags = None
        if labelled and tag_index is not None:
            tags = [clean(line.fields[tag_index]) for line in block]
        if starts_document or not document:  # it is named by its first sentence, which outlasts edits elsewhere
            document = " ".join(words)
        record = block[0].record.with_values({DOCUMENT: document})
        yield Sentence.from_words(words, record, tags, [line.record.line for line in block])


def columns_of(lines: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the values in each column, from the lines that are surely words and have the commonest width."""
    texts = (line.removeprefix("\ufeff") for line in lines)
    rows = [_split_fields(text) for text in texts if text.strip() and not text.startswith(("#", "-DOCSTART-"))]
    width = statistics.mode(map(len, rows)) if rows else 0
    return list(zip(*(row for row in rows if len(row) == width), strict=True))


def are_entity_tags(values: Sequence[str]) -> bool:
    return 2 * sum(map(is_entity_tag, values)) > len(values)


def _is_numbering(values: Sequence[str]) -> bool:
    return all(value.isdecimal() or _NOT_A_WORD.fullmatch(value) for value in values)


def _first_column(columns: list[tuple[str, ...]], line: _Line) -> int:
    """Return 0, the usual place of the tokens, unless that column plainly holds something else."""
    if len(columns) > 2 and _is_numbering(columns[0]):
        setting = 'format to "conllu"' if len(columns) == len(CONLLU_COLUMNS) else "token_column to 2"
        raise DataError(
            f"{line.record.place}: the first column numbers the words. Set data_loader.args.{setting}. "
            "If the numbers are the tokens, set data_loader.args.token_column to 1."
        )
    if len(columns) > 1 and are_entity_tags(columns[0]) and not any(map(are_entity_tags, columns[1:])):
        raise DataError(f"{line.record.place}: the first column holds tags. Set data_loader.args.token_column to 2.")
    return 0


def _find_tags(columns: list[tuple[str, ...]], token_index: int, line: _Line) -> int:
    """Return the place of the only column that can be the tags."""
    others = [index for index in range(len(columns)) if index != token_index % len(columns)]
    if len(others) < 2:
        return others[0] if others else -1
    others = [index for index in others if index or not _is_numbering(columns[0])]
    tagged = [index for index in others if are_entity_tags(columns[index])]
    entities = [index for index in tagged if not {"B-NP", "I-NP"}.intersection(columns[index])]  # and not chunks
    candidates = entities or tagged or others
    candidates = [index for index in candidates if set(columns[index]) != {OUTSIDE}] or candidates[-1:]
    if len(candidates) == 1:
        log.info(f"{line.record.path}: the tags are in column {candidates[0] + 1} (data_loader.args.tag_column).")
        return candidates[0]
    choices = [f"to {index + 1} for {format_names(dict.fromkeys(columns[index]), 3)}" for index in candidates[:10]]
    raise DataError(
        f"{line.record.place}: several columns could be the tags. "
        f"Set data_loader.args.tag_column {'; or '.join(choices)}."
    )


def looks_like_conll(lines: list[str], is_tag: Callable[[str], bool]) -> bool:
    """Whether these lines are columns, and not a text each. `is_tag` knows the model's tags."""
    filled = [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    rows = [_split_fields(line) for line in filled]
    if len({len(fields) for fields in rows}) != 1:
        return False
    tagged_rows = sum(any(map(is_tag, fields[1:])) for fields in rows)
    if 2 * tagged_rows > len(rows):
        return True

    # With no tags, it takes a blank line between sentences, and a word a line or tabs.
    has_separator = any(before.strip() and not line.strip() for before, line in itertools.pairwise(lines[:-1]))
    return has_separator and (len(rows[0]) == 1 or all("\t" in line for line in filled))


def _split_fields(line: str) -> list[str]:
    """At tabs if it has any, as a token may then hold a space. Quotes are just text."""
    line = line.rstrip(" \t")
    if "\t" in line:
        return re.split(r" *\t[ \t]*", line.lstrip(" "))
    return re.split(" +", line.lstrip(" "))


def _blocks(
    lines: Iterable[Record], is_conllu: bool, is_comment: Callable[[str, bool], bool]
) -> Iterator[tuple[list[_Line], bool]]:
    """The lines of each sentence, and whether it starts a document."""
    block: list[_Line] = []
    starts_document = False
    for record in lines:
        text = record["text"].removeprefix("\ufeff")  # files joined end to end have byte-order marks inside
        is_new_document = bool(_NEW_DOCUMENT.match(text))
        if is_new_document or not text.strip():
            if block:
                yield block, starts_document
                block = []
                starts_document = False
            starts_document = starts_document or is_new_document
            continue

        if is_comment(text, bool(block)):
            continue
        fields = _split_fields(text)
        if not (is_conllu and _NOT_A_WORD.fullmatch(fields[0])):
            block.append(_Line(record, fields))
    if block:
        yield block, starts_document


def _index_of(column: Column, setting: str, is_conllu: bool) -> int | None:
    if column is None:
        return None
    if isinstance(column, int):
        return column - 1 if column > 0 else column
    if is_conllu and fold(column) in CONLLU_COLUMNS:
        return CONLLU_COLUMNS.index(fold(column))
    if is_conllu:
        raise ConfigError(
            f"data_loader.args.{setting}: CoNLL-U has no column {shorten(column)!r}. "
            f"It has {format_names(CONLLU_COLUMNS, 10)}."
        )
    return None  # the name is meant for the run's tables, and a CoNLL file has no names


def _check_columns(line: _Line, token_index: int, tag_index: int | None) -> None:
    width = len(line.fields)
    found = f"{line.record.place}: this file is read as CoNLL, and has {width} column{'s' * (width > 1)}"
    for setting, index in {"token_column": token_index, "tag_column": tag_index}.items():
        if index is not None and not -width <= index < width:
            raise DataError(f"{found}, too few for data_loader.args.{setting}.")
    if tag_index is not None and token_index % width == tag_index % width:
        raise DataError(f"{found}. It needs a token in one and a tag in another, with tabs or spaces between.")


def _check_width(line: _Line, first: _Line) -> None:
    """A line that has lost its tag would otherwise be tagged with another of its columns."""
    if len(line.fields) != len(first.fields):
        raise DataError(
            f"{line.record.place}: expected {len(first.fields)} columns, as on line {first.record.line}, but found "
            f"{len(line.fields)}: {shorten(line.record['text'])!r}. CoNLL has a token and its tags on each line."
        )
