"""From a file in any of the layouts to sentences."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_loader.data_files import DataFiles
from data_loader.readers import EXTENSIONS, Record, is_empty, read_records
from data_loader.text_loader import group_of
from recipes.tagging.conll import DOCUMENT, Column, looks_like_conll, read_conll
from recipes.tagging.layouts import Layout, as_list, find_layout, stored_tag_names
from recipes.tagging.sentences import Sentence, SplitOn
from recipes.tagging.spans import annotated_records, checked_spans, is_whole_number, tag_words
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
    """`format` and `columns` are as the config gives them, and `label_names` are the names of numbered tags."""

    files: DataFiles
    format: str | None
    columns: dict[str, Column]
    label_names: list[str] | None
    split_on: SplitOn

    # Labelled files

    def read(self, split: str, group_columns: Sequence[str]) -> list[Sentence]:
        sentences = []
        for path in map(data_file_of, self.files.paths(split)):
            if self._kind_of(path) == "table":
                found = self._read_table(path, split, group_columns)
            else:
                found = list(self._read_conll(path, labelled=True))
                _name_documents(found, group_columns)
                _name_numbered_tags(found, self.label_names)
            if not any(map(len, found)):
                raise DataError(f"{path} is empty: it has no tagged words.")
            sentences += found
        return sentences

    def _kind_of(self, path: Path) -> str:
        """One of "conll", "conllu", and "table" for whatever `read_records` reads by its columns."""
        usual = EXTENSIONS.get(extension(path), "text")
        if path.is_dir() or self.format not in (None, "text", *CONLL_FORMATS):
            return "table"
        if self.format in CONLL_FORMATS and usual in ("text", "tsv"):
            return self.format
        if usual != "text":
            return "table"
        return "conllu" if extension(path) == ".conllu" else "conll"

    def _lines(self, path: Path) -> Iterator[Record]:
        options: JsonObject = self.files.options | {"format": "text"}
        return read_records(path, columns=["text"], verbatim=["text"], keep_blank=True, **options)

    def _read_conll(self, path: Path, labelled: bool) -> Iterator[Sentence]:
        is_conllu = self._kind_of(path) == "conllu"
        token_column, tag_column = self.columns["token_column"], self.columns["tag_column"]
        return read_conll(self._lines(path), is_conllu, token_column, tag_column, labelled)

    def _read_table(self, path: Path, split: str, group_columns: Sequence[str]) -> list[Sentence]:
        options: JsonObject = self.files.options | {"split": split}
        layout = find_layout(path, self.columns, True, options)
        assert layout.labels
        columns = [*layout.columns, *group_columns]
        keep_raw = self.files.keeps_columns
        if layout.kind == "text" and extension(path) in (".json", ".jsonl", ".ndjson"):
            annotated = annotated_records(read_records(path, **options), layout.labels)
            records = select(annotated, columns, [layout.source], keep_raw)
        else:
            records = self.files.records(path, columns, split=split, verbatim=[layout.source], keep_raw=keep_raw)

        if layout.kind == "text":
            return self._from_spans(self.files.filled(records, [layout.source, *group_columns]), layout)
        if layout.kind == "lists":
            filled = self.files.filled(records, columns)
            sentences = [_from_lists(record, layout) for record in filled]
        else:
            filled = self.files.filled(_with_sentence_ids(records, layout), [layout.source, layout.labels])
            sentences = list(_from_token_rows(filled, layout))
        stored_names = stored_tag_names(path, layout.labels, split, self.format)
        _name_numbered_tags(sentences, stored_names or self.label_names)
        return sentences

    def _from_spans(self, records: Iterable[Record], layout: Layout) -> list[Sentence]:
        assert layout.labels
        sentences = []
        span_count = 0
        misaligned = []
        for record in records:
            sentence = self._from_text(record, layout)
            values = [] if is_empty(record[layout.labels]) else _list_in(record, layout.labels)
            spans = checked_spans(values, sentence.text, record)
            span_count += len(spans)
            misaligned += [(sentence, span) for span in tag_words(sentence, spans)]
            sentences.append(sentence)

        if misaligned:
            sentence, span = misaligned[0]
            log.warning(
                f"{len(misaligned)} of {span_count} spans do not fall on token boundaries, and are learnt and scored "
                f"as the whole words that they touch. The first is {shorten(sentence.text[span.start : span.end])!r} "
                f"at {sentence.record.place}. data_loader.args.split_on decides what a word is."
            )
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
        if self._kind_of(path) == "table":
            options = self.files.options | {"split": "test", "split_column": None}
            layout = find_layout(path, self.columns, False, options)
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
        return _from_token_rows(_with_sentence_ids(records, layout), layout)

    def _holds_raw_lines(self, path: Path, is_tag: Callable[[str], bool]) -> bool:
        """A .txt file to predict on may be CoNLL, or may have a text on each line."""
        if self.format == "text":
            return True
        if extension(path) in (".conll", ".conllu"):
            return False
        lines = [record["text"] for record in itertools.islice(self._lines(path), _LINES_TO_SURVEY)]
        if looks_like_conll(lines, is_tag):
            log.info('%s is read as CoNLL. If it has a text a line, set data_loader.args.format to "text".', path)
            return False
        return True


def _list_in(record: Record, column: str) -> list[Json]:
    values = as_list(record[column])
    if values is None:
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


def _from_token_rows(records: Iterable[Record], layout: Layout) -> Iterator[Sentence]:
    """A sentence is a run of rows with one id. Each of its other columns is a list, with a value for each token."""
    column = layout.sentence
    assert column
    seen = set()
    returns = []
    for name, run in itertools.groupby(records, key=lambda record: record[column]):
        rows = list(run)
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
        if name in seen:
            returns.append(rows[0].place)
        seen.add(name)
    if returns:
        log.warning(
            f"{len(returns)} sentence ids come back after other rows, the first at {returns[0]}. Each starts a new "
            "sentence. If the table has been sorted or shuffled, put each sentence's rows together."
        )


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
