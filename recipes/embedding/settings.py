"""How a text becomes a vector, read from sentence-transformers' files and written to them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from utils.files import write_json
from utils.pretrained import PretrainedConfig, from_hub
from utils.text.files import local_path
from utils.types import Json
from utils.validation import check_section

Pooling = Literal["mean", "cls", "lasttoken", "max"]

_POOLING_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
}


@dataclass
class EmbeddingSettings:
    pooling: Pooling = "mean"
    normalize: bool = True
    truncate_dim: PositiveInt | None = None
    query_prompt: str = ""
    document_prompt: str = ""
    max_length: PositiveInt | None = None
    lowercase: bool = False
    unsupported: list[str] = field(default_factory=list)  # what the base does, and these settings cannot say

    def keep_in(self, config: PretrainedConfig) -> None:
        """Put them in a transformer's config, with which they reach checkpoints, --init and adapters."""
        config.task_specific_params = {"embedding": asdict(self)}

    def write(self, folder: Path, width: int) -> None:
        """Write the files that make a transformer's folder a sentence-transformers model, under their oldest names."""
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if self.normalize else {})
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(paths.items())
        ]
        write_json(folder / "modules.json", modules)

        flags = {flag: mode == self.pooling for flag, mode in _POOLING_FLAGS.items()}
        (folder / "1_Pooling").mkdir()
        write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **flags})

        text = {"max_seq_length": self.max_length, "do_lower_case": self.lowercase}
        write_json(folder / "sentence_bert_config.json", text)
        general = {
            "prompts": {"query": self.query_prompt, "document": self.document_prompt},
            "default_prompt_name": "query" if self.query_prompt == self.document_prompt != "" else None,
            "similarity_fn_name": "cosine",
            "truncate_dim": self.truncate_dim,
        }
        write_json(folder / "config_sentence_transformers.json", general)


def settings_of(config: PretrainedConfig | None, name: str | None) -> EmbeddingSettings:
    """Return those in the files of the model `name`, or else those kept in its config, or else the defaults."""
    if name and (settings := read_settings(name)):
        return settings
    kept = getattr(config, "task_specific_params", None)
    if isinstance(kept, dict) and isinstance(kept.get("embedding"), dict):
        return EmbeddingSettings(**check_section(kept["embedding"], EmbeddingSettings, "task_specific_params"))
    # In a decoder, only the last token has seen the whole text.
    classes = getattr(config, "architectures", None) or ()
    is_decoder = any(kind.endswith(("CausalLM", "LMHeadModel")) for kind in classes)
    return EmbeddingSettings(pooling="lasttoken" if is_decoder else "mean")


def read_settings(name: str) -> EmbeddingSettings | None:
    """Return those of a sentence-transformers model, in a folder or on the Hub. None for any other model."""
    with from_hub(name, "model.args.name"):
        modules = _read_json(name, "modules.json")
        if modules is None:
            return None
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        pooling = _read_json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None
        text = _read_json(name, "sentence_bert_config.json") or {}
        general = _read_json(name, "config_sentence_transformers.json") or {}

        prompts = {key: prompt for key, prompt in (general.get("prompts") or {}).items() if prompt is not None}
        default_prompt = prompts.get(general.get("default_prompt_name"), "")
        document_prompts = [prompts[key] for key in ("document", "passage", "corpus") if key in prompts]
        values = {
            "normalize": "Normalize" in paths,
            "truncate_dim": general.get("truncate_dim"),
            "query_prompt": prompts.get("query", default_prompt),
            "document_prompt": next(iter(document_prompts), default_prompt),
            "max_length": text.get("max_seq_length"),
            "lowercase": bool(text.get("do_lower_case")),
        }
        settings = EmbeddingSettings(**check_section(values, EmbeddingSettings, name))

        settings.unsupported = [f"a {kind} module" for kind in paths.keys() - {"Transformer", "Pooling", "Normalize"}]
        if "message" in (text.get("modality_config") or {}):
            settings.unsupported.append("a chat template")
        if pooling is None:
            settings.unsupported.append("no file that says how to pool")
        else:
            _take_pooling(settings, pooling)
        return settings


def _take_pooling(settings: EmbeddingSettings, pooling: Json) -> None:
    """Newer files name the mode, and older ones have a flag for each."""
    flags = [flag for flag, is_on in pooling.items() if flag.startswith("pooling_mode_") and is_on]
    mode = pooling.get("pooling_mode") or " and ".join(_POOLING_FLAGS.get(flag, flag) for flag in flags) or "mean"
    if mode in _POOLING_FLAGS.values():
        settings.pooling = mode  # type: ignore[assignment]
    else:
        settings.unsupported.append(f"the pooling {mode}")
    if not pooling.get("include_prompt", True):
        settings.unsupported.append("pooling that leaves out the prompt")


def _read_json(name: str, file: str) -> Json:
    """Return None if the model is known not to have that file. With no network, only the Hub's cache can know."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    if local_path(name).exists():
        path = local_path(name) / file
        return json.loads(path.read_bytes()) if path.exists() else None
    try:
        return json.loads(Path(hf_hub_download(name, file)).read_bytes())
    except errors.EntryNotFoundError as error:
        answer = error.__cause__  # a mirror's is a bare 404, which the cache does not note
        is_404 = isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == 404
        if is_404 or try_to_load_from_cache(name, file) is _CACHED_NO_EXIST:
            return None
        raise
