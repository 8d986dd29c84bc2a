"""Finds a model's or an adapter's files, locally, at a URL or on the hub, and reads JSON."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import Fields
from manylora.storage.hub import HubId, fetch_from_hub
from manylora.storage.remote import Copy, fetch_url
from manylora.storage.selection import Select, matching, model_files
from manylora.storage.urls import is_url

MAX_JSON_BYTES = 64 << 20
_copies: dict[Path, Copy] = {}  # a path says nothing of when its reader is done, so these stay until the process ends

Source = str | os.PathLike[str]


@contextmanager
def reading(path: Source) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ManyLoraError(f"{path} is missing") from None
    except OSError as error:
        raise ManyLoraError(f"cannot read {path}: {error.strerror or error}") from None


def find_path(source: Source, what: str, revision: str | None = None, needed: Select | list[str] = model_files) -> Path:
    """Returns the path of a local file or folder, or downloads a URL or a hub id and returns the copy's path.

    `needed` chooses the files to download: a function of their names, or patterns that need not match any.
    """
    if not isinstance(source, str | os.PathLike) or not str(source) or "\0" in str(source):
        raise ManyLoraError(f"the {what} is {show(source)}; expected a path or a hub id")
    select = partial(matching, needed) if isinstance(needed, list) else needed
    if is_url(os.fspath(source)):
        if needed is model_files or isinstance(needed, list):
            raise ManyLoraError(f"the {what} is a URL, which only an adapter may be; give a folder or a hub id")
        copy = fetch_url(os.fspath(source), select, what)
        return _copies.setdefault(copy.path, copy).path
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with reading(path):
        if path.is_dir():
            return path.resolve()  # ranks run in other directories, and a link may be pointed elsewhere later
        if path.is_file():
            return path.parent.resolve() / path.name  # not resolved: in the hub's cache, its config is beside the link
        if path.exists():
            raise ManyLoraError(f"the {what} {path} is neither a plain file nor a folder")
    if not isinstance(source, str) or not (id_ := HubId.parse(source)):
        raise ManyLoraError(f"the {what} {path} does not exist")
    if revision and id_.revision and revision != id_.revision:
        raise ManyLoraError(f"the {what} is {show(source)}, and the revision {show(revision)}; give one revision")
    id_ = replace(id_, revision=id_.revision or revision)
    return fetch_from_hub(id_, select, what, may_be_empty=isinstance(needed, list))


def read_json(path: Path) -> Fields:
    with reading(path), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise ManyLoraError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, which is too large for a config")
        return parse_json(file.read(), str(path))


def parse_json(data: bytes, path: str) -> Fields:
    refuse_pointer(data, path)
    try:
        values = json.loads(data)  # from bytes, which takes care of a byte order mark and of UTF-16
    except (ValueError, RecursionError) as error:
        raise ManyLoraError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ManyLoraError(f"{path} holds {show(values)}; expected a JSON object")
    return Fields(values, path)


def refuse_pointer(head: bytes, path: Source) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ManyLoraError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
