"""From generated ids back to a text like the targets that the model learnt."""

import itertools
from dataclasses import dataclass, field

from options.tokens.special import special_tokens
from utils.pretrained import Tokenizer


@dataclass
class OutputFormat:
    """What the loader has found of the targets."""

    opening: list[int] = field(default_factory=list)  # the ids that an encoder-decoder's target has before its text
    closing: list[int] = field(default_factory=list)  # and after it
    lead: str = ""  # what a decoder writes between the prompt and the text, such as a space
    tail: str = ""  # and what a chat model writes between the text and its end token
    learnt_tokens: list[int] = field(default_factory=list)  # special tokens that are part of the text
    keeps_whitespace: bool = False  # whether targets begin or end with any, as code does

    def text(self, tokenizer: Tokenizer, ids: list[int], end_tokens: list[int]) -> str:
        if ids[: len(self.opening)] == self.opening:
            ids = ids[len(self.opening) :]
        ids = list(itertools.takewhile(lambda token_id: token_id not in end_tokens, ids))
        if not self.keeps_whitespace:
            return self._decode(tokenizer, ids).strip().removeprefix(self.lead.strip()).removesuffix(self.tail).strip()
        if self.closing:
            return self._decode(tokenizer, ids)
        # A decoder's output goes on from its prompt. Alone, it would lose a first space to many tokenizers.
        before = tokenizer.encode("a", add_special_tokens=False)
        text = self._decode(tokenizer, before + ids).removeprefix(self._decode(tokenizer, before))
        return text.removeprefix(self.lead)

    def _decode(self, tokenizer: Tokenizer, ids: list[int]) -> str:
        if self.learnt_tokens:
            hidden = special_tokens(tokenizer).keys() - self.learnt_tokens
            ids = [token_id for token_id in ids if token_id not in hidden]
        return tokenizer.decode(ids, skip_special_tokens=not self.learnt_tokens, clean_up_tokenization_spaces=False)
