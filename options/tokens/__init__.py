"""What the recipes that predict tokens share: their loss and metrics, masking, a corpus and a cache of its tokens."""

from options.tokens.sample import sample_text
from options.tokens.scores import TokenCrossEntropy, masked_accuracy, perplexity

__all__ = ["TokenCrossEntropy", "masked_accuracy", "perplexity", "sample_text"]
