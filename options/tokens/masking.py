"""Choosing the tokens that a masked language model must recover."""

import re

import numpy as np

from utils.errors import ConfigError
from utils.log import log
from utils.pretrained import Tokenizer
from utils.tensors import IGNORE

# ASCII punctuation, and how byte-level BPE and SentencePiece write a line break (Ċ), a tab (ĉ) and a space (Ġ, ▁).
_WORD_BREAK = re.compile(r"[!-/:-@\[-`{-~ĊĉĠ▁]")


class Masker:
    """BERT's masking. Draws from NumPy's global generator, which the loader seeds for each example and epoch."""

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
        self.mask_id = tokenizer.mask_token_id
        self.rate = rate
        self.split = split

        # A special token is never chosen, and never serves as a random replacement.
        self.ordinary = np.ones(len(tokenizer), dtype=bool)
        self.ordinary[tokenizer.all_special_ids] = False
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                self.ordinary[token_id] = False
        self.random_ids = np.flatnonzero(self.ordinary)

        self.word_parts: tuple[np.ndarray, np.ndarray] | None = None
        if whole_word:
            self.word_parts = _word_parts(tokenizer)

    def __call__(self, ids: np.ndarray, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """ids [length] -> (the model's input ids, the labels: IGNORE where nothing was chosen).

        `allowed`, bool [length], limits the positions that may be chosen.
        """
        # Two draws for each token: whether it is chosen, and what then happens to it.
        choice_draws, action_draws = np.random.random((2, len(ids)))
        if self.word_parts is not None:  # every piece of a word takes the draw of the first
            word_starts = self._word_starts(ids, *self.word_parts)
            choice_draws = choice_draws[word_starts]
        chosen = (choice_draws < self.rate) & self.ordinary[ids]
        if allowed is not None:
            chosen = chosen & allowed

        mask_share, random_share, _ = self.split
        masked = chosen & (action_draws < mask_share)
        randomized = chosen & ~masked & (action_draws < mask_share + random_share)

        input_ids = np.where(masked, self.mask_id, ids)
        replacements = np.random.randint(len(self.random_ids), size=randomized.sum())
        input_ids[randomized] = self.random_ids[replacements]
        labels = np.where(chosen, ids, IGNORE)
        return input_ids, labels

    def _word_starts(self, ids: np.ndarray, extends: np.ndarray, extendable: np.ndarray) -> np.ndarray:
        """For each position, the position at which its word starts."""
        word_is_open = extendable[ids] & self.ordinary[ids]
        follows_open_word = np.concatenate([[False], word_is_open[:-1]])
        continues_word = extends[ids] & follows_open_word
        # With the other positions set to 0, a running maximum carries each start through its word.
        starts = np.where(continues_word, 0, np.arange(len(ids)))
        return np.maximum.accumulate(starts)


def warn_about_no_masking(rate: float) -> None:
    if not rate:
        log.warning("data_loader.args.mask_rate is 0, so nothing is masked and the masked-LM loss teaches nothing.")


def _word_parts(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """By id: whether a token can continue a word, and whether its word can go on after it."""
    size = len(tokenizer)
    tokens = tokenizer.convert_ids_to_tokens(list(range(size)))
    tokens = [token or "" for token in tokens]  # an unused id has None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = getattr(backend, "model", None)
    kind = type(model).__name__

    if kind == "WordPiece":  # marks the pieces that continue a word
        prefix = getattr(model, "continuing_subword_prefix", "##")
        extends = [token.startswith(prefix) for token in tokens]
        extendable = [True] * size
    elif kind == "WordLevel":  # every token is a whole word
        extends = [False] * size
        extendable = [False] * size
    else:  # byte-level BPE and SentencePiece mark the start of a word
        extends = [not _WORD_BREAK.match(token) for token in tokens]
        extendable = [_leaves_word_open(token) for token in tokens]
    return np.array(extends), np.array(extendable)


def _leaves_word_open(token: str) -> bool:
    if token in ("Ġ", "▁"):  # a lone space belongs to the word after it
        return True
    return not _WORD_BREAK.match(token[-1:])
