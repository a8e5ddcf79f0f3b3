"""The click and annotation files of Baidu-ULTR (Zou et al., 2022), whose texts are token ids."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors

from data_loader.ranking.loader import RankingLoader
from data_loader.ranking.logs import MAX_RESULTS, Result, append_result, gather_lists, whole_number
from data_loader.readers import Record
from data_loader.text_loader import DataFiles
from data_loader.tokenizers import SPECIAL
from utils.config.arguments import Positive, conform
from utils.errors import ConfigError, DataError, shorten
from utils.pretrained import Tokenizer, UntrainedTokenizer
from utils.text_files import TextFile

OFFSET = 10  # added to each id, to make room for these:
RESERVED = ["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]", *(f"[unused{index}]" for index in range(5, OFFSET))]
MISSING_TITLE = "21429"  # left out, but it took up a position
OTHER_SEARCHES_TITLE = "3742 11492 12169 5061 16905"  # left out, and took up none

# The columns of each kind of line, by their number. Later ones are not used.
QUERY = {3: ["qid", "query"]}
RESULT = {32: ["position", "url", "title", "abstract", "type", "click"]}
ANNOTATION = {6: ["qid", "query", "title", "abstract", "label"], 5: ["query", "title", "abstract", "label"]}


def id_tokenizer(size: int) -> Tokenizer:
    """Its words are the numbers, so "7 42" becomes [17, 52], and an exported model reads the same text."""
    from transformers import PreTrainedTokenizerFast

    words = [*RESERVED, *map(str, range(size - OFFSET))]
    backend = Backend(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = [(token, RESERVED.index(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **SPECIAL)


class BaiduULTRLoader(RankingLoader):
    """A split is either click files or annotation files, as its first line shows."""

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        if isinstance(tokenizer, UntrainedTokenizer):
            return id_tokenizer(
                conform(tokenizer.args.get("vocab_size", 22_000), Positive, "tokenizer.args.vocab_size")
            )
        if tokenizer.convert_tokens_to_ids(["[SEP]", "0"]) != [RESERVED.index("[SEP]"), OFFSET]:
            raise ConfigError(
                'tokenizer: these files hold ids, so set it to {"type": "word"}, with no pretrained model.'
            )
        return tokenizer

    def read_lists(self, files: DataFiles, split: str, labelled: bool = True) -> Iterator[list[Result]]:
        paths, ids = files.paths(split), set(map(str, range(len(self.tokenizer) - OFFSET)))
        if "label" in next(_records(paths[0], QUERY | RESULT | ANNOTATION, ids)):
            records = (record for path in paths for record in _records(path, ANNOTATION, ids))
            # Different queries may share a qid, so it plays no part.
            return gather_lists(
                Result(r.place, row, "", r["query"], r["title"], r["abstract"], grade=_grade(r) if labelled else None)
                for row, r in enumerate(records, 1)
            )
        rows = itertools.count(1)
        return (shown for path in paths for shown in _click_lists(path, ids, rows, labelled) if shown)


def _grade(record: Record) -> int:
    return whole_number(record, "label", 0, 4)


def _click_lists(path: Path, ids: set[str], rows: Iterator[int], labelled: bool) -> Iterator[list[Result]]:
    """Positions are counted by line, as Hager et al. do. Prediction keeps the ignored titles, so that rows line up."""
    query, position, shown = None, 0, list[Result]()
    for record in _records(path, QUERY | RESULT, ids):
        if "qid" in record:
            yield shown
            query, position, shown = record, 0, []
            continue
        if query is None:
            raise DataError(f"{record.place}: a result comes before any query line.")
        result = Result(record.place, next(rows), query["qid"], query["query"], record["title"], record["abstract"])
        whole_number(record, "position", 1, MAX_RESULTS)
        position += result.title != OTHER_SEARCHES_TITLE
        if not labelled:
            append_result(shown, result)
        elif result.title not in (MISSING_TITLE, OTHER_SEARCHES_TITLE):
            append_result(shown, result._replace(position=position, click=whole_number(record, "click", 0, 1)))
    yield shown


def _records(path: Path, layouts: dict[int, list[str]], ids: set[str]) -> Iterator[Record]:
    """With the ids of each text joined by spaces."""
    record = None
    for number, line in TextFile(path, remedy="").lines():
        if not line.strip():
            continue
        fields = line.rstrip("\r\n").split("\t")
        if len(fields) not in layouts:
            expected = " or ".join(map(str, sorted(layouts)))
            raise DataError(f"{path}, line {number}: expected {expected} tab-separated columns, found {len(fields)}.")
        record = Record(zip(layouts[len(fields)], fields, strict=False), path, number)
        for column in record.keys() & {"query", "title", "abstract"}:
            tokens = record[column].replace("\x01", " ").split()
            if not ids.issuperset(tokens):
                bad = shorten(next(token for token in tokens if token not in ids))
                raise DataError(f"{record.place}: the {column} holds {bad!r}, not a token id below {len(ids)}.")
            record[column] = " ".join(tokens)
        yield record
    if record is None:
        raise DataError(f"{path} is empty: it has no rows of data.")
