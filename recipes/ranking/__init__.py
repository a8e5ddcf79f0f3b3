"""Ranking from clicks."""
