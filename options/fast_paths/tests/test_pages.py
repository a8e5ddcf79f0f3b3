"""Releasing a tensor's pages, against the system's own count of them."""

import sys
from pathlib import Path

import pytest
import torch

from options.fast_paths import release_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def mapped_mib():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(status[name].split()[0]) for name in ("RssFile", "RssShmem")) / 1024


def test_pages_of_a_file_go_and_no_value_changes(tmp_path):
    torch.save(torch.ones(2, 2**22), tmp_path / "ones")
    clean, edited = torch.load(tmp_path / "ones", mmap=True)
    in_memory = torch.ones(2**20)
    edited.data[5000] = 2
    assert clean.sum() == 2**22
    before = mapped_mib()
    for tensor in (clean, edited, in_memory):
        release_pages(tensor)
    assert before - mapped_mib() > 15
    assert [tensor.sum() for tensor in (clean, edited, in_memory)] == [2**22, 2**22 + 1, 2**20]
