"""Uploading an adapter as one commit, with a card that preserves the text of the published one."""

import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, hf_hub_download
from huggingface_hub.errors import (
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from peft.utils import CONFIG_NAME

from ..concepts.serialization import AdapterError
from ..utils.location import Name, Token, normalize_subfolder
from ..utils.output import RECORD_NAME
from ..utils.run_directory import remove_run_leftovers
from .card import CARD_NAME, Card, get_hub_id
from .files import TOKENIZER_FILES, AdapterLocation, raise_as_adapter_error, read_adapters, save_weights

logger = logging.getLogger(__name__)


def push(
    adapter: Name,
    repo_id: str,
    *,
    base_model: str | None = None,
    subfolder: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    token: Token = None,
) -> CommitInfo:
    """Upload the directory `adapter`, of any PEFT type, with `base_model` as the Hub id of its base model.

    Only the weights, the config, the card, the tokenizer and `training.json` are uploaded, so data and checkpoints in
    the same directory stay private. The other arguments are those of `upload_directory`.
    """
    if base_model is not None and get_hub_id(base_model) != base_model:
        raise ValueError(f"`base_model` must be a Hub id, but got {base_model!r}")
    with tempfile.TemporaryDirectory() as temporary_directory, raise_as_adapter_error(f"push {adapter} to {repo_id}"):
        location = AdapterLocation.from_name(Path(adapter))
        root, repo_path = Path(temporary_directory), normalize_subfolder(subfolder)
        (directory := root / repo_path).mkdir(parents=True, exist_ok=True)
        config = location.read_json(CONFIG_NAME) | ({"base_model_name_or_path": base_model} if base_model else {})
        (directory / CONFIG_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_weights(location.load_weights(), directory)
        for name in (CARD_NAME, RECORD_NAME, *TOKENIZER_FILES):
            if path := location.find_file(name):
                shutil.copyfile(path, directory / name)
        remove_run_leftovers(directory)
        return upload_directory(
            root,
            repo_id,
            config.get("base_model_name_or_path"),
            card_name=str(PurePosixPath(repo_path, CARD_NAME)),
            revision=revision,
            private=private,
            create_pr=create_pr,
            commit_message=commit_message,
            token=token,
        )


def upload_directory(
    directory: Path,
    repo_id: str,
    base: str | None,
    *,
    card_name: str = CARD_NAME,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: Token = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | None = None,
) -> CommitInfo:
    """Rewrite the card of a temporary directory and upload it. A corrupt adapter fails before any request.

    `base` is the name of the base model, and `card_name` is the card's path in `directory`. The other arguments are
    those of transformers' `push_to_hub`.
    """
    libraries, api = {name: saved.library for name, saved in read_adapters(directory).items()}, HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:
        raise AdapterError(f"{repo_id} exists and is public; make it private on the Hub, or choose another repository")
    if revision is not None and not revision.startswith("refs/pr/"):
        try:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        except HfHubHTTPError as error:
            # A pull request needs no write access, although creating the branch does.
            if not (create_pr and error.response.status_code == 403):
                raise

    published = download_card(repo_id, card_name, revision, token)
    card = merge_cards(Card.from_file(directory / card_name), published, repo_id)
    card = card.add_tags([tags] if isinstance(tags, str) else tags or ())
    card = card.describe_libraries(libraries, base, repo_id) if libraries else card.add_metadata(base)
    card.write_file(directory / card_name)
    if base and get_hub_id(base) != base:
        logger.warning(
            "%s names a local directory as the base model; to publish a Hub id in its place, use peft-rce push --model",
            CONFIG_NAME,
        )
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return api.create_commit(
        repo_id,
        [CommitOperationAdd(path.relative_to(directory).as_posix(), path) for path in files],
        commit_message=commit_message or "Upload adapter",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )


def download_card(repo_id: str, name: str, revision: str | None, token: Token) -> Card:
    """Return the card `name` of a repository, or an empty card if it has none."""
    try:
        return Card.from_file(Path(hf_hub_download(repo_id, name, revision=revision, token=token)))
    except (RemoteEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError):
        return Card()


def merge_cards(local: Card, published: Card, repo_id: str) -> Card:
    """Merge the `local` card into the `published` one, and warn if that replaces published text."""
    if local.text and published.text and published.text not in local.text:
        logger.warning("the text of the local card replaces that of %s, which stays in its history", repo_id)
    return local.merge_earlier(published)
