"""Sends all that a rank's process prints to a log file. cluster/deploy/logs.py decides whether that file is kept."""

import contextlib
import ctypes
import faulthandler
import hashlib
import os
import tempfile
from pathlib import Path

from manylora.protocol.session import LOG_FOLDER_VARIABLE

_UNBUFFERED = 2  # C's _IONBF


def redirect_output(token: str, rank: int) -> str | None:
    """Opens this rank's log, and returns its path. If no folder takes it, the output stays where it was."""
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # otherwise NCCL does not say why it failed
    launch = hashlib.sha256(token.encode()).hexdigest()[:10]  # the same on every rank, and no secret
    for folder in filter(None, (os.environ.get(LOG_FOLDER_VARIABLE), tempfile.gettempdir())):
        path = Path(folder, f"manylora-{launch}-rank{rank}.log").absolute()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        except OSError:
            continue
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
        faulthandler.enable(2)
        _unbuffer_c_output()
        return str(path)
    return None


def _unbuffer_c_output() -> None:
    """NCCL and CUDA print through C's stdout, whose buffer would be lost when the rank is killed."""
    with contextlib.suppress(ValueError):  # outside Linux, the symbol has another name
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))
