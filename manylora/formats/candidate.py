"""A path whose format is not known yet, as each format's recogniser and reader see it."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from manylora.formats.described import Described
from manylora.storage.archives import Member
from manylora.storage.tensors import LazyTensor


@dataclass
class Candidate:
    path: Path  # a file or a folder
    facts: Described
    prefers_model: bool = False  # decides a folder that holds both a model and an adapter
    tensors: dict[str, LazyTensor] | None = None  # kept by hf.reader.tensors_of, since a pickle is slow to open

    @functools.cached_property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @property
    def folder(self) -> Path:
        """The path itself, or the folder that holds the file."""
        return self.path if self.is_folder else self.path.parent

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes of the file, up to the end of tar's magic number."""
        return Member.whole(self.path).head(262)

    def has(self, *names: str) -> bool:
        """Whether the path is a folder that holds any of these files."""
        return any(os.path.exists(self.path / name) for name in names)  # noqa: PTH110 (never raises)

    def lies_beside(self, *names: str) -> bool:
        """Whether the folder that holds the path also holds any of these files."""
        return Candidate(self.path.parent, self.facts).has(*names)
