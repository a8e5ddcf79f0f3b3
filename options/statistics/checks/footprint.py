"""The memory that training takes on one device, from the shapes of a model's tensors."""

import re
from dataclasses import dataclass

from torch import Tensor, nn

from utils.pretrained import PretrainedModel

_NF4_BYTES = 4.5 / 8  # with the scale of each block


@dataclass(frozen=True)
class Setup:
    """What decides it, besides the model."""

    tokens: int  # in the largest micro-batch
    longest: int  # the tokens of the longest example
    logits: float = 0  # held at once by the head of a language model
    lora_rank: int | None = None
    freeze: tuple[str, ...] = ()
    frozen_bytes: int = 4
    is_quantized: bool = False
    optimizer_states: int = 2  # numbers for each trained weight
    is_half: bool = False  # the arithmetic
    is_checkpointing: bool = False
    is_cpu: bool = False
    strategy: str = "ddp"
    processes: int = 1
    offloads: bool = False


@dataclass
class Footprint:
    """In bytes."""

    weights: float
    training: float  # gradients and optimizer state
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.training + self.activations


def footprint(transformer: PretrainedModel, setup: Setup) -> Footprint:
    layers = _layers(transformer)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    table = transformer.get_input_embeddings().weight
    body = {*transformer.base_model.parameters(), *_vocabulary_head(transformer)}

    frozen = trained = 0.0  # bytes, and weights
    multiplied = 0  # the weights of which autocast keeps a copy
    for name, weight in transformer.named_parameters("transformer"):
        is_frozen = (setup.lora_rank and weight in body) or any(re.search(part, name) for part in setup.freeze)
        size = _stored_bytes(weight, weight in in_layers, setup) if is_frozen else 4
        if is_frozen:
            frozen += size * weight.numel()
        else:
            trained += weight.numel()
        if size == 4 and weight is not table:
            multiplied += weight.numel()
    trained += (setup.lora_rank or 0) * sum(sum(weight.shape) for weight in in_layers if weight.ndim == 2)

    weights = frozen + 4 * trained
    gradients = 4 * trained
    states = 4 * setup.optimizer_states * trained
    largest_layer = max(map(_count, layers), default=0)
    if setup.processes > 1 and setup.strategy == "fsdp":
        share = 0 if setup.offloads else 1 / setup.processes
        # Two layers are whole at a time, with the buffer that gathers the next on a GPU, and so is the head.
        in_use = (2 if setup.is_cpu else 3) * largest_layer * (2 if setup.is_half else 4)
        head = table.numel() * weights / _count(transformer)
        if setup.lora_rank:  # which leaves it unsharded
            weights -= head
        weights = weights * share + in_use + head
        gradients = gradients * share + (0 if setup.lora_rank else in_use + head)
        states *= share
    else:
        if setup.processes > 1:
            gradients *= 2  # for DDP's buckets
            states /= setup.processes if setup.strategy == "zero" else 1
        if setup.is_half:
            weights += 2 * (min(multiplied, largest_layer) if setup.is_checkpointing else multiplied)
    return Footprint(weights, gradients + states, _activations(transformer, layers, setup))


def _stored_bytes(weight: Tensor, is_in_layer: bool, setup: Setup) -> float:
    """For each number of a frozen weight. Norms and a mixture's experts stay in float32."""
    if weight.ndim != 2:
        return 4
    return _NF4_BYTES if setup.is_quantized and is_in_layer else setup.frozen_bytes


def _activations(transformer: PretrainedModel, layers: list[nn.Module], setup: Setup) -> float:
    """A layer keeps about the inputs and the outputs of its matrices for the backward pass."""
    config = transformer.config.get_text_config()
    experts_used = getattr(config, "num_experts_per_tok", 1)
    widths: list[float] = [
        sum(sum(weight.shape[-2:]) * (experts_used if weight.ndim == 3 else 1) for weight in _matrices(layer))
        for layer in layers
    ]
    drops = ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop", "dropout_rate")
    if setup.is_cpu and any(getattr(config, name, 0) for name in drops):  # which needs the attention weights
        widths = [width + 2.25 * getattr(config, "num_attention_heads", 0) * setup.longest for width in widths]

    per_token = sum(widths) * (2.5 if setup.is_half else 4)  # norms and the residual stream stay in float32
    if setup.is_checkpointing:  # each layer keeps only its input
        per_token = 4 * (len(layers) * getattr(config, "hidden_size", 0) + max(widths, default=0))
    if config.is_encoder_decoder:  # a token passes through one of the two stacks
        per_token /= 2
    per_token += 4 * max(widths, default=0)  # the gradients within one layer
    return setup.tokens * per_token + 4 * setup.logits * (3 if setup.is_half else 2)


def _layers(transformer: PretrainedModel) -> list[nn.Module]:
    """Return the members of its outermost module lists."""
    lists = [module for module in transformer.modules() if isinstance(module, nn.ModuleList)]
    inner = {module for each in lists for layer in each for module in layer.modules()}
    return [layer for each in lists if each not in inner for layer in each]


def _matrices(layer: nn.Module) -> list[Tensor]:
    return [weight for weight in layer.parameters() if weight.ndim > 1]


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _vocabulary_head(transformer: PretrainedModel) -> list[Tensor]:
    head = transformer.get_output_embeddings()
    return [] if head is None else list(head.parameters())
