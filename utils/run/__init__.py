"""A run on disk: checkpoints, its folder, resuming, monitoring, logs and signals."""
