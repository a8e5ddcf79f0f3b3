"""Uploading to the Hugging Face Hub. The client finds the token itself, so it never passes through this project."""

import argparse
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from utils import shell
from utils.config.schema import TrainerSettings
from utils.errors import RunError, UserError, one_line
from utils.log import log
from utils.text.files import local_path
from utils.validation import check_section

_MODEL_FILE = re.compile(
    r"(pytorch_|tf_|flax_|adapter_)?model([-.][\w.-]+)?\.(safetensors|bin|h5|msgpack|json)|[\w.-]+\.(spm|model)"
    r"|(adapter_|generation_|tokenizer_)config\.json|(tokenizer|special_tokens_map|added_tokens|target_vocab)\.json"
    r"|vocab\.(txt|json)|merges\.txt|chat_template\.(jinja|json)"
)


def check_can_push(repo: str, setting: str) -> None:
    """Before any work is done."""
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    bad_name = UserError(f"{setting}: expected OWNER/NAME, such as me/my-model, with no .. or -- in it.")
    if "/" not in repo:
        raise bad_name
    try:
        validate_repo_id(repo)
    except ValueError:
        raise bad_name from None
    if not get_token():
        raise UserError(f"{setting} needs a login. Run `hf auth login`, or set HF_TOKEN in the environment.")
    if problem := _token_problem():
        remedy = "Make one with write access at huggingface.co/settings/tokens, and run `hf auth login`"
        raise UserError(f"{setting}: the Hub token {problem}. {remedy}.")


def _token_problem() -> str | None:
    """None too if the Hub cannot be asked now, as it may be back by the time of the upload."""
    from huggingface_hub import get_session
    from huggingface_hub.constants import ENDPOINT
    from huggingface_hub.utils import build_hf_headers

    try:
        response = get_session().get(f"{ENDPOINT}/api/whoami-v2", headers=build_hf_headers(), timeout=10)
        if response.status_code == 401:
            return "is not valid"
        token = response.json()["auth"]["accessToken"]
    except Exception:  # the client's own classes, and those of its HTTP library
        return None
    scopes = (token.get("fineGrained") or {}).get("scoped")
    lacks_write = scopes is not None and not any("write" in str(scope.get("permissions")) for scope in scopes)
    if token.get("role") == "read" or lacks_write:
        return "is read-only"
    return None


def push(folder: Path, repo: str, public: bool, retry: str) -> None:
    """`retry` is the command that does this upload again, without --public."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        is_private = api.model_info(repo).private  # one that exists keeps its visibility
        if not is_private and not public:
            raise UserError(f"{repo} exists and is public, so nothing was uploaded. To publish there: {retry} --public")
        # An earlier model's weights or tokenizer would be loaded along with the new files, or in their place.
        stale = [name for name in api.list_repo_files(repo) if _MODEL_FILE.fullmatch(name)]
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload the model", delete_patterns=stale)
    except RunError:
        raise
    except Exception as error:  # the client's own classes, and those of its HTTP library
        if public:
            retry += " --public"
        raise RunError(f"Could not upload to {repo}: {one_line(error)}\nTry again with: {retry}") from None
    log.info("Uploaded to %s (%s).", address, "private" if is_private else "public")
    if is_private and public:
        log.warning("%s already existed, and is still private. Change that in its settings on the Hub.", repo)


@dataclass
class PushSection:
    """trainer.push_to_hub, which may also be just the name."""

    repo: str
    public: bool = False


def check_settings(settings: TrainerSettings) -> PushSection:
    if isinstance(settings.push_to_hub, str):
        return PushSection(settings.push_to_hub)
    return PushSection(**check_section(settings.push_to_hub, PushSection, "trainer.push_to_hub"))


def push_export(write: Callable[[Path], None], args: argparse.Namespace) -> None:
    """Upload what `write` puts in a folder. `args` are export.py's."""
    flags = [f"--set={change}" for change in args.set or []] + ["--adapter"] * args.adapter
    retry = shell.join(["python", "export.py", "-r", args.resume, *flags, "--push", args.push])
    with tempfile.TemporaryDirectory() as scratch:
        output = local_path(args.output or f"{scratch}/model")
        write(output)
        push(output, args.push, args.public, retry)


def export_flags(settings: TrainerSettings) -> list[str]:
    """Return the flags with which export.py carries out trainer.push_to_hub, or raise if it could not."""
    section = check_settings(settings)
    check_can_push(section.repo, "trainer.push_to_hub")
    return ["--push", section.repo, *["--public"] * section.public]
