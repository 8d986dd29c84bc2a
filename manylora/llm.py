"""The engine, as programs use it."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

from manylora.formats.canonical import Checkpoint
from manylora.frontend.chat.options import chat_options
from manylora.frontend.engine import AdapterSources, Engine
from manylora.frontend.prompts import as_conversations, as_prompts
from manylora.frontend.requests import with_scorings
from manylora.params import Adapters, ChatArguments, Messages, Params, Prompts
from manylora.protocol.options import Options
from manylora.results import Piece, RankInfo, Result
from manylora.storage.files import Source

T = TypeVar("T", bound=Callable[..., None])


def _showing_options(init: T) -> T:
    """Lists the engine's options in the signature, for `help` and `inspect`."""
    own = inspect.signature(init).parameters.values()
    named = [each for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    merged = sorted([*named, *inspect.signature(Options).parameters.values()], key=lambda each: each.kind)
    init.__dict__["__signature__"] = inspect.Signature(merged)
    return init


class BaseLLM:
    """The constructor and the properties that LLM and AsyncLLM share."""

    @_showing_options
    def __init__(
        self,
        model: Source | Checkpoint,
        adapters: AdapterSources = None,
        *arguments: Any,
        on_progress: Callable[[int, int], None] | None = None,
        **options: Any,
    ) -> None:
        self._engine = Engine(model, adapters, Options(*arguments, **options), on_progress)
        self.max_model_len: int = self._engine.max_model_len
        self.kv_cache_tokens: int = self._engine.kv_cache_tokens

    @property
    def ranks(self) -> list[RankInfo]:
        return self._engine.ranks

    @property
    def adapters(self) -> list[str]:
        return self._engine.adapters

    @property
    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    @property
    def has_chat_template(self) -> bool:
        return self._engine.has_chat_template


class LLM(BaseLLM):
    """One base model and its adapters, as docs/python.md explains. Threads may share it, and so share batches."""

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        adapter: Adapters = None,
        *,
        language_task_uids: int | Sequence[int] | None = None,
    ) -> list[Result]:
        """One result per prompt. The other arguments are one for all, or one per prompt."""
        adapter = self._engine.choose_adapters(adapter, language_task_uids)
        return self._generate(as_prompts(prompts), sampling_params, adapter)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        adapter: Adapters = None,
        **more: Unpack[ChatArguments],
    ) -> list[Result]:
        """Like `generate`, for one conversation or a list of them."""
        return self._generate(as_conversations(messages, chat_options(**more)), sampling_params, adapter)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None
    ) -> Generator[Piece, None, None]:
        """Like `generate`, a token at a time. Closing or dropping the iterator cancels what is left."""
        requests = self._engine.generations(as_prompts(prompts), sampling_params, adapter, streamed=True)
        return self._engine.call().run(requests)

    def score(self, prompts: Prompts, adapter: Adapters = None, *, targets: Prompts | None = None) -> list[list[float]]:
        """Per prompt, the log-probability of each token after the first; with an encoder, of each of its target's."""
        requests = self._engine.scorings(as_prompts(prompts), adapter, targets)
        self._engine.call().finish(requests)
        return [request.logprobs for request in requests]

    def add_adapter(
        self, name: str, source: Source | Mapping[str, Any], *, config: Any = None, alpha: float | None = None
    ) -> str:
        """Adds an adapter from a path or a hub id, or from PEFT's tensors and their config. Returns its version.

        It returns once a replica holds it. Until then, and if it fails, an adapter of that name goes on serving.
        """
        return self._engine.add_adapter(name, source, config, alpha)

    def remove_adapter(self, name: str) -> None:
        """Frees an adapter. Requests under way finish with it."""
        self._engine.remove_adapter(name)

    def sleep(self, level: int = 1) -> None:
        """Frees memory, once the requests under way have finished. New ones are refused until `wake_up`.

        Level 1 frees the KV cache, and moves the weights off a GPU. Level 2 frees the weights and the adapters too.
        """
        self._engine.sleep(level)

    def wake_up(self) -> None:
        """Takes that memory back. If it fails, the engine is still asleep, and the call may be repeated."""
        self._engine.wake_up()

    def close(self) -> None:
        """Ends the ranks, and the local Ray cluster if one was started for them."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, prompts: list[Any], params: Params, adapter: Adapters) -> list[Result]:
        requests = self._engine.generations(prompts, params, adapter, streamed=False)
        self._engine.call().finish(with_scorings(requests))
        return [request.result() for request in requests]
