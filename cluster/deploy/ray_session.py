"""This process's connection to Ray, shared by its engines: the current cluster, else a local one of our own."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from manylora.errors import ManyLoraError
from manylora.protocol.processes import environment

# Our actors use neither the object store nor ready-made workers, so a local cluster starts small.
# Ray would also run them at so low a priority that any other busy process starves them.
_LOCAL: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 256 << 20,
    "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False, "worker_niceness": 0},
}
_LONGEST_TEMP_FOLDER = 40  # bytes: Ray's sockets lie 65 deeper, and a socket's path has 107 at most
_REACH_SECONDS = 10
_lock = threading.RLock()
_engines = 0
_connection = ExitStack()  # undoes what we did to connect; empty if the program had connected by itself


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Connects to Ray if need be. The last session to end undoes that."""
    global _engines
    try:
        with _lock:
            _engines += 1
            if not ray.is_initialized():
                _connect(address)
            elif address not in (None, "auto", "local"):
                _require_connected_to(address)
        yield
    finally:
        with _lock:
            _engines -= 1
            if not _engines:
                _connection.close()


def _connect(address: str | None) -> None:
    if address in (None, "auto"):
        is_chosen = address == "auto" or bool(os.environ.get("RAY_ADDRESS"))
        try:
            address = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
        except ConnectionError:
            raise ManyLoraError('address is "auto", but no Ray runs on this machine; run `ray start` first') from None
        try:
            _reach(None if is_chosen else address)
        except OSError:
            address = None  # a head that ended without `ray stop` has left its address file behind
    settings = {}
    if address in (None, "local"):
        address, settings = None, dict(_LOCAL)
        _keep_private()
        _connection.enter_context(without_cloud_lookup())
        if len(os.fsencode(get_default_ray_temp_dir())) > _LONGEST_TEMP_FOLDER:
            short = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
            settings["_temp_dir"] = _connection.enter_context(short)
    handler = signal.getsignal(signal.SIGTERM)
    _connection.callback(ray.shutdown)
    try:
        _reach(address)  # where nothing listens, Ray would try for many minutes
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **settings)
    except Exception as error:
        target = f"reach the Ray cluster at {address}" if address else "start a local Ray cluster"
        raise ManyLoraError(f"cannot {target}: {error}") from None
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # the program's own, which Ray has replaced


def _reach(address: str | None) -> None:
    """Raises OSError if nothing listens at the address."""
    if address and (peer := _host_and_port(address)):
        socket.create_connection(peer, _REACH_SECONDS).close()


def _host_and_port(address: str) -> tuple[str, int] | None:
    """Splits an address as Ray does, for which localhost means this machine's outward address."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or "://" in host:
        return None
    return services.resolve_ip_for_localhost(host.strip("[]")), int(port)


def _require_connected_to(address: str) -> None:
    def places(address: str) -> set[object]:
        try:
            return {found[4] for found in socket.getaddrinfo(*_host_and_port(address) or ("", 0))}
        except (OSError, UnicodeError):
            return set()

    current = ray.get_runtime_context().gcs_address
    if address != current and not places(address) & places(current):
        raise ManyLoraError(
            f"address is {address}, but this process is connected to the Ray cluster at {current}, and Ray allows "
            "one at a time; close the other engines, or call ray.shutdown()"
        )


@contextmanager
def without_cloud_lookup() -> Iterator[None]:
    """Keeps a Ray head that `ray.init` starts in this block from querying the cloud providers' metadata addresses.

    Ray's dashboard process makes that query, even with the dashboard and usage statistics off, unless it finds
    ~/ray_bootstrap_config.yaml. So that one process gets a temporary home folder which has the file.
    """
    start = services.start_ray_process
    with tempfile.TemporaryDirectory(prefix="manylora-home-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, ".ray").symlink_to(os.path.expanduser("~/.ray"))  # noqa: PTH111 (Ray's token, if there is one)
        variables = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}

        def start_process(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
            if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
                options["env_updates"] = variables
            return start(command, process_type, *arguments, **options)

        services.start_ray_process = start_process
        try:
            yield
        finally:
            services.start_ray_process = start


def _keep_private() -> None:
    """Makes the local cluster listen on loopback alone, and gives it a token if the user has none."""
    if (switch := ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR) not in os.environ:  # Ray reads it on import
        _connection.enter_context(environment({switch: "0"}))
        _connection.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
    tokens = AuthenticationTokenLoader.instance()
    if not tokens.has_token(ignore_auth_mode=True):  # Ray would make one, and save it in the home folder
        _connection.callback(tokens.reset_cache)
        _connection.enter_context(environment({"RAY_AUTH_TOKEN": secrets.token_hex()}))
        tokens.reset_cache()
