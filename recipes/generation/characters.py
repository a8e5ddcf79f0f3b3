"""Giving a tokenizer the characters of the targets that it cannot write, such as T5's braces and line breaks."""

import re
from collections.abc import Iterable

from tokenizers import decoders, models, pre_tokenizers

from utils.errors import format_names
from utils.log import log
from utils.pretrained import Tokenizer, add_tokens, unknown_token_id


def missing_characters(tokenizer: Tokenizer, targets: Iterable[str]) -> list[str]:
    """Return those that the tokenizer would lose, in order. A vocabulary of whole words has no use for any."""
    if tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, models.WordLevel):
        return []
    whole_tokens = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))
    characters = {character for target in targets for character in whole_tokens.sub("", target)}

    missing: list[str] = []
    rewritten: list[str] = []  # in lower case, say
    for character in sorted(characters):
        if character in tokenizer.decode(_encode(tokenizer, f"a {character} a"), skip_special_tokens=True):
            continue
        is_lost = character in "\n\t" or unknown_token_id(tokenizer) in _encode(tokenizer, character)
        (missing if is_lost else rewritten).append(character)
    if rewritten:
        log.info(f"The tokenizer normalises {format_names(map(repr, rewritten), 20)}, and so will the model's outputs.")
    return missing


def with_characters(tokenizer: Tokenizer, characters: list[str]) -> Tokenizer:
    """Return the tokenizer with a token for each character. The model's embeddings grow to match."""
    add_tokens(tokenizer, characters)
    log.info(f"The tokenizer gains these characters of the targets: {format_names(map(repr, characters), 20)}.")
    is_sentencepiece = tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.decoder, decoders.Metaspace)
    if not is_sentencepiece or hasattr(tokenizer, "src_lang"):  # whose class is needed, to place the language codes
        return tokenizer
    return _keeping_spaces(tokenizer)


def _keeping_spaces(tokenizer: Tokenizer) -> Tokenizer:
    """Return a SentencePiece tokenizer that neither drops the space before an added token nor puts one after it.

    It is of transformers' plain class, as T5's and the like rebuild their own rule for spaces when they are loaded.
    """
    from transformers import PreTrainedTokenizerFast

    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    names = ("extra_special_tokens", "model_max_length", "model_input_names", "truncation_side", "chat_template")
    settings = {name: getattr(tokenizer, name) for name in names} | tokenizer.special_tokens_map
    plain = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    plain.new_token_ids = tokenizer.new_token_ids
    return plain


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer(text_target=text, add_special_tokens=False)["input_ids"]
