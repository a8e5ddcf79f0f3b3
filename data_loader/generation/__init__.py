"""Pairs of input and target text, for encoder-decoder and decoder-only models."""
