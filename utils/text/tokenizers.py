"""A loader's tokenizer, which may have yet to be trained."""

from collections.abc import Callable, Iterable

from utils.options import load_option
from utils.pretrained import Tokenizer, UntrainedTokenizer

# Those of a new tokenizer, in the order of their ids.
SPECIAL = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}

Texts = Callable[[], Iterable[str]]  # called once for each pass, so that the corpus is never held in memory


def fit_tokenizer(tokenizer: Tokenizer, texts: Texts) -> Tokenizer:
    """Return `tokenizer` itself, unless the config asked to train one."""
    if isinstance(tokenizer, UntrainedTokenizer):
        return load_option("new_tokenizers", f"tokenizer.type {tokenizer.kind}").train_tokenizer(tokenizer, texts)
    return tokenizer
