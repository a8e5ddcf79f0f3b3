"""Whether the project works on this machine's GPUs, and how fast. Run it with `make gpu-check`."""
