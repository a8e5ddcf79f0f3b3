"""What the recipes that predict tokens share: their loss and metrics, masking, and a cache of tokens on disk."""

from options.tokens.scores import TokenCrossEntropy, masked_accuracy, perplexity

__all__ = ["TokenCrossEntropy", "masked_accuracy", "perplexity"]
