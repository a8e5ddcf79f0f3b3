"""Training a tokenizer on the training text. The same text always gives the same vocabulary."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from options.tokens.pieces import training_pieces
from utils.config.validation import Signature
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
    """`tokenizer.args` in the config."""

    vocab_size: Annotated[int, Field(gt=len(SPECIAL))] = 30_000
    min_frequency: PositiveInt = 1
    lowercase: bool = False


def train_tokenizer(tokenizer: UntrainedTokenizer, texts: Texts) -> Tokenizer:
    arguments = Signature(_Settings).check(tokenizer.args, "tokenizer.args")
    settings = _Settings(**arguments)
    train = {"wordpiece": _train_wordpiece, "bpe": _train_bpe, "word": _train_word_level}[tokenizer.kind]
    backend = train(settings, lambda: training_pieces(texts()))
    log.info("Trained a %s tokenizer with %d tokens.", tokenizer.kind, backend.get_vocab_size())
    return _wrap(backend)


def _wrap(backend: Backend) -> Tokenizer:
    """A transformers tokenizer that adds special tokens as BERT's does."""
    from transformers import PreTrainedTokenizerFast

    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    mask = AddedToken("[MASK]", lstrip=True, special=True)  # it stands for a word together with the space before it
    backend.add_special_tokens([mask])
    special_tokens = {**SPECIAL, "mask_token": mask}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **special_tokens,
    )


def _backend(model: models.Model, settings: _Settings, pre_tokenizer: pre_tokenizers.PreTokenizer) -> Backend:
    """The pipeline that every kind shares: normalize, split into words, then apply `model`."""
    steps: list[normalizers.Normalizer] = [normalizers.NFC()]
    if settings.lowercase:
        steps.append(normalizers.Lowercase())
    backend = Backend(model)
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizer
    return backend


def _train_wordpiece(settings: _Settings, texts: Texts) -> Backend:
    learner = _wordpiece_backend(None, settings)
    # The trainer numbers ##x pieces in hash order and breaks ties by number, so its vocabulary would differ from
    # run to run. Giving them first, as special tokens, fixes their numbers.
    pieces = _continuation_pieces(learner, texts)
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_frequency,
        special_tokens=[*SPECIAL.values(), *pieces],
        show_progress=show_bars(),
    )
    learner.train_from_iterator(texts(), trainer)
    # In a new backend, those pieces are ordinary tokens again.
    return _wordpiece_backend(learner.get_vocab(), settings)


def _wordpiece_backend(vocabulary: dict[str, int] | None, settings: _Settings) -> Backend:
    model = models.WordPiece(vocabulary, unk_token="[UNK]")
    backend = _backend(model, settings, pre_tokenizers.BertPreTokenizer())
    backend.decoder = decoders.WordPiece()
    return backend


def _continuation_pieces(backend: Backend, texts: Texts) -> list[str]:
    """Return ##x for each character x of the texts that can occur inside a word, in sorted order."""
    characters = set(itertools.chain.from_iterable(texts()))
    alphabet = set("".join(map(backend.normalizer.normalize_str, characters)))
    # A space or a punctuation mark would split the word.
    return [
        f"##{letter}" for letter in sorted(alphabet) if len(backend.pre_tokenizer.pre_tokenize_str(f"a{letter}a")) == 1
    ]


def _train_bpe(settings: _Settings, texts: Texts) -> Backend:
    """Byte-level, as in GPT-2. Every byte is in the vocabulary, so no text is unknown."""
    backend = _backend(models.BPE(), settings, pre_tokenizers.ByteLevel(add_prefix_space=False))
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_frequency,
        special_tokens=list(SPECIAL.values()),
        initial_alphabet=sorted(pre_tokenizers.ByteLevel.alphabet()),
        show_progress=show_bars(),
    )
    backend.train_from_iterator(texts(), trainer)
    return backend


def _train_word_level(settings: _Settings, texts: Texts) -> Backend:
    """A token for each of the most frequent words. Ties go in alphabetical order."""
    counts = Counter(word for text in texts() for word in (text.lower() if settings.lowercase else text).split())
    frequent = [word for word, count in counts.items() if count >= settings.min_frequency]
    frequent.sort(key=lambda word: (-counts[word], word))

    tokens = list(SPECIAL.values())
    tokens += [word for word in frequent if word not in SPECIAL.values()]
    vocabulary = {token: index for index, token in enumerate(tokens[: settings.vocab_size])}
    model = models.WordLevel(vocabulary, unk_token="[UNK]")
    return _backend(model, settings, pre_tokenizers.WhitespaceSplit())
