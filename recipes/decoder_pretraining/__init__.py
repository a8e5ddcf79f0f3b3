"""Pretraining a decoder-only language model on plain text."""
