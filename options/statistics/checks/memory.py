"""Saying, before any weights are loaded, how much memory a run should take, and stopping one that cannot fit."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from base.base_data_loader import BaseDataLoader
from base.batching import shard_batch
from base.builder import Builder
from model.loading import AutoClass
from model.stored_config import limited_modules
from options.statistics.checks.footprint import Footprint, Setup, footprint
from utils.config.binding import Binding
from utils.config.paths import args_of
from utils.errors import ConfigError
from utils.hardware.devices import autocast, peak_memory, precision_of
from utils.hardware.processes import world_size
from utils.log import filtered, log
from utils.options import has_option, load_option
from utils.pretrained import PretrainedConfig, PretrainedModel
from utils.tensors import IGNORE, tensors_in

GIB = 2**30
_STEPS = 200  # that are searched for the largest micro-batch
_STATES = {"Adam": 2, "AdamW": 2, "Adafactor": 0, "Adagrad": 1, "RMSprop": 1, "MuonAdamW": 1}  # for each weight
_CUDA_CONTEXT = 0.75 * GIB
_WORKING_SPACE = 0.15 * GIB  # on a CPU: the libraries that training loads, and their buffers


@runtime_checkable
class ChunksLogits(Protocol):
    def most_logits(self, device: torch.device) -> int:
        """A static method: return how many the model holds at once."""


class _Shapes(Exception):
    """As a constructor's `pretrained_base`, it stops that at the transformer, which it builds with no memory."""

    is_named_by_checkpoints = True
    transformer: PretrainedModel = None

    def load(self, auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel:
        with torch.device("meta"), limited_modules():
            self.transformer = auto_class.from_config(config, trust_remote_code=False)
        raise self


def check_memory(builder: Builder, binding: Binding, args: tuple[object, ...]) -> None:
    loader = builder.loader
    if loader is None or not loader.n_samples or loader.lengths is None or not binding.takes("pretrained_base"):
        return
    device = training_device(builder["n_gpu"])
    shapes = _Shapes()
    try:
        with contextlib.suppress(_Shapes), filtered(lambda record: False):
            binding.build(args, builder.model_arguments | {"pretrained_base": shapes}, {})
        setup = setup_of(builder, binding, shapes.transformer, device)
        found = footprint(shapes.transformer, setup)
    except Exception:  # an unusual model gets no estimate, and building it in earnest reports any fault
        return
    reserved = _CUDA_CONTEXT if device.type == "cuda" else _resident(device) + _WORKING_SPACE
    room = capacity(device)
    expected = (
        f"{(found.total + reserved) / GIB:.1f} GiB on each device: {found.weights / GIB:.1f} for weights, "
        f"{found.training / GIB:.1f} for gradients and the optimizer, and {found.activations / GIB:.1f} for activations"
    )
    log.info("Expected memory: %s.", expected)

    # One process on a GPU lowers its own micro-batches, and then turns on checkpointing.
    if device.type == "cuda" and setup.processes == 1:
        found = footprint(shapes.transformer, replace(_one_row(setup), is_checkpointing=True))
    if not _trains_as_configured(builder, binding):
        found.training = found.activations = 0
    if room and _at_least(found) + reserved > room:
        ways = list(_remedies(shapes.transformer, setup, room - reserved)) or ["a smaller model, or shorter texts"]
        raise ConfigError(
            f"This run would take {expected}. There are {room / GIB:.1f} GiB. It should fit with:\n- "
            + "\n- ".join(ways)
        )


def _trains_as_configured(builder: Builder, binding: Binding) -> bool:
    """A user's own model or optimizer may freeze weights or keep less state, and keep_layers drops some."""
    is_ours = (
        binding.target.__module__.startswith(("model.model", "recipes.")) and "keep_layers" not in binding.reserved
    )
    optimizer = (builder.config.get("optimizer") or {}).get("type")
    return is_ours and str(optimizer) in (*_STATES, "SGD") and not builder.extra


def _at_least(found: Footprint) -> float:
    """The weights are counted, but the activations are estimated, and a doubt should not stop a run."""
    return found.total - found.activations / 2


def training_device(n_gpu: int) -> torch.device:
    return torch.device("cuda" if n_gpu and torch.cuda.is_available() else "cpu")


def capacity(device: torch.device) -> float | None:
    """Return the bytes that one process can have. None where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties().total_memory
    if not Path("/proc/meminfo").exists():  # other systems swap as much as is needed
        return None
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    total = 1024 * (int(sizes["MemTotal:"]) + int(sizes.get("SwapTotal:", 0)))
    with contextlib.suppress(OSError, ValueError):  # a container's limit, or "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _resident(device: torch.device) -> int:
    """Return the bytes that this process has now."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return peak_memory(device)


def setup_of(builder: Builder, binding: Binding, transformer: PretrainedModel, device: torch.device) -> Setup:
    settings = builder.settings
    loader = builder.loader
    assert loader is not None and loader.lengths is not None
    rows = _largest_micro_batch(builder, loader, loader.lengths, device)
    lengths = loader.lengths[rows]

    logits = 0
    if transformer.get_output_embeddings() is not None:
        logits = _predicted_positions(loader, rows) * transformer.config.get_text_config().vocab_size
    if isinstance(binding.target, ChunksLogits):
        logits = min(logits, binding.target.most_logits(device))

    is_half = precision_of(autocast(device, settings.precision)) != "fp32"
    setup = Setup(
        tokens=int(lengths.sum() if device.type == "cpu" else len(lengths) * lengths.max()),
        longest=int(lengths.max()),
        logits=logits,
        optimizer_states=_optimizer_states(builder),
        is_half=is_half,
        is_checkpointing=settings.gradient_checkpointing,
        is_cpu=device.type == "cpu",
        strategy=settings.strategy,
        processes=world_size(),
        offloads=settings.cpu_offload and device.type != "cpu",
    )
    if not binding.reserved.keys() - {"keep_layers"}:
        return setup
    part = load_option("lora").PeftSettings.of(binding.reserved)
    is_stored_in_half = part.dtype != "float32" or (part.lora and is_half and "dtype" not in binding.reserved)
    return replace(
        setup,
        lora_rank=part.lora and part.lora.r,
        freeze=tuple(part.freeze),
        frozen_bytes=2 if is_stored_in_half else 4,
        is_quantized=bool(part.quantize or getattr(transformer.config, "quantization_config", None)),
    )


def _largest_micro_batch(
    builder: Builder, loader: BaseDataLoader, lengths: np.ndarray, device: torch.device
) -> np.ndarray:
    size, tokens = builder.settings.micro_limits_on(device.type)
    if not (size or tokens) and device.type == "cpu" and has_option("fast_paths"):
        tokens = load_option("fast_paths").MOST_CPU_TOKENS
    batches = itertools.islice(loader.plan(1), min(_STEPS, builder.settings.max_steps or _STEPS))
    parts = [part for batch in batches for part in shard_batch(batch, lengths, world_size(), size, tokens)[0]]
    return max(parts, key=lambda part: lengths[part].sum(), default=np.asarray(loader.sampler[:1]))


def _predicted_positions(loader: BaseDataLoader, rows: np.ndarray) -> int:
    targets = [target for target in tensors_in(loader.load(rows, epoch=1).target) if not target.is_floating_point()]
    return max((int((target != IGNORE).sum()) for target in targets), default=0)


def _optimizer_states(builder: Builder) -> int:
    kind = (builder.config.get("optimizer") or {}).get("type")
    if kind == "SGD":
        return int(bool(args_of(builder.config, "optimizer").get("momentum")))
    return _STATES.get(str(kind), 2)


def _one_row(setup: Setup) -> Setup:
    return replace(setup, tokens=setup.longest, logits=min(setup.logits, setup.logits * setup.longest / setup.tokens))


def _remedies(transformer: PretrainedModel, setup: Setup, room: float) -> Iterator[str]:
    """Yield the fewest changes that fit on this device, the mildest first, and then the GPUs that FSDP would take."""
    changed = setup
    names = []
    with_lora = {"lora_rank": setup.lora_rank or 16, "frozen_bytes": 2 if setup.is_half else setup.frozen_bytes}
    steps: dict[str, Callable[[Setup], Setup]] = {
        "trainer.micro_batch_size=1": _one_row,
        "trainer.gradient_checkpointing=true": lambda each: replace(each, is_checkpointing=True),
        "'model.args.lora={}'": lambda each: replace(each, **with_lora),  # type: ignore[arg-type]
        "model.args.dtype=bfloat16": lambda each: replace(each, frozen_bytes=2),
        "model.args.quantize=nf4": lambda each: replace(each, is_quantized=setup.strategy != "fsdp"),
    }
    for name, change in steps.items():
        if change(changed) != changed:
            changed = change(changed)
            names.append(f"--set {name}")
        if footprint(transformer, changed).total <= room:
            yield " ".join(names)
            break

    sharded = replace(_one_row(setup), is_checkpointing=True, strategy="fsdp")
    for count in () if setup.is_cpu or setup.is_quantized else (2**power for power in range(1, 9)):
        if footprint(transformer, replace(sharded, processes=count)).total <= room:
            flags = " ".join(f"--set {name}" for name in ["trainer.strategy=fsdp", *list(steps)[:2]])
            yield f"{count} such GPUs under torchrun, and {flags}"
            break
