"""The policy: a chat model that samples replies, and gives their log-probabilities at the same temperature."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from base import BaseModel
from base.evaluation import eval_mode
from recipes.generation import unpadded
from recipes.generation.chat import ChatModel
from recipes.generation.generator import TextGenerator
from recipes.generation.log_probs import log_probs_in_chunks
from recipes.generation.stepping import Decoder
from recipes.grpo.prefix_tree import prefix_tree
from recipes.grpo.sampling import Sample, write_replies
from utils.tensors import IGNORE, host_copy, logits_of, on_host, take
from utils.types import Json, Unfinished

_GREEDY = {"do_sample": False, "num_beams": 1, "min_new_tokens": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


class GRPOModel(ChatModel):
    # Predicting is the forward pass, so that the loss and the metrics score the same replies.
    predict = BaseModel.predict  # type: ignore[assignment]

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor | None = None, temperature: float = 1.0
    ) -> Json:
        """Return the log-probability of each target that is not IGNORE, or with no targets the reply to each row.

        Each is [batch, length], padded on the right.
        """
        if targets is None:
            return self._replies(input_ids, host_copy(attention_mask).sum(1))
        if not self.shares_prefixes(input_ids.shape[1]):
            logits = logits_of(TextGenerator.forward(self, input_ids, attention_mask, targets)).float()
            return -F.cross_entropy(logits / temperature, take(targets, on_host(targets) != IGNORE), reduction="none")

        def head(hidden: Tensor) -> Tensor:
            logits = unpadded.logits_of(self.transformer, hidden)
            return logits if temperature == 1 else logits.float() / temperature

        tree = prefix_tree(input_ids, attention_mask, targets)
        hidden = self.transformer.base_model(**tree.inputs, use_cache=False).last_hidden_state[0]
        hidden = hidden.index_select(0, tree.nodes)
        vocabulary = self.transformer.config.vocab_size
        log_probs = log_probs_in_chunks(head, hidden, tree.labels, vocabulary, self._trains_head())
        return log_probs.index_select(0, tree.edges)

    def shares_prefixes(self, length: int) -> bool:
        """Return whether, in sequences of that length, a mask alone decides what each token sees."""
        window = getattr(self.transformer.config, "sliding_window", None) or length
        return self.skip_padding and length <= window and self._takes_fast_path()

    @torch.no_grad()
    def write(self, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]], temperature: float) -> list[Sample]:
        """Return a reply for each seed of each prompt. In eval mode, dropout and gradient checkpointing are off."""
        limit = self.decoding["max_new_tokens"]
        with eval_mode([self]):
            decoder = Decoder(self.transformer, prompts, self.shares_prefixes(max(map(len, prompts)) + limit))
            return write_replies(decoder, seeds, temperature, limit, self.transformer.generation_config.eos_token_id)

    def text_of(self, tokens: list[int]) -> str:
        """Return a reply's text, which is Unfinished unless its last token ends a turn."""
        stops = self.transformer.generation_config.eos_token_id
        text = self.output_format.text(self.tokenizer, tokens, stops)
        return text if tokens[-1] in stops else Unfinished(text)

    def _replies(self, ids: Tensor, lengths: Tensor) -> Sequence[str | list[str] | None]:
        """Decode as model.args.generation says. For greedy decoding, `write` is faster than transformers."""
        if self.decoding.items() >= _GREEDY.items():
            prompts = [row[:length] for row, length in zip(host_copy(ids).tolist(), lengths.tolist(), strict=True)]
            return [self.text_of(sample.tokens) for sample in self.write(prompts, [[0]] * len(prompts), 0)]
        with eval_mode([self]):
            data = {"input_ids": ids, "prompt_ids": ids, "prompt_lengths": lengths.to(ids.device)}
            return TextGenerator.predict(self, data)
