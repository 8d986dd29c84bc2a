"""What a rank and its supervisor say to each other, apart from loading the model: joining, faults and files."""

import contextlib
import functools
import hashlib
import os
import secrets
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from manylora.protocol.wire import Channel, record

if TYPE_CHECKING:
    from manylora.storage.identity import File

LOG_FOLDER_VARIABLE = "MANYLORA_LOG_DIR"


@functools.cache
def code_version() -> str:
    """A digest of the package's source. All processes must agree on much more than a version number would say."""
    folders = os.walk(Path(__file__).parents[1], followlinks=True)
    files = [Path(folder, name) for folder, _, names in folders for name in names]
    digest = hashlib.sha256()
    for path in sorted(file for file in files if file.suffix in (".py", ".c", ".h")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@record()
class Launch:
    """Tells a child process which rank it is. Its two connections follow."""

    token: str
    rank: int


@record()
class Hello:
    """The first message on each of a rank's two connections."""

    token: str
    version: str
    rank: int
    host: str
    pid: int
    is_for_core: bool = False  # this connection carries the command stream; the other one is the supervisor's
    cpus: int = 0  # how many the rank may run on, shared with the other ranks on its host
    log: str | None = None  # the path of its output, on its host


def read_hello(connection: socket.socket, token: str) -> Hello | None:
    """Reads a new connection's first message. Closes the connection unless that is a Hello with this token."""
    channel, hello = Channel(connection), None
    connection.settimeout(5)
    with contextlib.suppress(OSError):
        hello = channel.receive(limit=4096)
    if not isinstance(hello, Hello) or not secrets.compare_digest(ascii(hello.token), ascii(token)):
        channel.close()
        return None
    connection.settimeout(None)
    return hello


@record()
class Failed:
    reason: str


@record()
class Probe:
    """Asks for a Status, which the rank sends at once, however busy it is."""


@record(kw_only=True)
class GpuProgress:
    """How far a rank's GPU has come through the work that the rank has queued."""

    # "idle", "compute", "receive" or "send"; else "unknown" if the driver does not answer, or "fault"
    activity: str
    steps_begun: int
    steps_queued: int  # whole
    steps_finished: int = 0
    marks_passed: int = 0  # TP peers queue the same marks, so the one with the fewest is behind
    fault: str = ""


@record()
class Status:
    is_computing: bool  # neither idle nor, as far as its stack shows, waiting for a peer
    stack: str
    last_collective: str
    steps_received: int
    gpu: GpuProgress | None


@record()
class Fetch:
    """A rank asks for parts of a file that its node cannot see."""

    file: "File"
    ranges: tuple[tuple[int, int], ...]  # offset and length


@record()
class Parcel:
    """The reply to a Fetch: its ranges, end to end."""

    data: bytes | bytearray = b""
    error: str | None = None
