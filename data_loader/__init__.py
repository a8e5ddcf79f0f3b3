"""Loaders and what they share. A config can name any loader defined in a file in this folder."""
