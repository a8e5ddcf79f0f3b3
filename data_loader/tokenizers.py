"""Training a tokenizer on the training text. The same text always gives the same vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from utils.config.arguments import Positive, Signature
from utils.errors import ConfigError
from utils.log import log, show_bars
from utils.pretrained import Tokenizer, UntrainedTokenizer

SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}

Texts = Callable[[], Iterable[str]]  # called once for each pass, so that the corpus is never held in memory


@dataclass
class _Settings:
    vocab_size: Positive = 30_000
    min_frequency: Positive = 1
    lowercase: bool = False


def fit_tokenizer(tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """`tokenizer` itself, unless the config asked to train one."""
    if not isinstance(tokenizer, UntrainedTokenizer):
        return tokenizer
    from transformers import PreTrainedTokenizerFast

    settings = _Settings(**Signature.of(_Settings).check(tokenizer.args, "tokenizer.args"))
    if settings.vocab_size <= len(SPECIAL):
        raise ConfigError(f"tokenizer.args.vocab_size must be above {len(SPECIAL)}, the number of special tokens.")
    backend = {"wordpiece": _wordpiece, "bpe": _bpe, "word": _word}[tokenizer.kind](settings, texts)
    marks = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    log.info("Trained a %s tokenizer with %d tokens.", tokenizer.kind, backend.get_vocab_size())
    names = ["input_ids", "token_type_ids", "attention_mask"]
    mask = AddedToken("[MASK]", lstrip=True, special=True)  # it stands for a word together with the space before it
    backend.add_special_tokens([mask])
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **SPECIAL | {"mask_token": mask})


def _backend(model: Any, settings: _Settings, splitter: Any, decoder: Any = None) -> Backend:
    backend = Backend(model)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * settings.lowercase])
    backend.pre_tokenizer = splitter
    if decoder:
        backend.decoder = decoder
    return backend


def _options(settings: _Settings) -> dict[str, Any]:
    return {"vocab_size": settings.vocab_size, "min_frequency": settings.min_frequency, "show_progress": show_bars()}


def _wordpiece(settings: _Settings, texts: Texts) -> Backend:
    def make(vocabulary: dict[str, int] | None) -> Backend:
        model = models.WordPiece(vocabulary, unk_token="[UNK]")
        return _backend(model, settings, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())

    learner, characters = make(None), set[str]()
    for text in texts():
        characters.update(text)
    alphabet = {piece for character in characters for piece in learner.normalizer.normalize_str(character)}
    # The trainer numbers ##x pieces in hash order and breaks ties by number, unless they are given first.
    pieces = [f"##{c}" for c in sorted(alphabet) if len(learner.pre_tokenizer.pre_tokenize_str(f"a{c}a")) == 1]
    trainer = trainers.WordPieceTrainer(special_tokens=[*SPECIAL.values(), *pieces], **_options(settings))
    learner.train_from_iterator(texts(), trainer)
    return make(learner.get_vocab())  # in which those pieces are ordinary tokens again


def _bpe(settings: _Settings, texts: Texts) -> Backend:
    backend = _backend(models.BPE(), settings, pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        special_tokens=list(SPECIAL.values()), initial_alphabet=alphabet, **_options(settings)
    )
    backend.train_from_iterator(texts(), trainer)
    return backend


def _word(settings: _Settings, texts: Texts) -> Backend:
    counts = Counter(word for text in texts() for word in (text.lower() if settings.lowercase else text).split())
    frequent = sorted((-count, word) for word, count in counts.items() if count >= settings.min_frequency)
    words = list(dict.fromkeys([*SPECIAL.values(), *(word for _, word in frequent)]))[: settings.vocab_size]
    model = models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]")
    return _backend(model, settings, pre_tokenizers.WhitespaceSplit())
