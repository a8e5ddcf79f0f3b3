"""Direct preference optimisation (DPO) of a chat model."""
