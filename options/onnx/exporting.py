"""What --onnx and --int8 add to an export: the files, and their part of the card."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

import data_loader as module_data
import model as module_model
from base.base_data_loader import BaseDataLoader, held_out_part
from base.builder import describe
from base.inference import Inference, seen_keys, validation_loader
from model.transformer import READS_PADDING, TransformerModel
from options.onnx import graph as graphs
from options.onnx.running import FLOAT, INT8, RECORD, OnnxPasses
from utils.config.paths import args_of
from utils.errors import UserError, require
from utils.files import write_json
from utils.isolation import quiet_transformers
from utils.log import log
from utils.stored_tokenizer import tokenizer_to_data
from utils.templates import template
from utils.types import JsonObject

_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_LONGEST_CHECKED = 512  # tokens
# Settings that name the run's files or its base, or that only training needs.
_PRIVATE = ("data_dir", "sha256", "label_names_file", "score_trained_rows", "name", "architecture", "keep_layers")
_OF_TRAINING = ("lora", "freeze", "dtype", "quantize")


@runtime_checkable
class PoolsStates(Protocol):
    """A model whose output is one vector for each text."""

    def pooled(self, states: Tensor, attention_mask: Tensor) -> Tensor: ...


def check_model(inference: Inference) -> None:
    """Refuse a model that no graph would stand for."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx", "--onnx")
    model = inference.model
    if not isinstance(model, TransformerModel) or model.export_needs_its_class:
        raise UserError("--onnx takes a transformer with no layers of your own beside it.")
    if not isinstance(model, PoolsStates) and not type(model.transformer).__name__.endswith(_HEADS):
        raise UserError("--onnx is for classifiers, taggers, rankers, embeddings and question answering.")
    if model.transformer.config.model_type in READS_PADDING:
        raise UserError("--onnx: this model's outputs depend on its padding, so a graph could not take a batch.")
    if inference.calibration and inference.calibration.record()["thresholds"]:
        raise UserError("--onnx cannot hold thresholds. Remove them with: python test.py -r CKPT --fit none")


def add_to_export(inference: Inference, loader: BaseDataLoader, folder: Path, name: str, int8: bool) -> str:
    """Write onnx/ in a folder that holds the model and its tokenizer. Return a section for the card."""
    model = inference.model
    assert isinstance(model, TransformerModel)
    with quiet_transformers():  # as it was saved, and so without the fast paths
        transformer = type(model.transformer).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    segments = (
        ["token_type_ids"] if model.reads_segments and "token_type_ids" in loader.tokenizer.model_input_names else []
    )
    pool = model.pooled if isinstance(model, PoolsStates) else None
    graph = graphs.Graph(transformer, ["input_ids", "attention_mask", *segments], pool)

    (place := folder / "onnx").mkdir()
    limit = loader.describe().get("max_length") or loader.tokenizer.model_max_length
    graphs.trace(graph, place / FLOAT)
    graphs.check(graph, place / FLOAT, min(limit, _LONGEST_CHECKED))
    write_json(place / RECORD, _record(inference, loader))
    scores = {}
    if int8:
        graphs.quantize(place / FLOAT, place / INT8)
        scores = _validation_scores(inference, model, place / INT8)

    return template(Path(__file__).with_name("card.md.jinja"), python=repr).render(
        name=name, file=INT8 if int8 else FLOAT, int8=int8, scores=scores, limit=limit, output=graph.output_names[0]
    )


def _record(inference: Inference, loader: BaseDataLoader) -> JsonObject:
    """Return a checkpoint with only what predicting needs. An export is shared, so it has no path and no row's hash."""
    config = inference.config

    def section(key: str) -> JsonObject:
        args = args_of(config.config, key)
        kept = {name: value for name, value in args.items() if name not in (*_PRIVATE, *_OF_TRAINING)}
        return {"type": config[key]["type"], "args": kept}

    settings = {key: config[key] for key in ("name", "loss", "metrics", "test_metrics")}
    return {
        **{key: config.stored[key] for key in ("format_version", "step", "epoch")},
        "rules_version": config.stored.get("rules_version", 1),
        "config": settings | {"n_gpu": 0, "model": section("model"), "data_loader": section("data_loader")},
        "model": describe(inference.model),
        "data_loader": describe(loader),
        "tokenizer": sorted(tokenizer_to_data(loader.tokenizer) or {}),
        "state_dict": {},
    }


def _validation_scores(inference: Inference, model: nn.Module, file: Path) -> dict[str, tuple[float, float]]:
    """Return each metric of the model and of the int8 file, on the run's validation rows. Empty if those are gone."""
    config = copy.copy(inference.config)
    try:
        loader = validation_loader(config, module_data)
    except UserError:
        loader = None
    if loader is None:
        log.info("The int8 file has no scores, as there is no validation data to read.")
        return {}

    loader = held_out_part(loader, seen_keys(config, module_data), "validation")
    quantized = copy.copy(model)
    vars(quantized)["passes"] = OnnxPasses(file)
    with inference.evaluator(loader) as evaluator:
        evaluator = replace(evaluator, metrics=config.init_metrics(module_model), predict=False)
        before, after = evaluator.run().scores, replace(evaluator, model=quantized).run().scores
    scores = {name: (before[name], after[name]) for name in before}
    for name, pair in scores.items():
        log.info("Validation %s: %.4g in float32, and %.4g in int8.", name, *pair)
    return scores
