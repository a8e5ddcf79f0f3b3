"""A decoder-only model that learns every token of its documents."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from options.tokens.scores import perplexity
from recipes.decoder_pretraining.head import log_probs_with_gradient
from recipes.generation import unpadded
from recipes.generation.chat import ChatModel
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE, on_host, take
from utils.types import Json, Nested


class DecoderLM(ChatModel):
    """Any AutoModelForCausalLM model: a pretrained one by `name`, or a new one from `architecture`.

    Like ChatModel, it runs a batch as one row in which no document attends to another, or else a document to a row.
    """

    pads_on_gpu = False  # as documents differ far too much in length

    def __init__(self, tokenizer: Tokenizer, start_token: int, **options: Json) -> None:
        """The loader gives `start_token`, which comes before each document."""
        options["output_format"] = {"keeps_whitespace": True}  # so that a prediction joins on to its text
        super().__init__(tokenizer, **options)
        self.transformer.generation_config.bos_token_id = start_token

        # Many tokenizers pad with their end token, and an embedding's padding row starts at zero and never learns.
        embeddings = self.transformer.get_input_embeddings()
        if isinstance(embeddings, nn.Embedding) and embeddings.padding_idx == start_token:
            embeddings.padding_idx = None
            if not options.get("name"):
                with torch.no_grad():
                    embeddings.weight[start_token].normal_(std=float(embeddings.weight.std()))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, **prompts: Tensor
    ) -> Tensor | dict[str, Tensor]:
        """As ChatModel's, but sooner where the head is trained."""
        parameters = self._learning_head_parameters()
        if not parameters or self.return_logits or not (self.skips_padding and self._takes_fast_path()):
            return super().forward(input_ids, attention_mask, targets)
        is_learnt = on_host(targets) != IGNORE
        hidden = unpadded.hidden_states_at(self.transformer, is_learnt, input_ids, attention_mask)
        head = functools.partial(unpadded.logits_of, self.transformer)
        return {"log_probs": log_probs_with_gradient(head, parameters, hidden, take(targets, is_learnt))}

    def _learning_head_parameters(self) -> list[Tensor]:
        """Return those that get a gradient from this pass. Empty if a hook would see it for each chunk."""
        parameters = list(self.transformer.get_output_embeddings().parameters())
        if not torch.is_grad_enabled() or any(parameter._backward_hooks for parameter in parameters):
            return []
        return [parameter for parameter in parameters if parameter.requires_grad]


class bits_per_byte:  # in lower case like the other metrics, as the name is also the logged one
    """The bits that the model needs for a byte of the text. Unlike perplexity, it can be compared across tokenizers."""

    def statistics(self, output: Nested, target: Mapping[str, Tensor]) -> Sequence[Tensor | int]:
        nats, _ = perplexity().statistics(output, target)
        return nats, target["bytes"].sum()

    def score(self, totals: np.ndarray) -> float:
        nats, text_bytes = totals
        return nats / math.log(2) / text_bytes
