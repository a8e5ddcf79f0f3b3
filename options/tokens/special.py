"""A tokenizer's special tokens."""

from utils.errors import ConfigError
from utils.pretrained import Tokenizer


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """By id: those that skip_special_tokens leaves out."""
    found = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return found | {tokenizer.convert_tokens_to_ids(token): token for token in tokenizer.all_special_tokens}


def end_token_id(tokenizer: Tokenizer) -> int:
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token_id is not None:
            return token_id
    raise ConfigError("tokenizer: it has no token to end a text with.")
