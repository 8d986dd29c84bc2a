"""Compiles the C library on first use, for this machine's CPU, into a cache on this machine's own disk."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import stat
import subprocess
import tempfile
from pathlib import Path

import torch  # noqa: F401 (loaded first, so that the library binds to the OpenMP runtime that torch brings)

SOURCES = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC"]
_NATIVE = "-mcpu=native" if os.uname().machine in ("aarch64", "arm64") else "-march=native"


class BuildError(Exception):
    pass


def cache_folder() -> Path:
    """Returns the folder for compiled kernels. It is not under home, which is often slow and shared by unlike nodes."""
    chosen = os.environ.get("MANYLORA_CACHE")
    folder = Path(chosen or Path(tempfile.gettempdir(), f"manylora-{os.getuid()}"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not chosen and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(f"other users can write to {folder}, from which code is loaded")
    return folder


def _compiler(*arguments: str) -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments]
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", timeout=600)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the C compiler did not run ({error}); install gcc, or name a compiler in CC") from None
    if done.returncode:
        raise BuildError(f"{command[0]} failed; install gcc, or name a compiler with OpenMP in CC: {done.stderr[:600]}")
    return done.stdout


@functools.cache
def load_library(target: str = _NATIVE) -> ctypes.CDLL:
    flags = [*_FLAGS, *target.split()]
    # The predefined macros name the compiler's version and every feature of this CPU that it would use.
    macros = sorted(_compiler(*flags, "-dM", "-E", "-x", "c", "-").splitlines())
    digest = hashlib.sha256(repr((flags, macros)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    try:
        path = cache_folder() / f"kernels-{digest.hexdigest()[:24]}.so"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank compiles, and the others wait for it
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                    _compiler(*flags, "-shared", str(SOURCES / "library.c"), "-o", f"{scratch}/new.so", "-lm")
                    Path(scratch, "new.so").replace(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"the cache of compiled kernels is unusable ({error}); name a folder in MANYLORA_CACHE"
        ) from None
    library.run.argtypes, library.run.restype = [ctypes.c_char_p, ctypes.c_long, ctypes.c_long], None
    library.limit_this_thread.argtypes = [ctypes.c_long]
    library.panel_width.restype = library.rounded_run_bytes.restype = library.mailbox_bytes.restype = ctypes.c_long
    return library
