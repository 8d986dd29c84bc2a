"""Checks and times a rank's paths to its peers, for `manylora doctor`."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from manylora.kernels.stream import Stream
from manylora.model.layout import Layout
from manylora.protocol.commands import Measured
from manylora.worker.comm.groups import Communicator

_ROUNDS = 20


def measure(floats: int, layout: Layout, peers: Communicator, stream: Stream) -> Measured:
    def timed(action: Callable[[], None]) -> float:
        action()  # an untimed first round, which also synchronises the peers
        stream.mark()()
        started = time.perf_counter()
        for _ in range(_ROUNDS):
            action()
        stream.mark()()
        return (time.perf_counter() - started) / _ROUNDS

    pattern = torch.arange(floats, dtype=torch.float32, device=stream.device) % 251
    total = pattern * (layout.tp_rank + 1)
    received = pattern.clone()
    transfer = None
    peers.group.all_reduce(total)
    scratch = torch.zeros_like(pattern)
    all_reduce = timed(lambda: peers.group.all_reduce(scratch)) if layout.tp > 1 else None
    if previous := peers.previous:
        transfer = timed(lambda: previous.receive(received))
        received -= layout.rank - layout.tp
    if following := peers.following:
        signed = pattern + layout.rank
        timed(lambda: following.send(signed))
    return Measured(
        group=peers.group.name,
        all_reduce_seconds=all_reduce,
        transfer_seconds=transfer,
        is_exact=torch.equal(total, pattern * sum(range(layout.tp + 1))) and torch.equal(received, pattern),
        nccl_network=_nccl_network(),
    )


def _nccl_network() -> str | None:
    """Returns the network that NCCL chose. Only its log tells, so this reads and deletes the doctor's log."""
    log = Path(os.environ.get("NCCL_DEBUG_FILE", "").replace("%p", str(os.getpid())))
    if not log.name.startswith("manylora-doctor-"):
        return None
    with contextlib.suppress(OSError):
        found = re.search(r"Using network (.+)", log.read_text(errors="replace"))
        log.unlink()
        return found and {"IB": "InfiniBand", "Socket": "TCP"}.get(found[1].strip(), found[1].strip())
    return None
