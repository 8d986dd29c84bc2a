"""Downloads from Hugging Face's hub, into its own cache, which transformers shares."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from manylora.errors import ManyLoraError, StoreError, show, some, warn
from manylora.storage.selection import WEIGHT_SUFFIXES, Select, model_files, select_files
from manylora.storage.settings import store_timeout
from manylora.storage.urls import without_credentials

_log = logging.getLogger("manylora")
_ID = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(?P<inside>(/[^./@][^/@]*)*)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?"
)


@dataclass(frozen=True)
class HubId:
    """OWNER/NAME, then perhaps /SUBFOLDER or /FILE, then perhaps @REVISION."""

    repo: str
    inside: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns None for a text that is more likely a mistyped path."""
        if not (found := _ID.fullmatch(text)) or found["repo"].endswith(WEIGHT_SUFFIXES):
            return None
        if found["inside"] and Path(text.partition("/")[0]).is_dir():
            return None
        return cls(found["repo"], found["inside"].lstrip("/"), found["revision"])


def fetch_from_hub(id_: HubId, select: Select, what: str, *, may_be_empty: bool = False) -> Path:
    """Returns the local path of a hub id. If the hub cannot be asked, returns what its cache has."""
    from huggingface_hub import HfApi, constants

    label = f"the {what} {show(f'{id_.repo}/{id_.inside}'.rstrip('/'))}"
    timeout = store_timeout()
    try:
        info = HfApi().model_info(id_.repo, revision=id_.revision, timeout=timeout)
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        if not (cached := _cached(id_, select, label, may_be_empty=may_be_empty)):
            raise _failure(error, label) from None
        if not constants.HF_HUB_OFFLINE:
            _log.warning("%s. The cached files are used", _failure(error, label))
        return cached
    names = [file.rfilename for file in info.siblings or ()]
    if not any(PurePosixPath(name).is_relative_to(id_.inside) for name in names):
        held = sorted({name.partition("/")[0] for name in names})
        raise ManyLoraError(f"{label} does not exist: the repository holds {some(held, 50) or 'nothing'}")
    if may_be_empty and not id_.inside and not select(names):
        needed = [min(names, key=lambda name: name.endswith(WEIGHT_SUFFIXES))]  # so that there is a folder
    else:
        needed = _needed(id_, select, names, label)
    try:
        return _download(id_, str(info.sha), needed) / id_.inside
    except Exception as error:
        raise _failure(error, label) from None


def _cached(id_: HubId, select: Select, label: str, *, may_be_empty: bool) -> Path | None:
    """Returns the path in the hub's cache. transformers caches only the files that it reads, so none is required."""
    import huggingface_hub as hub

    try:
        snapshot = Path(
            hub.snapshot_download(id_.repo, revision=id_.revision, local_files_only=True, ignore_patterns="*")
        )
    except (OSError, ValueError):
        return None
    path = snapshot / id_.inside
    names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    if not (path.is_file() or select(names) or (may_be_empty and path.is_dir())):
        return None
    # A model that lacks a file is refused, but an adapter would be served without it.
    if select is not model_files and not may_be_empty:
        absent = []
        with suppress(Exception):  # the cache may have no list of the files, and older clients keep none
            listed = [file.path for file in hub.get_cached_repo_tree(id_.repo, revision=id_.revision)]
            absent = [name for name in _needed(id_, select, listed, label) if not (snapshot / name).exists()]
        if absent:
            warn(f"{label} is read from the cache, which lacks {some(absent)}. Its answers may differ without them")
    return path


def _needed(id_: HubId, select: Select, names: list[str], label: str) -> list[str]:
    folder, _, only = id_.inside.rpartition("/") if id_.inside in names else (id_.inside, "", "")
    prefix = f"{folder}/" if folder else ""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return [prefix + name for name in select_files(select, inside, only, label)]


def _download(id_: HubId, commit: str, names: list[str]) -> Path:
    """Downloads files of one commit, and returns the commit's folder."""
    from huggingface_hub import hf_hub_download

    def download(name: str, revision: str | None = commit) -> Path:
        return Path(hf_hub_download(id_.repo, name, revision=revision))

    # Weights come last. Otherwise a download that was cut short could pass, offline, for a whole one.
    weights = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    others = [name for name in names if name not in weights]
    with ThreadPoolExecutor(8, "manylora-hub") as threads:
        paths = [*list(threads.map(download, others)), *threads.map(download, weights)]
    first = (others + weights)[0]
    download(first, id_.revision)  # records the branch's commit, by which the cache finds these files offline
    return paths[0].parents[first.count("/")]


def _failure(error: Exception, label: str) -> ManyLoraError:
    from huggingface_hub.errors import HFValidationError

    status = getattr(getattr(error, "response", None), "status_code", None)
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    cause = re.sub(r"\w+://\S+", lambda url: without_credentials(url[0]), " ".join(lines[:2]))
    cause = re.sub(r"(Bearer |\bhf_)\S{8,}", "***", cause)
    kind = ManyLoraError if status in (401, 404) or isinstance(error, HFValidationError) else StoreError
    return kind(f"{label} is not a folder here, and the hub did not supply it: {cause}")
