"""data_loader.args.windows: a classifier reads a long text in parts, and gives the mean of their outputs."""

from options.windows.pooling import Windows, text_limit, usage

__all__ = ["Windows", "text_limit", "usage"]
