"""The socket, and a server's life from ready to drained."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from manylora.errors import ManyLoraError, show
from manylora.frontend.engine import Engine
from manylora.protocol.fields import integer
from manylora.server.app import make_app
from manylora.server.connections import ACCEPTS_AT_ONCE, IDLE_SECONDS, Connection
from manylora.server.logs import log
from manylora.server.service import Service
from manylora.server.settings import Settings

_BACKLOG = 4096
_FAREWELL_SECONDS = 5  # for clients to read the error that ends their request


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket that does not listen yet."""
    integer("--port", port, 0, 65535)
    with contextlib.ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, ValueError) as error:
            raise ManyLoraError(f"cannot listen on {show(host)}, port {port}: {error}") from None
        on_failure.pop_all()
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def url_writer(path: Path | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes the URL file, which exists only while there is a server to find."""
    if path is None:
        yield lambda _: None
        return
    draft = path.parent / f".{path.name}.{os.getpid()}"

    def write(url: str | None) -> None:
        try:
            draft.write_text(f"{url}\n")
            draft.replace(path) if url else draft.unlink()
        except OSError as error:
            raise ManyLoraError(f"cannot write {path}: {error.strerror}") from None

    if path.exists() and not path.is_file():
        raise ManyLoraError(f"--url-file is {path}, which is not a plain file")
    write(None)
    try:
        path.unlink(missing_ok=True)
        yield write
    finally:
        path.unlink(missing_ok=True)


class Server(uvicorn.Server):
    """A signal makes it drain, and a second one ends what is left. It also stops if the engine does."""

    def __init__(
        self, load: Callable[[], Engine], settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]
    ) -> None:
        self.service = Service(settings)
        self._load = load
        self._listener = listener
        self._on_ready = on_ready
        self._deadline: float | None = None
        self._loop = Future[asyncio.AbstractEventLoop]()
        self._should_reload = False
        config = uvicorn.Config(
            make_app(self.service),
            http=type("Connection", (Connection,), {"all": self.service.connections}),
            loop="asyncio",  # even where uvloop is installed, as Ray Serve has it: `Connection` relies on asyncio's
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=ACCEPTS_AT_ONCE,  # asyncio takes this for both; `startup` then lengthens the kernel's queue
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        """Listens on a thread, and loads the engine on this one. Until then, only health checks are answered."""
        with contextlib.suppress(ValueError, OSError):  # a connection is a file, and the usual soft limit is 1,024
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        url = url_of(self._listener)
        try:
            self._listener.listen(_BACKLOG)
        except OSError as error:
            raise ManyLoraError(f"cannot listen at {url}: {error.strerror}") from None
        with self._reloading_on_sighup(), ThreadPoolExecutor(1, "manylora-server") as thread:
            serving = thread.submit(self.run, [self._listener])
            try:
                self.service.attach(self._load())
                gc.freeze()  # or a full collection would walk all of torch, and pause every stream for 0.2 s
                with self.capture_signals():
                    self._announce(url, serving)
                    while not serving.done():  # in short waits, since only this thread runs signal handlers
                        wait([serving], 0.1)
            finally:
                self.should_exit = True
        serving.result()
        if self._deadline is None and self.service.engine.error:
            raise self.service.engine.error

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.listen(_BACKLOG)
        self._loop.set_result(asyncio.get_running_loop())

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        service = self.service
        service.run_meters()
        if counter % 5 == 0:
            service.connections.sweep()
        if self._should_reload:
            self._should_reload = False
            await service.reload_tenants()
        return await super().on_tick(counter) or (not service.is_loading and service.engine.error is not None)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._deadline = time.monotonic() + (0 if self.should_exit else self.service.settings.drain_timeout)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self.service
        if not service.is_loading:
            log("draining", answers_pending=service.admission.pending)
        service.has_started.set()
        draining = asyncio.ensure_future(super().shutdown(sockets))
        while not draining.done() and time.monotonic() < (self._deadline or 0):
            await asyncio.wait([draining], timeout=0.1)
            service.connections.sweep()
        if service.admission.pending:
            await asyncio.to_thread(service.engine.close)  # which ends each open request with an error
        await asyncio.wait([draining], timeout=_FAREWELL_SECONDS)
        service.connections.drop_all()
        await asyncio.wait([draining], timeout=1)

    def _announce(self, url: str, serving: Future[None]) -> None:
        either: list[Future[Any]] = [self._loop, serving]
        if serving not in wait(either, return_when=FIRST_COMPLETED).done and not self.should_exit:
            self._loop.result().call_soon_threadsafe(self.service.has_started.set)
            self._on_ready(url)
            log("ready", url=url, model=self.service.settings.model_name)

    @contextlib.contextmanager
    def _reloading_on_sighup(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self.service.settings.tenants_file and threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGHUP, lambda *_: self.ask_to_reload())
                undo.callback(signal.signal, signal.SIGHUP, before)
            yield

    def ask_to_reload(self) -> None:
        self._should_reload = True
