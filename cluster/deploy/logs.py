"""Keeps the ranks' logs after a failure, and removes them otherwise. worker/output.py writes them."""

import contextlib
import logging
import os
import re
from collections import defaultdict
from pathlib import Path

from manylora.protocol.session import Hello

_TAIL_BYTES = 2000
_log = logging.getLogger("manylora")


class RankLogs:
    """The logs of one group of ranks. Those on another node's own disk can be named, but not read or removed."""

    def __init__(self, hellos: dict[int, Hello]) -> None:
        self._hellos = hellos
        self._has_failed = False

    def keep(self) -> str:
        """Notes a failure. Returns a line, for the end of its message, that says where the logs are."""
        self._has_failed = True
        places = self._places()
        return places and f"\nThe ranks' output, with NCCL's, is in {places}"

    def tail(self, rank: int) -> str:
        """Returns the end of a rank's log, if this node can see it."""
        if rank in self._hellos and (path := self._hellos[rank].log):
            with contextlib.suppress(OSError), Path(path).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                return file.read().decode(errors="replace").strip()
        return ""

    def tidy(self) -> None:
        """Removes the logs that nobody will want, once the ranks have ended."""
        is_asked_for = (
            os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE") and "NCCL_DEBUG_FILE" not in os.environ
        )
        if is_asked_for and not self._has_failed and (places := self._places()):
            _log.warning("the output that NCCL_DEBUG asks for is in %s", places)
        for path in (hello.log for hello in self._hellos.values() if hello.log):
            if not (self._has_failed or is_asked_for) or _is_empty(path):
                with contextlib.suppress(OSError):
                    Path(path).unlink()

    def _places(self) -> str:
        hosts = defaultdict[str, set[str]](set)
        for hello in self._hellos.values():
            if hello.log and not _is_empty(hello.log):
                hosts[re.sub(r"\d+\.log$", "*.log", hello.log)].add(hello.host)
        return " and ".join(f"{pattern} on {', '.join(sorted(names))}" for pattern, names in hosts.items())


def _is_empty(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:  # over NFS, only opening a file makes its size current
            return not file.read(1)
    except OSError:
        return False
