"""Opening a large checkpoint without reading it. Predicting never needs the optimizer, nor FSDP the others' shards."""

import copy
import os
import zipfile
from pathlib import Path

import torch

from utils.run.contents import OddContents, check_size
from utils.tensors import tensors_in
from utils.types import Json

MAPPED_FROM = 2**25  # bytes
_LEFT_IN_THE_FILE = ("state_dict", "optimizer")  # whose loading copies them


def load_mapped(path: Path, archive: zipfile.ZipFile) -> Json:
    """Return its contents. Those two parts map the file, unless it is small or packed, or Windows would lock it."""
    size = path.stat().st_size
    is_mapped = size > MAPPED_FROM and os.name != "nt" and not any(each.compress_type for each in archive.infolist())
    contents = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    if not is_mapped or not isinstance(contents, dict):
        return contents

    check_size(contents, size)
    storages = {tensor.untyped_storage() for tensor in tensors_in(contents) if tensor.layout == torch.strided}
    if sum(storage.nbytes() for storage in storages) > size:  # so they overlap
        raise OddContents("it unpacks to far more than its size")
    return {key: value if key in _LEFT_IN_THE_FILE else copy.deepcopy(value) for key, value in contents.items()}
