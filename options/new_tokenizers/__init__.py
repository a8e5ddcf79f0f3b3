"""Training a tokenizer on the training text, for a model that is trained from scratch."""

from options.new_tokenizers.training import train_tokenizer

__all__ = ["train_tokenizer"]
