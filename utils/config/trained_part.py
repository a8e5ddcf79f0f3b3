"""model.args.lora, freeze and dtype: which part of a model is trained, and what its checkpoints then hold.

Any model with a `train_part` method takes them. That of the transformers models is in model/transformer.py.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Literal

from torch import nn

from utils.base_weights import HOW_TO_MOVE, BaseWeights, base_record
from utils.config.arguments import Amount, Share, Signature, Within, conform
from utils.errors import CheckpointError, ConfigError, require
from utils.text_files import local_path
from utils.types import Checkpoint, Config, JsonObject

# The keys in model.args, with their types.
PART_KEYS: dict[str, object] = {
    "lora": JsonObject | None,
    "freeze": list[str] | str | None,
    "dtype": Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None,
}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Rank = Annotated[int, Within("a whole number from 1 to 1024", lambda x: 1 <= x <= 1024)]


@dataclass
class Lora:
    r: Rank = 16
    alpha: Amount = 32
    dropout: Share = 0.0
    targets: list[str] | str = "all-linear"


@dataclass
class TrainedPart:
    """Two are equal if their settings are."""

    lora: Lora | None = None
    freeze: list[str] = field(default_factory=list)
    dtype: str = "float32"  # of the frozen weights
    tokens: list[int] = field(default_factory=list, compare=False)  # added ones, whose rows LoRA trains too
    base: BaseWeights | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return bool(self.lora or self.freeze)

    @classmethod
    def of(cls, args: JsonObject) -> "TrainedPart":
        args = {key: conform(args.get(key), hint, f"model.args.{key}") for key, hint in PART_KEYS.items()}
        part = cls()
        if args["lora"] is not None:
            part.lora = Lora(**Signature.of(Lora).check(args["lora"], "model.args.lora"))
            require("peft", "lora", "model.args.lora")

        freeze = args["freeze"] or []
        part.freeze = [freeze] if isinstance(freeze, str) else freeze
        for pattern in part.freeze:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ConfigError(f"model.args.freeze: {pattern!r} is not a regular expression ({error}).") from None

        dtype = args["dtype"] or "float32"
        part.dtype = _DTYPES.get(dtype, dtype)
        if part.dtype != "float32" and not part:
            raise ConfigError(
                "model.args.dtype is the type of frozen weights, so it needs lora or freeze. "
                "For arithmetic in half precision, set trainer.precision."
            )
        return part


def model_args(config: Config) -> JsonObject:
    """Of a config that may not have been checked."""
    section = config.get("model")
    args = section.get("args") if isinstance(section, dict) else None
    if not isinstance(args, dict):
        return {}
    return args


def new_part(settings: TrainedPart, name: object, tokenizer: object) -> TrainedPart:
    """For a new run of the model `name`."""
    part = replace(settings, tokens=getattr(tokenizer, "new_token_ids", []))
    if part and isinstance(name, str):
        part.base = BaseWeights(name, keeps_stored_dtype=part.dtype != "float32")
    elif part.lora:
        raise ConfigError("model.args.lora adapts a trained model, so it needs model.args.name or --init.")
    return part


def stored_part(checkpoint: Checkpoint, config: Config, is_for_init: bool) -> TrainedPart:
    """As it was in the checkpoint's run."""
    stored = checkpoint.get("model", {}).get("trained_part")
    if not stored:
        return TrainedPart()
    part = TrainedPart.of(stored)
    part.tokens = stored["tokens"]
    part.base = _stored_base(checkpoint, config, is_for_init)
    if part.base:
        part.base.keeps_stored_dtype = part.dtype != "float32"
    return part


def _stored_base(checkpoint: Checkpoint, config: Config, is_for_init: bool) -> BaseWeights | None:
    """Where to load the checkpoint's base from: where it says, unless the config names another place."""
    record = base_record(checkpoint)
    if not record:
        return None
    name = record["name"]
    if record["folder"] and not local_path(name).exists():  # a relative name, from another working folder
        name = record["folder"]
    is_gone = bool(record["folder"]) and not local_path(name).exists()

    # With --init, the config's name may be any other model's.
    given = model_args(config).get("name")
    is_another = given != model_args(checkpoint["config"]).get("name")
    if isinstance(given, str) and is_another and (is_gone or not is_for_init):
        return BaseWeights(given, is_from_checkpoint=True)
    if is_gone:
        raise CheckpointError(f"The checkpoint needs its base model, and there is no folder {name}. {HOW_TO_MOVE}")
    return BaseWeights(name, record["revision"], is_from_checkpoint=True)


def leave_out_base(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Take the base's tensors out of a checkpoint that is about to be saved, and name the base in it."""
    part = getattr(model, "trained_part", None)
    if not isinstance(part, TrainedPart) or not part:
        return
    settings = {"lora": part.lora and asdict(part.lora), "freeze": part.freeze, "dtype": part.dtype}
    description = checkpoint["model"] | {"trained_part": settings | {"tokens": part.tokens}}
    state = checkpoint["state_dict"]
    if part.base and (left_out := part.base.unchanged(model, state)):
        description["base_weights"] = part.base.record(left_out)
        checkpoint["state_dict"] = {name: tensor for name, tensor in state.items() if name not in left_out}
    checkpoint["model"] = description
