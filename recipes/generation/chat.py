"""A decoder-only model that learns the assistant's turns of conversations."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor

from model.transformer import check_length
from recipes.generation import unpadded
from recipes.generation.generator import TextGenerator
from recipes.generation.log_probs import chunk_size, log_probs_in_chunks
from utils.errors import ConfigError
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE, logits_of, on_host, take
from utils.types import Json, JsonObject
from utils.validation import validate


class ChatModel(TextGenerator):
    """TextGenerator, with no padding in its passes, and without ever holding the logits of a whole batch."""

    pads_on_gpu = True  # where attending to each sequence in turn launches more kernels than the padding costs
    most_logits = staticmethod(chunk_size)  # for the estimate of memory

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_padding: bool = True,
        return_logits: bool = False,
        stop_tokens: list[int] | None = None,
        template_tokens: list[int] | None = None,
        **options: Json,
    ) -> None:
        """The loader gives `stop_tokens`, which end a turn, and `template_tokens`, which the chat template writes."""
        super().__init__(tokenizer, **options)
        if self.encoder_decoder:
            raise ConfigError("model.args: ChatModel takes a decoder-only model.")

        # The base may list further tokens that end a turn, such as one after a tool call.
        settings = self.transformer.generation_config
        stops = {*settings.eos_token_id, *validate(stop_tokens or [], list[NonNegativeInt], "model.args.stop_tokens")}
        listed = getattr(self.transformer.config, "eos_token_id", None)
        stops.update(listed if isinstance(listed, list) else [], self.base_stops)
        settings.eos_token_id = sorted(stops)
        self.template_tokens = template_tokens or []
        self.added_tokens = sorted(tokenizer.added_tokens_decoder)
        self.return_logits = return_logits
        self.skip_padding = skip_padding

    def describe(self) -> JsonObject:
        return super().describe() | {"stop_tokens": self.transformer.generation_config.eos_token_id}

    @torch.no_grad()
    def untrained_tokens(self) -> list[int]:
        """Return the template's tokens that pretraining never saw, for LoRA to train their rows.

        Such a row is nearly zero, or nearly that of another added token, so no adapter could tell them apart.
        """
        untrained: set[int] = set()
        for layer in (self.transformer.get_input_embeddings(), self.transformer.get_output_embeddings()):
            table = layer.weight
            usual_norm = table[:: len(table) // 1000 + 1].float().norm(dim=1).median()
            others = F.pad(table[self.added_tokens].float(), (0, 0, 0, 1))  # and a row of zeros
            for token in self.template_tokens:
                is_near = (others - table[token]).norm(dim=1) < usual_norm / 20
                if is_near.sum() > 1:  # as it is near itself
                    untrained.add(token)
        return sorted(untrained)

    @property
    def skips_padding(self) -> bool:  # type: ignore[override]
        is_cpu = self.transformer.get_input_embeddings().weight.is_cpu
        is_wanted = self.skip_padding and (is_cpu or not self.pads_on_gpu)
        return is_wanted and unpadded.is_known(self.transformer) and self.passes.packs_sequences(self.transformer)

    def _check_lengths(self, max_input: int, max_output: int) -> None:
        setting = "max_length (with any rise in model.args.generation.max_new_tokens)"
        check_length(self.transformer, max_input + max_output, setting)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, **prompts: Tensor
    ) -> Tensor | dict[str, Tensor]:
        """`targets` [batch, length] is IGNORE where nothing is learnt -> {"log_probs": [the others]}, of those targets.

        With `return_logits` it returns what TextGenerator does.
        """
        is_learnt = on_host(targets) != IGNORE
        labels = take(targets, is_learnt)
        if not self._takes_fast_path():
            output = super().forward(input_ids, attention_mask, targets)
            if self.return_logits or self.mixes_rows:
                return output
            return {"log_probs": -F.cross_entropy(logits_of(output).float(), labels, reduction="none")}

        if self.skips_padding:
            hidden = unpadded.hidden_states_at(self.transformer, is_learnt, input_ids, attention_mask)
        elif self.skip_padding and self.passes.packs_sequences(self.transformer):
            hidden = take(unpadded.padded_hidden_states(self.transformer, input_ids), is_learnt)
        else:
            body = self.transformer.base_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
            hidden = take(body.last_hidden_state, is_learnt)
        head = functools.partial(unpadded.logits_of, self.transformer)
        if self.return_logits:
            return head(hidden)
        vocabulary = self.transformer.config.vocab_size
        return {"log_probs": log_probs_in_chunks(head, hidden, labels, vocabulary, self._trains_head())}

    def _takes_fast_path(self) -> bool:
        return unpadded.is_known(self.transformer) and self.passes.takes_any_shape(self.transformer)

    def _trains_head(self) -> bool:
        """DataParallel's replicas list no parameters, so look at the weight too."""
        head = self.transformer.get_output_embeddings()
        return head.weight.requires_grad or any(parameter.requires_grad for parameter in head.parameters())

    def stream(self, prompt: Tensor, write: Callable[[str], object]) -> str:
        """The reply to prompt [1, length], which is also given to `write`, piece by piece."""
        settings = self.transformer.generation_config
        reply = _Reply(lambda ids: self.output_format.text(self.tokenizer, ids, settings.eos_token_id), write)
        options: dict[str, object] = {"output_router_logits": False} if self.mixes_rows else {}
        if settings.num_beams == 1:  # the best beam is known only at the end
            options |= {"streamer": reply, "num_return_sequences": 1}
        reply.lead = self.output_format.lead.strip()
        output = self.transformer.generate(input_ids=prompt, attention_mask=prompt.new_ones(prompt.shape), **options)
        text = reply.decode(output[0, prompt.shape[1] :].tolist())
        reply.show(text)
        return text


class _Reply:
    """A streamer for transformers' `generate`, which gives it the prompt and then each new token."""

    lead = ""  # what the model writes before its reply, which `decode` removes once it is whole

    def __init__(self, decode: Callable[[list[int]], str], write: Callable[[str], object]) -> None:
        self.decode = decode
        self.write = write
        self.ids: list[int] | None = None
        self.shown = ""

    def put(self, tokens: Tensor) -> None:
        if self.ids is None:
            self.ids = []
            return
        self.ids += tokens.flatten().tolist()
        text = self.decode(self.ids).rstrip("\ufffd")  # a character may take several tokens
        if not self.lead.startswith(text):
            self.show(text)

    def show(self, text: str) -> None:
        if text.startswith(self.shown) and text != self.shown:
            self.write(text.removeprefix(self.shown))
            self.shown = text

    def end(self) -> None:
        pass
