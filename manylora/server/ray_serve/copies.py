"""A Serve replica that is a whole server: an engine, and the routes of `manylora serve` in front of it."""

import asyncio
import contextlib
import gc
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from ray import serve
from starlette.types import Message, Scope

from manylora.frontend.engine import Engine
from manylora.server.app import make_app
from manylora.server.logs import log
from manylora.server.service import Service
from manylora.server.settings import Settings

# Runs in the replica, whose node has the keys and the files. What it enters in the stack lasts as long as the replica.
Configure = Callable[[contextlib.ExitStack], tuple[Settings, Callable[[], Engine]]]


def _has_peers() -> bool:
    """Whether this deployment has several replicas, or may come to by autoscaling."""
    context = serve.get_replica_context()
    scaling = context._deployment_config.autoscaling_config
    # An external scaler adds replicas without changing the config.
    states = serve.status().applications[context.app_name].deployments[context.deployment].replica_states
    present = sum(count for state, count in states.items() if state in ("STARTING", "RUNNING"))
    return max(present, scaling.max_replicas if scaling else context.world_size) > 1


def _file_state(path: Path | None) -> object:
    with contextlib.suppress(OSError):
        return path and ((found := path.stat()).st_ino, found.st_mtime_ns, found.st_size)
    return None


class Copy:
    """Serve starts it, checks it, drains it and replaces it. The ranks are its own actors, so they end with it."""

    async def __init__(self, configure: Configure) -> None:  # type: ignore[misc]  # Serve awaits it
        self._undo = contextlib.ExitStack()
        self._tasks: set[asyncio.Future[None]] = set()
        try:
            settings, load = configure(self._undo)
            tenants_state = _file_state(settings.tenants_file)
            self._service = service = Service(replace(settings, has_peers=await asyncio.to_thread(_has_peers)))
            await asyncio.to_thread(lambda: service.attach(self._undo.enter_context(load())))
        except BaseException:
            self._undo.close()
            raise
        self._app = make_app(service)
        gc.freeze()  # or a full collection would walk all of torch, and pause every stream
        service.has_started.set()
        self._tasks |= {
            asyncio.create_task(self._run_meters()),
            asyncio.create_task(self._follow_tenants(tenants_state)),
        }
        log("ready", model=settings.model_name, needs_key=bool(settings.api_key or settings.tenants_file))

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """Yields the ASGI messages of a response, all that are ready at a time, since each yield is a Ray object."""
        unread, has_left = [{"type": "http.request", "body": body}], asyncio.Event()
        sent = asyncio.Queue[Message | None]()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await has_left.wait()
            return {"type": "http.disconnect"}

        # Serve cancels this generator when the client leaves. The task then goes on, to end the request and log it.
        task = asyncio.ensure_future(self._app(scope | {"state": {}}, receive, sent.put))  # type: ignore[operator]
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            ready: list[Message | None] = []
            while None not in ready:
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if messages := [message for message in ready if message]:
                    yield messages
            task.result()
        finally:
            has_left.set()

    async def report(self, scope: Scope) -> tuple[str, int, bytes]:
        """Answers a request that every copy gets. Returns this copy's name, the status and the body."""
        start, *parts = itertools.chain(*[messages async for messages in self.answer(scope, b"")])
        return serve.get_replica_context().replica_tag, start["status"], b"".join(part["body"] for part in parts)

    async def check_health(self) -> None:
        """The engine restarts its own ranks. Serve replaces the copy only once the engine has given up."""
        if error := self._service.engine.error:
            raise type(error)(*error.args)

    async def __del__(self) -> None:
        await asyncio.to_thread(self._undo.close)

    async def _run_meters(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            self._service.run_meters()

    async def _follow_tenants(self, state: object) -> None:
        """Reloads the tenants file when it changes, since no SIGHUP would reach every copy."""
        while path := self._service.settings.tenants_file:
            await asyncio.sleep(1)
            if state != (state := await asyncio.to_thread(_file_state, path)):
                await self._service.reload_tenants()
