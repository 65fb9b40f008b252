"""Resolves a model name to a local directory, downloading from the Hugging Face hub if necessary."""

import os
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from regraft.api_client import is_url
from regraft.errors import RegraftError, get_first_line
from regraft.models.names import is_local_directory, split_revision

METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "README.md"]

# If a repository has one of these files, a cached snapshot without it would silently give other results.
_REQUIRED_FILES = [
    "adapter_config.json",
    "chat_template.jinja",
    "config.json",
    "regraft.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"


def fetch_snapshot(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return the directory of `name`. For a hub name, first download the top-level files that match `patterns`.

    `revision` overrides the one in `owner/model@revision`. If the hub is unreachable, the cached snapshot is returned
    even if it lacks weights or optional files, so the caller must check for the files that it needs.
    """
    if is_url(name):  # The message omits it, because it may contain a credential.
        raise RegraftError("Only a base can be a URL. Name other models by a directory or a hub name.")
    path = Path(os.path.expanduser(name))
    if is_local_directory(name):
        return path
    if path.is_file():
        raise RegraftError(f"{name} is a file. Give the model's directory, which contains config.json.")
    repository_id, name_revision = split_revision(name)
    revision = revision or name_revision
    try:
        return _download_or_find_cached_snapshot(repository_id, revision, patterns)
    except HFValidationError as error:
        raise RegraftError(f"Model {name!r} is neither a directory nor a hub name such as owner/model.") from error
    except RevisionNotFoundError as error:
        raise RegraftError(f"{repository_id} has no branch, tag or commit {revision!r} on the hub.") from error
    except OSError as error:
        raise RegraftError(_format_download_error(name, error)) from error


def _download_or_find_cached_snapshot(repository_id: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repository_id, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except LocalEntryNotFoundError as download_error:
        # transformers caches only the files that it reads, so its snapshots lack others, such as README.md.
        required_files = [name for name in _REQUIRED_FILES if any(fnmatch(name, pattern) for pattern in patterns)]
        try:
            return Path(
                snapshot_download(
                    repository_id, revision=revision, allow_patterns=required_files, local_files_only=True
                )
            )
        except LocalEntryNotFoundError:
            raise download_error from download_error.__cause__


def _format_download_error(name: str, error: BaseException) -> str:
    http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(http_error, GatedRepoError):
        repository_id, _ = split_revision(name)
        return f"{name} is gated. Accept its terms at https://huggingface.co/{repository_id}, then {_LOGIN_HINT}."
    is_denied = isinstance(http_error, HfHubHTTPError) and http_error.response.status_code in (401, 403, 404)
    if is_denied or isinstance(http_error, RepositoryNotFoundError):
        return (
            f"Model {name!r} is not a directory and was not found on the hub. If it is private or gated, {_LOGIN_HINT}."
        )
    return f"Model {name!r} is not a directory and could not be downloaded: {get_first_line(error)}"
