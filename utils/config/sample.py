"""Keeping a config that names its own training file from being scored on the sample data that it inherits."""

import glob

from utils.config.paths import args_of, value_at
from utils.text.files import address_of, local_path, locate, stands_alone
from utils.types import Config, Json, JsonObject

_SAMPLE = "sample://"


def leave_sample_data(config: Config, inherited: Config, own: Config) -> None:
    """Drop the sample's splits and hold out a tenth, as --data does. `config` is `own` merged over `inherited`."""
    files, own_files = _data_files(config), _data_files(own)
    data_dir = str(value_at(config, "data_loader.args.data_dir") or ".")
    in_sample = data_dir.startswith(_SAMPLE)
    was_in_sample = str(value_at(inherited, "data_loader.args.data_dir")).startswith(_SAMPLE)

    # A name that is here means the file here, unless the config asks for the sample itself.
    for split, patterns in own_files.items():
        if (
            in_sample
            and not args_of(own, "data_loader").get("data_dir")
            and all(map(_is_here, _listed(patterns) or [""]))
        ):
            files[split] = locate(patterns) if isinstance(patterns, str) else list(map(locate, patterns))

    def is_of_sample(name: str) -> bool:
        """Return whether it is one of the sample's files, or the name of one that the user's data_dir lacks."""
        address = address_of(data_dir, name)
        return address.startswith(_SAMPLE) or (
            was_in_sample and not stands_alone(name) and "://" not in address and not _is_here(address)
        )

    addresses = [address_of(data_dir, name) for name in _listed(own_files.get("train") and files["train"])]
    if not addresses or addresses[0].startswith(_SAMPLE):
        return
    for split in ("valid", "test"):
        if split in own_files or not any(map(is_of_sample, _listed(files.get(split)))):
            continue
        del files[split]
        args = args_of(config, "data_loader")
        if split == "valid" and "validation_split" not in args_of(own, "data_loader"):
            config["data_loader"]["args"] = args | {"validation_split": args.get("validation_split") or 0.1}


def _data_files(config: Config) -> JsonObject:
    """The config has not been checked yet, so anything may stand in their place."""
    files = value_at(config, "data_loader.data_files")
    return files if isinstance(files, dict) else {}


def _listed(patterns: Json) -> list[str]:
    names = patterns if isinstance(patterns, list) else [patterns]
    return [name for name in names if isinstance(name, str)]


def _is_here(name: str) -> bool:
    return bool(name) and "\0" not in name and (local_path(name).exists() or bool(glob.glob(str(local_path(name)))))
