"""Undoing what a forward pass did to batch norm's running statistics."""

from torch import nn


class BufferBackup:
    """A copy of the buffers that a model's state_dict holds."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        saved = model.state_dict().keys()
        self.names = [name for name, _ in model.named_buffers() if name in saved]
        self.save()

    def save(self) -> None:
        self.copies = [self.model.get_buffer(name).clone() for name in self.names]

    def restore(self) -> None:
        for name, copy in zip(self.names, self.copies, strict=True):
            self.model.get_buffer(name).detach().copy_(copy)
