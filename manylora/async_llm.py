"""The engine, as asyncio programs use it. Nothing here makes the event loop wait, and no job holds a thread."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from manylora.cluster.decoding.jobs import Event, Job
from manylora.formats.canonical import Checkpoint
from manylora.frontend.engine import Engine
from manylora.frontend.requests import as_conversations, as_prompts
from manylora.llm import LLM
from manylora.params import Adapters, Messages, Params, Prompts
from manylora.results import Piece, RankInfo, Result
from manylora.storage.files import Source

T = TypeVar("T")

# Finding an adapter may wait for its files. A crowd that asks for one would take all of asyncio's few threads.
_makers = ThreadPoolExecutor(1024, "manylora-jobs")  # each is started only when the others are busy


async def make_off_loop(make: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """For whatever makes jobs or their results."""
    return await asyncio.wrap_future(_makers.submit(make, *arguments, **options))


class _Courier:
    """Carries events from the controller's thread to an event loop, which it wakes once for a whole burst."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_called = loop, False
        self._letters = deque[tuple[asyncio.Queue[Event], Event]]()

    def send(self, queue: asyncio.Queue[Event], event: Event) -> None:
        self._letters.append((queue, event))
        if not self._is_called:
            self._is_called = True
            with contextlib.suppress(RuntimeError):  # the loop has been closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_called = False  # first, so that a letter added from here on is either seen below or calls again
        while self._letters:
            queue, event = self._letters.popleft()
            queue.put_nowait(event)


_courier = functools.lru_cache(16)(_Courier)


class Call:
    """Where one call's jobs report to. It belongs to the event loop that made it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._courier = engine, _courier(asyncio.get_running_loop())
        self._queue = asyncio.Queue[Event]()

    def put(self, event: Event, /) -> None:
        self._courier.send(self._queue, event)

    async def run(self, jobs: Sequence[Job]) -> AsyncGenerator[list[Piece], None]:
        """Yields all the pieces that have come since the last time. However this ends, none of the jobs goes on."""
        left = len(jobs)
        try:
            self._engine.controller.submit(list(jobs))
            while left:
                events = [await self._queue.get(), *(self._queue.get_nowait() for _ in range(self._queue.qsize()))]
                if pieces := [event for event in events if isinstance(event, Piece)]:
                    yield pieces
                for job in (event for event in events if not isinstance(event, Piece)):
                    if job.error:
                        raise type(job.error)(*job.error.args)
                    left -= 1
        finally:
            if left:
                self._engine.controller.cancel(list(jobs))

    async def finish(self, jobs: Sequence[Job]) -> None:
        async for _ in self.run(jobs):
            pass


class AsyncLLM:
    """Takes LLM's arguments, and has its methods as coroutines. Cancelling one cancels its requests.

    Making one waits for the model to load; inside a running loop, use `await asyncio.to_thread(AsyncLLM, ...)`.
    """

    def __init__(self, model: Source | Checkpoint, *arguments: Any, **options: Any) -> None:
        self._llm = llm = LLM(model, *arguments, **options)
        self._engine = llm._engine
        self._loads = ThreadPoolExecutor(4, "manylora-loads")  # these may wait long, and must not hold up tokenising
        self.max_model_len, self.kv_cache_tokens = llm.max_model_len, llm.kv_cache_tokens

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        adapter: Adapters = None,
        *,
        language_task_uids: int | Sequence[int] | None = None,
    ) -> list[Result]:
        adapter = self._engine.jobs.choose(adapter, language_task_uids)
        return await self._generate(as_prompts(prompts), sampling_params, adapter)

    async def chat(
        self, messages: Messages | Sequence[Messages], sampling_params: Params = None, adapter: Adapters = None
    ) -> list[Result]:
        return await self._generate(as_conversations(messages), sampling_params, adapter)

    async def stream(
        self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None
    ) -> AsyncGenerator[Piece, None]:
        call, make = Call(self._engine), self._engine.jobs.generations
        jobs = await make_off_loop(make, as_prompts(prompts), sampling_params, adapter, call, streamed=True)
        async with contextlib.aclosing(call.run(jobs)) as batches:
            async for pieces in batches:
                for piece in pieces:
                    yield piece

    async def score(
        self, prompts: Prompts, adapter: Adapters = None, *, targets: Prompts | None = None
    ) -> list[list[float]]:
        call = Call(self._engine)
        jobs = await make_off_loop(self._engine.jobs.scorings, as_prompts(prompts), adapter, call, targets)
        await call.finish(jobs)
        return [job.logprobs for job in jobs]

    async def add_adapter(
        self, name: str, source: Source | Mapping[str, Any], *, config: Any = None, alpha: float | None = None
    ) -> str:
        """A load that has begun goes on if this is cancelled. Tensors must not change before it returns."""
        load = self._loads.submit(self._llm.add_adapter, name, source, config=config, alpha=alpha)
        return await asyncio.wrap_future(load)

    async def remove_adapter(self, name: str) -> None:
        await asyncio.to_thread(self._llm.remove_adapter, name)

    @property
    def ranks(self) -> list[RankInfo]:
        return self._llm.ranks

    @property
    def adapters(self) -> list[str]:
        return self._llm.adapters

    @property
    def has_chat_template(self) -> bool:
        return self._llm.has_chat_template

    async def close(self) -> None:
        await asyncio.to_thread(self._llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _generate(self, prompts: list[Any], params: Params, adapter: Adapters) -> list[Result]:
        call = Call(self._engine)
        jobs = await make_off_loop(self._engine.jobs.generations, prompts, params, adapter, call, streamed=False)
        await call.finish(jobs)
        return await make_off_loop(lambda: [job.result() for job in jobs])  # which decodes the answers' texts
