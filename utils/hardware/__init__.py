"""Devices, processes, DDP and sharding."""
