"""Starting our own processes, feeding them, and making their imports quick."""

import gc
import os
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the objects of a large import or adapter again and again."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for the processes that start in this block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def start_child(
    module: str, variables: Mapping[str, str] = os.environ
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Runs one of our modules in a new process, and returns that and a socket to it.

    This uses `python -m`, because multiprocessing would import the user's script again.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=theirs.fileno(),
            env={**variables, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent
        )
    return child, ours


def connect_to_parent() -> socket.socket:
    """The other end of `start_child`'s socket. The child must exit when that closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd signal every process, while the parent drains
    return socket.socket(fileno=os.dup(sys.stdin.fileno()))


def next_batch(items: queue.SimpleQueue[T], timeout: float | None = None) -> list[T]:
    """Waits for an item, and returns it with all that are queued behind it, so that they can be sent together."""
    try:
        return [items.get(timeout=timeout), *(items.get() for _ in range(items.qsize()))]
    except queue.Empty:
        return []


def describe_exit(child: subprocess.Popen[bytes]) -> str:
    """Says how a child has ended, after killing it if it still runs."""
    try:
        status = child.wait(1)  # its socket closes just before it exits
    except subprocess.TimeoutExpired:
        child.kill()
        status = child.wait()
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
