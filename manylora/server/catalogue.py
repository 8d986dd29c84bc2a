"""The changes that clients make to the served adapters: the one place where a client names a path or a URL."""

import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from manylora.errors import ManyLoraError, StoreError, UnknownAdapterError, show
from manylora.formats.peft.in_memory import memory_file, open_upload
from manylora.frontend.engine import Engine
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.tenant import no_such_adapter
from manylora.server.kept import Kept, KeptAdapters
from manylora.server.logs import log
from manylora.server.settings import Settings
from manylora.server.tenants import ADMINISTRATOR, Account, Tenants
from manylora.storage.files import reading
from manylora.storage.urls import is_url, lies_under, without_credentials

_LONGEST_PATH = 4096  # as in Linux. Resolving one takes time that grows with the square of its length
_MEMORY_PATH = re.compile(r"/proc/\d+/fd/\d+")


class Catalogue:
    """Its methods wait for files and for the ranks, so they run on threads."""

    def __init__(self, settings: Settings, tenants: Tenants, engine: Callable[[], Engine]) -> None:
        self._settings = settings
        self._tenants = tenants
        self._engine = engine
        self._kept = KeptAdapters(settings.kept_file) if settings.kept_file else None
        self._loading: list[str] = []  # names that are taken, though not yet registered
        self._added: dict[str, int] = {}  # by clients, with the bytes that each keeps in memory
        self._served_at_start: set[str] = set()
        self._lock = threading.Lock()

    def names(self, account: Account) -> list[str]:
        return [name for name in self._engine().adapters if account.sees(name)]

    def load(self, account: Account, name: str, source: str, *, may_replace: bool) -> str:
        """Returns the adapter's version."""
        with self._lock:
            if not may_replace and (name in self._loading or name in self._engine().adapters):
                raise ManyLoraError(f"an adapter is named {show(name)}; set load_inplace to true to replace it")
            self._loading.append(name)
        try:
            version = self._add(account, name, found := self._confined(account, source))
        finally:
            self._loading.remove(name)
        self._keep(name, Kept(action="load", path=str(found), version=version))
        return version

    def upload(self, account: Account, name: str, file: BinaryIO) -> str:
        version = self._add_upload(account, name, file)
        self._keep(name, Kept(action="upload", version=version), Path(f"/proc/self/fd/{file.fileno()}"))
        return version

    def unload(self, name: str) -> None:
        with self._lock:
            was_kept = self._kept is not None and name in self._kept.entries
            try:
                self._engine().remove_adapter(name)
            except UnknownAdapterError:
                if not (self._kept and was_kept and self._kept.entries[name].action != "unload"):
                    raise no_such_adapter(name) from None
            self._added.pop(name, None)
            if self._kept:
                would_return = name in self._served_at_start or not was_kept
                self._kept.set(name, Kept(action="unload") if would_return else None)

    def restore(self) -> None:
        """Repeats the changes that were kept. One that fails is logged, and stays in the file for the next start."""
        if not self._kept:
            return
        self._served_at_start = set(self._engine().adapters)
        for name, entry in self._kept.entries.items():
            if name in self._served_at_start:  # so that a failure leaves nothing else under this name
                self._engine().remove_adapter(name)
            try:
                version = self._repeat(self._kept, name, entry)
            except ManyLoraError as error:
                log("a kept adapter is not served", logging.ERROR, adapter=name, error=str(error))
            else:
                if version != entry.version:
                    log("a kept adapter's files have changed", logging.WARNING, adapter=name, adapter_version=version)
                log("kept change repeated", action=entry.action, adapter=name)

    def _repeat(self, kept: KeptAdapters, name: str, entry: Kept) -> str:
        if name in self._settings.model_names:
            raise ManyLoraError("it has the base model's name")
        if entry.action == "load":
            return self._add(ADMINISTRATOR, name, self._confined(ADMINISTRATOR, entry.path))
        if entry.action == "upload":
            with memory_file() as file:
                with reading(path := kept.upload_path(entry)), path.open("rb") as saved:
                    shutil.copyfileobj(saved, file)
                return self._add_upload(ADMINISTRATOR, name, file)
        return ""

    def _add_upload(self, account: Account, name: str, file: BinaryIO) -> str:
        try:
            return self._add(account, name, *open_upload(file), size=file.tell())
        except ManyLoraError as error:
            error.args = (_MEMORY_PATH.sub("the upload", str(error)),)
            raise

    def _add(self, account: Account, name: str, source: Any, config: Any = None, *, size: int = 0) -> str:
        if account is not ADMINISTRATOR:
            sizes = [size, *(each for key, each in self._added.copy().items() if key != name and account.manages(key))]
            if len(sizes) > account.max_adapters or sum(sizes) > account.max_upload_bytes:
                raise Refusal(
                    f"that would make {len(sizes)} adapters and {sum(sizes)} uploaded bytes, and you may have "
                    f"{account.max_adapters} and {account.max_upload_bytes}; unload some",
                    403,
                )
        version = self._engine().add_adapter(name, source, config, tenant=account)
        self._added[name] = size
        return version

    def _keep(self, name: str, entry: Kept, upload: Path | None = None) -> None:
        if not self._kept:
            return
        with self._lock:
            try:
                if self._engine().require_adapter(name) == entry.version:  # or a later change has overtaken this one
                    self._kept.set(name, entry, upload)
            except UnknownAdapterError:
                pass
            except StoreError as error:
                raise StoreError(f"adapter {show(name)} is served, but will not be after a restart: {error}") from None

    def _confined(self, account: Account, source: str) -> str | Path:
        """The URL or resolved path, if this account may load it. A refusal is the same whether or not it exists."""
        is_short = len(source) <= _LONGEST_PATH
        if is_url(source):
            for prefix in self._settings.adapter_urls if is_short else ():
                parts = source[len(prefix) :].strip("/").split("/")
                if lies_under(source, prefix) and self._is_own(account, prefix.rstrip("/").rpartition("/")[2], parts):
                    return source
            raise Refusal(
                f"lora_path is {show(without_credentials(source[:_LONGEST_PATH]))}, which is not a URL given by "
                "--allow-adapters-from, followed only by plain names that you may load",
                403,
            )
        folders = self._settings.adapter_folders
        for start in (*folders, Path()) if is_short else ():
            try:  # strictness alone would show whether X exists, in X/../allowed
                found = Path(os.path.realpath(os.path.realpath(start / source), strict=True))
            except (OSError, ValueError):
                continue
            outermost = min(filter(found.is_relative_to, folders), key=lambda each: len(each.parts), default=None)
            if outermost and self._may_read(account, outermost, found):
                return found
        whose = "" if account is ADMINISTRATOR else ", or is not yours"
        raise Refusal(
            f"lora_path is {show(source)}, which is not in any folder given by --allow-adapters-from{whose}", 403
        )

    def _may_read(self, account: Account, allowed: Path, path: Path) -> bool:
        """A path with no owner is anyone's, unless it is the allowed folder, or holds something of another tenant's."""
        if (is_own := self._is_own(account, allowed.name, path.relative_to(allowed).parts)) is not None:
            return is_own
        with reading(path):
            entries = [each.name for each in path.iterdir()] if path.is_dir() else []
        return path != allowed and all(self._is_own(account, "", [name]) is not False for name in entries)

    def _is_own(self, account: Account, allowed_name: str, parts: Sequence[str]) -> bool | None:
        """Whether the first name in a path that has an owner is this account's. None if no name has."""
        if account is ADMINISTRATOR or allowed_name in self._tenants.accounts:
            return account is ADMINISTRATOR or allowed_name == account.name
        others = [each for each in self._tenants.accounts.values() if each.name != account.name]
        served = set(self._engine().adapters)
        for part in filter(None, parts):
            names = {part, Path(part).stem}
            if part == account.name or any(map(account.sees, names)):
                return True
            if names & served or any(part == other.name or any(map(other.sees, names)) for other in others):
                return False
        return None
