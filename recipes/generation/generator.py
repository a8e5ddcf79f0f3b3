"""A model that learns from the reference text, and generates its own when it predicts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from model.transformer import PretrainedBase, TransformerModel, check_length, make_config, make_transformer
from options.tokens.special import end_token_id
from recipes.generation import unpadded
from recipes.generation.decoding import OutputFormat
from recipes.generation.sampling import SeededSampler
from recipes.generation.serving import copy_sentencepiece, spell_out_greedy
from utils.errors import ConfigError
from utils.pretrained import PretrainedConfig, Tokenizer
from utils.tensors import IGNORE, on_host, take
from utils.types import JsonObject, Unfinished
from utils.validation import Fraction, Signature

# Each weight in the config of a mixture of experts, with the outputs that it multiplies.
_ROUTER_LOSSES = {
    "router_aux_loss_coef": ("aux_loss", "encoder_aux_loss", "decoder_aux_loss"),
    "router_z_loss_coef": ("encoder_z_loss", "decoder_z_loss"),
}
_ENCODER_DECODERS = ("t5", "mt5", "bart")
_NOT_DECODING = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version")


@dataclass
class _Decoding:
    """`model.args.generation`. The pretrained model's own settings are not used, so the config tells all."""

    max_new_tokens: PositiveInt
    min_new_tokens: NonNegativeInt = 0
    num_beams: PositiveInt = 1
    length_penalty: float = 1.0
    do_sample: bool = False
    temperature: NonNegativeFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Fraction = 1.0
    repetition_penalty: NonNegativeFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    num_return_sequences: PositiveInt = 1

    @classmethod
    def of(cls, settings: JsonObject, path: str, max_target: int) -> "_Decoding":
        """`path` is the config's key for `settings`."""
        checked = Signature(cls).check(settings, path)
        checked.setdefault("max_new_tokens", max_target)
        decoding = cls(**checked)
        if problem := decoding._problem():
            raise ConfigError(f"{path}: {problem}.")
        return decoding

    def _problem(self) -> str | None:
        """With the settings that would have no effect, or that would fail only at the first validation."""
        has_sampling_settings = self.temperature != 1 or self.top_k != 0 or self.top_p != 1
        if has_sampling_settings and not self.do_sample:
            return "temperature, top_k and top_p need do_sample to be true"
        if self.num_beams == 1 and self.length_penalty != 1:
            return "length_penalty needs num_beams above 1"
        if self.min_new_tokens > self.max_new_tokens:
            return f"min_new_tokens is above max_new_tokens, {self.max_new_tokens}"
        if not self.temperature or not self.repetition_penalty:
            return "temperature and repetition_penalty must be above 0"
        only_samples = self.do_sample and self.num_beams == 1
        if self.num_return_sequences > self.num_beams and not only_samples:
            return "num_return_sequences needs num_beams to be at least as many, or do_sample to be true with one beam"
        return None

    def as_arguments(self) -> JsonObject:
        """For transformers' GenerationConfig."""
        arguments = asdict(self)
        # transformers refuses a whole number for these.
        arguments["temperature"] = float(self.temperature)
        arguments["repetition_penalty"] = float(self.repetition_penalty)
        if not self.do_sample:
            arguments["top_k"] = None  # or transformers would refuse to save the config
        return arguments


class TextGenerator(TransformerModel):
    """An encoder-decoder or a decoder-only model, whichever its config says that it is."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        lengths: Annotated[list[int], Field(min_length=2)],
        end_token: int,
        name: str | None = None,
        architecture: JsonObject | None = None,
        generation: JsonObject | None = None,
        stored_config: JsonObject | None = None,
        output_format: JsonObject | None = None,
        pretrained_base: PretrainedBase | None = None,
        has_old_rules: bool = False,
    ) -> None:
        """The loader gives `lengths`, the most tokens in an input and in an output, `end_token` and `output_format`."""
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

        super().__init__()
        self.max_input = lengths[0]
        self.max_target = lengths[1]
        decoding = _Decoding.of(generation or {}, "model.args.generation", self.max_target)
        self.decoding = decoding.as_arguments()

        config = make_config(name, architecture, stored_config, tokenizer)
        self.tokenizer = tokenizer
        self.encoder_decoder = config.is_encoder_decoder
        if self.encoder_decoder:
            auto_class = AutoModelForSeq2SeqLM
            if getattr(config, "decoder_start_token_id", None) is None:
                config.decoder_start_token_id = tokenizer.pad_token_id
        else:
            auto_class = AutoModelForCausalLM
            _check_is_causal(config)

        if stored_config:  # the weights will come from the checkpoint
            name = None
        self.transformer = make_transformer(auto_class, config, name, pretrained_base)
        self._check_lengths(self.max_input, max(self.max_target, decoding.max_new_tokens))

        # A chat model may stop at the end of its turn or at the end of the text, and ChatModel where its base does.
        listed = self.transformer.generation_config.eos_token_id if name else None
        self.base_stops: list[int] = [listed] if isinstance(listed, int) else list(listed or ())
        end_tokens = {end_token, end_token_id(tokenizer)}
        fields = Signature(OutputFormat).check(output_format or {}, "model.args.output_format")
        self.output_format = OutputFormat(**fields)
        # A translation begins with its language's token.
        language = self.output_format.opening[:1] if getattr(tokenizer, "tgt_lang", None) else []
        self.transformer.generation_config = GenerationConfig(
            **self.decoding,
            eos_token_id=sorted(end_tokens),
            pad_token_id=tokenizer.pad_token_id,
            decoder_start_token_id=self._start_token(),
            forced_bos_token_id=next(iter(language), None),
        )
        # The loss that balances a mixture's experts is over all the tokens of a pass, so a batch is best not split.
        self.mixes_rows = bool(getattr(config.get_text_config(), "output_router_logits", False))
        self.has_old_rules = has_old_rules

    def decode_with(self, settings: JsonObject, path: str) -> None:
        """In place of model.args.generation. `path` is the config's key for `settings`."""
        decoding = _Decoding.of(settings, path, self.max_target)
        self._check_lengths(self.max_input, max(self.max_target, decoding.max_new_tokens))
        self.decoding = decoding.as_arguments()
        self.transformer.generation_config.update(**self.decoding)

    def _start_token(self) -> int | None:
        """What the decoder is first given in training. mBART takes it from the end of the target: its language."""
        config = self.transformer.config
        prepare = getattr(self.transformer, "prepare_decoder_input_ids_from_labels", None)
        if self.encoder_decoder and prepare and self.output_format.closing:
            return int(prepare(torch.tensor([self.output_format.closing * 2]))[0, 0])
        return getattr(config, "decoder_start_token_id", None)

    def _check_lengths(self, max_input: int, max_output: int) -> None:
        """A decoder-only model holds the input and the output in one sequence."""
        if self.encoder_decoder:
            longest = max(max_input, max_output)
            setting = "max_input_length or max_target_length"
        else:
            longest = max_input + max_output
            setting = "max_input_length plus max_target_length"
        check_length(self.transformer, longest, f"{setting} (or model.args.generation.max_new_tokens)")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, **prompts: Tensor
    ) -> Tensor | dict[str, Tensor]:
        """`targets` [batch, length] is IGNORE where nothing is predicted -> logits [the others, vocabulary].

        `prompts` are the batch's other entries, which only `predict` reads. In training, a model with a loss of its
        own gives a dict of the "logits" and that "auxiliary_loss".
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        if self.encoder_decoder:
            inputs["decoder_input_ids"] = self._decoder_inputs(targets)
        positions = on_host(targets) != IGNORE
        if not self.training or not self.mixes_rows:
            return self.passes.output_at(self.transformer, positions, **inputs).logits
        if self.encoder_decoder:  # NLLB-MoE computes its routers' loss only when it is given labels
            output = self.transformer(**inputs, labels=targets)
            output.logits = take(output.logits, positions)
        else:
            output = self.passes.output_at(self.transformer, positions, **inputs)
        terms = self._router_losses(output)
        return {"logits": output.logits, "auxiliary_loss": sum(terms[1:], terms[0])} if terms else output.logits

    def _router_losses(self, output: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the weighted terms that a mixture of experts adds to its loss in transformers."""
        config = self.transformer.config.get_text_config()
        terms = [
            weight * output[name]
            for setting, names in _ROUTER_LOSSES.items()
            for name in names
            if name in output and (weight := getattr(config, setting, None)) is not None
        ]
        if self.has_old_rules and (self.encoder_decoder or not terms):  # such a run began without them
            return []
        if not terms:
            raise ConfigError(
                f"The loss that balances the experts of {config.model_type} cannot be found. "
                "To train without it, set model.args.architecture.output_router_logits to false."
            )
        return terms

    def export(self, folder: Path, arguments: JsonObject) -> None:
        super().export(folder, arguments)
        if not self.encoder_decoder:
            spell_out_greedy(folder)
            if arguments.get("name"):
                copy_sentencepiece(arguments["name"], folder)

    def head_input(self) -> nn.Module:
        return self.transformer.get_decoder()

    def _decoder_inputs(self, targets: Tensor) -> Tensor:
        """The start token, and then each target but the last."""
        start = self.transformer.generation_config.decoder_start_token_id
        shifted = torch.nn.functional.pad(targets[:, :-1], (1, 0), value=start)
        return shifted.masked_fill(shifted == IGNORE, self.transformer.config.pad_token_id)

    def predict(self, data: dict[str, Tensor]) -> list[str | list[str] | None]:
        """The text for each row that has a prompt, and None for the others. It reads nothing but the prompts.

        With num_return_sequences, a row gets a list of texts.
        """
        texts: list[str | list[str] | None] = [None] * len(data["input_ids"])
        if "prompt_ids" not in data:
            return texts

        count = self.transformer.generation_config.num_return_sequences or 1
        for group in self._groups(data["prompt_lengths"]):
            lengths = data["prompt_lengths"][group]
            ids = data["prompt_ids"][group, : lengths.max()]
            generated = self.generate(ids, lengths)
            for number, row in enumerate(group.nonzero().flatten().tolist()):
                own = generated[number * count : (number + 1) * count]
                texts[row] = own if count > 1 else own[0]
        return texts

    def sample(self, data: dict[str, Tensor], seeds: list[int]) -> list[str]:
        """A text for each row from the model's own distribution, whatever model.args.generation says."""
        plain = _Decoding(self.max_target).as_arguments()
        sampler = SeededSampler(seeds)
        return self.generate(data["prompt_ids"], data["prompt_lengths"], **plain, logits_processor=[sampler])

    def _groups(self, prompt_lengths: Tensor) -> list[Tensor]:
        """The rows that can be generated together, each group as a mask [batch]."""
        has_prompt = prompt_lengths > 0
        bans_repeats = self.transformer.generation_config.no_repeat_ngram_size
        if self.encoder_decoder or not bans_repeats:
            return [has_prompt]
        # A ban on repeated n-grams would count a decoder's padding, so only equal lengths go together.
        distinct_lengths = prompt_lengths[has_prompt].unique()
        return [prompt_lengths == length for length in distinct_lengths]

    def generate(self, ids: Tensor, lengths: Tensor, **options: object) -> list[str]:
        """ids [batch, length], padded on the right. `options` are for transformers' `generate`."""
        if options or not self._decodes_by_itself():
            outputs = self._transformers_generate(ids, lengths, options)
        else:
            outputs = self._decode_greedily([row[:n] for row, n in zip(ids.tolist(), lengths.tolist(), strict=True)])
        end_tokens = self.transformer.generation_config.eos_token_id
        texts = []
        for new_ids in outputs:
            text = self.output_format.text(self.tokenizer, new_ids, end_tokens)
            texts.append(Unfinished(text) if set(end_tokens).isdisjoint(new_ids) else text)
        return texts

    def _decodes_by_itself(self) -> bool:
        """Return whether decoding is plainly greedy, in an architecture for which stepping.py is tested."""
        settings = self.transformer.generation_config.to_diff_dict()
        plain = _Decoding(settings.get("max_new_tokens", 0)).as_arguments()
        is_greedy = all(plain.get(key) == value for key, value in settings.items() if key not in _NOT_DECODING)
        config = self.transformer.config
        rescales = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
        is_known = config.model_type in _ENCODER_DECODERS or (unpadded.is_known(self.transformer) and not rescales)
        return is_greedy and is_known and self.passes.takes_any_shape(self.transformer)

    @torch.no_grad()
    def _decode_greedily(self, prompts: list[list[int]]) -> list[list[int]]:
        from recipes.generation.stepping import Decoder, EncoderDecoder, decode_greedily  # which imports transformers

        settings = self.transformer.generation_config
        if self.encoder_decoder:
            return decode_greedily(
                EncoderDecoder(self.transformer, prompts), settings.max_new_tokens, settings.eos_token_id
            )
        # Padding after a shared opening would take up part of a sliding window.
        has_window = bool(getattr(self.transformer.config, "sliding_window", None))
        decoder = Decoder(self.transformer, prompts, shares_opening=not has_window and len(prompts) > 1)
        return decode_greedily(decoder, settings.max_new_tokens, settings.eos_token_id)

    def _transformers_generate(self, ids: Tensor, lengths: Tensor, options: dict[str, object]) -> list[list[int]]:
        width = ids.shape[1]
        columns = torch.arange(width, device=ids.device).expand_as(ids)
        if self.encoder_decoder:
            mask = columns < lengths[:, None]
            first_new = 1  # the output begins with the decoder's start token
        else:
            # A decoder continues from the last column, so move the padding to the left. Pad with the row's first
            # token, since a repetition penalty would count the pad token as used.
            padding = width - lengths[:, None]
            source_columns = columns - padding
            ids = ids.gather(1, source_columns.clamp(min=0))
            mask = source_columns >= 0
            first_new = width  # the output begins with the prompt

        if self.mixes_rows:
            options["output_router_logits"] = False  # whose loss fails on a cache
        output = self.transformer.generate(input_ids=ids, attention_mask=mask.long(), **options)
        return output[:, first_new:].tolist()


def _check_is_causal(config: PretrainedConfig) -> None:
    """AutoModelForCausalLM also builds BERT and its kin, which attend in both directions unless is_decoder is set."""
    like_bert = hasattr(config, "type_vocab_size")
    if like_bert and getattr(config, "is_decoder", True) is False:
        raise ConfigError(f"model.args: {config.model_type} is an encoder, which would see the tokens it predicts.")
