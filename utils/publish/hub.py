"""Uploading to the Hugging Face Hub. The client finds the token itself, so it never passes through this project."""

from pathlib import Path

from utils.errors import RunError, UserError, one_line
from utils.log import log


def check_can_push(repo: str, setting: str) -> None:
    """What can be checked with no network, before any work is done."""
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


def push(folder: Path, repo: str, public: bool, retry: str) -> None:
    """`retry` is the command that does this upload again, without --public."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        is_private = api.model_info(repo).private  # one that exists keeps its visibility
        if not is_private and not public:
            raise UserError(f"{repo} exists and is public, so nothing was uploaded. To publish there: {retry} --public")
        api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Upload the model")
    except RunError:
        raise
    except Exception as error:  # the client's own classes, and those of its HTTP library
        if public:
            retry += " --public"
        raise RunError(f"Could not upload to {repo}: {one_line(error)}\nTry again with: {retry}") from None
    log.info("Uploaded to %s (%s).", address, "private" if is_private else "public")
    if is_private and public:
        log.warning("%s already existed, and is still private. Change that in its settings on the Hub.", repo)
