"""The click and annotation files of Baidu-ULTR (Zou et al., 2022), whose texts are token ids.

A click file has a line for each query, and then a line for each of its results. Positions are counted by line, as in
the code of Hager et al. The two titles below are left out of click files, and kept in annotations and in predicting.
Annotations are grouped by the query itself, as some queries share a qid.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

from pydantic import PositiveInt
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors

from data_loader.data_files import DataFiles
from data_loader.readers import Record
from recipes.ranking.loader import RankingLoader
from recipes.ranking.logs import MAX_RESULTS, Result, append_result, gather_lists, whole_number
from utils.errors import ConfigError, DataError, shorten
from utils.pretrained import Tokenizer, UntrainedTokenizer
from utils.text.files import read_lines
from utils.text.tokenizers import SPECIAL
from utils.validation import validate

OFFSET = 10  # added to each id, to make room for these:
RESERVED = ["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]"]
RESERVED += [f"[unused{index}]" for index in range(len(RESERVED), OFFSET)]

MISSING_TITLE = "21429"  # left out, but it took up a position
OTHER_SEARCHES_TITLE = "3742 11492 12169 5061 16905"  # left out, and took up none

# The columns of each kind of line, by their number. Later ones are not used.
QUERY = {3: ["qid", "query"]}
RESULT = {32: ["position", "url", "title", "abstract", "type", "click"]}
ANNOTATION = {
    6: ["qid", "query", "title", "abstract", "label"],
    5: ["query", "title", "abstract", "label"],
}


def id_tokenizer(size: int) -> Tokenizer:
    """Its words are the numbers, so "7 42" becomes [17, 52], and an exported model reads the same text."""
    from transformers import PreTrainedTokenizerFast

    words = RESERVED + _id_words(size)
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Backend(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", vocabulary["[CLS]"]), ("[SEP]", vocabulary["[SEP]"])],
    )
    input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=input_names, **SPECIAL)


def _id_words(vocab_size: int) -> list[str]:
    """The ids, as the files write them, that a vocabulary of this size has room for."""
    return [str(number) for number in range(vocab_size - OFFSET)]


class BaiduULTRLoader(RankingLoader):
    """A split is either click files or annotation files, as its first line shows."""

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        if isinstance(tokenizer, UntrainedTokenizer):
            size = tokenizer.args.get("vocab_size", 22_000)
            return id_tokenizer(validate(size, PositiveInt, "tokenizer.args.vocab_size"))

        # One from a checkpoint or an export is fine if it came from `id_tokenizer`.
        expected_ids = [RESERVED.index("[SEP]"), OFFSET]
        if tokenizer.convert_tokens_to_ids(["[SEP]", "0"]) != expected_ids:
            raise ConfigError(
                'tokenizer: these files hold ids, so set it to {"type": "word"}, with no pretrained model.'
            )
        return tokenizer

    def read_lists(self, files: DataFiles, split: str, labelled: bool = True) -> Iterator[list[Result]]:
        paths = files.paths(split)
        valid_ids = set(_id_words(len(self.tokenizer)))
        first_record = next(_records(paths[0], QUERY | RESULT | ANNOTATION, valid_ids))
        if "label" in first_record:
            return gather_lists(_annotations(paths, valid_ids, labelled))
        return _click_lists(paths, valid_ids, labelled)


def _annotations(paths: list[Path], valid_ids: set[str], labelled: bool) -> Iterator[Result]:
    row_numbers = itertools.count(1)
    for path in paths:
        for record in _records(path, ANNOTATION, valid_ids):
            grade = None
            if labelled:
                grade = whole_number(record, "label", 0, 4)
            yield Result(
                place=record.place,
                row=next(row_numbers),
                query_id="",  # different queries may share a qid, so it plays no part
                query=record["query"],
                title=record["title"],
                abstract=record["abstract"],
                grade=grade,
            )


def _click_lists(paths: list[Path], valid_ids: set[str], labelled: bool) -> Iterator[list[Result]]:
    row_numbers = itertools.count(1)
    for path in paths:
        yield from _lists_in_file(path, valid_ids, row_numbers, labelled)


def _lists_in_file(
    path: Path, valid_ids: set[str], row_numbers: Iterator[int], labelled: bool
) -> Iterator[list[Result]]:
    """Each query line is followed by its results. A query with no usable result is left out."""
    query = None
    position = 0
    shown: list[Result] = []
    for record in _records(path, QUERY | RESULT, valid_ids):
        if "qid" in record:
            if shown:
                yield shown
            query = record
            position = 0
            shown = []
            continue
        if query is None:
            raise DataError(f"{record.place}: a result comes before any query line.")

        row = next(row_numbers)
        title = record["title"]
        result = Result(record.place, row, query["qid"], query["query"], title, record["abstract"])

        # The file's position is only checked. Positions are counted by line, as Hager et al. do.
        whole_number(record, "position", 1, MAX_RESULTS)
        if title != OTHER_SEARCHES_TITLE:
            position += 1

        if not labelled:  # prediction keeps the ignored titles, so that rows line up with the file
            append_result(shown, result)
        elif title not in (MISSING_TITLE, OTHER_SEARCHES_TITLE):
            click = whole_number(record, "click", 0, 1)
            append_result(shown, result._replace(position=position, click=click))
    if shown:
        yield shown


def _records(path: Path, layouts: dict[int, list[str]], valid_ids: set[str]) -> Iterator[Record]:
    """The lines of a file, each of which must have one of `layouts`."""
    record = None
    for number, line in read_lines(path):
        if not line.strip():
            continue
        fields = line.rstrip("\r\n").split("\t")
        if len(fields) not in layouts:
            expected = " or ".join(map(str, sorted(layouts)))
            raise DataError(f"{path}, line {number}: expected {expected} tab-separated columns, found {len(fields)}.")

        columns = layouts[len(fields)]
        record = Record(zip(columns, fields, strict=False), path, number)
        for column in ("query", "title", "abstract"):
            if column in record:
                record[column] = _ids_as_text(record, column, valid_ids)
        yield record
    if record is None:
        raise DataError(f"{path} is empty: it has no rows of data.")


def _ids_as_text(record: Record, column: str, valid_ids: set[str]) -> str:
    """The files put a control character between ids, and the tokenizer wants spaces."""
    tokens = record[column].replace("\x01", " ").split()
    if not valid_ids.issuperset(tokens):
        invalid = [token for token in tokens if token not in valid_ids]
        raise DataError(
            f"{record.place}: the {column} holds {shorten(invalid[0])!r}, not a token id below {len(valid_ids)}."
        )
    return " ".join(tokens)
