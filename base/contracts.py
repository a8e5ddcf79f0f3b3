"""What the trainer asks of the parts that you write. None of them needs to inherit from these.

A batch is a pair, (data, target), each a tensor or a dict of them.
A model is called as `model(data)`, or `model(**data)` for a dict. It returns its logits, or a dict with them under
"logits" beside whatever else a loss needs. It never returns the loss. BaseModel lists its optional methods.
A loader subclasses BaseDataLoader, which lists its own.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, SupportsFloat, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from torch import Tensor, nn

from utils.types import Checkpoint, Nested, State

# A step's loss is the sum of these terms. Each is a mean, and is logged as <name>_loss where there are several.
Losses: TypeAlias = dict[str, Tensor]

Output = TypeVar("Output", contravariant=True)
Target = TypeVar("Target", contravariant=True)


@runtime_checkable
class Stateful(Protocol):
    """Anything in `trainer.stateful`, such as a module, an optimizer or a class of your own."""

    def state_dict(self) -> Mapping[str, object]:
        """Tensors, NumPy arrays, numbers, text, and lists and dicts of them."""

    def load_state_dict(self, state: State, /) -> object:
        """Its tensors arrive on the CPU."""


class Dataset(Protocol):
    """Randomness in an example must come from the global generators of torch, NumPy or Python.

    It may also have these NumPy arrays, with one entry per example:
    - `lengths`, in tokens, for grouping and token budgets;
    - `sampling_weights`, for sampling with replacement;
    - `strata`, class numbers, for a stratified validation_split;
    - `text_keys` and `group_keys`, made by `text_key` in base/seen_rows.py. Rows that share either stay on one side
      of that split, and a resumed run finds its held-out rows by their `text_keys` wherever they have moved.
    - `row_keys` [examples, 2], made by that function in base/seen_rows.py. An example that shares one with a row that
      the weights have seen is not scored. Without it, `text_keys` serve.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class MeanLoss(Protocol[Output, Target]):
    """The usual loss: a function or a module that returns the mean over rows.

    If it compares rows with each other, give it the attribute `whole_batch = True`. It is then called once a step,
    on the outputs of the whole batch from every process. If it is a module, its parameters are trained and saved.
    """

    def __call__(self, output: Output, target: Target, /) -> Tensor: ...


@runtime_checkable
class CountedLoss(Protocol[Output, Target]):
    """A loss that is a mean over something else, such as tokens or weights."""

    def count(self, target: Target, /) -> Mapping[str, SupportsFloat]:
        """For each term, how much of that there is in this target."""

    def __call__(self, output: Output, target: Target, /) -> Mapping[str, Tensor]:
        """For each term, its sum. The trainer divides it by the count of the whole step."""


class WholeSetMetric(Protocol[Output, Target]):
    """The usual metric. It is called once, on the CPU, on the whole evaluation set.

    With the attribute `method = "name"`, a metric of either kind gets `model.name(data)` as its output.
    """

    def __call__(self, output: Output, target: Target, /) -> SupportsFloat: ...


@runtime_checkable
class StreamingMetric(Protocol[Output, Target]):
    """A metric for outputs that are too large to keep."""

    def statistics(self, output: Output, target: Target, /) -> Sequence[SupportsFloat]:
        """A few numbers for one batch, which are summed over the batches."""

    def score(self, totals: np.ndarray, /) -> SupportsFloat: ...


class TrainedPart(Protocol):
    """What options/lora leaves on a model of which only a part is trained."""

    def leave_out_base(self, checkpoint: Checkpoint) -> None:
        """Take the pretrained tensors out of a checkpoint that is about to be saved, and name their source in it."""

    def merge(self, layer: nn.Module | None = None) -> None:
        """Make the model, or only that layer, a plain one again, with what was learnt in its own weights."""


Loss: TypeAlias = MeanLoss | CountedLoss
Metric: TypeAlias = WholeSetMetric | StreamingMetric
Batch: TypeAlias = tuple[Nested, Nested]


def metric_name(metric: Metric) -> str:
    """What it is logged under: the config's name for it, or else its own."""
    return getattr(metric, "__name__", type(metric).__name__)
