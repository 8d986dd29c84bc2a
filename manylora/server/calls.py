"""An HTTP request's passage through the engine: admission, its stream, and what the metrics learn of it."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.frontend.engine import Engine
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.requests import Event, Generation, Request, Scoring
from manylora.results import Piece
from manylora.server.gate import Visit, event, json_response
from manylora.server.metrics import Metrics, label
from manylora.server.settings import Settings

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]  # for nginx


class Service:
    """What the handlers share."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self.started = int(time.time())
        self.metrics = Metrics(engine.stats, lambda: self.pending)
        self.pending = 0  # answers that have been admitted and have not ended

    @contextlib.contextmanager
    def admit(self, answers: int) -> Iterator[None]:
        """Counts a request's answers as pending. Any request fits while there is room, so none is refused for ever."""
        if self.pending >= self.settings.max_pending:
            raise Refusal(f"the queue is full, with {self.pending} answers pending; try again shortly", 429)
        self.pending += answers
        try:
            yield
        finally:
            self.pending -= answers


@dataclass(frozen=True)
class Work:
    """The engine's requests for one HTTP request, and how to make a body or server-sent events of them."""

    requests: Sequence[Request]
    body: Callable[[], object]  # once the requests have ended
    event: Callable[[Piece], bytes] = lambda piece: event(vars(piece))
    last_chunks: Callable[[], list[object]] = list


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
        visit = scope["state"]["visit"]
        with self._service.admit(self._answers):
            work = await self._prepare()
            try:
                if self._is_streamed:
                    await self._stream(work, scope, send)
                    return
                await self._service.engine.call().finish_async(work.requests)
            finally:
                self._account(visit, work.requests)
        response = await asyncio.to_thread(lambda: json_response(work.body()))
        await response(scope, receive, send)

    async def _stream(self, work: Work, scope: Scope, send: Send) -> None:
        """Sends server-sent events. The status waits for the first piece, so that it can report a failed load."""
        start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        call, visit, transport = self._service.engine.call(), scope["state"]["visit"], scope["state"]["transport"]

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
                if scope["http_version"] == "1.1":  # HTTP/1.0 has no chunks
                    call.shortcut = write_chunk
        if visit.status is None:
            await send(start)
        body = b"".join(map(event, work.last_chunks())) + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": body})

    def _account(self, visit: Visit, requests: Sequence[Request]) -> None:
        """Enters the requests' tokens and times in the metrics and the log."""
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
                    metrics.first_token.observe(answer.first_token_at - visit.arrived)
                if (seconds := answer.last_token_at - answer.first_token_at) > 0 and len(answer.token_ids) > 1:
                    metrics.per_token.observe(seconds / (len(answer.token_ids) - 1))
        for name in read:
            metrics.requests.labels(name).inc()
            metrics.prompt_tokens.labels(name).inc(read[name])
            metrics.generated_tokens.labels(name).inc(written[name])
        adapters = list(dict.fromkeys(request.adapter for request in requests if request.adapter))
        visit.labels = set(read)
        visit.fields |= {
            "adapter": ", ".join(adapter.name for adapter in adapters) or None,
            "adapter_version": ", ".join(adapter.version for adapter in adapters) or None,
            "prompt_tokens": read.total(),
            "generated_tokens": written.total(),
        }
