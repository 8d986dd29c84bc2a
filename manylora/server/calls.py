"""An HTTP request's passage through the engine: admission, its stream, and what the metrics learn of it."""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.errors import ManyLoraError
from manylora.frontend.call import Call
from manylora.frontend.requests import Event, Generation, Request, Scoring
from manylora.frontend.threads import list_off_loop
from manylora.results import Piece
from manylora.server import memory
from manylora.server.metrics import label
from manylora.server.service import Service
from manylora.server.visit import Visit, event

_WRITE_BYTES = 1 << 18
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]  # for nginx


@dataclass(frozen=True)
class Work:
    """The engine's requests for one HTTP request, and how to make a body or server-sent events of them."""

    requests: Sequence[Request]
    body: Callable[[], Iterator[bytes]]  # once the requests have ended
    event: Callable[[Piece], bytes] = lambda piece: event(vars(piece))
    last_chunks: Callable[[], list[object]] = list
    repeated_tokens: int = 0  # of prompts, in the response
    ending: Callable[[], bytes] = lambda: b"data: [DONE]\n\n"
    error_event: Callable[[dict[str, Any]], bytes] | None = None  # takes an error's body, which by default is the event


class _Meter:
    """Charges a running request's tokens to its tenant's rate, and its output to the server's memory."""

    def __init__(self, service: Service, visit: Visit, work: Work, call: Call, fixed_bytes: int, *, is_streamed: bool):
        self._service = service
        self._visit = visit
        self._call = call
        generations = [each for each in work.requests if isinstance(each, Generation)]
        self._scored = sum(len(each.tokens) - 1 for each in work.requests if isinstance(each, Scoring))
        self._read = sum(len(each.prompt) for each in generations) or self._scored
        self._charged = 0
        logprobs = max((each.num_logprobs for each in work.requests), default=0)
        self._token_bytes = memory.TOKEN_BYTES + memory.LOGPROB_BYTES * logprobs
        self._fixed_bytes = (
            max(fixed_bytes, self._read * memory.PROMPT_TOKEN_BYTES) + work.repeated_tokens * self._token_bytes
        )
        self._is_streamed = is_streamed

    def start(self) -> None:
        self._hold()
        self._service.rates.check(self._visit.account)  # again, as others may have begun while it was tokenised
        self.charge(self._read)

    def __call__(self) -> None:
        self.charge(self._read + max(0, self._call.num_tokens - self._scored))
        try:
            self._hold()
        except ManyLoraError as error:
            self._visit.abort(error)

    def charge(self, total: int) -> None:
        self._service.rates.charge(self._visit.account, total - self._charged)
        self._charged = total

    def _hold(self) -> None:
        call = self._call
        if self._is_streamed:
            output = call.num_tokens * memory.TOKEN_BYTES + len(call.events) * (memory.PIECE_BYTES + self._token_bytes)
        else:
            output = max(call.num_tokens, self._scored) * self._token_bytes
        self._service.memory.hold(self._visit, self._fixed_bytes + output)


class Answering(Response):
    """A response that runs its work while it is being sent."""

    def __init__(
        self, service: Service, answers: int, prepare: Callable[[], Awaitable[Work]], *, is_streamed: bool
    ) -> None:
        super().__init__()
        self._service = service
        self._answers = answers
        self._prepare = prepare
        self._is_streamed = is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, visit = self._service, scope["state"]["visit"]
        service.rates.check(visit.account)
        with service.admission.admit(visit.account, self._answers):
            service.memory.hold(visit, size := visit.body_bytes + self._answers * memory.ANSWER_BYTES)
            work, call = await self._prepare(), service.engine.call(visit.account)
            meter = _Meter(service, visit, work, call, size, is_streamed=self._is_streamed)
            meter.start()
            service.meters.add(meter)
            service.gateway.enter(call, work.requests)
            try:
                if self._is_streamed:
                    await self._stream(work, call, scope, send)
                    return
                await call.finish_async(work.requests)
            finally:
                service.meters.remove(meter)
                service.gateway.leave(call)
                meter.charge(self._account(visit, work.requests))
        parts = deque(await list_off_loop(work.body()))
        del work
        await self._send_whole(visit, parts, send)

    async def _send_whole(self, visit: Visit, parts: deque[bytes], send: Send) -> None:
        """Sends a JSON body no faster than the client reads it."""
        left = sum(map(len, parts))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % left)]
        self._service.memory.hold(visit, left)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ready = bytearray()
        while parts or ready:
            while parts and len(ready) < _WRITE_BYTES:
                ready += parts.popleft()
            body = bytes(ready[:_WRITE_BYTES])
            del ready[:_WRITE_BYTES]
            await send({"type": "http.response.body", "body": body, "more_body": bool(parts or ready)})

    async def _stream(self, work: Work, call: Call, scope: Scope, send: Send) -> None:
        """Sends server-sent events. The status waits for the first piece, so that it can report a failed load."""
        start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        visit, transport = scope["state"]["visit"], scope["state"].get("transport")  # none under Ray Serve
        scope["state"]["error_event"] = work.error_event  # for the gate, which sends every error

        def write_chunk(events: deque[Event]) -> None:
            """Writes pieces straight to a client that keeps up. Going through ASGI would cost half as much again."""
            parts = []
            if not transport.get_write_buffer_size() and not transport.is_closing():
                while events and isinstance(piece := events[0], Piece):
                    parts.append(work.event(piece))
                    events.popleft()
            if body := b"".join(parts):
                transport.write(b"%x\r\n%b\r\n" % (len(body), body))

        async with contextlib.aclosing(call.run_async(work.requests)) as batches:
            async for pieces in batches:
                if visit.status is None:
                    await send(start)
                await send({"type": "http.response.body", "body": b"".join(map(work.event, pieces)), "more_body": True})
                if transport and scope["http_version"] == "1.1":  # HTTP/1.0 has no chunks
                    call.shortcut = write_chunk
        if visit.status is None:
            await send(start)
        body = b"".join(map(event, work.last_chunks())) + work.ending()
        await send({"type": "http.response.body", "body": body})

    def _account(self, visit: Visit, requests: Sequence[Request]) -> int:
        """Enters the requests' tokens and times in the metrics and the log. Returns the number of tokens."""
        tenant, first_token_at = visit.account.name, math.inf
        metrics, read, written = self._service.metrics, Counter[str](), Counter[str]()
        generations = [request for request in requests if isinstance(request, Generation)]
        for request in generations or requests:  # an echo's scoring repeats its generation's prompt
            if isinstance(request, Scoring):
                read[label(request.adapter)] += len(request.logprobs) + 1
        for generation in generations:
            name = label(generation.adapter)
            read[name] += len(generation.prompt)
            for answer in generation.answers:
                written[name] += len(answer.token_ids)
                if answer.token_ids and answer.index == 0:
                    metrics.first_token(tenant, answer.first_token_at - visit.arrived)
                    first_token_at = min(first_token_at, answer.first_token_at)
                if (seconds := answer.last_token_at - answer.first_token_at) > 0 and len(answer.token_ids) > 1:
                    metrics.per_token(tenant, seconds / (len(answer.token_ids) - 1))
        for name in read:
            metrics.adapters.count_usage(name, read[name], written[name])
        metrics.tenants.count_usage(tenant, read.total(), written.total())
        adapters = list(dict.fromkeys(request.adapter for request in requests if request.adapter))
        visit.labels = set(read)
        visit.fields |= {
            "adapter": ", ".join(adapter.name for adapter in adapters) or None,
            "adapter_version": ", ".join(adapter.version for adapter in adapters) or None,
            "prompt_tokens": read.total(),
            "generated_tokens": written.total(),
            "first_token_seconds": round(first_token_at - visit.arrived, 4) if first_token_at < math.inf else None,
        }
        return read.total() + written.total()
