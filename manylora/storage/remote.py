"""Makes a local copy of the files at a URL, as they all were at one moment."""

import hashlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from manylora.errors import ManyLoraError, StoreError
from manylora.storage.downloads import Claim, writing_downloads
from manylora.storage.selection import WEIGHT_SUFFIXES, WHOLE_FILE_SUFFIXES, Select, select_files
from manylora.storage.stores import Place, RemoteFile

QUIET_SECONDS = 2.0  # S3 rounds its times to whole seconds
_ATTEMPTS = 3
_log = logging.getLogger("manylora")


@dataclass(frozen=True)
class Listing:
    files: dict[str, RemoteFile]  # those that are needed, by their paths in the folder
    only: str  # the file that the URL names, or "" if it names the folder

    @property
    def digest(self) -> str | None:
        """A digest of the files' names and bytes, if the store gives one for each file."""
        tags = {name: file.content_tag for name, file in self.files.items()}
        return _digest(tags.items()) if all(tags.values()) else None


@dataclass(frozen=True, eq=False)
class Copy:
    """Downloaded files. They stay on the disk for as long as this object lives."""

    url: str  # without credentials
    listing: Listing
    claim: Claim

    @property
    def path(self) -> Path:
        return self.claim.folder / self.listing.only

    def with_url(self, message: str) -> str:
        """Rewrites a message about the copy, so that it names the URL."""
        folder = self.url.rpartition("/")[0] if self.listing.only else self.url
        return message.replace(str(self.claim.folder), folder)


def list_needed(place: Place, select: Select) -> Listing | None:
    """Lists the files that `fetch` would download. Returns None if there is nothing at the URL."""
    try:
        file = place.file() if place.name.endswith(WEIGHT_SUFFIXES) else None
        only, folder = (place.name, place.parent) if file else ("", place)
        if file and only.endswith(WHOLE_FILE_SUFFIXES):
            return Listing({only: _with_size(place, file)}, only)
        found = {name: each for name, each in folder.entries().items() if each} if file else place.tree()
        if not found or (only and only not in found):
            return None
        names = select_files(select, list(found), only, place.url)
        return Listing({name: _with_size(folder / name, found[name]) for name in names}, only)
    except FileNotFoundError:
        return None


def fetch(place: Place, select: Select, make_room: Callable[[], bool] = bool) -> Copy | None:
    """Returns a copy from the cache, or downloads one. Returns None if there is nothing at the URL.

    A download counts only if the listing is the same before and after it. When the cache is full of copies in use,
    `make_room` is called until it returns False.
    """
    listing = list_needed(place, select)
    for _ in range(_ATTEMPTS):
        if listing is None:
            return None
        age = time.time() - max(file.written_at for file in listing.files.values())
        if is_fresh := age < QUIET_SECONDS:  # the rest of an upload may be about to arrive
            time.sleep(QUIET_SECONDS - max(age, 0))
        with writing_downloads():
            sizes = {name: file.size or 0 for name, file in listing.files.items()}
            claim = Claim.made(listing.digest or uuid.uuid4().hex, sizes, place.url, make_room)
            if claim.is_complete and not is_fresh:
                return Copy(place.url, listing, claim)
            try:
                is_whole = claim.is_complete or _download(place, listing, claim.staging)
                before, listing = listing, list_needed(place, select)
                if is_whole and listing == before:
                    if not claim.is_complete:
                        claim.commit(before.digest or _digest_of_files(claim.staging, before.files))
                        _log.info("downloaded %s to %s", place.url, claim.folder)  # warnings name the copy's files
                    return Copy(place.url, before, claim)
            except BaseException:
                claim.release()  # at once, since the error's traceback would keep it
                raise
            claim.release()
    raise StoreError(f"{place.url} changed during each of {_ATTEMPTS} downloads; ask again once it is complete")


def fetch_url(url: str, select: Select, what: str, make_room: Callable[[], bool] = bool) -> Copy:
    """Like `fetch`, for a URL that must exist."""
    place = Place.at(url)
    if not (copy := fetch(place, select, make_room)):
        raise ManyLoraError(f"the {what} {place.url} does not exist, or is neither a folder nor a file of weights")
    return copy


def _with_size(place: Place, file: RemoteFile) -> RemoteFile:
    described = place.file() if file.size is None else file  # a web server's index page gives only names
    if described is None or described.size is None:
        raise ManyLoraError(f"the store does not give the size of {place.url}, which the cache of downloads needs")
    return described


def _download(place: Place, listing: Listing, folder: Path) -> bool:
    """Returns False if a file has gone, or has another size than was listed."""
    for name, file in listing.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        source = place if name == listing.only else (place.parent if listing.only else place) / name
        try:
            if not source.download(folder / name, file.size or 0):
                return False
        except FileNotFoundError:
            return False
    return True


def _digest(tags: Iterable[tuple[str, str | None]]) -> str:
    return hashlib.sha256(repr(sorted(tags)).encode()).hexdigest()[:32]


def _digest_of_files(folder: Path, names: Iterable[str]) -> str:
    tags = {}
    for name in names:
        with (folder / name).open("rb") as file:
            tags[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest(tags.items())
