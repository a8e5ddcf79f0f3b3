"""Filling in blanks, after Shen, Quach, Barzilay and Jaakkola, "Blank Language Models" (2020)."""
