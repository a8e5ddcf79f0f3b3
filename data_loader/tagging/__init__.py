"""Tagging words and finding entities: see docs/tagging.md."""
