"""Model names, and references from a saved artifact to another model. This module does not import torch.

A name is a directory, `owner/model` or `owner/model@revision`. A reference is what an artifact stores in place of a
name: a hub name, or a path relative to the artifact that starts with `./` or `../`. Released versions stored absolute
paths, which are still valid references.
"""

import logging
import os
from pathlib import Path

from regraft.api_client import is_url
from regraft.errors import RegraftError
from regraft.storage.atomic import write_text
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import get_cache_directory

logger = logging.getLogger(__name__)

NameOrPath = str | os.PathLike[str]


def is_local_directory(name: NameOrPath) -> bool:
    """Return whether `name` is an existing directory, which takes precedence over a hub name."""
    return os.path.isdir(os.path.expanduser(name))


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `owner/model@revision` into the repository id and the revision, which is None if absent."""
    if is_local_directory(name):
        return name, None
    repository_id, _, revision = name.partition("@")
    return repository_id, revision or None


def add_revision(name: NameOrPath, revision: str | None) -> str:
    """Return `name@revision`, or `name` if `revision` is None."""
    name = os.fspath(name)
    if revision is None:
        return name
    if is_url(name):
        raise RegraftError("`revision` applies to hub models only, and not to a URL.")
    if is_local_directory(name):
        raise RegraftError(f"`revision` applies to hub models only, and {name} is a local directory.")
    repository_id, name_revision = split_revision(name)
    if name_revision not in (None, revision):
        raise RegraftError(f"`revision` is {revision!r}, but the model name is {name}. Give only one revision.")
    return f"{repository_id}@{revision}"


def resolve_model_name(name: NameOrPath) -> str:
    """Return a name that is valid from any working directory: an absolute path, or the hub name unchanged."""
    if is_local_directory(name):
        return str(Path(name).expanduser().resolve())
    return os.fspath(name)


def create_reference(resolved_name: str, artifact_directory: NameOrPath, fingerprint: str | None = None) -> str:
    """Return the reference to `resolved_name` to store in the artifact at `artifact_directory`.

    `artifact_directory` is the final location, not a staging directory. If `fingerprint` is given, the directory of a
    local model is also recorded in this machine's cache, where `list_reference_candidates` finds it after the
    artifact has moved.
    """
    model_directory = Path(resolved_name)
    if not model_directory.is_absolute():
        return resolved_name
    if fingerprint:
        _record_location(fingerprint, model_directory)
    artifact_directory = Path(artifact_directory).expanduser().resolve()
    if _would_reveal_absolute_path(model_directory, artifact_directory):
        return f"../{model_directory.name}"
    relative_path = model_directory.relative_to(artifact_directory, walk_up=True).as_posix()
    return relative_path if _is_relative_reference(relative_path) else f"./{relative_path}"


def list_reference_candidates(
    reference: str, artifact_directory: NameOrPath, fingerprint: str | None = None
) -> list[str]:
    """Return the names that `reference` may denote, most likely first. They need not exist."""
    if _is_relative_reference(reference):
        artifact_directory = Path(artifact_directory).expanduser().resolve()
        # PEFT itself stores paths that are relative to the working directory.
        candidates = [os.path.normpath(artifact_directory / reference), os.path.abspath(reference)]
    elif os.path.isabs(reference):
        sibling_directory = Path(artifact_directory).expanduser().resolve().parent / Path(reference).name
        candidates = [reference, str(sibling_directory)] if fingerprint else [reference]
    else:
        return [reference]
    if fingerprint:
        candidates += _read_locations(fingerprint)
    return list(dict.fromkeys(candidates))


def resolve_reference(reference: str, artifact_directory: NameOrPath, fingerprint: str | None = None) -> str:
    """Return the resolved name for `reference`: the first candidate that exists, or else the most likely one.

    No weights are read. `Checkpoint.from_reference` also compares each candidate with `fingerprint`.
    """
    candidates = list_reference_candidates(reference, artifact_directory, fingerprint)
    return resolve_model_name(next(filter(is_local_directory, candidates), candidates[0]))


def _is_relative_reference(reference: str) -> bool:
    return reference.split("/")[0] in (".", "..")


def _would_reveal_absolute_path(model_directory: Path, artifact_directory: Path) -> bool:
    """Return whether the relative path would pass through the file system root or name the home directory."""
    if model_directory.anchor != artifact_directory.anchor:
        return True
    common_directory = Path(os.path.commonpath([model_directory, artifact_directory]))
    if common_directory == Path(common_directory.anchor):
        return True
    home_directory = Path(os.path.expanduser("~")).resolve()
    return model_directory.is_relative_to(home_directory) and not common_directory.is_relative_to(home_directory)


def _get_location_directory(fingerprint: str) -> Path:
    # `fingerprint` is read from an artifact's metadata, so it is hashed before it becomes part of a path.
    return get_cache_directory() / "model-locations" / hash_values(fingerprint)


def _record_location(fingerprint: str, model_directory: Path) -> None:
    try:
        write_text(_get_location_directory(fingerprint) / hash_values(str(model_directory)), str(model_directory))
    except (OSError, RegraftError) as error:
        logger.warning("Can't record the location of %s in the cache directory: %s", model_directory, error)


def _read_locations(fingerprint: str) -> list[str]:
    try:
        paths = sorted(_get_location_directory(fingerprint).glob("[!.]*"))
        locations = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
    except OSError:
        return []
    return [location for location in locations if os.path.isabs(location)]
