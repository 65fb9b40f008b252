"""The TOML configuration of a study, and the discovery of its target domains."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from regraft.config import BaseConfig
from regraft.data.corpora.blitzer import find_review_files
from regraft.data.source import Source
from regraft.domain.self_training.config import Method
from regraft.errors import RegraftError, add_error_location, wrap_read_errors

type StudyStage = Literal["source", "in-domain"] | Method


@dataclass(frozen=True)
class Domain:
    """A target domain with its two labelled splits, and the total size of its files."""

    name: str
    train: Source
    test: Source
    size_bytes: int


class StudyConfig(BaseConfig):
    """The keys of a study's TOML file."""

    model: str
    source: str  # the labelled texts of the source domain
    targets: str  # a directory with one subdirectory for each target domain
    domains: tuple[str, ...] | int | None = None  # names, or the N largest, or all
    source_rows: int | None = Field(None, ge=2)
    target_rows: int | None = Field(None, ge=2)  # a limit on each domain's training split
    label_map: dict[str, str] = Field(default_factory=dict)  # from the targets' labels to the source's
    methods: tuple[Method, ...] = ("mlm-embeddings", "mlm-overlay", "self-train")
    teacher: str | tuple[str, ...] | None = None  # for self-train; None selects the default teacher
    training: dict[StudyStage, dict[str, Any]] = Field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> StudyConfig:
        """Read and validate a TOML file."""
        with wrap_read_errors(str(path)):
            fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        with add_error_location(str(path)):
            return cls(**fields)

    def find_domains(self, data_directory: Path) -> list[Domain]:
        """Return the domains that `domains` selects among the subdirectories of `targets`."""
        targets_directory = data_directory / self.targets
        candidates = [self._read_domain(path) for path in sorted(targets_directory.glob("*")) if path.is_dir()]
        available = [domain for domain in candidates if domain]
        if not available:
            raise RegraftError(
                f"{targets_directory} has no subdirectory with .review files, or with train.* and test.* files. "
                "Check `data`."
            )
        if isinstance(self.domains, tuple):
            return [_find_domain_by_name(name, available, targets_directory) for name in dict.fromkeys(self.domains)]
        if self.domains is not None and not 1 <= self.domains <= len(available):
            raise RegraftError(f"domains is {self.domains}, but {targets_directory} has {len(available)}.")
        largest = sorted(available, key=lambda domain: -domain.size_bytes)[: self.domains]
        return sorted(largest, key=lambda domain: domain.name)

    def _read_domain(self, directory: Path) -> Domain | None:
        """Return None unless `directory` has .review files, or exactly one train.* and one test.* file."""
        files = find_review_files(directory)
        train_path = directory
        test_path = directory
        if not files:
            train_files = list(directory.glob("train.*"))
            test_files = list(directory.glob("test.*"))
            if len(train_files) != 1 or len(test_files) != 1:
                return None
            train_path = train_files[0]
            test_path = test_files[0]
            files = [train_path, test_path]
        return Domain(
            directory.name,
            train=Source(location=str(train_path), limit=self.target_rows),
            test=Source(location=str(test_path)),
            size_bytes=sum(file.stat().st_size for file in files),
        )


def _find_domain_by_name(name: str, domains: list[Domain], targets_directory: Path) -> Domain:
    """Match exactly or by a unique prefix, so that `kitchen` finds Blitzer's `kitchen_&_housewares`."""
    exact_matches = [domain for domain in domains if domain.name.casefold() == name.casefold()]
    matches = exact_matches or [domain for domain in domains if domain.name.casefold().startswith(name.casefold())]
    if len(matches) != 1:
        domain_names = ", ".join(domain.name for domain in domains)
        raise RegraftError(f"{name!r} matches {len(matches)} domains of {targets_directory}, which has {domain_names}.")
    return matches[0]
