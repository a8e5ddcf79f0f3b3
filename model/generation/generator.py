from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from model.projection import allow_narrowing, logits_at
from model.transformer import TransformerModel, check_length, make_config, make_transformer
from utils.config.arguments import Amount, Count, Positive, Share, Signature
from utils.errors import ConfigError
from utils.pretrained import Tokenizer, end_token_id
from utils.tensors import IGNORE, on_host


@dataclass
class _Decoding:
    """`model.args.generation`. The pretrained model's own settings are not used, so the config tells all."""

    max_new_tokens: Positive
    min_new_tokens: Count = 0
    num_beams: Positive = 1
    length_penalty: float = 1.0
    do_sample: bool = False
    temperature: Amount = 1.0
    top_k: Count = 0
    top_p: Share = 1.0
    repetition_penalty: Amount = 1.0
    no_repeat_ngram_size: Count = 0

    def __post_init__(self) -> None:
        if not self.do_sample and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            raise ConfigError("model.args.generation: temperature, top_k and top_p need do_sample to be true.")
        if self.num_beams == 1 and self.length_penalty != 1:
            raise ConfigError("model.args.generation: length_penalty needs num_beams above 1.")
        if self.min_new_tokens > self.max_new_tokens:
            raise ConfigError(f"model.args.generation: min_new_tokens is above the most, {self.max_new_tokens}.")
        if not self.temperature or not self.repetition_penalty:
            raise ConfigError("model.args.generation: temperature and repetition_penalty must be above 0.")


class TextGenerator(TransformerModel):
    """An encoder-decoder or a decoder-only model, whichever its config says that it is."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        lengths: list[int],
        end_token: int,
        name: str | None = None,
        architecture: dict[str, Any] | None = None,
        generation: dict[str, Any] | None = None,
        stored_config: dict[str, Any] | None = None,
    ) -> None:
        """`lengths` comes from the loader: the most tokens in an input and in a target. So does `end_token`."""
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

        super().__init__()
        given = Signature.of(_Decoding).check(generation or {}, "model.args.generation")
        given.setdefault("max_new_tokens", lengths[1])
        decoding = _Decoding(**given)
        config = make_config(name, architecture, stored_config, tokenizer)
        self.tokenizer, self.encoder_decoder = tokenizer, config.is_encoder_decoder
        if (
            not self.encoder_decoder
            and getattr(config, "is_decoder", True) is False
            and hasattr(config, "type_vocab_size")
        ):
            raise ConfigError(f"model.args: {config.model_type} is an encoder, which would see the tokens it predicts.")
        if self.encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = tokenizer.pad_token_id
        auto_class = AutoModelForSeq2SeqLM if self.encoder_decoder else AutoModelForCausalLM
        self.transformer = make_transformer(auto_class, config, None if stored_config else name)
        longest = lengths[0], max(lengths[1], decoding.max_new_tokens)
        setting = (
            "max_input_length or max_target_length"
            if self.encoder_decoder
            else "max_input_length plus max_target_length"
        )
        setting += " (or model.args.generation.max_new_tokens)"
        check_length(self.transformer, max(longest) if self.encoder_decoder else sum(longest), setting)
        allow_narrowing(self.transformer.get_decoder())
        self.transformer.generation_config = GenerationConfig(
            **asdict(decoding)
            | {name: float(getattr(decoding, name)) for name in ("temperature", "repetition_penalty")}
            | ({} if decoding.do_sample else {"top_k": None}),  # transformers would refuse to save it
            eos_token_id=sorted({end_token, end_token_id(tokenizer)}),
            pad_token_id=tokenizer.pad_token_id,
            decoder_start_token_id=getattr(config, "decoder_start_token_id", None),
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, **prompts: Tensor) -> Tensor:
        """`targets` [batch, length] is IGNORE where nothing is predicted -> logits [the others, vocabulary]."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        if self.encoder_decoder:
            inputs["decoder_input_ids"] = self.transformer.prepare_decoder_input_ids_from_labels(targets)
        return logits_at(self.transformer, on_host(targets) != IGNORE, **inputs)

    def predict(self, data: dict[str, Tensor]) -> list[str | None]:
        """The text for each row that has a prompt, and None for the others. It reads nothing but the prompts."""
        texts: list[str | None] = [None] * len(data["input_ids"])
        if "prompt_ids" in data:
            lengths = data["prompt_lengths"]
            # A ban on repeated n-grams would count a decoder's padding, so then only equal lengths go together.
            apart = self.transformer.generation_config.no_repeat_ngram_size and not self.encoder_decoder
            for group in [lengths == length for length in lengths[lengths > 0].unique()] if apart else [lengths > 0]:
                written = self.generate(data["prompt_ids"][group, : lengths[group].max()], lengths[group])
                for row, text in zip(group.nonzero().flatten().tolist(), written, strict=True):
                    texts[row] = text
        return texts

    def generate(self, ids: Tensor, lengths: Tensor) -> list[str]:
        """ids [batch, length], padded on the right."""
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        if self.encoder_decoder:
            mask = places < lengths[:, None]
        else:
            # Pad on the left, with the row's first token: a repetition penalty would count the pad token as used.
            places = places - (ids.shape[1] - lengths[:, None])
            ids, mask = ids.gather(1, places.clamp(min=0)), places >= 0
        output = self.transformer.generate(input_ids=ids, attention_mask=mask.long())
        new = output[:, 1 if self.encoder_decoder else ids.shape[1] :]
        texts = self.tokenizer.batch_decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]
