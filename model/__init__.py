"""Models, losses, metrics and schedules. A config can name anything defined in a file in this folder."""
