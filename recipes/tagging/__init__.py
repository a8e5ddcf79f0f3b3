"""Tagging tokens and finding entities."""
