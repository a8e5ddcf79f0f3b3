"""Linear layers that multiply through model/onednn.py. Import this late, as importing transformers takes seconds."""

from torch import Tensor, nn
from transformers import pytorch_utils

from model.onednn import linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


def use_onednn(model: nn.Module) -> None:
    faster = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}
    for module in model.modules():
        module.__class__ = faster.get(type(module), type(module))
