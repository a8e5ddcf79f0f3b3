"""A cross-encoder, the objectives that train it on clicks, and the ranking metrics."""
