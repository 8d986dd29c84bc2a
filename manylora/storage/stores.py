"""Lists and downloads files through fsspec. Every call has a time limit, and no error quotes the store."""

import asyncio
import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from manylora.errors import ManyLoraError, StoreError
from manylora.storage.settings import store_timeout
from manylora.storage.urls import without_credentials

T = TypeVar("T")

MAX_FOLDERS = 1000  # below one adapter's URL, on a store that must list them one by one
_S3, _HTTP = ("s3", "s3a"), ("http", "https")
_S3_CONNECTIONS = 1024  # with the default of 10, that many stalled downloads would hold up all others
_PROGRESS_BYTES = 1 << 20
_MD5 = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")  # S3's ETag, with the number of parts of a multipart upload
_TIMES = ("LastModified", "mtime", "last_modified", "created")
_TAGS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "modify", "ino")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs work that waits for a store on a thread of its own, so that a stall fills no pool and delays no exit."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="manylora-store", daemon=True).start()
    return future


@dataclass(frozen=True)
class RemoteFile:
    size: int | None  # None where a listing does not give it
    content_tag: str | None  # a digest of its bytes, if the store gives one
    stamp: str  # changes when the file is written
    written_at: float  # 0 if it is not known


@dataclass(frozen=True, repr=False)
class Place:
    """A file or a folder in a store. Its methods raise FileNotFoundError if there is none, and else StoreError."""

    url: str  # without credentials
    _protocol: str
    _store: Any
    _path: str

    @classmethod
    def at(cls, url: str) -> Self:
        shown, protocol = without_credentials(url).rstrip("/"), url.partition("://")[0]
        if "::" in protocol or re.search(r"::\w+://", url):
            raise ManyLoraError(f"{protocol}://... is a chained URL, which is not supported; give the files' own URL")
        import fsspec

        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            advice = "run `pip install 'manylora[s3]'`" if protocol in _S3 else error
            raise ManyLoraError(f"the back end for {protocol}:// is not installed: {advice}") from None
        except ValueError:
            raise ManyLoraError(f"cannot read {shown}: fsspec has no back end for {protocol}://") from None
        options: dict[str, Any] = {"use_listings_cache": False}
        if protocol in _S3:
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options |= {"config_kwargs": {"max_pool_connections": _S3_CONNECTIONS, **own}, "max_concurrency": 1}
        with _failures(shown):  # some back ends connect at once
            store, path = _result(in_background(lambda: fsspec.url_to_fs(url, **options)))
        if protocol in _S3 and not path.strip("/"):
            raise ManyLoraError(f"{url} names no bucket; expected a URL such as s3://bucket/prefix")
        return cls(shown, protocol, store, path.rstrip("/"))

    @property
    def name(self) -> str:
        return self._last_part(self._path.partition("?")[0])

    @property
    def parent(self) -> Self:
        return replace(self, url=self.url.rpartition("/")[0], _path=self._path.partition("?")[0].rpartition("/")[0])

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}", _path=f"{self._path}/{name}")

    def file(self) -> RemoteFile | None:
        """Describes this file. Returns None for a folder."""
        info = self._call("info", self._path)
        return None if info["type"] == "directory" else self._describe(info)

    def entries(self) -> dict[str, RemoteFile | None]:
        """Lists this folder. A subfolder's value is None."""
        listed = self._call("ls", self._path + "/" * (self._protocol in _HTTP), detail=True)
        paths = {info["name"].rstrip("/"): info for info in listed}
        return {
            name: None if info["type"] == "directory" else self._describe(info)
            for path, info in paths.items()
            if path.rpartition("/")[0].strip("/") == self._path.strip("/")
            and _is_visible(name := self._last_part(path))
        }

    def tree(self) -> dict[str, RemoteFile]:
        """Lists the files in this folder and below it, by their relative paths."""
        if self._protocol in _S3:  # one listing covers all depths
            listed = self._call("find", self._path, detail=True)
            names = {path.removeprefix(self._path): info for path, info in listed.items() if info["type"] == "file"}
            visible = [name for name in names if name and all(map(_is_visible, name[1:].split("/")))]
            return {name[1:]: self._describe(names[name]) for name in visible}
        files, folders = {}, [""]
        for folder in folders:  # fsspec's own walk would skip a folder that fails
            for name, file in (self / folder[:-1] if folder else self).entries().items():
                if file:
                    files[folder + name] = file
                else:
                    folders.append(f"{folder}{name}/")
            if len(folders) > MAX_FOLDERS:
                raise ManyLoraError(f"{self.url} holds over {MAX_FOLDERS:,} folders; expected one adapter")
        return files

    def first_bytes(self, count: int) -> bytes:
        """Reads the start of this file. A web server is not asked, since it may ignore the range and send it all."""
        if self._protocol in _HTTP:
            raise StoreError(f"cannot read a part of {self.url}")
        return bytes(self._call("cat_file", self._path, start=0, end=count))

    def download(self, target: Path, size: int) -> bool:
        """Returns False if the file does not have that size."""
        from fsspec.callbacks import Callback

        def stop_if_too_long(_: object, done: int, **__: object) -> None:
            if done > size:
                raise _TooLongError

        progress = Callback(hooks={"limit": stop_if_too_long})
        target.touch()
        try:
            self._call("get_file", self._path, str(target), callback=progress)
        except _TooLongError:
            return False
        return target.stat().st_size == size

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        store = self._store
        with _failures(self.url):
            if store.async_impl:  # a coroutine can be cancelled, which frees its connection
                future = asyncio.run_coroutine_threadsafe(
                    getattr(store, f"_{method}")(*arguments, **options), store.loop
                )
            else:
                future = in_background(lambda: getattr(store, method)(*arguments, **options))
            return _result(future, options.get("callback"))

    def _last_part(self, path: str) -> str:
        name = path.rpartition("/")[2]
        return unquote(name) if self._protocol in _HTTP else name

    def _describe(self, info: dict[str, Any]) -> RemoteFile:
        tag = str(info.get("ETag")).strip('"')
        when = next((info[key] for key in _TIMES if info.get(key)), 0)
        return RemoteFile(
            size=info.get("size"),
            content_tag=tag if self._protocol in _S3 and _MD5.fullmatch(tag) else None,
            stamp=repr([str(info.get(key)) for key in (*_TAGS, *_TIMES)]),
            written_at=when.timestamp() if isinstance(when, datetime) else when if isinstance(when, int | float) else 0,
        )


class _TooLongError(ManyLoraError):
    """A download has passed the size that the listing gave."""


def _is_visible(name: str) -> bool:
    """Leaves out hidden files, names that would lead out of a local folder, and the sorting links of an index page."""
    return bool(name) and name[0] != "." and name.isprintable() and not {"/", "?", "#"} & set(name)


def _result(future: Future[T], progress: Any = None) -> T:
    """Waits for a call. The time limit starts again with each MiB of a download."""
    seconds, counted = store_timeout(), 0
    deadline = time.monotonic() + seconds
    try:
        while not wait([future], min(seconds / 4, 1)).done:
            if progress and progress.value >= counted + _PROGRESS_BYTES:
                deadline, counted = time.monotonic() + seconds, progress.value
            elif time.monotonic() > deadline:
                raise TimeoutError
    finally:
        future.cancel()
    return future.result()


@contextmanager
def _failures(url: str) -> Iterator[None]:
    """Names a failure by its kind alone, since a back end's own message may hold a URL or a header."""
    try:
        yield
    except ManyLoraError:
        raise
    except Exception as error:  # each back end has its own classes
        cause = error.__cause__ or error
        status = getattr(cause, "status", None)  # aiohttp's
        if isinstance(response := getattr(cause, "response", None), dict):  # botocore's
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        # For any failure over HTTP, fsspec may raise FileNotFoundError from the real cause.
        if isinstance(error, FileNotFoundError) and (status == 404 or isinstance(cause, FileNotFoundError)):
            raise FileNotFoundError(errno.ENOENT, url) from None
        if isinstance(cause, TimeoutError):
            reason = f"the store was too slow for MANYLORA_STORE_TIMEOUT, which is {store_timeout():g} s"
        elif isinstance(error, PermissionError) or status in (401, 403):
            reason = "the store denied access; check the credentials and what they may list and read"
        elif isinstance(status, int):
            reason = f"the store answered with HTTP status {status}"
        else:
            number = cause.errno if isinstance(cause, OSError) else None
            detail = f" ({os.strerror(number)})" if number and number in errno.errorcode else ""
            reason = f"the call to the store failed with {type(cause).__name__}{detail}"
        raise StoreError(f"cannot read {url}: {reason}") from None
