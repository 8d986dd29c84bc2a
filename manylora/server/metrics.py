"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from manylora.adapters.registry import Registration
from manylora.protocol.messages import Stats

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


def label(adapter: Registration | str | dict[str, float] | None) -> str:
    """An adapter's label. Pass only registered names, so that clients cannot make new series at will."""
    name = (adapter.weights or adapter.name) if isinstance(adapter, Registration) else adapter
    if isinstance(name, str):
        return name.encode(errors="backslashreplace").decode()
    return "(base)" if name is None else "(mix)"


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Stats], pending: Callable[[], int]) -> None:
        self._stats, self._pending = stats, pending
        disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series of every adapter
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"manylora_{name}", text, ("adapter", *labels), registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"manylora_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that reached the engine")
        self.errors = counter("errors", "Requests that were refused, failed or abandoned", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts")
        self.generated_tokens = counter("generated_tokens", "Tokens in answers")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to a prompt's first token")
        self.per_token = histogram("time_per_output_token", "The mean time between an answer's tokens")

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, text, value in (
            ("ready", "1 while the ranks are serving", stats.state == "ready"),
            ("answers_pending", "Answers admitted and not finished, which --max-pending bounds", self._pending()),
            ("requests_waiting", "Requests in the queue", stats.waiting),
            ("requests_running", "Requests in the batch", stats.running),
            ("kv_blocks", "Blocks in the KV cache", stats.kv_blocks),
            ("kv_blocks_used", "Blocks that requests hold", stats.kv_blocks_used),
            ("adapter_cache_bytes", "Room for adapters on a rank", stats.adapter_bytes),
            ("adapter_cache_used_bytes", "Adapters' memory on a rank", stats.adapter_bytes_used),
        ):
            yield GaugeMetricFamily(f"manylora_{name}", text, value)
        for name, text, value in (
            ("adapter_hits", "Requests whose adapter was resident", stats.adapter_hits),
            ("adapter_loads", "Adapters read into the ranks", stats.adapter_loads),
            ("adapter_evictions", "Adapters that left to make room", stats.adapter_evictions),
            ("preemptions", "Requests that gave up their KV blocks to others", stats.preemptions),
            ("restarts", "Restarts of the ranks", stats.restarts),
        ):
            yield CounterMetricFamily(f"manylora_{name}", text, value)
        busy = CounterMetricFamily("manylora_stage_busy_seconds", "Time spent computing", labels=["stage"])
        for stage, seconds in enumerate(stats.busy_seconds):
            busy.add_metric([str(stage)], seconds)
        yield busy
