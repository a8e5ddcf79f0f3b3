"""The cross-encoder of Hager et al., "Unbiased Learning to Rank Meets Reality" (SIGIR 2024)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from model.projection import allow_narrowing, logits_at
from model.transformer import TransformerModel, check_length, make_config, make_transformer
from utils.pretrained import Tokenizer
from utils.publish.sections import Curves, Section

LEARNS_EXAMINATION = ("two_tower", "dla")


def examination_curve(logits: Tensor, positions: list[int]) -> dict[int, float]:
    """exp(e_k - e_1) at each of `positions`, the first of which stands for position 1."""
    return {position: float((logits[position - 1] - logits[positions[0] - 1]).exp()) for position in positions}


class CrossEncoder(TransformerModel):
    """`transformer` alone scores relevance. The position table and the masked-LM head only help to train it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        name: str | None = None,
        architecture: dict[str, Any] | None = None,
        stored_config: dict[str, Any] | None = None,
        objective: str | None = None,  # this and the rest come from the loader
        max_length: int | None = None,
        masked_lm: bool = False,
        shown_positions: list[int] | None = None,
        stored_propensities: dict[str, Any] | None = None,
    ) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        config = make_config(name, architecture, stored_config, tokenizer)
        config.id2label, config.label2id, config.problem_type = {0: "relevance"}, {"relevance": 0}, None
        name = None if stored_config else name
        self.transformer = make_transformer(AutoModelForSequenceClassification, config, name)
        check_length(self.transformer, max_length)
        self.token_head = _token_head(self.transformer, name) if masked_lm else None
        self.learns_examination, self.positions = objective in LEARNS_EXAMINATION, shown_positions or [1]
        self.propensities = (stored_propensities or {}).get("table")
        # Present under every objective, so that one optimizer.groups entry suits them all.
        self.examination = nn.Parameter(torch.zeros(max(self.positions)))

    def forward(
        self, position: Tensor | None = None, masked: Tensor | None = None, **inputs: Tensor
    ) -> dict[str, Tensor]:
        """position [rows], the others [rows, length] -> relevance and examination [rows], tokens [masked, words]."""
        if not self.reads_segments:
            inputs.pop("token_type_ids", None)
        encoded = self.transformer(**inputs, output_hidden_states=masked is not None)
        output = {"relevance": encoded.logits[:, 0].float()}
        if position is not None and self.learns_examination:  # one deeper than any in training counts as the last
            output["examination"] = self.examination[position.clamp(max=len(self.examination)) - 1]
        if masked is not None and self.token_head is not None:
            output["tokens"] = logits_at(self.token_head, masked, inputs_embeds=encoded.hidden_states[-1])
        return output

    def report(self) -> list[Section]:
        if self.learns_examination:
            curve = examination_curve(self.examination.detach(), self.positions)
            note = "exp(e_k - e_1), relative to the first position. It is approximate for two-tower."
            return [Curves("Position bias", "position", {"learnt": list(curve.items())}, note)]
        given = [(position, value) for position, value in self.propensities or []]
        return [Curves("Position bias", "position", {"given": given}, "The propensities.")] if given else []


def _token_head(transformer: Any, name: str | None) -> nn.Module:
    """The same architecture's masked LM without its body, so that one pass of the encoder serves both heads."""
    from transformers import AutoModelForMaskedLM

    head = make_transformer(AutoModelForMaskedLM, copy.deepcopy(transformer.config), name)
    if head.get_output_embeddings().weight is head.get_input_embeddings().weight:
        head.get_output_embeddings().weight = transformer.get_input_embeddings().weight
    setattr(head, head.base_model_prefix, _NoBody())
    allow_narrowing(head.base_model)
    return head


class _NoBody(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=inputs_embeds)
