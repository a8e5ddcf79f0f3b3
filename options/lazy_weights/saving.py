"""torch.save for data that holds lazy tensors. It writes the same file, with one of them in memory at a time."""

from typing import IO

import torch
from torch import Tensor

from options.lazy_weights.tensor import LazyTensor, Source
from utils.tensors import map_tensors
from utils.types import Json


class _Archive:
    """Stands for torch's writer, and is given placeholders, whose memory is never touched, for the lazy tensors."""

    def __init__(self) -> None:
        self.placeholders: dict[Source, Tensor] = {}  # so that tied weights stay one tensor
        self.sources: dict[int, Source] = {}  # by the address of the placeholder

    def placeholder(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, LazyTensor):
            return tensor
        placeholder = self.placeholders.setdefault(tensor.source, _untouched(tensor))
        self.sources[placeholder.data_ptr()] = tensor.source
        return placeholder

    def write(self, contents: Json, file: IO[bytes]) -> None:
        with torch.serialization._open_zipfile_writer(file) as self.writer:
            torch.serialization._save(contents, self, torch.serialization.pickle, 2, False)

    def write_record(self, name: str, data: str | bytes | torch.UntypedStorage, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and (source := self.sources.get(data.data_ptr())):
            data = source.read().cpu().contiguous().untyped_storage()
        self.writer.write_record(name, data, size)


def _untouched(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype)


def save(contents: Json, file: IO[bytes]) -> None:
    archive = _Archive()
    with_placeholders = map_tensors(archive.placeholder, contents)
    if archive.sources:
        archive.write(with_placeholders, file)
    else:
        torch.save(contents, file)
