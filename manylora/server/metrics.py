"""What /metrics reports."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from manylora.adapters.registry import Registration
from manylora.protocol.messages import Stats
from manylora.server.admission import Admission
from manylora.server.connections import Connections
from manylora.server.memory import Memory
from manylora.server.visit import Visit

MAX_ADAPTER_LABELS = 1000
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


def label(adapter: Registration | str | dict[str, float] | None) -> str:
    """An adapter's label. Pass only registered names, so that clients cannot make new series at will."""
    name = (adapter.weights or adapter.name) if isinstance(adapter, Registration) else adapter
    if isinstance(name, str):
        return name.encode(errors="backslashreplace").decode()
    return "(base)" if name is None else "(mix)"


class Series:
    """The counters that are kept for each adapter, or for each tenant. The least recently used make way for others."""

    def __init__(self, registry: CollectorRegistry, prefix: str, label_name: str, most: float) -> None:
        self._most = most
        self._statuses = OrderedDict[str, set[int]]()  # by label: those of its errors

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"manylora_{prefix}{name}", text, (label_name, *labels), registry=registry)

        self._errors = counter("errors", "Requests that were refused, failed or abandoned", "status")
        self._usage = (
            counter("requests", "Requests that reached the engine"),
            counter("prompt_tokens", "Tokens in prompts"),
            counter("generated_tokens", "Tokens in answers"),
        )
        self.others: list[Histogram] = []  # that have the same label, and are forgotten with these

    def count_usage(self, name: str, prompt_tokens: int, generated_tokens: int) -> None:
        self._use(name)
        for counter, amount in zip(self._usage, (1, prompt_tokens, generated_tokens), strict=True):
            counter.labels(name).inc(amount)

    def count_error(self, name: str, status: int) -> None:
        self._use(name).add(status)
        self._errors.labels(name, status).inc()

    def forget(self, name: str) -> None:
        for status in self._statuses.pop(name, ()):
            self._errors.remove(name, status)
        for metric in (*self._usage, *self.others):
            with contextlib.suppress(KeyError):
                metric.remove(name)

    def _use(self, name: str) -> set[int]:
        statuses = self._statuses.setdefault(name, set())
        self._statuses.move_to_end(name)
        if len(self._statuses) > self._most:
            self.forget(next(iter(self._statuses)))
        return statuses


class Metrics(Collector):
    def __init__(
        self, stats: Callable[[], Stats], admission: Admission, memory: Memory, connections: Connections
    ) -> None:
        self._stats = stats
        self._admission = admission
        self._memory = memory
        self._connections = connections
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series of every adapter
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.adapters = Series(registry, "", "adapter", MAX_ADAPTER_LABELS)
        self.tenants = Series(registry, "tenant_", "tenant", math.inf)  # the tenants file bounds these

        def histograms(name: str, text: str) -> Callable[[str, float], None]:
            whole, by_tenant = (
                Histogram(f"manylora_{prefix}{name}_seconds", text, labels, buckets=_SECONDS, registry=registry)
                for prefix, labels in (("", ()), ("tenant_", ("tenant",)))
            )
            self.tenants.others.append(by_tenant)

            def observe(tenant: str, seconds: float) -> None:
                whole.observe(seconds)
                by_tenant.labels(tenant).observe(seconds)

            return observe

        self.first_token = histograms("time_to_first_token", "From a request's arrival to a prompt's first token")
        self.per_token = histograms("time_per_output_token", "The mean time between an answer's tokens")

    def count_error(self, visit: Visit, status: int) -> None:
        self.tenants.count_error(visit.account.name, status)
        for name in visit.labels or ("(none)",):
            self.adapters.count_error(name, status)

    def collect(self) -> Iterator[Metric]:
        stats, admission = self._stats(), self._admission
        for name, text, value in (
            ("ready", "1 while the ranks are serving", stats.state == "ready"),
            ("replicas", "Replicas, each with its own ranks", stats.replicas),
            ("replicas_ready", "Replicas whose ranks are serving", stats.replicas_ready),
            ("answers_pending", "Answers admitted and not finished, which --max-pending bounds", admission.pending),
            ("pending_bytes", "Memory that open requests hold, which --max-pending-bytes bounds", self._memory.total),
            ("connections", "Open connections", len(self._connections.open)),
            ("requests_waiting", "Requests in the queue", stats.waiting),
            ("requests_running", "Requests in the batch", stats.running),
            ("kv_blocks", "Blocks in the KV cache", stats.kv_blocks),
            ("kv_blocks_used", "Blocks that requests hold", stats.kv_blocks_used),
            ("adapter_cache_bytes", "Room for adapters on one rank of each replica", stats.adapter_bytes),
            ("adapter_cache_used_bytes", "Adapters' memory on one rank of each replica", stats.adapter_bytes_used),
        ):
            yield GaugeMetricFamily(f"manylora_{name}", text, value)
        for name, text, value in (
            ("adapter_hits", "Requests whose adapter was resident", stats.adapter_hits),
            ("adapter_loads", "Adapters read into the ranks", stats.adapter_loads),
            ("adapter_evictions", "Adapters that left to make room", stats.adapter_evictions),
            ("adapter_limited_steps", "Steps that the room for adapters kept small", stats.adapter_limited_steps),
            ("preemptions", "Requests that gave up their room to others", stats.preemptions),
            ("connections_dropped", "Closed for not sending or not reading", self._connections.num_dropped),
            ("drafted_tokens", "Guessed tokens that steps have checked", stats.drafted_tokens),
            ("accepted_tokens", "Guessed tokens that were right", stats.accepted_tokens),
            ("restarts", "Restarts of the ranks", stats.restarts),
        ):
            yield CounterMetricFamily(f"manylora_{name}", text, value)
        busy = CounterMetricFamily("manylora_stage_busy_seconds", "Time spent computing", labels=["stage"])
        for stage, seconds in enumerate(stats.busy_seconds):
            busy.add_metric([str(stage)], seconds)
        yield busy
        pending = GaugeMetricFamily("manylora_tenant_answers_pending", "Answers not finished", labels=["tenant"])
        for name, own in list(admission.by_tenant.items()):
            pending.add_metric([name], own.answers)
        yield pending
