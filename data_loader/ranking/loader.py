"""Batches of whole queries, from plain-text logs and judgments."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from base.batching import MicroBatch
from data_loader.masking import Masker
from data_loader.ranking.dataset import HEADER, QueryDataset, Summary, encode_lists
from data_loader.ranking.logs import Result, gather_lists, read_results
from data_loader.ranking.propensities import read_propensities
from data_loader.ranking.report import clicks_by_position, worst_queries
from data_loader.readers.records import clean
from data_loader.sources import find_files
from data_loader.text_loader import DataFiles, TextLoader, pad
from data_loader.token_cache import cached_rows, cached_tokenizer
from utils.config.arguments import Positive, Share
from utils.errors import ConfigError, DataError
from utils.log import log
from utils.pretrained import Tokenizer, UntrainedTokenizer, frame_of
from utils.publish.sections import Section
from utils.tensors import IGNORE
from utils.text_files import local_path, locate

Objective = Literal["naive_pointwise", "naive_listwise", "two_tower", "ips_pointwise", "ips_listwise", "dla"]


class RankingLoader(TextLoader):
    """An example is one showing of a query, so `batch_size` counts queries.

    `objective` is set here because it decides what a batch holds. `describe` hands it to the model and the loss.
    """

    decides = ("objective", "masked_lm")

    def __init__(
        self,
        tokenizer: Tokenizer,
        objective: Objective = "naive_pointwise",
        propensities: str | None = None,
        max_length: Positive = 128,
        masked_lm: bool = False,
        mask_rate: Share = 0.3,
        mask_query: bool = False,
        query_id_column: str | None = "query_id",
        query_column: str = "query",
        title_column: str = "title",
        abstract_column: str | None = "abstract",
        position_column: str = "position",
        click_column: str = "click",
        grade_column: str | None = "grade",
        shown_positions: list[Positive] | None = None,  # these last two come from a checkpoint
        stored_propensities: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.objective, self.max_length, self.masked_lm = objective, max_length, masked_lm
        names = query_id_column, query_column, title_column, abstract_column, position_column, click_column
        self.columns = dict(zip(Result._fields[2:], (*names, grade_column), strict=True))
        self.propensity_file, self.propensities = propensities, dict[int, float]()
        if objective.startswith("ips"):
            self.propensities = self._find_propensities(propensities, stored_propensities or {})

        self.tokenizer = self.fit_tokenizer(tokenizer)
        if self.tokenizer.sep_token is None or not frame_of(self.tokenizer)[0]:
            raise ConfigError("tokenizer: ranking needs one like BERT's, with [CLS] first and a separator token.")
        if not self.tokenizer.num_special_tokens_to_add(pair=True) + 2 <= max_length < 2**16:
            raise ConfigError(f"data_loader.args.max_length: {max_length} cannot hold a query and a document.")
        datasets = {split: self._dataset(split) for split in self.splits}
        if masked_lm and "train" in datasets:
            datasets["train"].masker = Masker(self.tokenizer, mask_rate, (1, 0, 0))
            datasets["train"].mask_query = mask_query
        self.start(datasets, self.collate)
        self.shown_positions = shown_positions or sorted(map(int, self.dataset.summary.positions if datasets else []))

    def _find_propensities(self, name: str | None, stored: dict[str, Any]) -> dict[int, float]:
        if not name:
            raise ConfigError(f"data_loader.args.propensities: {self.objective} needs a position,propensity CSV.")
        if stored.get("file") == name:
            return dict(stored["table"])
        # A log given by --data is not in data_dir, so the propensities there are another log's.
        own_log = Path(str(self.files.patterns.get("train"))).is_absolute()
        try:
            path = find_files(self.files.data_dir, locate(name) if own_log or local_path(name).is_file() else name)[0]
        except DataError as error:
            raise DataError(f"data_loader.args.propensities: {error}") from None
        log.info("Propensities are from %s", path)
        return read_propensities(path)

    def read_lists(self, files: DataFiles, split: str, labelled: bool = True) -> Iterator[list[Result]]:
        """Override this to read another layout."""
        return gather_lists(read_results(files, split, self.columns, labelled))

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        split = "train" if "train" in self.files.patterns else "test"

        def texts() -> Iterator[str]:
            for result in read_results(self.files, split, self.columns):
                yield f"{result.query} {result.title} {result.abstract}"

        untrained = isinstance(tokenizer, UntrainedTokenizer)  # else the training files need not exist
        return cached_tokenizer(self._key(split), tokenizer, texts) if untrained else tokenizer

    def _key(self, split: str) -> list[Any]:
        files = [[Path(name).suffixes, digest] for name, digest in self.files.digests(split).items()]
        return [type(self).__name__, split, files, self.columns, self.files.options, self.files.skip_empty]

    def _dataset(self, split: str) -> QueryDataset:
        source, notes = functools.partial(self.read_lists, self.files, split), Summary()
        encode = functools.partial(encode_lists, tokenizer=self.tokenizer, max_length=self.max_length, summary=notes)
        key = [self._key(split), self.max_length]
        rows = cached_rows(key, self.tokenizer, lambda: encode(source()), split, vars(notes))
        summary = Summary(**rows.info["notes"])
        if not len(rows) or (split == "train" and not summary.clicks):
            raise DataError(f"{self.files.paths(split)[0]}: the {split} data has no {'clicks' if rows else 'results'}.")
        for position, place in summary.positions.items() if self.propensities else ():
            if int(position) not in self.propensities:
                raise DataError(
                    f"{place}: position {position} is missing from {self.propensity_file}. "
                    "A checkpoint keeps its own copy of that table, so give a corrected one a new name."
                )
        if len(summary.positions) > 1 and summary.rows < 1.5 * len(rows):
            log.warning("Most lists in the %s data hold one document. Check the query ids and the rows' order.", split)
        if not summary.positions:
            log.info("The %s data has no clicks, so its loss is 0: go by a ranking metric.", split)
        elif not summary.graded and (split != "train" or self.options.get("validation_split")):
            log.info("The %s data has no grades, so ranking metrics on it are undefined.", split)
        summary.warn(split, self.max_length)
        lengths = rows.lengths() - 1 - HEADER * rows.tokens[rows.offsets[:-1]].astype(np.int32)
        return QueryDataset(rows, lengths, summary, source)

    def collate(self, queries: list[dict[str, Any]]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every tensor has a row per document but target["rows"]: [queries, most documents], padded with -1."""
        columns = {key: [value for query in queries for value in query[key]] for key in queries[0]}
        sizes = [len(query["input_ids"]) for query in queries]
        fills = {"input_ids": self.tokenizer.pad_token_id, "attention_mask": 0}
        if "token_type_ids" in self.tokenizer.model_input_names:
            fills["token_type_ids"] = 0
        data = {key: self.pad(columns[key], fill, self.max_length) for key, fill in fills.items()}
        target = {"rows": pad(np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1], dtype=int)), -1)}
        target |= {key: torch.tensor(np.array(columns[key])).float() for key in ("click", "grade") if key in columns}
        if "position" in columns:
            data["position"] = torch.tensor(np.array(columns["position"]))
            if self.propensities:
                target["propensity"] = torch.tensor([self.propensities[position] for position in columns["position"]])
        if "labels" in columns:
            target["labels"] = self.pad(columns["labels"], IGNORE, self.max_length)
            data["masked"] = target["labels"] != IGNORE
        return data, target

    def for_evaluation(self, dataset: Any = None, indices: np.ndarray | None = None) -> Self:
        loader = super().for_evaluation(dataset, indices)
        loader.dataset = dataclasses.replace(loader.dataset, masker=None)
        vars(loader).pop("_texts", None)
        return loader

    def describe(self) -> dict[str, Any]:
        facts = {key: getattr(self, key) for key in ("objective", "max_length", "masked_lm", "shown_positions")}
        stored = {"file": self.propensity_file, "table": sorted(self.propensities.items())}
        return facts | {"stored_propensities": stored if self.propensities else None}

    def read_inputs(self, path: str) -> list[list[Result]]:
        files = DataFiles({"test": path}, None, None, False, **self.files.options)
        return list(self.read_lists(files, "test", labelled=False))

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        """Strings are a query and then its documents."""
        if isinstance(inputs[0], str):
            query, *titles = map(clean, inputs)
            if not titles:
                raise DataError("Give a query and then the documents to rank, or a file with --data.")
            inputs = [[Result("input", row, "", query, title, "") for row, title in enumerate(titles, 1)]]
        summary = Summary()
        rows = [np.array(row, np.int32) for row in encode_lists(inputs, self.tokenizer, self.max_length, summary)]
        summary.warn("input", self.max_length)
        lengths = np.array([len(row) - 1 - HEADER * row[0] for row in rows])
        return self.for_evaluation(QueryDataset(rows, lengths, summary, inputs.__iter__))

    @functools.cached_property
    def _texts(self) -> dict[int, list[Result]]:
        """Read again when first needed, as the cache holds only ids."""
        wanted = set(map(int, self.sampler))
        return {index: results for index, results in enumerate(self.dataset.source()) if index in wanted}

    def readable(self, output: dict[str, Tensor], batch: MicroBatch) -> list[dict[str, Any]]:
        """One object per document. Tied documents are ranked in the order given."""
        lists, rows = [self._texts[index] for index in batch.indices], []
        for results, scores in zip(lists, output["relevance"].split(list(map(len, lists))), strict=True):
            ranks = scores.argsort(descending=True, stable=True).argsort() + 1
            for result, score, rank in zip(results, scores.tolist(), ranks.tolist(), strict=True):
                fields = {key: value for key, value in result._asdict().items() if key != "place" and value is not None}
                rows.append(fields | {"prediction": score, "rank": rank})
        return rows

    def usage(self, model: Any) -> str:
        return f"""
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSequenceClassification.from_pretrained(NAME)


def predict(query, title, abstract=""):
    document = title + tokenizer.sep_token + abstract
    pair = tokenizer(query, document, truncation=True, max_length={self.max_length}, return_tensors="pt")
    return model(**pair).logits.item()
"""

    def report(self, predictions: list[dict[str, Any]]) -> list[Section]:
        return [*worst_queries(predictions), *clicks_by_position(predictions)]
