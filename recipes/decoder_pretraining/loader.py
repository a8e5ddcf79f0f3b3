"""A corpus of any size as packed documents, for predicting each next token."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt
from tokenizers.processors import TemplateProcessing
from torch import Tensor, nn

from base.batching import MicroBatch
from data_loader.readers import Record, data_file
from data_loader.text_loader import text_of
from options.tokens.cache import TokenRows, cached_keys
from options.tokens.corpus import CorpusLoader, strip_ids
from options.tokens.special import end_token_id
from recipes.decoder_pretraining.corpus import Openings, PackedCorpus, Window
from recipes.generation.decoding import OutputFormat
from recipes.generation.unpadded import ARCHITECTURES
from utils.config.paths import args_of
from utils.errors import ConfigError
from utils.log import log
from utils.options import load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer, set_input_names
from utils.tensors import IGNORE
from utils.text.long_texts import cut_text
from utils.text.records import clean
from utils.types import Json, JsonObject, Nested

MAX_LENGTH = 1024  # unless the config says otherwise, or the model reads fewer
NEW_TOKENS = 64

_Tensors = dict[str, Tensor]
_Texts = list[str | list[str] | None]  # what the model wrote for each row that has a prompt


class PretrainingLoader(CorpusLoader[PackedCorpus, _Texts]):
    """A batch has a row for each window of its blocks, which the model joins end to end.

    It is ({input_ids, attention_mask, targets, and any prompts}, {labels [windows, length], bytes [windows]}).
    """

    dataset: PackedCorpus | Openings
    decides = ("lengths", "start_token", "end_token")

    def __init__(
        self,
        tokenizer: Tokenizer,
        document: Literal["line", "paragraph", "file"] = "line",
        max_length: PositiveInt | None = None,
        pack: bool = True,
        max_new_tokens: PositiveInt | None = None,
        sample_prompts: Sequence[str] = ("", ""),
        **options: Json,
    ) -> None:
        super().__init__(**options)
        self.document = document
        self.cache_name = ["decoder_pretraining", document]
        self.sample_prompts = sample_prompts
        self._check_documents_are_known()

        self.prepare_tokenizer(tokenizer)
        opening, _ = self.frame
        self.separator = end_token_id(self.tokenizer)
        self.start_token = opening[-1] if opening else self.separator

        self.max_length = max_length or min(self.model_limit(), MAX_LENGTH)
        self.max_new_tokens = max_new_tokens or min(NEW_TOKENS, math.ceil(self.max_length / 2))
        self.max_prompt = self.max_length - self.max_new_tokens
        if self.max_prompt < 1:
            raise ConfigError(f"data_loader.args.max_length: {self.max_length} must be above max_new_tokens.")

        self.pack = pack and self._can_pack()
        if self.pack and not self.options.get("max_tokens"):  # there is no padding to save, so keep batches random
            self.options.setdefault("group_by_length", False)
        self.start(self.corpora(), self.collate)

    def _check_documents_are_known(self) -> None:
        """Trained text is known by its documents, so it would pass for new if its file were divided in another way."""
        if self.score_trained_rows:
            return
        scored = [split for split in self.splits if split != "train" or self.hold_out]
        for earlier in (self.history.checkpoint, self.history.init_checkpoint):
            before = args_of(earlier.get("config", {}), "data_loader").get("document", "line")
            trained = earlier.get("data_files", {}).get("train", {}).values()
            digests = (digest for split in scored for digest in self.files.digests(split).values())
            if before != self.document and any(digest in trained for digest in digests):
                raise ConfigError(
                    f"data_loader.args.document: the weights were trained on this file by {before}, so their text "
                    f"would be scored as unseen by {self.document}. Keep that setting, or score another file."
                )

    def _can_pack(self) -> bool:
        """Return whether the model can keep documents apart in one row. A recurrent one, for example, cannot."""
        config = self.model_config()
        if config is None or config.model_type in ARCHITECTURES:
            return True
        if "train" in self.splits:
            log.info("Documents are not packed for a %s model, so batch_size counts documents.", config.model_type)
        return False

    def _fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """A new one is made a decoder's: its end token begins a text too, and nothing is added after one."""
        fitted = super()._fit_tokenizer(tokenizer)
        if isinstance(tokenizer, UntrainedTokenizer):
            end = fitted.bos_token = fitted.eos_token = fitted.sep_token
            fitted.backend_tokenizer.post_processor = TemplateProcessing(
                single=f"{end} $A", pair=f"{end} $A {end} $B:1", special_tokens=[(end, fitted.sep_token_id)]
            )
            set_input_names(fitted, ["input_ids", "attention_mask"])
        return fitted

    # Reading the corpus

    def read_documents(self, split: str, columns: list[str]) -> Iterator[Record]:
        if self.document == "line":
            return super().read_documents(split, columns)
        for path in self.files.paths(split):
            if data_file(path, columns, **self.files.options).format != "text":
                raise ConfigError(f'data_loader.args.document must be "line", as {path} has rows and not plain text.')
        return _joined(self.files.read(split, columns, verbatim=columns[:1]), columns[0], self.document == "file")

    def _token_ids(self, split: str) -> Iterator[list[int]]:
        """Without any start or end token that the text already has, so that there is only one between documents."""
        return (strip_ids(ids, {self.start_token, self.separator}) for ids in super()._token_ids(split))

    def _corpus_of(self, rows: TokenRows) -> PackedCorpus:
        return PackedCorpus(rows, self.frame, self.start_token, self.max_length, self.pack, self.max_prompt)

    def _corpus(self, split: str) -> PackedCorpus:
        corpus = super()._corpus(split)
        corpus.document_bytes = cached_keys([corpus.rows.folder.name, "bytes"], lambda: self._bytes(corpus.rows, split))
        return corpus

    def _bytes(self, rows: TokenRows, split: str) -> Iterator[int]:
        """Yield each document's size in UTF-8. Its end token counts as one byte, the line break."""
        for ids, (record, column) in zip(rows, self._documents_in(rows, split), strict=True):
            text = self.tokenizer.decode(ids[:-1]) if column == "input_ids" else text_of(record, column)
            yield len(text.encode()) + 1

    def _without(self, corpus: PackedCorpus, dropped: np.ndarray) -> Self:
        loader = super()._without(corpus, dropped)
        if dropped.any() and isinstance(loader.dataset, PackedCorpus):
            loader.dataset.document_bytes = corpus.document_bytes[~dropped]
        return loader

    # Batches

    def collate(self, blocks: list[list[Window]]) -> tuple[_Tensors, _Tensors]:
        windows = list(itertools.chain(*blocks))
        inputs = self.pad([window.ids[:-1] for window in windows], self.tokenizer.pad_token_id, self.max_length)
        labels = self.pad([window.ids[1:] for window in windows], IGNORE, self.max_length)
        data = {"input_ids": inputs, "attention_mask": (labels != IGNORE).long(), "targets": labels}
        prompt_lengths = [window.prompt_length for window in windows]
        if any(prompt_lengths):
            data |= {"prompt_ids": inputs, "prompt_lengths": torch.tensor(prompt_lengths)}
        text_bytes = torch.tensor([window.text_bytes for window in windows], dtype=torch.float32)
        return data, {"labels": labels, "bytes": text_bytes}

    def by_example(self, output: Nested, batch: MicroBatch) -> Sequence[tuple[Nested, Nested]]:
        """Return each block's (output, target), for the intervals of options/statistics."""
        split_by_rows = load_option("statistics").split_by_rows
        tokens = self.dataset.lengths[batch.indices].tolist()
        windows = [len(self.dataset[index]) for index in batch.indices]
        return list(zip(split_by_rows(output, tokens), split_by_rows(batch.target, windows), strict=True))

    def describe(self) -> JsonObject:
        return {
            "max_length": self.max_length,
            "lengths": [self.max_prompt, self.max_new_tokens],
            "start_token": self.start_token,
            "end_token": self.separator,
        }

    def show_example(self) -> str:
        return "The first block:\n" + "".join(self.tokenizer.decode(window.ids[1:]) for window in self.dataset[0])

    # Predicting

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        """Each is the beginning of a document. Of a long one, the model reads the end."""
        dataset = Openings()
        dataset.texts = [clean(text) for text in inputs]
        for text in dataset.texts:
            short_text = cut_text(self.tokenizer, text, self.max_prompt, "left")
            ids = self.tokenizer.encode(short_text, add_special_tokens=False, verbose=False)
            prompt = [self.start_token, *ids][-self.max_prompt :]
            dataset.append([Window(np.array([*prompt, self.separator]), prompt_length=len(prompt))])
        dataset.lengths = np.array([window.prompt_length for (window,) in dataset])
        return self.for_evaluation(dataset)

    def readable(self, output: _Texts, batch: MicroBatch) -> list[JsonObject | None]:
        written = iter(output)
        rows: list[JsonObject | None] = []
        for index in batch.indices:
            rows.append(None)
            for window, texts in zip(self.dataset[index], written, strict=False):
                if texts is not None:
                    rows[-1] = self._shown(index, window) | _predictions(texts)
        return rows

    def _shown(self, index: int, window: Window) -> JsonObject:
        """Return the text that was continued, and for one of the corpus, how it really goes on."""
        if isinstance(self.dataset, Openings):
            return {"text": self.dataset.texts[index]}
        prompt, rest = np.split(window.ids, [window.prompt_length])
        label = OutputFormat(keeps_whitespace=True).text(self.tokenizer, rest[: self.max_new_tokens].tolist(), [])
        return {"text": self.tokenizer.decode(prompt, skip_special_tokens=True), "label": label}

    def usage(self, model: nn.Module) -> str:
        return f'''
import unicodedata

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)


def decode(ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def predict(text):
    """Return what follows `text`, the beginning of a document."""
    ids = tokenizer.encode(unicodedata.normalize("NFC", text.strip()), add_special_tokens=False)
    prompt = torch.tensor([[{self.start_token}, *ids][-{self.max_prompt}:]])  # the token that begins a document
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt))
    before = tokenizer.encode("a", add_special_tokens=False)  # or some tokenizers would drop a first space
    return decode(before + output[0, prompt.shape[1] :].tolist()).removeprefix(decode(before))
'''


def _predictions(texts: str | list[str]) -> JsonObject:
    return {"prediction": texts} if isinstance(texts, str) else {"prediction": texts[0], "predictions": texts}


def _joined(lines: Iterator[Record], column: str, whole_file: bool) -> Iterator[Record]:
    """Yield a record for each file, or for each paragraph. Blank lines are not read, but leave a gap in the numbers."""

    def place(numbered: tuple[int, Record]) -> tuple[object, int]:
        number, line = numbered
        return line.path, 0 if whole_file else line.line - number  # which is the same for consecutive lines

    for _, group in itertools.groupby(enumerate(lines), place):
        records = (record for _, record in group)
        first = previous = next(records)
        parts = [text_of(first, column).rstrip()]
        for record in records:
            parts.append("\n" * (record.line - previous.line) + text_of(record, column).rstrip())
            previous = record
        yield first.with_values(first | {column: clean("".join(parts))})
