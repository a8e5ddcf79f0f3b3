"""What an export needs so that vLLM and llama.cpp read it as transformers does."""

import contextlib
import json
import shutil
from pathlib import Path

from utils.errors import UserError
from utils.files import write_json
from utils.pretrained import from_hub


def spell_out_greedy(folder: Path) -> None:
    """vLLM ignores do_sample, and would sample at a temperature of 1."""
    file = folder / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    if settings and not settings.get("do_sample"):
        write_json(file, settings | {"temperature": 0.0})  # which transformers reads, but would not have written


def copy_sentencepiece(base: str, folder: Path) -> None:
    """llama.cpp's converter reads the base's tokenizer.model for Gemma and Phi-3, and transformers does not save it."""
    from transformers.utils import cached_file

    with contextlib.suppress(UserError), from_hub(base, "model.args.name") as source:
        file = cached_file(source["pretrained_model_name_or_path"], "tokenizer.model", local_files_only=True)
        shutil.copyfile(file, folder / "tokenizer.model")
