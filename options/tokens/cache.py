"""Token ids on disk, for data far larger than memory. Built once, in a stream, and then memory-mapped."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from utils.files import build_once, cache_folder
from utils.log import log, progress_bar
from utils.pretrained import Tokenizer, UntrainedTokenizer, load_tokenizer, unknown_token_id
from utils.stored_tokenizer import tokenizer_to_data
from utils.text.long_texts import BATCH, pieces
from utils.text.tokenizers import Texts, fit_tokenizer
from utils.types import Json, JsonObject

VERSION = 1  # raise it when the same key would give other content
_BATCH = BATCH  # characters tokenized at a time
_TEXT_OVERHEAD = 8  # what each text adds to a batch beyond its characters, so that tiny texts fill one too
_HASH_CHUNK = 2**14  # rows hashed at a time in the search for shared ones


def _folder(kind: str, key: Json) -> Path:
    """Where the cache keeps what was built for `key`."""
    text = json.dumps([VERSION, key], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return cache_folder(kind) / digest[:24]


class TokenRows:
    """Rows of ids of any length, end to end in `tokens`. Row i is tokens[offsets[i]:offsets[i + 1]]."""

    tokens: np.ndarray
    offsets: np.ndarray

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info: JsonObject = json.loads((folder / "info.json").read_bytes())
        self.offsets = np.memmap(folder / "offsets.bin", np.int64, mode="r")
        dtype = self.info["dtype"]
        if self.offsets[-1]:
            self.tokens = np.memmap(folder / "tokens.bin", dtype, mode="r")
        else:  # an empty file cannot be mapped
            self.tokens = np.zeros(0, dtype)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        for index in range(len(self)):
            yield self[index]

    def __reduce__(self) -> tuple[type["TokenRows"], tuple[Path]]:
        """Pickle only the folder, so that a spawned worker maps the files rather than being sent their content."""
        return TokenRows, (self.folder,)

    def lengths(self) -> np.ndarray:
        # Straight into int32: np.diff would first make an int64 array of twice the size.
        lengths = np.empty(len(self), np.int32)
        np.subtract(self.offsets[1:], self.offsets[:-1], out=lengths, casting="unsafe")
        return lengths


def cached_rows(
    key: Json, tokenizer: Tokenizer, rows: Callable[[], Iterable[Sequence[int]]], title: str, notes: Json = None
) -> TokenRows:
    """`key` is JSON data holding everything, the tokenizer aside, that `rows` depends on.

    `notes` is JSON data that `rows` fills in as it goes. It comes back as `info["notes"]`.
    """

    def build(partial: Path) -> None:
        log.info("Tokenizing %s, once.", title)
        dtype = "uint16" if len(tokenizer) <= 2**16 else "uint32"
        unknown = _write_rows(partial, rows(), dtype, unknown_token_id(tokenizer), title)
        info = {"dtype": dtype, "unknown": unknown, "notes": notes}
        (partial / "info.json").write_text(json.dumps(info))

    tokenizer_files = tokenizer_to_data(tokenizer) or {}
    tokenizer_files.pop("tokenizer_config.json", None)  # it records where the tokenizer was loaded from
    folder = _folder("tokens", [key, tokenizer_files])
    where = "from" if folder.exists() else "now in"
    cached = TokenRows(build_once(folder, build))
    log.info(f"{title}: {len(cached):,} entries, {len(cached.tokens):,} tokens, {where} {folder}")
    return cached


def _write_rows(folder: Path, rows: Iterable[Sequence[int]], dtype: str, unknown_id: int, title: str) -> int:
    """Write the arrays that TokenRows maps, a row at a time. Returns the number of unknown tokens."""
    offset = 0
    unknown = 0
    with (
        progress_bar(title, None, "token", unit_scale=True) as bar,
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "offsets.bin").open("wb") as offsets,
    ):
        offsets.write(np.int64(offset).tobytes())
        for row in rows:
            offset += len(row)
            tokens.write(np.asarray(row, dtype).tobytes())
            offsets.write(np.int64(offset).tobytes())
            unknown += row.count(unknown_id)
            bar.update(len(row))
    return unknown


def cached_tokenizer(key: Json, tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """`fit_tokenizer`, done once for each `key` and by one process."""
    if not isinstance(tokenizer, UntrainedTokenizer):
        return tokenizer

    def build(partial: Path) -> None:
        fit_tokenizer(tokenizer, texts).save_pretrained(partial)

    folder = _folder("tokenizers", [key, tokenizer.kind, tokenizer.args])
    build_once(folder, build)
    return load_tokenizer(str(folder), "tokenizer")


def cached_keys(key: Json, keys: Callable[[], Iterable[int]]) -> np.ndarray:
    """At least one 64-bit hash, memory-mapped. `key` is JSON data holding everything that they depend on."""

    def build(partial: Path) -> None:
        with (partial / "keys.bin").open("wb") as file:
            for value in keys():
                file.write(value.to_bytes(8, "little", signed=True))

    folder = build_once(_folder("keys", key), build)
    return np.memmap(folder / "keys.bin", "<i8", mode="r")


def count_shared(rows: TokenRows, others: TokenRows) -> int:
    """How many of `rows` also occur among `others`, which may be far more. The answer is cached too."""

    def build(partial: Path) -> None:
        count = _count_shared(rows, others)
        (partial / "count").write_text(str(count))

    folder = _folder("shared", [rows.folder.name, others.folder.name])
    count_file = build_once(folder, build) / "count"
    return int(count_file.read_text())


def _count_shared(rows: TokenRows, others: TokenRows) -> int:
    """Compares hashes, and goes through `others` in chunks so that memory does not grow with them."""
    hashes = _row_hashes(rows, 0, len(rows))
    distinct, repeats = np.unique(hashes, return_counts=True)
    shared = np.zeros(len(distinct), dtype=bool)
    for start in range(0, len(others), _HASH_CHUNK):
        stop = min(start + _HASH_CHUNK, len(others))
        chunk = _row_hashes(others, start, stop)
        # A binary search gives the only place where each could match.
        places = np.searchsorted(distinct, chunk).clip(max=len(distinct) - 1)
        matches = distinct[places] == chunk
        shared[places[matches]] = True
    return int(repeats[shared].sum())


def _row_hashes(rows: TokenRows, start: int, stop: int) -> np.ndarray:
    hashes = (hash(rows[index].tobytes()) for index in range(start, stop))
    return np.fromiter(hashes, np.int64, count=stop - start)


def tokenize_stream(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    """Each text's ids, with no special tokens added, in memory that does not grow with their number."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if size + len(text) > _BATCH:
            yield from _encode_batch(tokenizer, batch)
            batch = []
            size = 0
        if len(text) > _BATCH:
            yield encode_in_pieces(tokenizer, text, _BATCH)
        else:
            batch.append(text)
            size += len(text) + _TEXT_OVERHEAD
    yield from _encode_batch(tokenizer, batch)


def _encode_batch(tokenizer: Tokenizer, batch: list[str]) -> list[list[int]]:
    if not batch:
        return []
    encoded = tokenizer(
        batch,
        add_special_tokens=False,
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
    )
    return encoded["input_ids"]


def encode_in_pieces(tokenizer: Tokenizer, text: str, size: int = BATCH) -> list[int]:
    """All the ids of a text of any length, with no special tokens added."""
    ids: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, or a token would take 40 bytes rather than 8
    for piece in pieces(text, size):
        ids += [
            shared.setdefault(token_id, token_id)
            for token_id in tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        ]
    return ids
