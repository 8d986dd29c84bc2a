"""The file of --keep-adapters: what clients have loaded, uploaded and unloaded. docs/server.md has its format."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import Field

from manylora.errors import ManyLoraError, StoreError, show
from manylora.frontend.openai.body import Body
from manylora.storage.files import read_json

FORMAT = 1
_UPLOAD = re.compile(r"[0-9a-f]+\.safetensors")


class Kept(Body):
    """What became of one name."""

    action: Literal["load", "upload", "unload"]
    path: str = ""  # or URL, of a load
    version: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""


class _File(Body):
    format: int
    adapters: dict[str, Kept]


class KeptAdapters:
    """The caller holds a lock around changes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._uploads = path.with_name(f"{path.name}.uploads")
        self.entries: dict[str, Kept] = {}
        if path.exists():
            values = read_json(path).values
            if (found := values.get("format")) != FORMAT:
                raise ManyLoraError(f"{path} has the format {show(found)}; this release keeps adapters in {FORMAT}")
            try:
                self.entries = _File.read(values, "it").adapters
            except ManyLoraError as error:
                raise ManyLoraError(f"{path}: {error}") from None
        else:
            self._write({})  # so that a path that cannot be written shows at the start

    def upload_path(self, entry: Kept) -> Path:
        return self._uploads / f"{entry.version}.safetensors"

    def set(self, name: str, entry: Kept | None, upload: Path | None = None) -> None:
        """Records a name's entry, or with None, forgets the name. `upload` is the file that an upload has to keep."""
        if entry and upload:
            with _replacing(self.upload_path(entry), make_folder=True) as target, upload.open("rb") as source:
                shutil.copyfileobj(source, target)
        self._write({key: each for key, each in (self.entries | {name: entry}).items() if each})
        used = {self.upload_path(each) for each in self.entries.values() if each.action == "upload"}
        with contextlib.suppress(OSError):
            for path in self._uploads.iterdir():
                if _UPLOAD.fullmatch(path.name) and path not in used:
                    path.unlink()

    def _write(self, entries: dict[str, Kept]) -> None:
        adapters = {name: {field: value for field, value in entry if value} for name, entry in entries.items()}
        with _replacing(self._path) as file:
            file.write(json.dumps({"format": FORMAT, "adapters": adapters}, indent=2).encode() + b"\n")
        self.entries = entries


@contextlib.contextmanager
def _replacing(path: Path, *, make_folder: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that takes the path's place once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        if make_folder:
            path.parent.mkdir(exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise StoreError(f"cannot write {path}, which --keep-adapters needs: {error.strerror}") from None
