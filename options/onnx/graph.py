"""Tracing a transformer into an ONNX graph, checking that against torch, and quantising it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from model.passes import Passes
from options.onnx.running import Session
from utils.errors import RunError, one_line, require
from utils.pretrained import PretrainedModel

# The lengths of the texts in each batch that is checked. The graph is traced on none of these shapes.
CHECKED = [[1.0], [0.1, 0.02, 0.05, 0.1, 0.03], [0.0], [0.3, 0.0]]  # as shares of the longest
_LIKE_BERT = ("Bert", "Roberta", "XLMRoberta", "Electra")

Pool = Callable[[Tensor, Tensor], Tensor]  # from the last states and the attention mask, to vectors


def _first_token(attention: nn.Module, args: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return output[0][:, :1], *output[1:]


class Graph(nn.Module):
    """What is exported. It gives the logits, or with `pool` the vectors and the states that they come from."""

    def __init__(self, transformer: PretrainedModel, input_names: Sequence[str], pool: Pool | None) -> None:
        super().__init__()
        self.transformer = transformer
        self.input_names = list(input_names)
        self.output_names = ["vectors", "last_hidden_state"] if pool else ["logits"]
        self.pool = pool
        # These classifiers read the first token alone, so the last feed-forward block need not run on the others.
        if type(transformer).__name__.removesuffix("ForSequenceClassification") in _LIKE_BERT:
            transformer.base_model.encoder.layer[-1].attention.register_forward_hook(_first_token)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self.input_names, inputs, strict=True))
        output = self.transformer(**named)
        if self.pool:
            return [self.pool(output.last_hidden_state, named["attention_mask"]), output.last_hidden_state]
        return [Passes().head_output(output)]

    def random_batch(self, lengths: Sequence[int]) -> list[Tensor]:
        config = self.transformer.config
        generator = torch.Generator().manual_seed(0)
        columns = torch.arange(max(lengths))
        mask = columns < torch.tensor(lengths)[:, None]
        ids = torch.randint(5, config.vocab_size, mask.shape, generator=generator)
        tensors = {
            "input_ids": ids.where(mask, config.pad_token_id),
            "attention_mask": mask,
            "token_type_ids": mask & (columns >= min(lengths) // 2),
        }
        return [tensors[name].long() for name in self.input_names]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser report much that a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def trace(graph: Graph, file: Path) -> None:
    shape = {0: "batch", 1: "length"}
    try:
        with _quietly():
            program = torch.onnx.export(
                graph.eval(),
                (graph.random_batch([7, 4, 6]),),
                input_names=graph.input_names,
                output_names=graph.output_names,
                dynamic_shapes=([shape] * len(graph.input_names),),
                verbose=False,
            )
    except Exception as error:  # the exporter's errors share no base class
        kind = graph.transformer.config.model_type
        raise RunError(f"--onnx: torch cannot export this {kind} model: {one_line(error, 300)}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # which has a traceback, with this machine's paths
    program.save(file, external_data=False)  # unless it is too large for one file


@torch.no_grad()
def check(graph: Graph, file: Path, longest: int) -> None:
    """Raise unless the file gives torch's outputs, at other batch sizes, lengths and amounts of padding."""
    session = Session(file)
    for shares in CHECKED:
        lengths = [max(2, round(share * longest)) for share in shares]
        inputs = dict(zip(graph.input_names, graph.random_batch(lengths), strict=True))
        expected = graph(list(inputs.values()))[0]
        found = session.run(graph.output_names[0], inputs)
        if expected.ndim == 3:  # the outputs at the padding mean nothing
            expected, found = (tensor[inputs["attention_mask"].bool()] for tensor in (expected, found))
        if not torch.allclose(found, expected, rtol=0, atol=1e-3 * max(1, expected.abs().max().item())):
            gap = (found - expected).abs().max()
            raise RunError(f"--onnx: the graph differs from the model by {gap:.3g}, on texts of {lengths} tokens.")


def quantize(file: Path, output: Path) -> None:
    """Put the weights in int8, with a scale for each output. The activations are quantised as it runs."""
    model = require("onnx", "onnx", "--int8").load(file)
    del model.graph.value_info[:]  # whose shapes the quantiser would find at odds with its own
    with _quietly():
        # With 7 bits of each weight, the sums cannot saturate on a CPU without VNNI.
        require("onnxruntime.quantization", "onnx", "--int8").quantize_dynamic(
            model, output, per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul", "Gather"]
        )
