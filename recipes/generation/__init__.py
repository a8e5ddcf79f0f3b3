"""Generating text with an encoder-decoder or a decoder, and chat."""
