"""Text embeddings, for search and retrieval."""
