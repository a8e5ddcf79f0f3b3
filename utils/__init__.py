from utils.devices import prepare_device

__all__ = ["prepare_device"]
