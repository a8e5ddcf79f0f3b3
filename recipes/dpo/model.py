"""A chat model that gives the log-probability of whole answers."""

import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.dpo.prefix_tree import shared_states_at
from recipes.generation import unpadded
from recipes.generation.chat import ChatModel
from recipes.generation.log_probs import log_probs_in_chunks
from utils.tensors import IGNORE, logits_of, on_host, take
from utils.types import Json


class PreferenceModel(ChatModel):
    def __init__(self, **options: Json) -> None:
        super().__init__(**options)
        # The reference is scored without dropout, so any in the policy would pass for a reward.
        for module in self.transformer.modules():
            rates = [name for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
            vars(module).update(dict.fromkeys(["p"] if isinstance(module, nn.Dropout) else rates, 0.0))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, **prompts: Tensor
    ) -> dict[str, Tensor]:
        """Each [rows, length] -> {"answers": [rows]}, the summed log-probabilities of each row's targets.

        In training, a mixture of experts may add its "auxiliary_loss".
        """
        is_learnt = on_host(targets) != IGNORE
        labels = take(targets, is_learnt)
        if self._can_share_prompts(input_ids.shape[1]):
            hidden = shared_states_at(self.transformer, is_learnt, input_ids, attention_mask)
            head = functools.partial(unpadded.logits_of, self.transformer)
            vocabulary = self.transformer.config.vocab_size
            output = {"log_probs": log_probs_in_chunks(head, hidden, labels, vocabulary, self._trains_head())}
        else:
            found = super().forward(input_ids, attention_mask, targets)
            output = dict(found) if isinstance(found, Mapping) else {"logits": found}
            if "log_probs" not in output:
                output["log_probs"] = -F.cross_entropy(logits_of(output).float(), labels, reduction="none")

        answers = torch.stack([row.sum() for row in output["log_probs"].split(is_learnt.sum(1).tolist())])
        return {"answers": answers} | {name: output[name] for name in output.keys() & {"auxiliary_loss"}}

    def _can_share_prompts(self, length: int) -> bool:
        """That pass's attention is plainly causal, so the rows must fit in any sliding window."""
        window = getattr(self.transformer.config, "sliding_window", None) or length
        return self.skips_padding and self._takes_fast_path() and length <= window

    def predict(self, data: dict[str, Tensor]) -> list[str | list[str] | None] | dict[str, Tensor]:  # type: ignore[override]
        """The replies to inputs, or what `forward` gives for pairs."""
        return super().predict(data) if "prompt_ids" in data else self(**data)
