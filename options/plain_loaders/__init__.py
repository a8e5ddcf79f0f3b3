"""Training on a plain torch DataLoader, or on any other iterable of batches that has a length."""

from options.plain_loaders.loader import PlainLoader

__all__ = ["PlainLoader"]
