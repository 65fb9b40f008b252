"""regraft.json: the metadata stored beside a directory's weights, with the format's name and version."""

import json
from pathlib import Path
from typing import ClassVar, Self

from regraft.config import BaseConfig
from regraft.errors import RegraftError, add_error_location, wrap_read_errors
from regraft.storage.atomic import write_text

METADATA_FILE = "regraft.json"


class ArtifactMetadata(BaseConfig):
    """The base class of the metadata of experts, classifiers and overlays."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the directory's regraft.json. Return the defaults if it has none."""
        path = directory / METADATA_FILE
        if not path.exists():
            return cls()
        with wrap_read_errors(str(path)):
            fields = json.loads(path.read_bytes())
        stored_format = fields.pop("format", None) if isinstance(fields, dict) else None
        if stored_format != cls.FORMAT:
            raise RegraftError(f"{path} is not a {cls.FORMAT} file: its format is {stored_format!r}.")
        version = fields.pop("version", None)
        if not isinstance(version, int) or version > cls.VERSION:
            raise RegraftError(
                f"{path} has format version {version}; this regraft reads {cls.VERSION}. Upgrade regraft."
            )
        with add_error_location(str(path)):
            return cls(**fields)

    def to_dict(self) -> dict[str, object]:
        """Return the stored keys and their values. A field's serialization alias, if it has one, is its key."""
        return self.model_dump(exclude_none=True, by_alias=True)

    def save(self, directory: Path) -> None:
        """Write the directory's regraft.json atomically."""
        fields = {"format": self.FORMAT, "version": self.VERSION, **self.to_dict()}
        write_text(directory / METADATA_FILE, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")
