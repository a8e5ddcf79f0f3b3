from typing import Any

from torch import nn

from utils.tensors import call


class BaseModel(nn.Module):
    """Called as `model(data)` for a tensor and `model(**data)` for a dict. It returns its output, never the loss."""

    def describe(self) -> dict[str, Any]:
        """Constructor arguments, as JSON data, that rebuild this architecture from a checkpoint alone."""
        return {}

    def adapt_weights(self) -> None:
        """Called once --init has loaded another run's weights."""

    def predict(self, data: Any) -> Any:
        """What the loader's `readable` turns into predictions. Override it to decode or sample."""
        return call(self, data)

    def __str__(self) -> str:
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        return f"{super().__str__()}\nTrainable parameters: {trainable}"
