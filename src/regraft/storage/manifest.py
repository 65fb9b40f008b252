"""Records which files of an output directory regraft wrote, so that it never replaces any other."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from regraft.storage.atomic import write_text
from regraft.storage.metadata import METADATA_FILE

MANIFEST_FILE = ".regraft-manifest.json"

# The files that transformers, PEFT and regraft write when they save a model or an overlay.
_MODEL_FILE_NAME = re.compile(
    r"(regraft|config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|vocab|tekken|model\.safetensors\.index)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|overlay)\.safetensors"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
    r"|vocab\.txt|merges\.txt|held_out\.jsonl|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


def is_model_file(relative_path: str) -> bool:
    """Return whether `relative_path` is a standard file name in a model or overlay directory."""
    return _MODEL_FILE_NAME.fullmatch(relative_path) is not None


def list_files(directory: Path) -> set[str]:
    """Return the relative POSIX paths of the files under `directory`, except regraft's hidden `.regraft-*` entries."""
    relative_paths: set[str] = set()
    for parent, directory_names, file_names in directory.walk():
        directory_names[:] = [name for name in directory_names if not name.startswith(".regraft-")]
        for name in file_names:
            if not name.startswith(".regraft-"):
                relative_paths.add((parent / name).relative_to(directory).as_posix())
    return relative_paths


def write_manifest(directory: Path, relative_paths: Iterable[str]) -> None:
    """Record that regraft wrote `relative_paths` in `directory`."""
    write_text(directory / MANIFEST_FILE, json.dumps({"files": sorted(relative_paths)}, indent=2) + "\n")


def find_managed_files(directory: Path) -> set[str]:
    """Return the relative paths of the existing files in `directory` that regraft wrote.

    Versions up to 0.4 wrote no manifest. Their directories are recognized by `regraft.json`, and their files by name.
    """
    recorded_paths = _read_json_object(directory / MANIFEST_FILE).get("files")
    if isinstance(recorded_paths, list):
        return {path for path in list_files(directory) if path in recorded_paths}
    metadata = _read_json_object(directory / METADATA_FILE)
    # `calibrate` adds a regraft.json to any model directory, but only training records "learned".
    if metadata.get("format") in ("regraft-classifier", "regraft-overlay") or "learned" in metadata:
        return set(filter(is_model_file, list_files(directory)))
    return set()


def _read_json_object(path: Path) -> dict[str, object]:
    """Return an empty dict for a missing or corrupt file, which is no evidence that regraft wrote the directory."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}
