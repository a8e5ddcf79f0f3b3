"""Token ids on disk, for data far larger than memory. Built once, in a stream, and then memory-mapped."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from utils.errors import DataError
from utils.files import build_once, cache_folder, sha256_of, writing
from utils.log import log, progress_bar
from utils.pretrained import Tokenizer, UntrainedTokenizer, load_tokenizer
from utils.stored_tokenizer import tokenizer_to_data
from utils.text.long_texts import BATCH, pieces
from utils.text.tokenizers import Texts, fit_tokenizer
from utils.types import Json, JsonObject

VERSION = 2  # raise it when the same key would give other content
_BATCH = BATCH  # characters tokenized at a time
_TEXT_OVERHEAD = 8  # what each text adds to a batch beyond its characters, so that tiny texts fill one too
_CHECKSUM = "checksum"  # a file in each entry, with the digest of the others


def _folder(kind: str, key: Json) -> Path:
    """Where the cache keeps what was built for `key`."""
    text = json.dumps([VERSION, key], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return cache_folder(kind) / digest[:24]


def _built(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return an entry of the cache. `build` fills it if it is missing, or if any of its files is not as written."""

    def build_with_checksum(partial: Path) -> None:
        build(partial)
        (partial / _CHECKSUM).write_bytes(_checksum(partial))

    if _is_damaged(folder):
        with writing(folder), contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # a file system may have no locks
                stack.enter_context(FileLock(folder.with_name(f".{folder.name}.lock"), fallback_to_soft=False))
            if _is_damaged(folder):  # unless another process has dealt with it meanwhile
                log.info("%s is damaged, so it is built again.", folder)
                shutil.rmtree(folder)
    return build_once(folder, build_with_checksum)


def _checksum(folder: Path) -> bytes:
    files = sorted(path for path in folder.glob("[!.]*") if path.name != _CHECKSUM)
    return json.dumps({path.name: sha256_of(path) for path in files}).encode()


def _is_damaged(folder: Path) -> bool:
    try:
        return folder.exists() and (folder / _CHECKSUM).read_bytes() != _checksum(folder)
    except (FileNotFoundError, DataError):
        return folder.exists()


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

    def without(self, dropped: np.ndarray) -> "TokenRows":
        """Return the other rows, end to end in an entry of their own. `dropped` is bool [rows]."""

        def build(partial: Path) -> None:
            rows = (row for row, is_dropped in zip(self, dropped, strict=True) if not is_dropped)
            _write_rows(partial, rows, self.info["dtype"], "copying")
            shutil.copyfile(self.folder / "info.json", partial / "info.json")

        key = [self.folder.name, hashlib.sha256(dropped.tobytes()).hexdigest()]
        return TokenRows(_built(_folder("tokens", key), build))


def cached_rows(
    key: Json, tokenizer: Tokenizer, rows: Callable[[], Iterable[Sequence[int]]], title: str, notes: Json = None
) -> TokenRows:
    """`key` is JSON data holding everything, the tokenizer aside, that `rows` depends on.

    `notes` is JSON data that `rows` fills in as it goes. It comes back as `info["notes"]`.
    """

    def build(partial: Path) -> None:
        log.info("Tokenizing %s, once.", title)
        dtype = "uint16" if len(tokenizer) <= 2**16 else "uint32"
        _write_rows(partial, rows(), dtype, title)
        (partial / "info.json").write_text(json.dumps({"dtype": dtype, "notes": notes}))

    tokenizer_files = tokenizer_to_data(tokenizer) or {}
    tokenizer_files.pop("tokenizer_config.json", None)  # it records where the tokenizer was loaded from
    folder = _folder("tokens", [key, tokenizer_files])
    cached = TokenRows(_built(folder, build))
    log.info(f"{title}: {len(cached):,} entries, {len(cached.tokens):,} tokens, in {folder}")
    return cached


def _write_rows(folder: Path, rows: Iterable[Sequence[int] | np.ndarray], dtype: str, title: str) -> None:
    """Write the arrays that TokenRows maps, a row at a time."""
    offset = 0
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
            bar.update(len(row))


def cached_tokenizer(key: Json, tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """`fit_tokenizer`, done once for each `key` and by one process."""
    if not isinstance(tokenizer, UntrainedTokenizer):
        return tokenizer

    def build(partial: Path) -> None:
        fit_tokenizer(tokenizer, texts).save_pretrained(partial)

    folder = _folder("tokenizers", [key, tokenizer.kind, tokenizer.args])
    return load_tokenizer(str(_built(folder, build)), "tokenizer")


def cached_keys(key: Json, keys: Callable[[], Iterable[int]]) -> np.ndarray:
    """At least one 64-bit hash, memory-mapped. `key` is JSON data holding everything that they depend on."""

    def build(partial: Path) -> None:
        with (partial / "keys.bin").open("wb") as file:
            for value in keys():
                file.write(value.to_bytes(8, "little", signed=True))

    folder = _built(_folder("keys", key), build)
    return np.memmap(folder / "keys.bin", "<i8", mode="r")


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
