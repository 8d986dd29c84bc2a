"""This process's connection to Ray, shared by its engines: the current cluster, else a local one of our own."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import ray_constants, services

from manylora.errors import ManyLoraError

# Our actors use neither the object store nor ready-made workers, so a local cluster starts small.
_LOCAL: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 256 << 20,
    "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False},
}
_lock = threading.RLock()
_engines = 0
_connection = ExitStack()  # undoes what we did to connect; empty if the program had connected by itself


@contextmanager
def ray_session() -> Iterator[None]:
    global _engines
    try:
        with _lock:
            _engines += 1
            if not ray.is_initialized():
                _connect()
        yield
    finally:
        with _lock:
            _engines -= 1
            if not _engines:
                _connection.close()


def _connect() -> None:
    address = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    if address is None:
        _connection.enter_context(_on_loopback())
    handler = signal.getsignal(signal.SIGTERM)
    _connection.callback(ray.shutdown)
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **({} if address else _LOCAL))
    except Exception as error:
        target = f"reach the Ray cluster at {address}" if address else "start a local Ray cluster"
        raise ManyLoraError(f"cannot {target}: {error}") from None
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # the program's own, which Ray has replaced


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray's one switch for listening on loopback alone. It reads it on import, here and in the processes it starts."""
    name, before = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, ray_constants.ENABLE_RAY_CLUSTER
    if name in os.environ:
        yield
        return
    os.environ[name], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        os.environ.pop(name, None)
        ray_constants.ENABLE_RAY_CLUSTER = before
