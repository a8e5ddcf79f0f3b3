"""Scoring chosen positions only: projection.py and options/tokens/scores.py."""

import pytest
import torch
import torch.nn.functional as F

from options.fast_paths.passes import FastPasses
from options.fast_paths.projection import allow_narrowing
from options.fast_paths.tests.test_speed import stock
from options.tokens.scores import TokenCrossEntropy
from utils.tensors import IGNORE, on_host, to_device


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_loss_is_torch_s(dtype):
    torch.manual_seed(0)
    logits, labels = (5 * torch.randn(6, 11)).to(dtype).requires_grad_(), torch.randint(11, (2, 4))
    labels[0, 1] = labels[1, 3] = IGNORE
    ours = TokenCrossEntropy()(logits, labels)["tokens"]
    theirs = F.cross_entropy(logits.float(), labels[labels != IGNORE], reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(0.3 * loss, logits)) for loss in (ours, theirs)))
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(TokenCrossEntropy()(logits, labels)["tokens"], logits, create_graph=True)


def test_choosing_positions_reads_nothing_back_from_the_device():
    """A tensor on the meta device has no values, so whatever would wait for a GPU fails there."""
    model, labels = stock("bert").to("meta"), torch.tensor([[IGNORE, 3, IGNORE], [4, IGNORE, 5]])
    allow_narrowing(model.base_model)
    ids, positions, labels = to_device((labels.abs() % 50, labels != IGNORE, labels), torch.device("meta"))
    logits = FastPasses().output_at(model, positions, input_ids=ids).logits
    TokenCrossEntropy()(logits, labels)["tokens"].backward()
    assert logits.shape == (3, 50)
    with pytest.raises((NotImplementedError, RuntimeError)):
        ids[positions]


def test_the_host_s_copy_is_not_used_once_the_moved_one_has_changed():
    mask = torch.ones(3)
    moved = to_device(mask, torch.device("meta"))
    assert on_host(moved) is mask
    moved[0] = 0
    assert on_host(moved) is moved
