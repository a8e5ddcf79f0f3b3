"""Models, losses, metrics, optimizers and schedules. A config can name anything defined in a file in this folder."""
