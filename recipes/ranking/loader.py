"""Batches of whole queries, from plain-text logs and judgments."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Self, cast

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from base.batching import MicroBatch
from base.contracts import Dataset
from data_loader.data_files import DataFiles, names_of
from data_loader.sources import find_files
from data_loader.text_loader import TextLoader, pad
from options.tokens.cache import cached_rows, cached_tokenizer
from options.tokens.masking import Masker, warn_about_no_masking
from recipes.ranking.dataset import KEY_PARTS, Query, QueryDataset, Summary, encode_lists, ids_start, query_keys
from recipes.ranking.logs import Columns, Result, by_row_number, gather_lists, has_column, read_results
from recipes.ranking.losses import POINTWISE
from recipes.ranking.propensities import read_propensities
from recipes.ranking.report import clicks_by_position, worst_queries
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.options import load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer, frame_of, prepare_for_pairs
from utils.publish.predictions import with_other_columns
from utils.publish.sections import Section
from utils.tensors import IGNORE, on_host
from utils.text.files import local_path, locate, stands_alone
from utils.text.records import clean
from utils.types import Json, JsonObject, Nested
from utils.untrusted import check_may_read_data
from utils.validation import Fraction

Objective = Literal["naive_pointwise", "naive_listwise", "two_tower", "ips_pointwise", "ips_listwise", "dla"]
Tensors = dict[str, Tensor]

_LONGEST = 2**16 - 1  # tokens in a pair, as the cache may keep its length in 16 bits
_LISTS_TO_CHECK = 200  # for text that the tokenizer cannot read


class RankingLoader(TextLoader[list[Result], Tensors]):
    """An example is one showing of a query, so `batch_size` counts queries.

    `objective` is set here because it decides what a batch holds. `describe` hands it to the model and the loss.
    """

    dataset: QueryDataset
    decides = ("objective", "masked_lm")

    def __init__(
        self,
        tokenizer: Tokenizer,
        objective: Objective = "naive_pointwise",
        propensities: str | None = None,
        max_length: PositiveInt | None = None,
        masked_lm: bool = False,
        mask_rate: Fraction = 0.3,
        mask_query: bool = False,
        query_id_column: str | None = "query_id",
        query_column: str = "query",
        title_column: str = "title",
        abstract_column: str | None = "abstract",
        position_column: str = "position",
        click_column: str = "click",
        grade_column: str | None = "grade",
        shown_positions: list[PositiveInt] | None = None,  # these last two come from a checkpoint
        stored_propensities: JsonObject | None = None,
        **options: Json,
    ) -> None:
        super().__init__(**options)
        # An older run may have only its training queries to validate on, and so has this sample, by design.
        if self.history.has_old_rules or options.get("data_dir") == "sample://clicks":
            self.options.setdefault("score_trained_rows", True)
        self.objective = objective
        self.masked_lm = masked_lm
        self.columns: Columns = {
            "query_id": query_id_column,
            "query": query_column,
            "title": title_column,
            "abstract": abstract_column,
            "position": position_column,
            "click": click_column,
            "grade": grade_column,
        }
        self.key_columns = [query_column]

        self.propensity_file = propensities
        self.propensities: dict[int, float] = {}
        if objective.startswith("ips"):
            self.propensities = self._find_propensities(propensities, stored_propensities or {})

        self.tokenizer = self.fit_tokenizer(tokenizer)
        self.max_length = max_length or min(self.model_limit(), _LONGEST)
        self._prepare_tokenizer()

        datasets = {split: self._dataset(split) for split in self.splits}
        if "train" in datasets and not self.history.checkpoint:
            self._check_grade_column()
        if masked_lm and "train" in datasets:
            train = datasets["train"]
            train.masker = Masker(self.tokenizer, mask_rate, split=(1, 0, 0))  # always the mask token
            train.mask_query = mask_query
            warn_about_no_masking(mask_rate)
        self.start(datasets, self.collate)

        # These set the size of the model's position table, so a checkpoint's come before the data's.
        self.shown_positions = shown_positions or []
        if datasets and not shown_positions:
            self.shown_positions = sorted(map(int, self.dataset.summary.positions))

    def _find_propensities(self, name: str | None, stored: JsonObject) -> dict[int, float]:
        """The checkpoint's copy if it is of the same file, or else what the file holds."""
        if not name:
            raise ConfigError(f"data_loader.args.propensities: {self.objective} needs a position,propensity CSV.")
        if stored.get("file") == name:
            return dict(stored["table"])

        check_may_read_data(name)  # before looking to see whether it exists

        # A log given by --data is not in data_dir, so the propensities there are another log's.
        log_is_elsewhere = any(map(stands_alone, names_of([self.files.patterns.get("train", [])])))
        try:
            if log_is_elsewhere or local_path(name).is_file():
                name = locate(name)
            path = find_files(self.files.data_dir, name)[0]
        except DataError as error:
            raise DataError(f"data_loader.args.propensities: {error}") from None
        log.info("Propensities are from %s", path)
        return read_propensities(path)

    # From the files to the token cache.

    def read_lists(self, files: DataFiles, split: str, labelled: bool = True) -> Iterator[list[Result]]:
        """Override this to read another layout."""
        return gather_lists(read_results(files, split, self.columns, labelled))

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        if not isinstance(tokenizer, UntrainedTokenizer):  # then the training files need not exist
            return tokenizer
        split = "train" if "train" in self.files.patterns else "test"

        def texts() -> Iterator[str]:
            for result in read_results(self.files, split, self.columns):
                yield f"{result.query} {result.title} {result.abstract}"

        return cached_tokenizer(self._cache_key(split), tokenizer, texts)

    def _prepare_tokenizer(self) -> None:
        tokenizer = self.tokenizer
        # A decoder's end token serves as a separator. T5 would take it for the end of the text.
        may_use_end = tokenizer.eos_token and not getattr(self.model_config(), "is_encoder_decoder", False)
        if tokenizer.sep_token is None and not may_use_end:
            raise ConfigError("tokenizer: ranking needs one with a separator token, such as BERT's, or a decoder's.")
        if not self.history.has_old_rules:
            prepare_for_pairs(tokenizer)
        # XLNet reads its class token from the very end, where it has a segment of its own.
        self.pads_left = frame_of(tokenizer)[1][-1:] == [tokenizer.cls_token_id]
        self.last_segment = tokenizer("a", "a", return_token_type_ids=True)["token_type_ids"][-1]

        shortest = tokenizer.num_special_tokens_to_add(pair=True) + 2  # with a token of each text
        if not shortest <= self.max_length <= _LONGEST:
            raise ConfigError(f"data_loader.args.max_length: {self.max_length} cannot hold a query and a document.")

    def _check_grade_column(self) -> None:
        """Grades are optional, so a misspelt name would leave the ranking metrics undefined."""
        name = self.columns["grade"]
        neighbours = [self.columns["query"] or "", self.columns["title"] or ""]
        splits = self.files.patterns.keys() & {"train", "valid", "test"}
        if name and name != "grade" and not any(has_column(self.files, split, name, neighbours) for split in splits):
            raise ConfigError(f"data_loader.args.grade_column: none of the data files has a column {name!r}.")

    def _cache_key(self, split: str) -> list[Json]:
        """Everything that decides what is read. Of a file's name only the suffixes count, as they give its format."""
        files = []
        for name, digest in self.files.digests(split).items():
            files.append([Path(name).suffixes, digest])
        return [type(self).__name__, split, files, self.columns, self.files.options, self.files.skip_empty]

    def _dataset(self, split: str) -> QueryDataset:
        source = functools.partial(self.read_lists, self.files, split)

        # `encode` runs only if the cache lacks these rows. Either way, the summary comes back from the cache.
        notes = Summary()

        def encode() -> Iterator[list[int]]:
            return encode_lists(source(), self.tokenizer, self.max_length, notes)

        key = [self._cache_key(split), self.max_length, KEY_PARTS]
        rows = cached_rows(key, self.tokenizer, encode, split, vars(notes))
        summary = Summary(**rows.info["notes"])
        self._check_split(split, summary, n_lists=len(rows))
        self._check_lists(split, summary, n_lists=len(rows))
        summary.note_truncated(split, self.max_length)

        n_documents = rows.tokens[rows.offsets[:-1]].astype(np.int32)  # the first number of each row
        starts = ids_start(n_documents)
        sample = [rows[index][starts[index] :] for index in range(0, len(rows), 1 + len(rows) // _LISTS_TO_CHECK)]
        self.check_tokens(split, map(self.tokenizer.decode, sample), sample)
        return QueryDataset(rows, rows.lengths() - starts, summary, source, row_keys=query_keys(rows))

    def _check_split(self, split: str, summary: Summary, n_lists: int) -> None:
        first_file = self.files.paths(split)[0]
        if not n_lists:
            raise DataError(f"{first_file}: the {split} data has no results.")
        if split == "train" and not summary.clicks:
            raise DataError(f"{first_file}: the {split} data has no clicks.")

        if not self.propensities:
            return
        for position, place in summary.positions.items():
            if int(position) not in self.propensities:
                raise DataError(
                    f"{place}: position {position} is missing from {self.propensity_file}. "
                    "A checkpoint keeps its own copy of that table, so give a corrected one a new name."
                )

    def _check_lists(self, split: str, summary: Summary, n_lists: int) -> None:
        is_evaluated = split != "train" or self.options.get("validation_split")
        # A list of one teaches a listwise loss nothing, and is ranked perfectly by any model.
        needs_lists = (split == "train" and self.objective not in POINTWISE) or (is_evaluated and summary.graded)
        if 3 * summary.lone > n_lists and needs_lists and not self.history.has_old_rules:
            raise DataError(
                f"{self.files.paths(split)[0]}: {summary.lone} of {n_lists} lists hold one document, which is not the "
                "first that was shown. Set data_loader.args.query_id_column to an id of each showing, or to null. "
                "A log of single rows needs a pointwise objective, and grade_column null."
            )

        if not summary.positions:
            log.info("The %s data has no clicks, so its loss is 0: go by a ranking metric.", split)
        elif is_evaluated and not summary.graded:
            log.info("The %s data has no grades, so ranking metrics on it are undefined.", split)

    # Batches.

    def collate(self, queries: list[Query]) -> tuple[Tensors, Tensors]:
        """Every tensor has a row per document but target["rows"]: [queries, most documents], padded with -1."""
        columns = {}
        for key in queries[0]:
            columns[key] = [value for query in queries for value in query[key]]

        pad_tokens = functools.partial(self.pad, limit=self.max_length, left=self.pads_left)
        data = {
            "input_ids": pad_tokens(columns["input_ids"], self.tokenizer.pad_token_id),
            "attention_mask": pad_tokens(columns["attention_mask"], 0),
        }
        if "token_type_ids" in self.tokenizer.model_input_names:
            data["token_type_ids"] = pad_tokens(columns["token_type_ids"], 0)
            if self.pads_left:
                data["token_type_ids"][:, -1] = self.last_segment

        target = {"rows": _rows_by_query(queries)}
        for key in ("click", "grade"):
            if key in columns:
                target[key] = torch.tensor(np.array(columns[key])).float()

        if "position" in columns:
            positions = np.array(columns["position"])
            data["position"] = torch.tensor(positions)
            if self.propensities:
                propensities = [self.propensities[position] for position in positions.tolist()]
                target["propensity"] = torch.tensor(propensities)

        if "labels" in columns:  # of the masked-LM objective
            target["labels"] = pad_tokens(columns["labels"], IGNORE)
            data["masked"] = target["labels"] != IGNORE
        return data, target

    def for_evaluation(self, dataset: Dataset | None = None, indices: np.ndarray | None = None) -> Self:
        """Nothing is masked in evaluation."""
        loader = super().for_evaluation(dataset, indices)
        loader.dataset = dataclasses.replace(loader.dataset, masker=None)
        vars(loader).pop("_texts", None)  # the copy may be over other queries than those cached
        return loader

    def describe(self) -> JsonObject:
        stored_propensities = None
        if self.propensities:
            table = sorted(self.propensities.items())
            stored_propensities = {"file": self.propensity_file, "table": table}
        return {
            "objective": self.objective,
            "max_length": self.max_length,
            "masked_lm": self.masked_lm,
            "shown_positions": self.shown_positions,
            "stored_propensities": stored_propensities,
        }

    # Prediction and reports.

    def read_inputs(self, path: str) -> list[list[Result]]:
        return list(self._input_lists(path))

    def stream_inputs(self, path: str) -> Iterator[tuple[list[Result] | str, JsonObject]]:
        """Each Result carries its own row's other columns."""
        if type(self).read_inputs is not RankingLoader.read_inputs:
            return super().stream_inputs(path)
        return ((results, {}) for results in self._input_lists(path))

    def _input_lists(self, path: str) -> Iterator[list[Result]]:
        options = self.files.options | {"split_column": None}
        files = DataFiles({"test": path}, data_dir=None, sha256=None, skip_empty=False, **options)
        files.keeps_columns = True
        return self.read_lists(files, "test", labelled=False)

    def in_input_order(self, predictions: Iterator[JsonObject]) -> Iterator[JsonObject]:
        return by_row_number(predictions)

    def for_inputs(self, inputs: Sequence[list[Result] | str]) -> Self:
        """Strings are a query and then its documents."""
        lists = _as_lists(inputs)
        summary = Summary()
        encoded = encode_lists(lists, self.tokenizer, self.max_length, summary)
        rows = [np.array(row, np.int32) for row in encoded]
        summary.note_truncated("input", self.max_length)

        lengths = np.array([len(row) - ids_start(row[0]) for row in rows])
        source = lists.__iter__  # unlike a lambda, it can be pickled for a worker
        return self.for_evaluation(QueryDataset(rows, lengths, summary, source))

    @functools.cached_property
    def _texts(self) -> dict[int, list[Result]]:
        """Read again when first needed, as the cache holds only ids."""
        wanted = set(map(int, self.sampler))
        texts = {}
        for index, results in enumerate(self.dataset.source()):
            if index in wanted:
                texts[index] = results
        return texts

    def readable(self, output: Tensors, batch: MicroBatch[Tensors, Tensors]) -> list[JsonObject]:
        """One object per document. Tied documents are ranked in the order given."""
        lists = [self._texts[index] for index in batch.indices]
        sizes = [len(results) for results in lists]
        scores_by_query = output["relevance"].split(sizes)

        rows = []
        for results, scores in zip(lists, scores_by_query, strict=True):
            best_first = scores.argsort(descending=True, stable=True)
            ranks = best_first.argsort() + 1
            for result, score, rank in zip(results, scores.tolist(), ranks.tolist(), strict=True):
                rows.append(_prediction_row(result, score, rank))
        return rows

    def by_example(self, output: Nested, batch: MicroBatch[Tensors, Tensors]) -> list[tuple[Nested, Nested]]:
        """Return each query's (output, target), for the intervals of options/statistics."""
        split_by_rows = load_option("statistics").split_by_rows
        sizes = (on_host(batch.target["rows"]) >= 0).sum(1).tolist()
        targets = split_by_rows(batch.target, sizes)
        for target, size in zip(targets, sizes, strict=True):
            target["rows"] = torch.arange(size, device=batch.target["rows"].device)[None]
        return list(zip(split_by_rows(output, sizes), targets, strict=True))

    def other_columns(self, index: int) -> JsonObject:
        """A query's are those of its first document."""
        first = self._texts[index][0]
        return {"query_id": first.query_id, "query": first.query, **first.other_columns()}

    def usage(self, model: nn.Module) -> str:
        separator = "sep_token" if self.tokenizer.sep_token else "eos_token"
        return f"""
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSequenceClassification.from_pretrained(NAME)


def predict(query, title, abstract=""):
    document = title + tokenizer.{separator} + abstract
    pair = tokenizer(query, document, truncation=True, max_length={self.max_length}, return_tensors="pt")
    return model(**pair).logits.item()
"""

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        return worst_queries(predictions) + clicks_by_position(predictions)


def _rows_by_query(queries: list[Query]) -> Tensor:
    """[queries, most documents]: the rows of the batch that belong to each query, and then -1."""
    rows = []
    start = 0
    for query in queries:
        end = start + len(query["input_ids"])
        rows.append(np.arange(start, end))
        start = end
    return pad(rows, -1)


def _as_lists(inputs: Sequence[list[Result] | str]) -> Sequence[list[Result]]:
    """The inputs are either all lists, from `read_inputs`, or all strings, which make one list."""
    if not isinstance(inputs[0], str):
        return cast(Sequence[list[Result]], inputs)

    query, *titles = map(clean, cast(Sequence[str], inputs))
    if not titles:
        raise DataError("Give a query and then the documents to rank, or a file with --data.")
    results = []
    for row, title in enumerate(titles, 1):
        results.append(Result("input", row, query_id="", query=query, title=title, abstract=""))
    return [results]


def _prediction_row(result: Result, score: float, rank: int) -> JsonObject:
    """What the file said of a document, followed by what the model says."""
    row = {key: value for key, value in result._asdict().items() if value is not None}
    del row["place"]
    row["prediction"] = score
    row["rank"] = rank
    # A report would take an unused column called "grade" for the grades.
    is_labelled = result.click is not None or result.grade is not None
    return with_other_columns(row, result.other_columns(), reserved=Result._fields if is_labelled else ())
