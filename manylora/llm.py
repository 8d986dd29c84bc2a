"""The engine, as programs use it."""

import atexit
import os
import queue
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from manylora.cluster.controller import Controller
from manylora.cluster.jobs import Events, Generation, Job, Preload
from manylora.cluster.registry import Registration, Registry
from manylora.cluster.startup import deploy
from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.files import Source, find_folder
from manylora.formats.hf import open_model
from manylora.formats.tokenizer_files import TOKENIZER_PATTERNS, read_chat_template
from manylora.layout import Layout
from manylora.options import Options
from manylora.params import SamplingParams
from manylora.plan import BLOCK_TOKENS
from manylora.requests import JobMaker, as_conversations, as_prompts
from manylora.results import Output, Piece, RankInfo, Result
from manylora.text import Tokenizers

_LOADS_AT_ONCE = 64

Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | None] | None
Mix = Mapping[str, float]
Adapters = str | Mix | Sequence[str | Mix | None] | None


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
        enforce_eager: bool = False,
        layer_split: Sequence[int] | None = None,
        launcher: str = "auto",
        network_interface: str | None = None,
        revision: str | None = None,
        tokenizer: Source | None = None,
        chat_template: Source | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        given = dict(locals())
        options = Options(**{name: given[name] for name in Options.__dataclass_fields__ if given[name] is not None})
        if not isinstance(adapters, str | os.PathLike | Mapping | None):
            raise ManyLoraError(f"adapters is {show(adapters)}; expected a folder, or a dict from name to source")
        checkpoint = model if isinstance(model, Checkpoint) else open_model(model, revision)
        options = replace(options, dtype=checkpoint.dtype if options.dtype == "auto" else options.dtype)
        spec, split = checkpoint.spec, options.layer_split
        layouts = [Layout(spec, options.tp, options.pp, rank, split) for rank in range(options.world_size)]
        folder = None if isinstance(adapters, Mapping) else adapters
        self._registry = Registry(checkpoint, layouts, options.dtype, folder)
        named = [self._registry.open(*item) for item in adapters.items()] if isinstance(adapters, Mapping) else []
        self._tokenizers = Tokenizers(
            checkpoint.folder if tokenizer is None else find_folder(tokenizer, "tokenizer", None, TOKENIZER_PATTERNS),
            None if chat_template is None else read_chat_template(chat_template),
            adapters_bring_their_own=tokenizer is None,
        )

        deployment = deploy(checkpoint, options, layouts, on_progress)
        self._controller = Controller(deployment)
        self._close = weakref.finalize(self, self._controller.close)
        atexit.register(self._close)  # after Ray's own exit hook was registered, so that it runs before that
        self.ranks: list[RankInfo] = deployment.infos
        self.max_model_len = deployment.budgets.max_model_len
        self.kv_cache_tokens = deployment.budgets.num_blocks * BLOCK_TOKENS
        self._jobs = JobMaker(checkpoint, self._registry, self._tokenizers, self.max_model_len)
        try:
            for first in range(0, len(named), _LOADS_AT_ONCE):
                self._install(named[first : first + _LOADS_AT_ONCE])
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Prompts, sampling_params: Params = None, adapter: Adapters = None) -> list[Result]:
        """One result per prompt. `sampling_params` and `adapter` are one for all, or one per prompt."""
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
        events: Events = queue.SimpleQueue()
        jobs = self._jobs.generations(as_prompts(prompts), sampling_params, adapter, events, streamed=True)
        return self._run(jobs, events)

    def score(self, prompts: Prompts, adapter: Adapters = None) -> list[list[float]]:
        """Per prompt, the log-probability of each token after the first."""
        events: Events = queue.SimpleQueue()
        jobs = self._jobs.scorings(as_prompts(prompts), adapter, events)
        list(self._run(jobs, events))
        return [job.logprobs for job in jobs]

    def add_adapter(self, name: str, source: Source) -> None:
        """Returns once every rank holds it. Until then, and if it fails, an adapter of that name goes on serving."""
        self._install([self._registry.open(name, source)])

    def remove_adapter(self, name: str) -> None:
        """Requests under way finish with it."""
        for old in self._registry.remove(name):
            self._controller.retire(old)

    @property
    def adapters(self) -> list[str]:
        return self._registry.names()

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizers.has_chat_template()

    def close(self) -> None:
        """Ends the ranks, and the local Ray cluster if one was started for them."""
        self._close()
        atexit.unregister(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, prompts: list[Any], params: Params, adapter: Adapters) -> list[Result]:
        events: Events = queue.SimpleQueue()
        jobs = self._jobs.generations(prompts, params, adapter, events, streamed=False)
        list(self._run(jobs, events))
        return [_result(job) for job in jobs]

    def _install(self, adapters: list[Registration]) -> None:
        events: Events = queue.SimpleQueue()
        list(self._run([Preload(adapter, events) for adapter in adapters], events))
        for adapter in adapters:
            for old in self._registry.publish(adapter):
                self._controller.retire(old)

    def _run(self, jobs: Sequence[Job], events: Events) -> Generator[Piece, None, None]:
        """However this ends, Ctrl-C included, none of the jobs goes on."""
        left = len(jobs)
        try:
            self._controller.submit(list(jobs))
            while left:
                event = events.get()
                if isinstance(event, ManyLoraError):
                    raise ManyLoraError(*event.args)
                if isinstance(event, Piece):
                    yield event
                else:
                    left -= 1
        finally:
            if left:
                self._controller.cancel(list(jobs))


def _result(job: Generation) -> Result:
    outputs = [
        Output(
            index=answer.index,
            text=answer.text,
            token_ids=answer.token_ids,
            finish_reason=answer.finish_reason,
            logprobs=None if job.params.logprobs is None else answer.logprobs,
            top_logprobs=answer.top_logprobs if job.params.logprobs else None,
        )
        for answer in job.answers
    ]
    name = (job.adapter.weights or job.adapter.name) if job.adapter else None
    return Result(prompt_token_ids=job.prompt, adapter=name, outputs=outputs, num_cached_tokens=job.num_cached_tokens)
