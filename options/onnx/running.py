"""Predicting from an export's ONNX file. The recipe's own model runs, with that file in place of its transformer."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from base.experiment import Experiment
from base.seen_rows import NO_KEYS
from model.loading import AutoClass
from model.model import TextClassifier
from model.passes import Passes
from model.transformer import TransformerModel
from utils.config.lookup import Modules
from utils.config.paths import args_of
from utils.errors import CheckpointError, UserError, one_line, require
from utils.log import log
from utils.pretrained import PretrainedConfig, PretrainedModel
from utils.run.contents import vetted
from utils.run.resume import CheckpointSource
from utils.tensors import host_copy

FLOAT = "model.onnx"
INT8 = "model_int8.onnx"
RECORD = "predictor.json"  # what a checkpoint says of the loader and the model, with no weights
_SLOWER_FUSIONS = ["SkipLayerNormFusion"]  # which takes five times as long as its two parts


class Session:
    """It has as many threads as torch has in the thread that calls it."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lock = threading.Lock()
        self._load(torch.get_num_threads())

    def _load(self, threads: int) -> None:
        runtime = require("onnxruntime", "onnx", self.file.name)
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self.threads = threads
        options.log_severity_level = 3  # errors only
        try:
            self.session = runtime.InferenceSession(
                self.file, options, providers=["CPUExecutionProvider"], disabled_optimizers=_SLOWER_FUSIONS
            )
        except Exception as error:  # its errors share no base class
            raise CheckpointError(f"Cannot load {self.file}: {one_line(error, 300)}") from None

    def run(self, output_name: str, inputs: Mapping[str, Tensor]) -> Tensor:
        with self._lock:
            if self.threads != torch.get_num_threads():
                self._load(torch.get_num_threads())
        no_segments = torch.zeros(inputs["input_ids"].shape, dtype=torch.long)
        feed = {each.name: host_copy(inputs.get(each.name, no_segments)).numpy() for each in self.session.get_inputs()}
        return torch.from_numpy(self.session.run([output_name], feed)[0]).to(inputs["input_ids"].device)


class OnnxPasses(Passes):
    most_tokens = 1024  # in a batch, for options/fast_paths: onnxruntime is fastest with half of what torch takes

    def __init__(self, file: Path) -> None:
        self.session = Session(file)

    def sequence_logits(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        return self.session.run("logits", inputs)

    token_logits = sequence_logits

    def token_states(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        return self.session.run("last_hidden_state", inputs)

    def takes_any_shape(self, transformer: PretrainedModel) -> bool:
        return True


class _NoTransformer(nn.Module):
    """A `pretrained_base` that loads nothing but the config. Importing a model's code takes longer than predicting."""

    is_named_by_checkpoints = True
    device = torch.device("cpu")

    def load(self, auto_class: AutoClass, config: PretrainedConfig) -> PretrainedModel:
        self.config = config
        return self

    @property
    def base_model(self) -> nn.Module:
        return self

    def forward(self) -> None:
        """The classifier reads only its signature, as OnnxPasses does the work."""


def find_export(path: Path) -> CheckpointSource:
    """Return one of an export's ONNX files as a checkpoint, which is untrusted. A folder stands for its fastest."""
    if path.is_dir():
        path = path / "onnx" / (INT8 if (path / "onnx" / INT8).exists() else FLOAT)
    try:
        text = path.with_name(RECORD).read_bytes()
        record = json.loads(text)
        files = [file for file in path.parents[1].iterdir() if file.name in record["tokenizer"]]
        record["tokenizer"] = {file.name: file.read_bytes().decode("latin-1") for file in files}
        record["seen"] = torch.tensor(NO_KEYS)
        checkpoint = vetted(record, len(text) + sum(file.stat().st_size for file in files))
    except Exception as error:  # it may be anyone's, and wrong in any way
        raise CheckpointError(f"{path} is not in a folder that export.py --onnx wrote: {one_line(error)}") from None
    log.info("Running %s with onnxruntime, on the CPU.", path)
    return CheckpointSource(path, checkpoint)


def load_model(config: Experiment, models: Modules) -> nn.Module:
    """Build the model with no weights, and have it run the file that `config` was given."""
    is_scoring = config.loader is not None and config.loader.fingerprints()
    if is_scoring and not args_of(config.config, "data_loader").get("score_trained_rows"):
        raise UserError(
            "An export does not say which rows it was trained on. "
            "If it was none of these, add --set data_loader.args.score_trained_rows=true"
        )
    config["trainer"]["fast_paths"] = False  # which are for torch's layers
    is_classifier = config.bind("model", models).target is TextClassifier  # which is known to need no layer
    with torch.device("meta"):
        model = config.init_obj("model", models, **{"pretrained_base": _NoTransformer()} if is_classifier else {})
    if not isinstance(model, TransformerModel) or not config.resume:
        raise CheckpointError(f"{config.resume} does not belong to a transformer.")
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:  # which could not be moved to a device
            torch.utils.swap_tensors(tensor, type(tensor)(torch.zeros(0)))
    model.passes = OnnxPasses(config.resume)
    return model
