"""Text generation: the model, and metrics on the text that it writes."""
