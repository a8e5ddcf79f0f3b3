"""What the tokenizer makes of the targets: the characters that it loses, and the special tokens that they hold."""

import json
from collections import Counter

from options.tokens.special import special_tokens
from utils import shell
from utils.errors import format_names
from utils.log import log
from utils.pretrained import Tokenizer
from utils.text.long_texts import LONG


class Coverage:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = special_tokens(tokenizer)
        self.learnt_tokens: set[int] = set()  # special tokens that the targets spell out
        self.rows = 0
        self.rows_with_losses = 0
        self.lost = Counter[str]()  # how many rows lose each character

    def add(self, text: str, ids: list[int], was_cut: bool) -> None:
        """`ids` are those that `text` became, with whatever closes them."""
        self.rows += 1
        spelt_out = self._spelt_out(text, ids)
        self.learnt_tokens |= spelt_out
        if was_cut:  # so that what is counted does not depend on the length limit
            text = text[:LONG]
            ids = self.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
            spelt_out = self._spelt_out(text, ids)
        written = [token_id for token_id in ids if token_id not in self.special or token_id in spelt_out]
        lost = set(text) - set(self.tokenizer.decode(written, clean_up_tokenization_spaces=False)) - {" "}
        self.rows_with_losses += bool(lost)
        self.lost.update(lost)

    def _spelt_out(self, text: str, ids: list[int]) -> set[int]:
        return {token_id for token_id in self.special.keys() & ids if self.special[token_id] in text}

    def warn(self) -> None:
        if not self.lost:
            return
        by_count = sorted(self.lost.items(), key=lambda item: (-item[1], item[0]))
        counts = [f"{character!r} ({count})" for character, count in by_count]
        characters = json.dumps([character for character, _ in by_count[:20]], ensure_ascii=False)
        flag = shell.quote(f"tokenizer.args.add_tokens={characters}")
        log.warning(
            f"{self.rows_with_losses} of {self.rows} training targets have characters that the tokenizer cannot write, "
            f"so the model never will: {format_names(counts, 20)}. Use a model with a byte-level tokenizer, "
            f"or add them with --set {flag}"
        )
