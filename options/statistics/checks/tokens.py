"""Text that a pretrained tokenizer cannot read."""

from collections.abc import Iterable, Sequence

import numpy as np

from utils.errors import DataError
from utils.pretrained import Tokenizer, unknown_token_id


def check_readable(tokenizer: Tokenizer, texts: Iterable[str], token_ids: Iterable[Sequence[int] | np.ndarray]) -> None:
    ids = np.concatenate(list(token_ids))
    unknown = np.sum(ids == unknown_token_id(tokenizer))
    words = max(sum(len(text.split()) for text in texts), len(ids) / 4)  # as some languages have no spaces
    if unknown > words / 5:
        raise DataError(
            f"The tokenizer cannot read {min(unknown / words, 1):.0%} of the training words. "
            "Set model.args.name to a model for this language, such as FacebookAI/xlm-roberta-base or "
            "google/mt5-small for many languages, or list what it lacks in tokenizer.args.add_tokens."
        )
