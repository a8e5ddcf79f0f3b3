"""Token ids on disk, for data far larger than memory. Built once, in a stream, and then memory-mapped."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_loader.tokenizers import Texts, fit_tokenizer
from utils.files import build_once, cache_folder
from utils.log import log, show_bars
from utils.pretrained import Tokenizer, UntrainedTokenizer, load_tokenizer, tokenizer_to_data, unknown_token_id

VERSION = 1  # raise it when the same key would give other content
_BATCH = 2**17  # characters tokenized at a time; the tokenizer needs about a hundred bytes for each


def _folder(kind: str, key: Any) -> Path:
    return cache_folder(kind) / hashlib.sha256(json.dumps([VERSION, key], sort_keys=True).encode()).hexdigest()[:24]


class TokenRows:
    """Rows of ids of any length, end to end in `tokens`. Row i is tokens[offsets[i]:offsets[i + 1]]."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = json.loads((folder / "info.json").read_bytes())
        self.offsets: np.ndarray = np.memmap(folder / "offsets.bin", np.int64, "r")
        dtype = self.info["dtype"]
        self.tokens: np.ndarray = (
            np.memmap(folder / "tokens.bin", dtype, "r") if self.offsets[-1] else np.zeros(0, dtype)
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenRows, (self.folder,)  # a spawned worker maps the files, rather than being sent their content

    def lengths(self) -> np.ndarray:
        return np.subtract(self.offsets[1:], self.offsets[:-1], out=np.empty(len(self), np.int32), casting="unsafe")


def cached_rows(
    key: Any, tokenizer: Tokenizer, rows: Callable[[], Iterable[Sequence[int]]], title: str, notes: Any = None
) -> TokenRows:
    """`key` is JSON data holding everything, the tokenizer aside, that `rows` depends on.

    `notes` is JSON data that `rows` fills in as it goes. It comes back as `info["notes"]`.
    """
    dtype = "uint16" if len(tokenizer) <= 2**16 else "uint32"

    def build(folder: Path) -> None:
        log.info("Tokenizing %s, once.", title)
        total = unknown = 0
        bar = tqdm(desc=title, unit="token", unit_scale=True, leave=False, disable=not show_bars())
        with bar, (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
            offsets.write(np.int64(0).tobytes())
            unknown_id = unknown_token_id(tokenizer)
            for row in rows():
                tokens.write(np.asarray(row, dtype).tobytes())
                offsets.write(np.int64(total := total + len(row)).tobytes())
                unknown += row.count(unknown_id)
                bar.update(len(row))
        (folder / "info.json").write_text(json.dumps({"dtype": dtype, "unknown": unknown, "notes": notes}))

    files = tokenizer_to_data(tokenizer) or {}
    files.pop("tokenizer_config.json", None)  # it records where the tokenizer was loaded from
    folder = _folder("tokens", [key, files])
    reused = folder.exists()
    found = TokenRows(build_once(folder, build))
    log.info(
        f"{title}: {len(found):,} entries, {len(found.tokens):,} tokens, {'from' if reused else 'now in'} {folder}"
    )
    return found


def cached_tokenizer(key: Any, tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """`fit_tokenizer`, done once for each `key` and by one process."""
    if not isinstance(tokenizer, UntrainedTokenizer):
        return tokenizer
    folder = _folder("tokenizers", [key, tokenizer.kind, tokenizer.args])
    build_once(folder, lambda partial: fit_tokenizer(tokenizer, texts).save_pretrained(partial))
    return load_tokenizer(str(folder), "tokenizer")


def count_shared(rows: TokenRows, others: TokenRows) -> int:
    """How many of `rows` also occur among `others`, which may be far more."""

    def build(folder: Path) -> None:
        mine = np.fromiter((hash(row.tobytes()) for row in rows), np.int64, len(rows))
        ordered, found = np.unique(mine), set()
        for start in range(0, len(others), 2**14):
            chunk = [hash(others[index].tobytes()) for index in range(start, min(start + 2**14, len(others)))]
            at = np.searchsorted(ordered, chunk).clip(max=len(ordered) - 1)
            found.update(at[ordered[at] == chunk].tolist())
        (folder / "count").write_text(str(np.isin(mine, ordered[sorted(found)]).sum()))

    return int((build_once(_folder("shared", [rows.folder.name, others.folder.name]), build) / "count").read_text())


def tokenize_stream(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Each text's ids, with no special tokens added, in memory that does not grow with their number."""

    def encode(batch: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        return tokenizer(batch, **options, verbose=False)["input_ids"] if batch else []

    batch: list[str] = []
    size = 0
    for text in texts:
        if size + len(text) > _BATCH:
            yield from encode(batch)
            batch, size = [], 0
        if len(text) > _BATCH:
            yield [token for piece in _pieces(text) for token in encode([piece])[0]]
        else:
            batch.append(text)
            size += len(text) + 8
    yield from encode(batch)


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space, where tokenizers cut too."""
    start = 0
    while start < len(text):
        space = text.rfind(" ", start + 1, start + _BATCH) if len(text) - start > _BATCH else -1
        end = space if space > 0 else start + _BATCH
        yield text[start:end]
        start = end
