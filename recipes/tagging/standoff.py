"""Annotations that are kept in a file of their own: brat's .ann files, and a file of tags beside a file of words."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_loader.readers import Record
from recipes.tagging.conll import are_entity_tags, read_conll
from recipes.tagging.sentences import Sentence, Span, SplitOn
from recipes.tagging.spans import SpanParser
from utils.errors import DataError, shorten
from utils.text.files import read_lines
from utils.text.records import clean

_ENTITY_LINE = re.compile(r"T\S*\s+(?P<label>\S+) (?P<offsets>\d{1,9} \d{1,9}(;\d{1,9} \d{1,9})*)(\s(?P<quote>.*))?")
_OTHER_LINE = re.compile(r"([REAMN#]\d+|\*)\s")  # relations, events, attributes, links and notes, which refer to those


def annotation_file(path: Path) -> Path | None:
    """Return the .ann file that brat keeps beside this text, if there is one."""
    beside = path.with_suffix(".ann")
    return beside if path.suffix in (".txt", ".ann") and beside.is_file() else None


def brat_text(path: Path, encoding: str | None, split_on: SplitOn) -> Sentence:
    """Return the whole document, with its line ends as they are."""
    text = "".join(line for _, line in read_lines(path, encoding))
    sentence = Sentence.from_text(text, Record({}, path, 1), split_on)
    sentence.other_columns = {"file": path.name}
    return sentence


def brat_spans(path: Path, text: str, encoding: str | None, parser: SpanParser) -> Iterator[Span]:
    """Yield the entities of the document at `path`, which holds `text`."""
    annotations = annotation_file(path)
    if not annotations:
        raise DataError(
            f"{path} has no .ann file beside it, as the other texts have. For no entities, add an empty one."
        )
    for number, line in read_lines(annotations, encoding):
        place = f"{annotations}, line {number}"
        if not line.strip() or _OTHER_LINE.match(line):
            continue
        match = _ENTITY_LINE.fullmatch(line.strip())
        if not match:
            raise DataError(f"{place}: expected an entity such as 'T1 place 0 5 Paris', not {shorten(line)!r}.")

        # brat parts an entity at a line break too, and quotes the parts with a space between them.
        parts: list[list[int]] = []
        quotes: list[str] = []
        rest = match["quote"] or ""
        offsets = [list(map(int, pair.split())) for pair in match["offsets"].split(";")]
        for start, end in offsets:
            quote, rest = (rest, "") if len(offsets) == 1 else (rest[: end - start], rest[end - start + 1 :])
            if parts and parts[-1][1] <= start and not text[parts[-1][1] : start].strip():
                start, quote = parts.pop()[0], f"{quotes.pop()} {quote}"
            parts.append([start, end])
            quotes.append(quote)
        yield from parser.parse({"label": match["label"], "offsets": parts, "text": match["quote"] and quotes}, place)


def holds_tags_of(word_lines: Sequence[Record], tag_lines: Sequence[Record]) -> bool:
    """Return whether the second file has the tags of the first, going by their first lines. If not, both are CoNLL."""
    words, tags = ([row for line in lines if (row := line["text"].split())] for lines in (word_lines, tag_lines))
    if are_entity_tags([row[0] for row in tags]):
        return not are_entity_tags([row[0] for row in words])
    # Other tags are known by lines whose lengths vary, and agree.
    widths = {len(row) for row in words if not row[0].startswith(("#", "-DOCSTART-"))}
    return len(widths) > 1 and list(map(len, words)) == list(map(len, tags))


def read_pair(word_lines: Sequence[Record], tag_lines: Sequence[Record]) -> list[Sentence]:
    """Return the sentences of two files with a sentence a line, or with a word a line and blank lines between."""
    rows = []
    for word_line, tag_line in itertools.zip_longest(word_lines, tag_lines):
        words, tags = (re.findall(r"[^ \t]+", line["text"]) if line else [] for line in (word_line, tag_line))
        line = tag_line or word_line
        if len(words) != len(tags):
            raise DataError(f"{line.place}: there are {len(words)} tokens but {len(tags)} tags. Each needs one.")
        rows.append((words, line, list(map(clean, tags))))
    if all(len(words) < 2 for words, _, _ in rows):
        lines = (line.with_values({"text": "\t".join(words + tags)}) for words, line, tags in rows)
        return list(read_conll(lines, False, 1, 2, labelled=True))
    return [Sentence.from_words(words, line, tags) for words, line, tags in rows if words]
