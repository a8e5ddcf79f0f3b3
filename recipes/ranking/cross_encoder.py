"""The cross-encoder of Hager et al., "Unbiased Learning to Rank Meets Reality" (SIGIR 2024)."""

import copy
import functools

import torch
from torch import Tensor, nn

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from utils.pretrained import PretrainedModel, Tokenizer
from utils.publish.sections import Curves, Section
from utils.types import JsonObject

LEARNS_EXAMINATION = ("two_tower", "dla")


def examination_curve(logits: Tensor, positions: list[int]) -> dict[int, float]:
    """exp(e_k - e_1) at each of `positions`, the first of which stands for position 1."""
    curve = {}
    for position in positions:
        log_ratio = logits[position - 1] - logits[positions[0] - 1]
        curve[position] = float(log_ratio.exp())
    return curve


class CrossEncoder(TransformerModel):
    """`transformer` alone scores relevance. The position table and the masked-LM head only help to train it.

    In evaluation, a position that is deeper than any in training counts as the deepest.
    """

    training_only = ("examination", "token_head")

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str | None = None,
        architecture: JsonObject | None = None,
        stored_config: JsonObject | None = None,
        objective: str | None = None,  # this and the rest come from the loader
        max_length: int | None = None,
        masked_lm: bool = False,
        shown_positions: list[int] | None = None,
        stored_propensities: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        # A classifier with one output, whatever head the named model had.
        config = make_config(name, architecture, stored_config, tokenizer)
        config.id2label = {0: "relevance"}
        config.label2id = {"relevance": 0}
        config.problem_type = None
        if stored_config:  # the weights will come from the checkpoint
            name = None
        self.transformer = make_transformer(AutoModelForSequenceClassification, config, name, pretrained_base)
        check_length(self.transformer, max_length)

        self.token_head: nn.Module | None = None
        if masked_lm:
            self.token_head = _token_head(self.transformer, name)

        self.learns_examination = objective in LEARNS_EXAMINATION
        self.positions = shown_positions or [1]
        self.propensities = (stored_propensities or {}).get("table")  # only for the report
        # Present under every objective, so that one optimizer.groups entry suits them all.
        self.examination = nn.Parameter(torch.zeros(max(self.positions)))

    def forward(
        self, position: Tensor | None = None, masked: Tensor | None = None, **inputs: Tensor
    ) -> dict[str, Tensor]:
        """position [rows], the others [rows, length] -> relevance and examination [rows], tokens [masked, words]."""
        if not self.reads_segments:
            inputs.pop("token_type_ids", None)
        if masked is None or self.token_head is None:
            logits = self.by_length(functools.partial(self.passes.sequence_logits, self.transformer), inputs)
            output = {"relevance": logits[:, 0].float()}
        else:
            logits, states = self.passes.sequence_logits_and_states(self.transformer, masked, **inputs)
            output = {"relevance": logits[:, 0].float()}
            output["tokens"] = self.token_head(inputs_embeds=states[None]).logits[0]

        if position is not None and self.learns_examination:
            position = position.clamp(max=len(self.examination))  # one deeper than any in training counts as the last
            output["examination"] = self.examination[position - 1]
        return output

    def report(self) -> list[Section]:
        """The position bias that was learnt, or else the one that training was given."""
        if self.learns_examination:
            curve = examination_curve(self.examination.detach(), self.positions)
            note = "exp(e_k - e_1), relative to the first position. It is approximate for two-tower."
            return [Curves("Position bias", "position", {"learnt": list(curve.items())}, note)]
        if self.propensities:
            points = [(position, value) for position, value in self.propensities]
            return [Curves("Position bias", "position", {"given": points}, "The propensities.")]
        return []


def _token_head(transformer: PretrainedModel, name: str | None) -> nn.Module:
    """The same architecture's masked LM without its body, so that one pass of the encoder serves both heads."""
    from transformers import AutoModelForMaskedLM

    head = make_transformer(AutoModelForMaskedLM, copy.deepcopy(transformer.config), name)

    # An output layer that is tied to the embeddings must be tied to those of the body that is kept.
    output_layer = head.get_output_embeddings()
    if output_layer.weight is head.get_input_embeddings().weight:
        output_layer.weight = transformer.get_input_embeddings().weight

    setattr(head, head.base_model_prefix, _NoBody())
    return head


class _NoBody(nn.Module):
    """A placeholder for an encoder, which passes on the hidden states that it is given as `inputs_embeds`."""

    def forward(self, *_args: object, inputs_embeds: Tensor, **_kwargs: object) -> object:
        from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=inputs_embeds)
