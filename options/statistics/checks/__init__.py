"""Noticing likely mistakes. No check changes a result: each stops a run before step 1, or warns."""
