"""The ways in which a model calls its transformer. options/fast_paths puts a faster subclass in this one's place."""

import torch
from torch import Tensor, nn

from utils.pretrained import PretrainedModel
from utils.tensors import take
from utils.types import Json


def mark_as_built(transformer: nn.Module) -> None:
    """Have each layer note its name in its parent, so that the fast paths can tell what a user has added or moved."""
    for name, module in transformer.named_modules():
        vars(module)["built_as"] = name.rpartition(".")[2]


class Passes:
    """transformers' own forward pass, on a padded batch. `positions` is always bool [batch, length]."""

    def sequence_logits(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        """[batch, labels], of an AutoModelForSequenceClassification."""
        return transformer(**inputs).logits

    def sequence_logits_and_states(
        self, transformer: PretrainedModel, positions: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Those logits, and the last hidden states at `positions`, as [chosen, width]."""
        output = transformer(**inputs, output_hidden_states=True)
        return output.logits, take(output.hidden_states[-1], positions)

    def token_logits(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        """[batch, length, labels], of a model with a head on each token. Those of the padding mean nothing."""
        return self.head_output(transformer(**inputs))

    def head_output(self, output: Json) -> Tensor:
        """Return the logits. An AutoModelForQuestionAnswering has two at each token: for a start and for an end."""
        return output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], -1)

    def token_states(self, transformer: PretrainedModel, **inputs: Tensor) -> Tensor:
        """[batch, length, width], of an AutoModel. Those of the padding mean nothing."""
        return transformer(**inputs).last_hidden_state

    def output_at(self, transformer: PretrainedModel, positions: Tensor, **inputs: Json) -> Json:
        """A language model's output, with logits [chosen, vocabulary] in the order of `tensor[positions]`."""
        output = transformer(**inputs)
        output.logits = take(output.logits, positions)
        return output

    def takes_any_shape(self, transformer: PretrainedModel) -> bool:
        """Return whether it is known to have no layer or hook of the user's that needs [batch, length, width]."""
        return False

    def packs_sequences(self, transformer: PretrainedModel) -> bool:
        """Return whether its attention takes several sequences in one row, with their `sequence_lengths`."""
        return False
