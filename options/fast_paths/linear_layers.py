"""Linear layers that multiply through onednn.py. Import this late, as importing transformers takes seconds."""

from collections.abc import Iterable

from torch import Tensor, nn
from transformers import pytorch_utils

from options.fast_paths.onednn import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


def use_onednn(modules: Iterable[nn.Module]) -> None:
    faster = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}
    for module in modules:
        module.__class__ = faster.get(type(module), type(module))
