"""The socket, and a server's life from ready to drained."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import resource
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from manylora.errors import ManyLoraError, show
from manylora.frontend.engine import Engine
from manylora.protocol.fields import integer
from manylora.server.app import make_app
from manylora.server.calls import Service
from manylora.server.logs import log
from manylora.server.settings import Settings

_BACKLOG = 4096
_FAREWELL_SECONDS = 5  # for clients to read the error that ends their request


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket that does not listen yet: while the model loads, clients are refused rather than left waiting."""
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


class _Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"transport": transport}  # each request's state starts as a copy; streams write to it
        super().connection_made(transport)


class Server(uvicorn.Server):
    """A signal makes it drain, and a second one ends what is left. It also stops if the engine does."""

    def __init__(
        self, engine: Engine, settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]
    ) -> None:
        if settings.model_name in engine.adapters:
            raise ManyLoraError(
                f"the base model and an adapter are both named {show(settings.model_name)}; set --served-model-name"
            )
        self.service = Service(engine, settings)
        self._listener = listener
        self._on_ready = on_ready
        self._deadline: float | None = None
        config = uvicorn.Config(
            make_app(self.service),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they close first
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        with contextlib.suppress(ValueError, OSError):  # a connection is a file, and the usual soft limit is 1,024
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.service.engine.load_tokenizer()
        try:
            self._listener.listen(_BACKLOG)
        except OSError as error:
            raise ManyLoraError(f"cannot listen at {url_of(self._listener)}: {error.strerror}") from None
        gc.freeze()  # or a full collection would walk all of torch, and pause every stream for a fifth of a second
        self.run([self._listener])
        if self._deadline is None and self.service.engine.error:
            raise self.service.engine.error

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready(url := url_of(self._listener))
        log("ready", url=url, model=self.service.settings.model_name)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.service.engine.error is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._deadline = time.monotonic() + (0 if self.should_exit else self.service.settings.drain_timeout)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log("draining", answers_pending=self.service.pending)
        draining = asyncio.ensure_future(super().shutdown(sockets))
        while not draining.done() and time.monotonic() < (self._deadline or 0):
            await asyncio.wait([draining], timeout=0.1)
        if self.service.pending:
            await asyncio.to_thread(self.service.engine.close)  # which ends each open request with an error
        await asyncio.wait([draining], timeout=_FAREWELL_SECONDS)
