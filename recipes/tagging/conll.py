"""CoNLL and CoNLL-U: a word a line, in columns with no header, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from data_loader.readers import Record
from recipes.tagging.sentences import Sentence
from utils.errors import ConfigError, DataError, format_names, shorten
from utils.text.records import clean, fold

DOCUMENT = "document"  # the one group_column that these files have
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

Column = str | int | None  # a name, a place from 1 (from -1 at the end), or None for the usual one

# "#" is a token too, so a comment in plain CoNLL must have one of the usual forms, such as "# sent_id = 7".
_COMMENT = re.compile(r"# (\w[\w .]* =( |$)|id |newdoc|newpar)")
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
    token_index = _index_of(token_column, "token_column", is_conllu, usual=1 if is_conllu else 0)
    tag_index = _index_of(tag_column, "tag_column", is_conllu, usual=3 if is_conllu else -1)
    first_line = None
    document = ""
    for block, starts_document in _blocks(lines, is_conllu):
        if first_line is None:
            first_line = block[0]
            _check_columns(first_line, token_index, tag_index if labelled else None)
            if token_column is None and not is_conllu:
                _check_not_numbering(block)
        for line in block:
            _check_width(line, first_line)

        words = [line.fields[token_index] for line in block]
        tags = None
        if labelled:
            tags = [clean(line.fields[tag_index]) for line in block]
        if starts_document or not document:  # it is named by its first sentence, which outlasts edits elsewhere
            document = " ".join(words)
        record = block[0].record.with_values({DOCUMENT: document})
        yield Sentence.from_words(words, record, tags, [line.record.line for line in block])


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


def _blocks(lines: Iterable[Record], is_conllu: bool) -> Iterator[tuple[list[_Line], bool]]:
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

        is_comment = text.startswith("#") if is_conllu else not block and _COMMENT.match(text)
        if is_comment:
            continue
        fields = _split_fields(text)
        if not (is_conllu and _NOT_A_WORD.fullmatch(fields[0])):
            block.append(_Line(record, fields))
    if block:
        yield block, starts_document


def _index_of(column: Column, setting: str, is_conllu: bool, usual: int) -> int:
    if column is None:
        return usual
    if isinstance(column, int):
        return column - 1 if column > 0 else column
    if is_conllu and fold(column) in CONLLU_COLUMNS:
        return CONLLU_COLUMNS.index(fold(column))
    if is_conllu:
        raise ConfigError(
            f"data_loader.args.{setting}: CoNLL-U has no column {shorten(column)!r}. "
            f"It has {format_names(CONLLU_COLUMNS, 10)}."
        )
    return usual  # the name is meant for the run's tables, and a CoNLL file has no names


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


def _check_not_numbering(first_sentence: list[_Line]) -> None:
    """Many files start each line with the word's number, which would be learnt from in silence."""
    firsts = [line.fields[0] for line in first_sentence]
    numbers = [str(number) for number in range(1, len(firsts) + 1)]
    if firsts == numbers and len(firsts) > 1 and len(first_sentence[0].fields) > 2:
        raise DataError(
            f"{first_sentence[0].record.place}: the first column numbers the words. Set data_loader.args.token_column "
            'to 2, or data_loader.args.format to "conllu". If the numbers are the tokens, set token_column to 1.'
        )
