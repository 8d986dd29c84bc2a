"""The one facade over a running deployment. `LLM`, `AsyncLLM`, the server, batch jobs and `bench` all use only this."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from manylora.adapters.registry import Keeper, Registration, Registry, check_name
from manylora.adapters.slices import check_values
from manylora.cluster.deploy.startup import OnProgress, deploy, deploy_replicas
from manylora.errors import EngineError, ManyLoraError, UnknownAdapterError, show
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.described import described
from manylora.formats.detect import open_model
from manylora.formats.quantising import as_served
from manylora.formats.rescaled.binding import Binder
from manylora.frontend.call import Call
from manylora.frontend.core_client import AsleepError, CoreClient
from manylora.frontend.lookups import Lookups
from manylora.frontend.preparation import Find, RequestMaker, adapter_names
from manylora.frontend.prompts import Conversation, about_prompt
from manylora.frontend.requests import Generation, Loading, Scoring, Sleeping
from manylora.frontend.tenant import OWNER, Tenant, no_such_adapter
from manylora.frontend.text import Tokenizer, Tokenizers
from manylora.frontend.threads import list_off_loop, off_loop
from manylora.model.layout import Layout
from manylora.params import Adapters
from manylora.protocol.commands import Span
from manylora.protocol.fields import integer
from manylora.protocol.messages import Stats
from manylora.protocol.options import Options
from manylora.results import RankInfo
from manylora.storage.files import Source

AdapterSources = Source | Mapping[str, Source | Adapter] | None

_LOADS_AT_ONCE = 64


class Engine(AbstractContextManager["Engine"]):
    """Makes requests, which checks and tokenises them, and runs them through a `Call`. Threads may share it."""

    def __init__(
        self,
        model: Source | Checkpoint,
        adapters: AdapterSources,
        options: Options,
        on_progress: OnProgress | None = None,
        *,
        core_in_own_process: bool = False,
    ) -> None:
        if not isinstance(model, Checkpoint):
            model = open_model(model, options.revision, options.tokenizer)
        self._tokenizers = Tokenizers(model, options.tokenizer, options.chat_template)
        if not isinstance(adapters, str | os.PathLike | Mapping | None):
            raise ManyLoraError(f"adapters is {show(adapters)}; expected a folder, or a dict from name to source")
        options = replace(options, dtype=model.dtype if options.dtype == "auto" else options.dtype)
        spec = model.spec
        layouts = [Layout.of(spec, options, rank) for rank in range(options.world_size)]
        served = as_served(model, options)
        binder = Binder(model, options.original_model, allow_rescaled_base=options.allow_rescaled_base)
        folder = None if isinstance(adapters, Mapping) else adapters
        places = (model.folder, folder, options.tokenizer, options.original_model)
        self.places = [os.fspath(each) for each in places if each]  # the folders and URLs that errors may name
        self._registry = Registry(model, layouts, options.dtype, folder, binder)
        named = [self._registry.open(*item) for item in adapters.items()] if isinstance(adapters, Mapping) else []
        for language in model.languages.items():  # loaded on first use, as there may be very many
            self._registry.publish(self._registry.open(*language))

        start = partial(deploy, served, options, layouts, at_hand=self._registry.at_hand(named))
        deployments = deploy_replicas(options, start, on_progress)
        try:
            self._core = CoreClient(deployments, in_own_process=core_in_own_process)
        except BaseException:
            for deployment in deployments:
                deployment.close()
            raise
        self._close = weakref.finalize(self, self._core.close)
        atexit.register(self._close)  # after Ray's own exit hook was registered, so that it runs before that
        self._registry.retire = self._core.retire
        self._replicas = range(options.dp)
        budgets = [deployment.budgets for deployment in deployments]
        self.max_batch_size = options.dp * options.max_batch_size  # over all replicas, like the KV cache
        self.max_model_len = min(each.max_model_len for each in budgets)
        self.kv_cache_tokens = sum(each.kv_tokens for each in budgets)
        self.adapter_room = min(budgets, key=lambda each: each.adapter_bytes).describe_adapter_room()
        self.vocab_size = spec.vocab_size
        self.has_encoder = bool(spec.encoder_layers)
        self._check_values = partial(check_values, spec=spec, dtype=options.dtype)
        self._changing_sleep = threading.Lock()
        self._lookups = Lookups(self._registry.find, self._registry.needs_store)
        try:
            self._maker = RequestMaker(
                model, self._registry, self._tokenizers, self._core.grammars, options, self.max_model_len
            )
            for first in range(0, len(named), _LOADS_AT_ONCE):
                self._install(named[first : first + _LOADS_AT_ONCE])
        except BaseException:
            self.close()
            raise

    def generations(self, prompts: list[Any], params: Any, adapters: Any, *, streamed: bool) -> list[Generation]:
        """A request for each prompt. `params` and `adapters` are one for all, or a list with one per prompt."""
        requests = list(self._maker.generations(prompts, params, adapters, self._registry.find, streamed=streamed))
        for index, request in enumerate(requests):
            if request.grammar:
                with about_prompt(index, len(requests)):
                    request.grammar.first_mask.result()
        return requests

    async def generations_async(
        self,
        prompts: list[Any],
        params: Any,
        adapters: Any,
        *,
        streamed: bool,
        tenant: Tenant = OWNER,
        is_large: bool = False,
    ) -> list[Generation]:
        find = await self._look_up(adapters, len(prompts), tenant)
        making = self._maker.generations(prompts, params, adapters, find, streamed=streamed, tenant=tenant)
        requests = await list_off_loop(making, is_large=is_large)
        for index, request in enumerate(requests):
            if request.grammar:
                with about_prompt(index, len(requests)):
                    await asyncio.wrap_future(request.grammar.first_mask)
        return requests

    def scorings(self, prompts: list[Any], adapters: Any, targets: Any) -> list[Scoring]:
        return list(self._maker.scorings(prompts, adapters, targets, self._registry.find))

    async def scorings_async(
        self, prompts: list[Any], adapters: Any, targets: Any, *, tenant: Tenant = OWNER, is_large: bool = False
    ) -> list[Scoring]:
        find = await self._look_up(adapters, len(prompts), tenant)
        return await list_off_loop(self._maker.scorings(prompts, adapters, targets, find), is_large=is_large)

    async def text_tools(self, adapter: str | None, tenant: Tenant) -> tuple[Tokenizer, Callable[[Conversation], str]]:
        """An adapter's tokenizer, and a function that applies its chat template."""
        found = None if adapter is None else (await self._look_up(adapter, 1, tenant))(adapter)
        return await off_loop(lambda: self._maker.require_tokenizer(found)), partial(self._maker.render, adapter=found)

    def choose_adapters(self, adapters: Adapters, language_task_uids: Any) -> Adapters:
        """The adapters' names, whether they were given as such or as positions among the model's own languages."""
        return self._maker.choose(adapters, language_task_uids)

    def call(self, tenant: Tenant = OWNER) -> Call:
        return Call(self._core, self, tenant)

    def add_adapter(
        self,
        name: str,
        source: Source | Mapping[str, Any],
        config: Any = None,
        alpha: float | None = None,
        *,
        tenant: Tenant = OWNER,
    ) -> str:
        """Returns its version, once a replica's ranks hold it. The other replicas load it when they first need it."""
        if alpha is not None:
            if isinstance(source, Mapping):
                raise ManyLoraError("alpha is for files that do not record it; give lora_alpha in config")
            source = replace(described(source), alpha=alpha)
        adapter = self._registry.open(name, source, config)
        self._install([adapter], tenant)
        return adapter.version

    def remove_adapter(self, name: str) -> None:
        self._registry.remove(name)

    def require_adapter(self, name: str) -> str:
        """Returns its version. Raises unless an adapter has this name and fits the model."""
        return self._registry.find(name).version

    def pin_adapter(self, name: str) -> None:
        """Loads an adapter. From now on, neither it nor a later version of it is evicted to make room."""
        adapter = self._registry.find(name)
        self._core.pinned_names.add(name)
        self.call().finish([Loading(adapter, replica) for replica in self._replicas])

    def sleep(self, level: int) -> None:
        """Refuses new requests, waits for those under way, and frees the ranks' memory."""
        level = integer("level", level, 1, 2)
        with self._changing_sleep:
            self.call().finish([Sleeping(level, replica) for replica in self._replicas])

    def wake_up(self) -> None:
        with self._changing_sleep:
            self.call().finish([Sleeping(0, replica) for replica in self._replicas])
            self._core.is_sleeping = False

    @property
    def is_sleeping(self) -> bool:
        return self._core.is_sleeping

    def keeping_versions(self, keeper: Keeper) -> AbstractContextManager[None]:
        """For a batch job. Inside, an entry of the adapters folder is not replaced once `keeper` has passed it."""
        return self._registry.keeping_versions(keeper)

    @property
    def adapters(self) -> list[str]:
        return self._registry.names()

    @property
    def ranks(self) -> list[RankInfo]:
        """A restart changes them."""
        return self._core.ranks

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizers.has_chat_template()

    @property
    def error(self) -> EngineError | None:
        """Why the engine has stopped, if it has."""
        return self._core.error

    def load_tokenizer(self) -> None:
        """Loads the model's tokenizer now, so that the first request need not wait for that."""
        self._tokenizers.find(None)

    def stats(self) -> Stats:
        return self._core.stats()

    def trace(self, *, is_on: bool) -> list[tuple[Span, ...]]:
        """Starts or stops the ranks' timelines, and returns what each has gathered. For one caller at a time."""
        return self._core.trace(is_on=is_on)

    def close(self) -> None:
        self._registry.close()
        self._close()
        atexit.unregister(self._close)

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _look_up(self, adapters: Any, count: int, tenant: Tenant) -> Find:
        found = {}
        for name in adapter_names(adapters, count):
            if not tenant.sees(check_name(name)):
                raise no_such_adapter(name)
            try:
                found[name] = await self._lookups.find(name)
            except UnknownAdapterError as error:  # which lists the other adapters
                raise (error if tenant is OWNER else no_such_adapter(name)) from None
        return found.__getitem__

    def _install(self, adapters: list[Registration], tenant: Tenant = OWNER) -> None:
        """Makes their names lead to them, once a replica holds each."""
        try:
            self.call(tenant).finish([Loading(adapter) for adapter in adapters])
        except AsleepError:  # the ranks will load them on first use, so their check of the values is made here
            for adapter in adapters:
                self._check_values(adapter.contents.changes)
        except BaseException:
            for adapter in adapters:
                self._core.retire(adapter)
            raise
        for adapter in adapters:
            self._registry.publish(adapter)
