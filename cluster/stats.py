"""What a monitor may read of a running engine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Restarts, preemptions, hits, loads, evictions and busy time are totals since the start."""

    state: Literal["ready", "recovering", "stopped"]
    restarts: int
    waiting: int  # requests
    running: int
    preemptions: int
    kv_blocks: int
    kv_blocks_used: int
    adapter_bytes: int  # the budget on a rank
    adapter_bytes_used: int
    adapter_hits: int
    adapter_loads: int
    adapter_evictions: int
    busy_seconds: tuple[float, ...]  # by stage
