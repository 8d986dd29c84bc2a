"""The engine, as asyncio programs use it. Nothing here makes the event loop wait, and no request holds a thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, Unpack

from manylora.frontend.chat.options import chat_options
from manylora.frontend.prompts import as_conversations, as_prompts
from manylora.frontend.requests import with_scorings
from manylora.frontend.threads import load_off_loop, off_loop
from manylora.llm import BaseLLM
from manylora.params import Adapters, ChatArguments, Messages, Params, Prompts
from manylora.results import Piece, Result
from manylora.storage.files import Source


class AsyncLLM(BaseLLM):
    """Takes LLM's arguments, and has its methods as coroutines. Cancelling one cancels its requests.

    Making one waits for the model to load; inside a running loop, use `await asyncio.to_thread(AsyncLLM, ...)`.
    """

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        adapter: Adapters = None,
        *,
        language_task_uids: int | Sequence[int] | None = None,
    ) -> list[Result]:
        adapter = self._engine.choose_adapters(adapter, language_task_uids)
        return await self._generate(as_prompts(prompts), sampling_params, adapter)

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        adapter: Adapters = None,
        **more: Unpack[ChatArguments],
    ) -> list[Result]:
        return await self._generate(as_conversations(messages, chat_options(**more)), sampling_params, adapter)

    async def stream(
        self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None
    ) -> AsyncGenerator[Piece, None]:
        requests = await self._engine.generations_async(as_prompts(prompts), sampling_params, adapter, streamed=True)
        async with contextlib.aclosing(self._engine.call().run_async(requests)) as batches:
            async for pieces in batches:
                for piece in pieces:
                    yield piece

    async def score(
        self, prompts: Prompts, adapter: Adapters = None, *, targets: Prompts | None = None
    ) -> list[list[float]]:
        requests = await self._engine.scorings_async(as_prompts(prompts), adapter, targets)
        await self._engine.call().finish_async(requests)
        return [request.logprobs for request in requests]

    async def add_adapter(
        self, name: str, source: Source | Mapping[str, Any], *, config: Any = None, alpha: float | None = None
    ) -> str:
        """A load that has begun goes on if this is cancelled. Tensors must not change before it returns."""
        return await load_off_loop(lambda: self._engine.add_adapter(name, source, config, alpha))

    async def remove_adapter(self, name: str) -> None:
        await asyncio.to_thread(self._engine.remove_adapter, name)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.to_thread(self._engine.sleep, level)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._engine.wake_up)

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _generate(self, prompts: list[Any], params: Params, adapter: Adapters) -> list[Result]:
        requests = await self._engine.generations_async(prompts, params, adapter, streamed=False)
        await self._engine.call().finish_async(with_scorings(requests))
        return await off_loop(lambda: [request.result() for request in requests])  # which decodes the answers' texts
