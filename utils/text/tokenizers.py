"""Training a tokenizer on the training text. The same text always gives the same vocabulary."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from utils.log import log, show_bars
from utils.options import has_option, load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer
from utils.validation import check_section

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
    min_frequency: PositiveInt = 2  # so that a word which occurs once, such as a card number, is never a token
    lowercase: bool = False


def fit_tokenizer(tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """Return `tokenizer` itself, unless the config asked to train one."""
    if not isinstance(tokenizer, UntrainedTokenizer):
        return tokenizer

    settings = _Settings(**check_section(tokenizer.args, _Settings, "tokenizer.args"))
    train = {"wordpiece": _train_wordpiece, "bpe": _train_bpe, "word": _train_word_level}[tokenizer.kind]
    in_pieces = load_option("fast_paths").training_pieces if has_option("fast_paths") else iter
    backend = train(settings, lambda: in_pieces(texts()))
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
    _trained(learner, trainers.WordPieceTrainer, settings, texts, *_continuation_pieces(learner, texts))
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
    return _trained(backend, trainers.BpeTrainer, settings, texts, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _train_word_level(settings: _Settings, texts: Texts) -> Backend:
    """A token for each of the most frequent words. Ties go in alphabetical order."""
    backend = _backend(models.WordLevel(unk_token="[UNK]"), settings, pre_tokenizers.WhitespaceSplit())
    special = re.compile("|".join(map(re.escape, SPECIAL.values())))  # counted as a word, one leaves a gap in the ids
    return _trained(backend, trainers.WordLevelTrainer, settings, lambda: (special.sub(" ", text) for text in texts()))


def _trained(
    backend: Backend,
    kind: Callable[..., trainers.Trainer],
    settings: _Settings,
    texts: Texts,
    *first: str,
    **options: object,
) -> Backend:
    """`first` are tokens that follow the special ones."""
    trainer = kind(
        vocab_size=settings.vocab_size,
        min_frequency=settings.min_frequency,
        special_tokens=[*SPECIAL.values(), *first],
        show_progress=show_bars(),
        **options,
    )
    backend.train_from_iterator(texts(), trainer)
    return backend
