"""model.args.lora, freeze and dtype: training and saving a part of a pretrained model."""

import logging

from options.lora.base_weights import with_base_weights
from options.lora.building import build_model, check_model
from options.lora.exported import adapter_files
from options.lora.loading import load_merged
from options.lora.settings import PeftSettings
from options.lora.trained_part import export_adapter

__all__ = [
    "PeftSettings",
    "adapter_files",
    "build_model",
    "check_model",
    "export_adapter",
    "load_merged",
    "with_base_weights",
]

# peft imports bitsandbytes, which then asks for trust in a kernel from the Hub that only its own layer would use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
