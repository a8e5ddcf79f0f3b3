"""model.args.lora, freeze and dtype: which part of a model is trained, and what its checkpoints then hold."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from options.lora.base_weights import HOW_TO_MOVE, BaseWeights, base_record
from utils.config.paths import args_of
from utils.errors import CheckpointError, ConfigError, require
from utils.text.files import local_path
from utils.types import Checkpoint, Config, JsonObject
from utils.validation import Fraction, Signature, validate

# The keys in model.args, with their types.
PART_KEYS: dict[str, object] = {
    "lora": JsonObject | None,
    "freeze": list[str] | str | None,
    "dtype": Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] | None,
    "quantize": Literal["nf4"] | None,
}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Rank = Annotated[int, Field(ge=1, le=1024)]


@dataclass
class Lora:
    r: Rank = 16
    alpha: NonNegativeFloat = 32
    dropout: Fraction = 0.0
    targets: list[str] | str = "all-linear"


@dataclass
class PeftSettings:
    """Two are equal if their settings are."""

    lora: Lora | None = None
    freeze: list[str] = field(default_factory=list)
    dtype: str = "float32"  # of the frozen weights
    quantize: str | None = None
    tokens: list[int] = field(default_factory=list, compare=False)  # added ones, whose rows LoRA trains too
    experts: list[str] | None = field(default=None, compare=False)  # their weights that LoRA adapts, once known
    base: BaseWeights | None = field(default=None, compare=False)
    is_new: bool = field(default=True, compare=False)  # false for a checkpoint's, which are not checked again

    def __bool__(self) -> bool:
        return bool(self.lora or self.freeze)

    @classmethod
    def of(cls, args: JsonObject) -> "PeftSettings":
        args = {key: validate(args.get(key), hint, f"model.args.{key}") for key, hint in PART_KEYS.items()}
        part = cls()
        if args["lora"] is not None:
            part.lora = Lora(**Signature(Lora).check(args["lora"], "model.args.lora"))
            require("peft", "lora", "model.args.lora")
            if isinstance(part.lora.targets, str):
                _check_pattern(part.lora.targets, "lora.targets")

        freeze = args["freeze"] or []
        part.freeze = [freeze] if isinstance(freeze, str) else freeze
        for pattern in part.freeze:
            _check_pattern(pattern, "freeze")

        dtype = args["dtype"] or "float32"
        part.dtype = _DTYPES.get(dtype, dtype)
        if part.dtype != "float32" and not part:
            raise ConfigError(
                "model.args.dtype is the type of frozen weights, so it needs lora or freeze. "
                "For arithmetic in half precision, set trainer.precision."
            )
        part.quantize = args["quantize"]
        if part.quantize and not part.lora:
            raise ConfigError(
                "model.args.quantize is for frozen weights, so it needs lora. Add --set 'model.args.lora={}'."
            )
        return part

    def loads(self, base: BaseWeights) -> BaseWeights:
        """Return `base`, told how these settings need it loaded."""
        base.keeps_stored_dtype = self.dtype != "float32" or bool(self.quantize)
        base.is_quantized = bool(self.quantize)
        return base


def _check_pattern(pattern: str, key: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"model.args.{key}: {pattern!r} is not a regular expression ({error}).") from None


def new_part(settings: PeftSettings, name: object, tokenizer: object) -> PeftSettings:
    """For a new run of the model `name`."""
    part = replace(settings, tokens=getattr(tokenizer, "new_token_ids", []))
    if part and isinstance(name, str):
        part.base = part.loads(BaseWeights(name))
    elif part.lora:
        raise ConfigError("model.args.lora adapts a trained model, so it needs model.args.name or --init.")
    return part


def stored_part(checkpoint: Checkpoint, config: Config, is_for_init: bool) -> PeftSettings:
    """As it was in the checkpoint's run."""
    stored = checkpoint.get("model", {}).get("trained_part")
    if not stored:
        return PeftSettings()
    part = PeftSettings.of(validate(stored, JsonObject, "The checkpoint's model.trained_part"))
    part.tokens = validate(stored.get("tokens"), list[NonNegativeInt], "The checkpoint's model.trained_part.tokens")
    part.experts = validate(stored.get("experts", []), list[str], "The checkpoint's model.trained_part.experts")
    part.is_new = False
    part.base = _stored_base(checkpoint, config, is_for_init)
    if part.base:
        part.loads(part.base)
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
    given = args_of(config, "model").get("name")
    is_another = given != args_of(checkpoint["config"], "model").get("name")
    if isinstance(given, str) and is_another and (is_gone or not is_for_init):
        return BaseWeights(given, is_from_checkpoint=True)
    if is_gone:
        raise CheckpointError(f"The checkpoint needs its base model, and there is no folder {name}. {HOW_TO_MOVE}")
    return BaseWeights(name, record["revision"], is_from_checkpoint=True)
