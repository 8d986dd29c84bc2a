"""The engine, as programs use it."""

import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from manylora.cluster.decoding.jobs import Event
from manylora.errors import ManyLoraError
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.described import described
from manylora.formats.detect import open_model
from manylora.frontend.engine import Engine
from manylora.frontend.requests import as_conversations, as_prompts
from manylora.frontend.text import Tokenizers
from manylora.params import Adapters, Messages, Params, Prompts
from manylora.protocol.options import Options
from manylora.results import Piece, RankInfo, Result
from manylora.storage.files import Source


class LLM:
    """One base model and its adapters. Threads may share it, and their requests share batches.

    docs/python.md explains every argument.
    """

    def __init__(
        self,
        model: Source | Checkpoint,
        adapters: Source | Mapping[str, Source | Adapter] | None = None,
        tp: int = 1,
        pp: int = 1,
        dtype: str = "auto",
        backend: str = "auto",
        max_batch_size: int | None = None,
        *,
        max_model_len: int | None = None,
        max_num_batched_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_bytes: int | None = None,
        adapter_cache_bytes: int | None = None,
        host_cache_bytes: int | None = None,
        step_timeout: float | None = None,
        start_timeout: float | None = None,
        max_restarts: int | None = None,
        enforce_eager: bool = False,
        layer_split: Sequence[int] | None = None,
        launcher: str = "auto",
        address: str | None = None,
        network_interface: str | None = None,
        revision: str | None = None,
        tokenizer: Source | None = None,
        chat_template: Source | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        given = dict(locals())
        options = Options(**{name: given[name] for name in Options.__dataclass_fields__ if given[name] is not None})
        checkpoint = model if isinstance(model, Checkpoint) else open_model(model, revision, tokenizer)
        tokenizers = Tokenizers(checkpoint, tokenizer, chat_template)
        self._engine = Engine(checkpoint, adapters, options, tokenizers, on_progress)
        self.max_model_len, self.kv_cache_tokens = self._engine.max_model_len, self._engine.kv_cache_tokens

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        adapter: Adapters = None,
        *,
        language_task_uids: int | Sequence[int] | None = None,
    ) -> list[Result]:
        """One result per prompt. The other arguments are one for all, or one per prompt."""
        adapter = self._engine.jobs.choose(adapter, language_task_uids)
        return self._generate(as_prompts(prompts), sampling_params, adapter)

    def chat(
        self, messages: Messages | Sequence[Messages], sampling_params: Params = None, adapter: Adapters = None
    ) -> list[Result]:
        """Like `generate`, for one conversation or a list of them."""
        return self._generate(as_conversations(messages), sampling_params, adapter)

    def stream(
        self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None
    ) -> Generator[Piece, None, None]:
        """Like `generate`, a token at a time. Closing or dropping the iterator cancels what is left."""
        events = queue.SimpleQueue[Event]()
        jobs = self._engine.jobs.generations(as_prompts(prompts), sampling_params, adapter, events, streamed=True)
        return self._engine.run(jobs, events)

    def score(self, prompts: Prompts, adapter: Adapters = None, *, targets: Prompts | None = None) -> list[list[float]]:
        """Per prompt, the log-probability of each token after the first; with an encoder, of each of its target's."""
        events = queue.SimpleQueue[Event]()
        jobs = self._engine.jobs.scorings(as_prompts(prompts), adapter, events, targets)
        list(self._engine.run(jobs, events))
        return [job.logprobs for job in jobs]

    def add_adapter(
        self, name: str, source: Source | Mapping[str, Any], *, config: Any = None, alpha: float | None = None
    ) -> str:
        """From a path or a hub id, or from PEFT's tensors and their config. Returns its version.

        It returns once every rank holds it. Until then, and if it fails, an adapter of that name goes on serving.
        """
        if alpha is not None:
            if isinstance(source, Mapping):
                raise ManyLoraError("alpha is for files that do not record it; give lora_alpha in config")
            source = replace(described(source), alpha=alpha)
        adapter = self._engine.registry.open(name, source, config)
        self._engine.install([adapter])
        return adapter.version

    def remove_adapter(self, name: str) -> None:
        """Requests under way finish with it."""
        self._engine.registry.remove(name)

    @property
    def ranks(self) -> list[RankInfo]:
        return self._engine.ranks

    @property
    def adapters(self) -> list[str]:
        return self._engine.registry.names()

    @property
    def has_chat_template(self) -> bool:
        return self._engine.tokenizers.has_chat_template()

    def close(self) -> None:
        """Ends the ranks, and the local Ray cluster if one was started for them."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, prompts: list[Any], params: Params, adapter: Adapters) -> list[Result]:
        events = queue.SimpleQueue[Event]()
        jobs = self._engine.jobs.generations(prompts, params, adapter, events, streamed=False)
        list(self._engine.run(jobs, events))
        return [job.result() for job in jobs]
