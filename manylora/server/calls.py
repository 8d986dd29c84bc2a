"""A request's passage through the engine: admission, its jobs, its stream, and what the metrics learn of it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from manylora.async_llm import Call, make_off_loop
from manylora.cluster.decoding.jobs import Event, Generation, Job, Scoring
from manylora.frontend.engine import Engine
from manylora.frontend.openai.errors import Refusal
from manylora.llm import LLM
from manylora.results import Piece
from manylora.server.gate import Visit, event, json_response
from manylora.server.metrics import Metrics, label
from manylora.server.settings import Settings

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]  # for nginx


class Service:
    """What the handlers share."""

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.engine, self.settings, self.started = llm, llm._engine, settings, int(time.time())
        self.metrics = Metrics(self.engine.controller.stats, lambda: self.pending)
        self.loads = ThreadPoolExecutor(4, "manylora-loads")  # these may wait long, and must not hold up tokenising
        self.pending = 0

    @contextlib.contextmanager
    def admit(self, answers: int) -> Iterator[None]:
        """Any request fits while there is room left, so that a large one is not refused for ever."""
        if self.pending >= self.settings.max_pending:
            raise Refusal(f"the queue is full, with {self.pending} answers pending; try again shortly", 429)
        self.pending += answers
        try:
            yield
        finally:
            self.pending -= answers


@dataclass(frozen=True)
class Work:
    """The callables give JSON values."""

    jobs: Sequence[Job]
    body: Callable[[], object]  # once the jobs have ended
    chunk: Callable[[Piece], object]
    last_chunks: Callable[[], list[object]] = list


class _TimedCall(Call):
    """Every job makes pieces, so that its tokens can be timed. Only a stream's go on to the event loop."""

    def __init__(self, engine: Engine, *, is_streamed: bool) -> None:
        super().__init__(engine)
        self._is_streamed = is_streamed
        self.spans: dict[tuple[int, int], tuple[float, float, int]] = {}  # by prompt and answer: first, last, tokens

    def put(self, event: Event, /) -> None:
        if isinstance(event, Piece):
            now, key = time.monotonic(), (event.prompt_index, event.index)
            first, _, tokens = self.spans.get(key, (now, now, 0))
            self.spans[key] = (first, now, tokens + len(event.token_ids))
            if not self._is_streamed:
                return
        super().put(event)


class Answering(Response):
    """Runs a request as it is sent. `prepare` makes the work, off the event loop, with jobs that are all streamed."""

    def __init__(self, service: Service, answers: int, prepare: Callable[[Call], Work], *, is_streamed: bool) -> None:
        super().__init__()
        self._service, self._answers, self._prepare, self._is_streamed = service, answers, prepare, is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = _TimedCall(self._service.engine, is_streamed=self._is_streamed)
        with self._service.admit(self._answers):
            work = await make_off_loop(self._prepare, call)
            try:
                if self._is_streamed:
                    await self._stream(call, work, send)
                    return
                await call.finish(work.jobs)
            finally:
                self._account(scope["state"]["visit"], call, work.jobs)
        response = await asyncio.to_thread(lambda: json_response(work.body()))
        await response(scope, receive, send)

    async def _stream(self, call: Call, work: Work, send: Send) -> None:
        """The status waits for the first piece, so that an adapter that fails to load gets a status that says so."""
        has_begun = False

        async def write(data: bytes, *, is_last: bool = False) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        async with contextlib.aclosing(call.run(work.jobs)) as batches:
            async for pieces in batches:
                await write(b"".join(event(work.chunk(piece)) for piece in pieces))
        await write(b"".join(map(event, work.last_chunks())) + b"data: [DONE]\n\n", is_last=True)

    def _account(self, visit: Visit, call: _TimedCall, jobs: Sequence[Job]) -> None:
        metrics, generations = self._service.metrics, [job for job in jobs if isinstance(job, Generation)]
        read, written = Counter[str](), Counter[str]()
        for job in generations or jobs:
            length = len(job.logprobs) + 1 if isinstance(job, Scoring) else 0
            read[label(job.adapter)] += len(job.prompt) if isinstance(job, Generation) else length
        for (prompt, answer), (first, last, tokens) in call.spans.copy().items():
            written[label(generations[prompt].adapter)] += tokens
            if answer == 0:
                metrics.first_token.observe(first - visit.arrived)
            if last > first:
                metrics.per_token.observe((last - first) / max(tokens - 1, 1))
        for name in read:
            metrics.requests.labels(name).inc()
            metrics.prompt_tokens.labels(name).inc(read[name])
            metrics.generated_tokens.labels(name).inc(written[name])
        adapters = list(dict.fromkeys(job.adapter for job in jobs if job.adapter))
        visit.labels = set(read)
        visit.fields |= {
            "adapter": ", ".join(adapter.name for adapter in adapters) or None,
            "adapter_version": ", ".join(adapter.version for adapter in adapters) or None,
            "prompt_tokens": read.total(),
            "generated_tokens": written.total(),
        }
