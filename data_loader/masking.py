"""Choosing the tokens that a masked language model must recover."""

import re

import numpy as np

from utils.errors import ConfigError
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE


class Masker:
    """Draws from NumPy's global generator, which the loader seeds for each example and epoch."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        rate: float = 0.15,
        split: tuple[float, float, float] = (0.8, 0.1, 0.1),
        whole_word: bool = False,
    ) -> None:
        """`split` is the share of chosen tokens that become the mask token, become a random one, and stay."""
        if tokenizer.mask_token_id is None:
            raise ConfigError("tokenizer: it has no mask token. Use an encoder's tokenizer, or train one.")
        if abs(sum(split) - 1) > 1e-6:
            raise ConfigError(f"data_loader.args.mask_split must add up to 1, but is {list(split)}.")
        self.mask_id, self.rate, self.split = tokenizer.mask_token_id, rate, split
        self.ordinary = np.ones(len(tokenizer), dtype=bool)
        added = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        self.ordinary[[*tokenizer.all_special_ids, *added]] = False
        self.random_ids = np.flatnonzero(self.ordinary)
        self.word_parts = _word_parts(tokenizer) if whole_word else None

    def __call__(self, ids: np.ndarray, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """ids [length] -> (the ids to show, the labels: IGNORE where nothing was chosen)."""
        choice, action = np.random.random((2, len(ids)))
        if self.word_parts is not None:  # every piece of a word takes the draw of the first
            extends, extendable = self.word_parts
            joined = extends[ids] & np.concatenate([[False], (extendable[ids] & self.ordinary[ids])[:-1]])
            choice = choice[np.maximum.accumulate(np.where(joined, 0, np.arange(len(ids))))]
        chosen = (choice < self.rate) & self.ordinary[ids] & (True if allowed is None else allowed)
        shown = np.where(chosen & (action < self.split[0]), self.mask_id, ids)
        swapped = chosen & (action >= self.split[0]) & (action < self.split[0] + self.split[1])
        shown[swapped] = self.random_ids[np.random.randint(len(self.random_ids), size=swapped.sum())]
        return shown, np.where(chosen, ids, IGNORE)


def _word_parts(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """By id: whether a token can continue a word, and whether its word can go on after it."""
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if type(model).__name__ == "WordPiece":
        prefix = getattr(model, "continuing_subword_prefix", "##")
        return np.array([token.startswith(prefix) for token in tokens]), np.ones(len(tokens), dtype=bool)
    if type(model).__name__ == "WordLevel":
        return np.zeros(len(tokens), dtype=bool), np.zeros(len(tokens), dtype=bool)
    # Byte-level BPE and SentencePiece mark a word's start (Ġ, ▁), and write a line break as Ċ.
    breaks = r"[!-/:-@\[-`{-~ĊĉĠ▁]"
    extends = [not re.match(breaks, token) for token in tokens]
    extendable = [token in ("Ġ", "▁") or not re.match(breaks, token[-1:]) for token in tokens]
    return np.array(extends), np.array(extendable)
