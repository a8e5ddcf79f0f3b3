"""Click logs and graded judgments, as batches of whole queries."""
