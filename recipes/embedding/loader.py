"""Queries with the documents that they should find."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol, Self, cast

import numpy as np
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from base.base_data_loader import OutputsOn
from base.batching import MicroBatch
from base.contracts import WholeSetMetric, metric_name
from base.evaluation import Evaluator
from base.seen_rows import token_key
from data_loader.data_files import Column
from data_loader.readers import Record
from data_loader.text_loader import TextLoader, text_of
from recipes.embedding.datasets import PairDataset, SingleTexts, TextEncoder, collate_texts
from recipes.embedding.metrics import judged
from recipes.embedding.pairs import Corpus, Pair, PairReader, read_corpus
from recipes.embedding.search import BM25, nearest_documents
from recipes.embedding.settings import settings_of
from utils.errors import ConfigError, DataError
from utils.hardware.processes import is_main
from utils.log import log
from utils.pretrained import Tokenizer
from utils.publish.sections import Section, Table
from utils.text.records import clean
from utils.text.tokenizers import fit_tokenizer
from utils.types import Json, JsonObject, Nested

_CHUNK = 1024  # of the rows' own documents, that all queries are compared with at once

_USAGE = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(NAME)
predict = model.encode_query  # texts -> vectors [texts, dimensions]
# To search: model.similarity(model.encode_query(queries), model.encode_document(documents))
"""


class BaselineScorer(Protocol):
    """What options/statistics gives to `baselines`."""

    evaluator: Evaluator

    def pretrained_model(self) -> nn.Module | None: ...

    def of_model(self, model: nn.Module) -> dict[str, float]: ...


class EmbeddingLoader(TextLoader[Record, Tensor]):
    """A row has a query, its positive and perhaps hard negatives, or two texts and a score."""

    dataset: PairDataset  # or SingleTexts, in a loader that only embeds
    decides = ("query_prompt", "document_prompt", "max_length")
    takes_group_column = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        query_column: str = "query",
        positive_column: str = "positive",
        negative_column: Column | None = None,
        score_column: str | Literal[False] | None = None,
        mined_negatives: NonNegativeInt = 0,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        max_length: PositiveInt | None = None,
        embed_as: Literal["query", "document"] = "query",
        **options: Json,
    ) -> None:
        # Rows of one length would be each other's only negatives, and the model has no need of them to save padding.
        options.setdefault("group_by_length", bool(options.get("max_tokens")))
        super().__init__(**options)
        if score_column and (negative_column or mined_negatives):
            raise ConfigError("data_loader.args: with score_column, there is no negative_column or mined_negatives.")
        self.query_column = query_column
        self.embed_as = embed_as
        self.is_scored = bool(score_column)
        self.key_columns = [query_column, positive_column] if score_column else [query_column]
        self.shown_columns = [query_column, positive_column, "text"]
        self.files.name_columns(query_column=query_column, positive_column=positive_column)
        self.files.keeps_columns = True  # among which the optional ones are found

        self.corpus = read_corpus(self.files) if self.splits and "corpus" in self.files.patterns else Corpus()
        reader = PairReader(self.files, self.corpus, query_column, positive_column, negative_column, score_column)
        pairs = self.read_splits(lambda split: reader.read(split, self.group_columns(split)))
        self._set_encoder(tokenizer, next(iter(pairs.values())), query_prompt, document_prompt, max_length)
        self.corpus_ids = self.encode(self.corpus.texts, False, "corpus")

        datasets = {split: PairDataset(pairs[split], self.encode, split) for split in self.splits}
        if (train := datasets.get("train")) is not None:
            train.group_keys = self.group_keys(train.records)
            tokens = train.queries | train.documents
            self.check_tokens("train", tokens.keys(), tokens.values())
        self.start(datasets, functools.partial(collate_texts, pad_id=self.tokenizer.pad_token_id))
        if train is not None:
            self._mine_negatives(mined_negatives)
            self._check_has_negatives()

    def _set_encoder(
        self,
        tokenizer: Tokenizer,
        pairs: Sequence[Pair],
        query_prompt: str | None,
        document_prompt: str | None,
        max_length: int | None,
    ) -> None:
        """What the config leaves out is the base's. A tokenizer that is still untrained is trained on `pairs`."""
        config = self.model_config()
        settings = settings_of(config, getattr(config, "name_or_path", None))
        if query_prompt is not None:
            settings.query_prompt = query_prompt
        if document_prompt is not None:
            settings.document_prompt = document_prompt

        self.tokenizer = fit_tokenizer(
            tokenizer, lambda: (text for pair in pairs for text in (pair.query, pair.positive, *pair.negatives))
        )
        # For an export, where left padding would shift a text's positions. Only what is in init_kwargs is saved.
        self.tokenizer.padding_side = self.tokenizer.init_kwargs["padding_side"] = "right"
        max_length = max_length or settings.max_length or self.model_limit()
        prompts = self.tokenizer([settings.query_prompt, settings.document_prompt])["input_ids"]
        if max_length <= max(map(len, prompts)):
            raise ConfigError(f"data_loader.args.max_length: {max_length} leaves no room for text.")
        self.encode = TextEncoder(self.tokenizer, settings, max_length)

    def _pairs(self) -> list[Pair]:
        """Return the pairs that this loader gives, in the order of their file."""
        return [self.dataset.pairs[index] for index in np.sort(self.sampler)]

    def _documents(self, pairs: Sequence[Pair]) -> list[str]:
        """Return what these pairs are searched in: the corpus and their own documents, each text once."""
        own = (text for pair in pairs for text in (pair.positive, *pair.negatives))
        return list(dict.fromkeys(itertools.chain(self.corpus.texts, own)))

    # Negatives

    def _mine_negatives(self, count: int) -> None:
        """Give each training pair the `count` documents that BM25 ranks highest, of those that are not right for it."""
        if not count:
            return
        pairs, ids = self._pairs(), self.dataset.documents | self.corpus_ids
        index = BM25(self._documents(pairs))
        mined = 0
        for pair in pairs:
            taken = self.dataset.not_negative(pair) | {token_key(ids[text]) for text in pair.negatives}
            found = index.search(pair.query, 2 * (count + len(taken)))  # as some may be copies of those
            new = [text for text in found if text != pair.query and token_key(ids[text]) not in taken][:count]
            pair.negatives = [*pair.negatives, *new]
            self.dataset.documents |= {text: ids[text] for text in new}
            mined += len(new)
        self.dataset.measure()
        log.info(f"Mined {mined:,} negatives for {len(pairs):,} pairs, from {len(index.documents):,} documents.")

    def _check_has_negatives(self) -> None:
        pairs = self._pairs()
        if self.is_scored and len({pair.score for pair in pairs}) < 2:
            raise DataError("data_loader.args.score_column: all the training pairs have one score.")
        if self.batch_size == 1 and not any(pair.negatives for pair in pairs):
            raise ConfigError(
                "data_loader.args.batch_size: a row learns from the others in its batch, so 1 teaches nothing. "
                "To save memory, set trainer.micro_batch_size instead."
            )

    # Scoring

    def for_metrics(self, output: Nested, target: Nested, outputs_on: OutputsOn) -> tuple[Nested, Nested]:
        """Search for each row's query. Of the corpus, only the documents that no row has brought are encoded."""
        if self.is_scored:
            return output, target
        vectors = cast(Tensor, output)
        pairs = [self.dataset.pairs[index] for index in cast(dict[str, Tensor], target)["index"].tolist()]
        documents = self._documents(pairs)
        number_of = {text: number for number, text in enumerate(documents)}
        encoded = {
            number_of[text]: (row, column)
            for row, pair in enumerate(pairs)
            for column, text in enumerate([pair.positive, *pair.negatives], 1)
        }
        others = [number for number in range(len(documents)) if number not in encoded]

        def batches() -> Iterator[tuple[list[int], Tensor]]:
            numbers = list(encoded) if is_main() else []
            for start in range(0, len(numbers), _CHUNK):
                chunk = numbers[start : start + _CHUNK]
                rows, columns = zip(*map(encoded.__getitem__, chunk), strict=True)
                yield chunk, vectors[list(rows), list(columns)]
            corpus = SingleTexts([self.corpus_ids[documents[number]] for number in others])
            for batch, corpus_vectors in outputs_on(self.for_evaluation(corpus)):
                yield [others[index] for index in batch.indices], cast(Tensor, corpus_vectors)[:, 0]

        nearest = nearest_documents(vectors[:, 0], batches())
        return self._judged(pairs, [[documents[number] for number in numbers] for numbers in nearest])

    def _judged(self, pairs: Sequence[Pair], rankings: Sequence[Sequence[str]]) -> tuple[Tensor, dict[str, Tensor]]:
        queries = [pair.query for pair in pairs]
        return judged(queries, rankings, [self.dataset.relevant[query] for query in queries])

    def baselines(self, scorer: BaselineScorer) -> dict[str, dict[str, float]]:
        """Return the scores of the model before training and of BM25, on the same queries and documents."""
        scores = {}
        if (untrained := scorer.pretrained_model()) is not None:
            scores["untrained"] = scorer.of_model(untrained)
        if not self.is_scored:
            pairs = self._pairs()
            index = BM25(self._documents(pairs))
            hits, target = self._judged(pairs, [index.search(pair.query) for pair in pairs])
            metrics = cast(Sequence[WholeSetMetric], scorer.evaluator.metrics)
            scores["BM25"] = {metric_name(metric): float(metric(hits, target)) for metric in metrics}
        return scores

    # Hooks for checkpoints and the scripts: see BaseDataLoader.

    def describe(self) -> JsonObject:
        settings = self.encode.settings
        prompts = {"query_prompt": settings.query_prompt, "document_prompt": settings.document_prompt}
        return prompts | {"max_length": self.encode.max_length}

    def fingerprints(self) -> dict[str, dict[str, str]]:
        corpus = {"corpus": self.files.digests("corpus")} if self.corpus.texts else {}
        return corpus | super().fingerprints()

    def show_example(self) -> str:
        texts = self.dataset[self.sampler[0]].texts
        names = itertools.chain(["query", "positive"], itertools.repeat("negative"))
        return "\n".join(f"{name}: {self.tokenizer.decode(ids)}" for name, ids in zip(names, texts, strict=False))

    def input_columns(self) -> list[Column]:
        return [self.query_column if self.embed_as == "query" else "text"]

    def stream_inputs(self, path: str) -> Iterator[tuple[Record | str, JsonObject]]:
        """A file with `text` and no queries is a corpus, so its rows are embedded as documents."""
        columns = self.input_columns()
        if not self._has_columns(path, columns) and self._has_columns(path, ["text"]):
            columns = ["text"]
        for record in self.input_records(path, columns):
            yield record, self.other_columns_of(record)

    def _has_columns(self, path: str, columns: Sequence[Column]) -> bool:
        try:
            return next(self.input_records(path, columns), None) is not None
        except DataError:
            return False

    def for_inputs(self, inputs: Sequence[Record | str]) -> Self:
        (column,) = cast(list[str], self.input_columns())
        records = [
            Record({column: clean(item)}, "input", number) if isinstance(item, str) else item
            for number, item in enumerate(inputs, 1)
        ]
        (column,) = records[0]
        texts = [text_of(record, column) for record in records]
        ids = self.encode(texts, self._is_query(column), "input")
        return self.for_evaluation(SingleTexts([ids[text] for text in texts], records))

    def _is_query(self, column: str) -> bool:
        return self.embed_as == "query" and column == self.query_column

    def readable(self, output: Tensor, batch: MicroBatch) -> list[JsonObject]:
        """The prediction is the vector of the one text, or of a pair's query."""
        rows = []
        for index, vectors in zip(batch.indices, output, strict=True):
            row: JsonObject
            if len(vectors) == 1:
                (column,) = record = self.dataset.records[index]
                row = {"query" if self._is_query(column) else "text": text_of(record, column)}
            else:
                pair = self.dataset.pairs[index]
                cosine = F.cosine_similarity(vectors[0], vectors[1], dim=0).item()
                row = {"query": pair.query, "positive": pair.positive, "cosine": round(cosine, 6)}
            rows.append(row | {"prediction": vectors[0].double().numpy().round(8).tolist()})
        return rows

    def report(self, predictions: list[JsonObject]) -> list[Section]:
        columns = ["query", "positive", "cosine"]
        ordered = sorted(predictions, key=lambda row: row["cosine"])
        parts = {"The least alike pairs": ordered[:25], "The most alike pairs": ordered[::-1][:25]}
        return [Table(title, columns, [[row[key] for key in columns] for row in rows]) for title, rows in parts.items()]

    def usage(self, model: nn.Module) -> str:
        return _USAGE
