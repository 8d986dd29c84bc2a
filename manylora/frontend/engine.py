"""A running deployment, under every front end: `LLM`, `AsyncLLM`, the server and batch jobs."""

import atexit
import os
import queue
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace

from manylora.adapters.registry import Registration, Registry
from manylora.cluster.controller import Controller
from manylora.cluster.decoding.jobs import Event, Job, Preload
from manylora.cluster.deploy.startup import OnProgress, deploy
from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.frontend.requests import JobMaker
from manylora.frontend.text import Tokenizers
from manylora.model.layout import Layout
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.protocol.options import Options
from manylora.results import Piece, RankInfo
from manylora.storage.files import Source

_LOADS_AT_ONCE = 64


class Engine:
    """`jobs` makes jobs, which may read files and tokenise, in the caller's thread. `controller` runs them."""

    def __init__(
        self,
        model: Checkpoint,
        adapters: Source | Mapping[str, Source | Adapter] | None,
        options: Options,
        tokenizers: Tokenizers,
        on_progress: OnProgress | None,
    ) -> None:
        if not isinstance(adapters, str | os.PathLike | Mapping | None):
            raise ManyLoraError(f"adapters is {show(adapters)}; expected a folder, or a dict from name to source")
        options = replace(options, dtype=model.dtype if options.dtype == "auto" else options.dtype)
        spec, split = model.spec, options.layer_split
        layouts = [Layout(spec, options.tp, options.pp, rank, split) for rank in range(options.world_size)]
        self.registry = Registry(model, layouts, options.dtype, None if isinstance(adapters, Mapping) else adapters)
        named = [self.registry.open(*item) for item in adapters.items()] if isinstance(adapters, Mapping) else []
        for language in model.languages.items():  # loaded on first use, as there may be very many
            self.registry.publish(self.registry.open(*language))

        deployment = deploy(model, options, layouts, on_progress)
        self.model, self.options, self.tokenizers = model, deployment.options, tokenizers
        self.controller = Controller(deployment)
        self._close = weakref.finalize(self, self.controller.close)
        atexit.register(self._close)  # after Ray's own exit hook was registered, so that it runs before that
        self.registry.retire = self.controller.retire
        self.max_model_len = deployment.budgets.max_model_len
        self.kv_cache_tokens = deployment.budgets.num_blocks * BLOCK_TOKENS
        self.jobs = JobMaker(model, self.registry, tokenizers, self.max_model_len)
        try:
            for first in range(0, len(named), _LOADS_AT_ONCE):
                self.install(named[first : first + _LOADS_AT_ONCE])
        except BaseException:
            self.close()
            raise

    def install(self, adapters: list[Registration]) -> None:
        """Their names lead to them once every rank holds them."""
        events = queue.SimpleQueue[Event]()
        list(self.run([Preload(adapter, events) for adapter in adapters], events))
        for adapter in adapters:
            self.registry.publish(adapter)

    @property
    def ranks(self) -> list[RankInfo]:
        """A restart changes them."""
        return self.controller.deployment.infos

    def run(self, jobs: Sequence[Job], events: queue.SimpleQueue[Event]) -> Generator[Piece, None, None]:
        """However this ends, Ctrl-C included, none of the jobs goes on."""
        left = len(jobs)
        try:
            self.controller.submit(list(jobs))
            while left:
                event = events.get()
                if isinstance(event, Piece):
                    yield event
                    continue
                if event.error:
                    raise type(event.error)(*event.error.args)
                left -= 1
        finally:
            if left:
                self.controller.cancel(list(jobs))

    def close(self) -> None:
        self._close()
        atexit.unregister(self._close)
