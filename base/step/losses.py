"""From the config's loss to a gradient that does not depend on how the batch is cut.

A loss is a dict of terms, each a mean. Each micro-batch's mean is weighted by its share of what that term is a mean
over, which is counted for the whole step before the first backward pass.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from base import BaseDataLoader
from base.batching import MicroBatch, Unlabelled
from base.contracts import CountedLoss, Loss, Losses, Stateful
from base.step import whole_batch
from base.step.parameters import TrainedParameters
from base.step.rollback import BufferBackup
from base.step.whole_batch import GradCache, LossCall
from utils.config.optimizer import module_of
from utils.errors import ConfigError, format_names
from utils.hardware.processes import all_gather, all_reduce_max, all_reduce_sum, rank, world_size
from utils.log import log, warn_once
from utils.run.state import RunState, StepLoss
from utils.seeding import derive_seed, preserve_generators, seed_everything
from utils.tensors import add_by_name, count_rows, map_tensors, on_host
from utils.types import Nested, State

Forward = Callable[[MicroBatch], object]  # runs the model and the loss on a micro-batch

CHECK_BYTES = 2**26  # of outputs that a process keeps, to check whether the loss is a mean over rows
_DECLARE = "Give it the attribute whole_batch: False if it is a mean over rows, and True if it compares them."
_ROWS = ""  # the count of any term that the loss does not count itself


def loss_counts(loss: Loss, target: Nested) -> dict[str, float]:
    """What each term of the loss is a mean over: rows, unless the loss has a `count` method."""
    if not isinstance(loss, CountedLoss):
        return {"loss": float(count_rows(target))}
    return {name: float(count) for name, count in loss.count(target).items()}


def mean_losses(loss: Loss, output: Nested, target: Nested) -> Losses:
    value = loss(output, target)
    if isinstance(value, Mapping) != isinstance(loss, CountedLoss):
        raise ConfigError("loss: return either one mean, or a dict of sums together with a count(target) method.")
    if not isinstance(value, Mapping):
        return {"loss": _as_scalar(value, "loss")}

    counts = loss_counts(loss, map_tensors(on_host, target))
    if uncounted := value.keys() - counts.keys():
        raise ConfigError(f"loss: it returns a sum for {format_names(uncounted)}, but its count method gives no count.")
    means = {}
    for name, total in value.items():
        total = _as_scalar(torch.as_tensor(total), f"loss: {name}")
        if total.device.type == "cpu":  # so that dividing by the count and multiplying again changes no bit
            total = total.double()
        means[name] = total / (counts[name] or 1)
    return means


def _as_scalar(value: object, subject: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ConfigError(f"{subject}: it must return a tensor, not a {type(value).__name__}. Is it a metric?")
    if value.numel() != 1:
        raise ConfigError(f"{subject}: expected one number, the mean over rows, but got shape {list(value.shape)}.")
    if value.dtype != torch.float64:
        value = value.float()
    return value.reshape(())


class LossFunction:
    """The config's loss, returning a mean for each of its terms. Its state is what a checkpoint keeps of the loss."""

    def __init__(self, criterion: Loss) -> None:
        self.criterion = criterion
        self.device = torch.device("cpu")  # on which a step's loss is added up
        self.module = module_of(criterion)
        self._stateful = criterion if isinstance(criterion, Stateful) else self.module
        # None, until a check has shown whether the loss is a mean over rows.
        self.detected: bool | None = None
        self.declared: bool | None = getattr(criterion, "whole_batch", None)
        if self.declared is None and isinstance(criterion, CountedLoss):
            self.declared = False
        # For a term that compute_loss adds, what it is a mean over in a micro-batch, if that is not its rows.
        self.term_counts: dict[str, Callable[[MicroBatch], float]] = {}
        self._substitute: LossCall | None = None

    @property
    def whole_batch(self) -> bool:
        return bool(self.detected if self.declared is None else self.declared)

    def __call__(self, output: Nested, target: Nested) -> Losses:
        if isinstance(target, Unlabelled):
            return {}
        return (self._substitute or self.direct)(output, target)

    def direct(self, output: Nested, target: Nested) -> Losses:
        return mean_losses(self.criterion, output, target)

    def counts(self, batch: MicroBatch) -> dict[str, float]:
        """What each term is a mean over in this micro-batch."""
        counts = {_ROWS: float(len(batch.indices))}
        if not self.whole_batch and not isinstance(batch.target, Unlabelled):
            counts |= loss_counts(self.criterion, batch.target)
        for name, count in self.term_counts.items():
            counts[name] = float(count(batch))
        return counts

    @contextlib.contextmanager
    def _replaced_by(self, substitute: LossCall | None) -> Iterator[None]:
        self._substitute = substitute
        try:
            yield
        finally:
            self._substitute = None

    def _record(
        self, batches: Iterable[MicroBatch], forward: Forward, most_bytes: float, device: torch.device
    ) -> GradCache:
        """A pass with no gradients, in which the loss only notes what it is given."""
        cache = GradCache(functools.partial(self._zeros, device), most_bytes, device)
        with torch.no_grad(), preserve_generators(), self._replaced_by(cache):
            for batch in batches:
                cache.start(batch)
                # On copies, in case the user's code changes a tensor in place.
                data, target = map_tensors(Tensor.clone, (batch.data, batch.target))
                forward(replace(batch, data=data, target=target))
        return cache

    def left_out(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Inside this it gives zeros, so that only what the user's compute_loss adds is left."""
        return self._replaced_by(functools.partial(self._zeros, device))

    def _zeros(self, device: torch.device, output: Nested, target: Nested) -> Losses:
        return {name: torch.zeros((), device=device) for name in loss_counts(self.criterion, target)}

    def over_validation_set(
        self, batches: Iterable[MicroBatch], forward: Forward, loader: BaseDataLoader, device: torch.device
    ) -> contextlib.AbstractContextManager[None]:
        """Inside this, a whole-batch loss gives its value on all of `batches` together, whatever it is called on."""
        cache = self._record(batches, forward, whole_batch.VALIDATION_BYTES, device)
        if cache.is_full_anywhere():
            log.warning(
                "The outputs are too large for the whole-batch loss to see the validation set at once, so its value "
                "depends on eval_batch_size. If it is a mean over tokens, give it a count method."
            )
            return contextlib.nullcontext()
        with preserve_generators():
            seed_everything(derive_seed(loader.seed, "whole validation set"))
            return self._replaced_by(whole_batch.validation_values(cache, self.direct, loader))

    def state_dict(self) -> State:
        return {"whole_batch": self.detected, "state": self._stateful.state_dict()}

    def load_state_dict(self, saved: State) -> None:
        self.detected = saved["whole_batch"]
        if saved["state"]:
            self._stateful.load_state_dict(saved["state"])


def term_sums(losses: Losses, counts: Mapping[str, float]) -> Losses:
    """Each term's sum over a micro-batch, from its mean and that micro-batch's counts."""
    if not isinstance(losses, Mapping):
        raise ConfigError('compute_loss must return the output and a dict of terms, such as {"loss": loss}.')
    sums = {}
    for name, mean in losses.items():
        count = counts.get(name, counts[_ROWS])
        sums[name] = (_as_scalar(torch.as_tensor(mean), f'losses["{name}"]') * (count or 1)).float()
    return sums


def counts_of_terms(names: Iterable[str], counts: Mapping[str, float]) -> dict[str, float]:
    return {name: counts.get(name, counts[_ROWS]) for name in names}


class LossTotal:
    """Adds up one step's loss, a micro-batch at a time."""

    def __init__(self, loss_fn: LossFunction, micro_batches: list[MicroBatch]) -> None:
        self.device = loss_fn.device
        self.tokens = sum(batch.tokens for batch in micro_batches)
        self.counts_by_batch = {id(batch): loss_fn.counts(batch) for batch in micro_batches}
        weighted = [
            {name: batch.weight * count for name, count in self.counts_by_batch[id(batch)].items()}
            for batch in micro_batches
        ]
        self.counts = all_reduce_sum(add_by_name(weighted))
        self.sums: list[Losses] = []

    def add(self, losses: Losses, batch: MicroBatch) -> Tensor:
        """Returns this micro-batch's share of the step's loss. The shares of all processes add up to it."""
        sums = term_sums(losses, self.counts_by_batch[id(batch)])
        self.sums.append({name: batch.weight * total.detach() for name, total in sums.items()})
        share = torch.zeros(())
        for name, count in counts_of_terms(sums, self.counts).items():
            share = share + sums[name] * (batch.weight / count if count else 0)
        return share

    def over_processes(self) -> StepLoss:
        own_sums = add_by_name(self.sums)
        everyone = all_gather((list(own_sums), self.tokens))
        # A term may occur in some processes only.
        names = list(dict.fromkeys(name for own_names, _ in everyone for name in own_names))
        tokens = sum(tokens for _, tokens in everyone)
        sums = torch.zeros(len(names), device=self.device)
        for name, total in own_sums.items():
            sums[names.index(name)] += total
        if world_size() > 1:
            torch.distributed.all_reduce(sums)
        return StepLoss(counts_of_terms(names, self.counts), sums, tokens)


class TrainingLoss(LossFunction):
    def __init__(self, criterion: Loss, parameters: TrainedParameters, loader: BaseDataLoader, state: RunState) -> None:
        super().__init__(criterion)
        self.parameters = parameters
        self.loader = loader
        self.state = state
        self.device = parameters.parallel.device
        parameters.loss = self.module.to(self.device)

    @contextlib.contextmanager
    def step(self, micro_batches: list[MicroBatch], forward: Forward) -> Iterator[LossTotal]:
        """Surrounds the passes over a step's micro-batches. A whole-batch loss runs `forward` on them all first."""
        # One batch may hide that a loss is no mean, as class weights need rows of several classes. So it is checked
        # at steps 1, 2, 4, 8 and so on, and first on a random batch, whose rows are not all of one length or kind.
        if self.declared is None and self.detected is None and self.loader.loads_by_index:
            self._check(
                self.loader.micro_batches(self.loader.random_batch(), self.state.epoch, rank(), world_size()), forward
            )
        is_split = len(micro_batches) > 1 or world_size() > 1
        is_due = self.declared is None and not self.detected and (self.state.step + 1).bit_count() == 1
        if is_due and is_split:
            self._check(micro_batches, forward)

        # An unsplit batch gets the right gradient either way, so its own outputs are checked, after the pass.
        calls: list[tuple[Nested, Nested]] = []

        def noting(output: Nested, target: Nested) -> Losses:
            calls.append((output, target))
            return self.direct(output, target)

        substitute: LossCall | None = noting if is_due and not is_split else None
        if self.whole_batch and is_split:
            cache = self._record_step(micro_batches, forward, float("inf"))
            with preserve_generators():
                seed_everything(derive_seed(self.loader.seed, "whole batch", self.state.step))  # as in every process
                substitute = whole_batch.cache_gradients(
                    cache, self.direct, list(self.parameters), self.loader, self.state.epoch
                )
        with self._replaced_by(substitute):
            yield LossTotal(self, micro_batches)
        if calls:
            self._check(micro_batches, lambda batch: self(*calls[0]))

    def _record_step(self, micro_batches: list[MicroBatch], forward: Forward, most_bytes: float) -> GradCache:
        buffers = BufferBackup(self.parameters.model)
        try:
            return self._record(micro_batches, forward, most_bytes, self.device)
        finally:
            buffers.restore()

    def _check(self, micro_batches: list[MicroBatch], forward: Forward) -> None:
        """Find out whether the loss is a mean over rows, in a pass that leaves no trace."""
        saved = copy.deepcopy(self.state_dict())
        with preserve_generators(), contextlib.ExitStack() as stack:
            if self.parameters.parallel.settings.compile:  # it would compile anew, which takes far longer
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                cache = self._record_step(micro_batches, forward, CHECK_BYTES)
                differs = whole_batch.depends_on_the_split(cache, self.direct, self.loader, self.state.epoch)
            except RuntimeError as error:  # as when compute_loss takes a gradient, which this pass has none of
                if "grad" not in str(error):
                    raise
                warn_once(f"compute_loss takes a gradient, so the loss is not checked. {_DECLARE}")
                differs = False
        self.load_state_dict(saved)

        self.detected = bool(all_reduce_max(bool(differs))[0])
        if self.detected:
            log.info(
                "The loss is not a mean over rows: it gives another value or gradient when a batch is cut. So it "
                "will be given the whole batch, which takes a second forward pass wherever that is cut. To confirm "
                "this, give the loss the attribute whole_batch = True."
            )
        elif differs is None and (micro_batches[1:] or world_size() > 1):
            raise ConfigError(f"Could not check the loss, which splitting a batch relies on. {_DECLARE}")
