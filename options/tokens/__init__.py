"""Training a tokenizer, and what the recipes that predict tokens share: a loss, metrics, masking and a cache."""

from options.tokens.scores import TokenCrossEntropy, masked_accuracy, perplexity
from options.tokens.training import train_tokenizer

__all__ = ["TokenCrossEntropy", "masked_accuracy", "perplexity", "train_tokenizer"]
