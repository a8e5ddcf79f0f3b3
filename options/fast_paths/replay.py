"""Validating with a whole-batch loss, which goes through the batches twice, in one pass of the model."""

from collections import deque

import torch
from torch import Tensor, nn

from base.step.whole_batch import VALIDATION_BYTES
from utils.tensors import tensors_in
from utils.types import Nested


class Replay(nn.Module):
    """Stands for a model in two passes over the same batches, and runs it only in the first, as memory allows."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.is_recording = True
        self.outputs: deque[tuple[Nested, list[Tensor]]] = deque()
        self.bytes = 0

    def forward(self, *args: object, **kwargs: object) -> Nested:
        if self.outputs and not self.is_recording:
            output, values = self.outputs.popleft()
            if all(map(torch.equal, tensors_in(output), values)):  # unless compute_loss has changed it in place
                return output
        output = self.model(*args, **kwargs)
        self.bytes += sum(tensor.nbytes for tensor in tensors_in(output))
        if self.is_recording and self.bytes < VALIDATION_BYTES:
            self.outputs.append((output, [tensor.clone() for tensor in tensors_in(output)]))
        return output
