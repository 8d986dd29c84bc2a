"""What the handlers share."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from manylora.errors import EngineError, ManyLoraError, show
from manylora.frontend.engine import Engine
from manylora.server.admission import Admission, TokenRates
from manylora.server.catalogue import Catalogue
from manylora.server.connections import Connections
from manylora.server.gateway import GatewayGauges
from manylora.server.memory import Memory
from manylora.server.metrics import Metrics
from manylora.server.redaction import Redactor
from manylora.server.settings import Settings
from manylora.server.tenants import ADMINISTRATOR, Account, Tenants


class Service:
    """It exists before its engine does, so that health checks are answered while the model loads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.started = int(time.time())
        self.tenants = Tenants(settings)
        self.catalogue = Catalogue(settings, self.tenants, lambda: self.engine)
        self.admission = Admission(settings.max_pending)
        self.rates = TokenRates()
        self.memory = Memory(settings.pending_bytes)
        self.connections = Connections(settings.client_timeout)
        self.metrics = Metrics(lambda: self.engine.stats(), self.admission, self.memory, self.connections)
        self.gateway = GatewayGauges(lambda: self.engine)
        self.metrics.registry.register(self.gateway)
        self.redact = Redactor((), settings.model_name)
        self.meters: set[Callable[[], None]] = set()  # of the requests in the engine; the server calls them often
        self.is_loading = True
        self.has_started = asyncio.Event()  # set on the event loop, once loading has succeeded or failed
        self._engine: Engine | None = None
        self._loading = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by tenant

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineError("the model could not be loaded")
        return self._engine

    @property
    def state(self) -> str:
        return "loading" if self.is_loading else self.engine.stats().state

    def attach(self, engine: Engine) -> None:
        """Prepares a new engine for requests."""
        settings, self._engine = self.settings, engine
        self.redact = Redactor([*engine.places, *map(str, settings.adapter_folders)], settings.model_name)
        if clashes := sorted({*settings.model_names} & {*engine.adapters}):
            raise ManyLoraError(
                f"the base model and an adapter are both named {show(clashes[0])}; set --served-model-name"
            )
        self.catalogue.restore()
        for name in settings.pinned_adapters:
            try:
                engine.pin_adapter(name)
            except ManyLoraError as error:
                raise ManyLoraError(f"--pin-adapter is {show(name)}: {error}") from None
        engine.load_tokenizer()
        self.is_loading = False

    def run_meters(self) -> None:
        for meter in list(self.meters):
            meter()

    def turn_to_load(self, account: Account) -> AbstractAsyncContextManager[None]:
        """A tenant's loads and uploads run one at a time, so that they cannot take all the threads and places."""
        return nullcontext() if account is ADMINISTRATOR else self._loading[account.name]

    async def reload_tenants(self) -> None:
        before = self.tenants.accounts
        await asyncio.to_thread(self.tenants.reload)
        for name in before.keys() - self.tenants.accounts.keys():
            self.metrics.tenants.forget(name)
