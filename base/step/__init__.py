"""The machinery of one step: weighting the loss, tracking parameters, and undoing a step that failed."""
