"""The environment variables that govern downloads. Every command needs them, so they are not flags."""

import os
import stat
import tempfile
from pathlib import Path

from manylora.errors import ManyLoraError, show


def _positive(variable: str, default: float, high: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if 0 < (value := float(text or default)) <= high:
            return value
    except ValueError:
        pass
    raise ManyLoraError(f"{variable} is {show(text)}; expected a number above 0, up to {high:g}")


def store_timeout() -> float:
    """Returns the seconds that a store may take for a listing, or for a MiB of a file."""
    return _positive("MANYLORA_STORE_TIMEOUT", 30, 1e6)


def recheck_interval() -> float:
    """Returns the seconds between two looks at a remote folder of adapters."""
    return _positive("MANYLORA_STORE_RECHECK", 30, 1e9)


def download_bytes() -> int:
    return int(_positive("MANYLORA_DOWNLOAD_BYTES", 20e9, 1e18))


def download_folder() -> Path:
    """Returns the folder for downloads. By default it lies beside the compiled kernels, on this machine's own disk."""
    if chosen := os.environ.get("MANYLORA_DOWNLOAD_DIR"):
        return Path(os.path.realpath(os.path.expanduser(chosen)))  # noqa: PTH111
    if chosen := os.environ.get("MANYLORA_CACHE"):
        return Path(chosen, "downloads").resolve()
    folder = Path(tempfile.gettempdir(), f"manylora-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")
    return folder.resolve() / "downloads"
