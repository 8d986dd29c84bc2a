"""Logs that the room for adapters is what limits the batch."""

import logging
import time

from manylora.protocol.messages import Stats

_QUIET_SECONDS = 300
_log = logging.getLogger("manylora")


class ShortageLog:
    """Follows one core's Stats, and writes at most one line in five minutes."""

    def __init__(self) -> None:
        self._steps = 0
        self._due = 0.0

    def note(self, stats: Stats) -> None:
        is_short, self._steps = stats.adapter_limited_steps > self._steps, stats.adapter_limited_steps
        if is_short and time.monotonic() >= self._due:
            self._due = time.monotonic() + _QUIET_SECONDS
            _log.warning(
                "the room for adapters (%d bytes on a rank) limits the batch: %d requests run, and %d wait. Raise "
                "adapter_cache_bytes, or with TP set fully_sharded_loras; `manylora plan` compares the choices",
                stats.adapter_bytes,
                stats.running,
                stats.waiting,
            )
