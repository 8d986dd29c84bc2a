"""The gauges of the model server protocol, by which Kubernetes' inference gateway picks a server for a request."""

import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from manylora.adapters.registry import Registration
from manylora.frontend.engine import Engine
from manylora.frontend.requests import Request
from manylora.protocol.commands import BLOCK_TOKENS

GATEWAY_PATH = "/metrics/gateway"
MAX_NAMES = 1000  # in each list of adapters


def _can_be_listed(adapter: Registration) -> bool:
    """The scraper splits a list at commas and trims the parts, which would turn some names into other adapters'."""
    name = adapter.name
    return not adapter.weights and name.isprintable() and "," not in name and name == name.strip()


class GatewayGauges(Collector):
    """The event loop calls `enter` and `leave`. Any thread may collect."""

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine
        self._open: dict[object, list[Registration]] = {}  # the adapters of each call that is in the engine
        # By name, with the last used at the end. A strong reference would keep an old version's files open.
        self._used = OrderedDict[str, weakref.ref[Registration]]()

    def enter(self, call: object, requests: Sequence[Request]) -> None:
        adapters = {request.adapter.id: request.adapter for request in requests if request.adapter}
        self._open[call] = list(filter(_can_be_listed, adapters.values()))
        for adapter in self._open[call]:
            self._used[adapter.name] = weakref.ref(adapter)
            self._used.move_to_end(adapter.name)
            if len(self._used) > MAX_NAMES:
                self._used.popitem(last=False)

    def leave(self, call: object) -> None:
        del self._open[call]

    def collect(self) -> Iterator[Metric]:
        engine = self._engine()
        stats = engine.stats()
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests in the queue", stats.waiting)
        yield GaugeMetricFamily("vllm:num_requests_running", "Requests in the batch", stats.running)
        usage = stats.kv_blocks_used / max(1, stats.kv_blocks)
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1", usage)
        yield _info("cache_config", "The KV cache's size", 1, block_size=BLOCK_TOKENS, num_gpu_blocks=stats.kv_blocks)

        used = [adapter for reference in list(self._used.values()) if (adapter := reference())]
        resident = [adapter.name for adapter in used if adapter.is_resident and not adapter.is_retired]
        waiting = {each.name for adapters in list(self._open.values()) for each in adapters if not each.is_resident}
        # Room is counted in bytes, so the number that fit is an estimate from the sizes seen so far.
        mean_bytes = sum(adapter.size.bytes for adapter in used) // max(1, len(used))
        room = (stats.adapter_bytes - stats.adapter_bytes_used) // mean_bytes if mean_bytes else engine.max_batch_size
        yield _info(
            "lora_requests",
            "The adapters that the ranks hold, and those that requests wait for",
            time.time(),  # the scraper takes the series with the latest time
            max_lora=len(resident) + room,
            running_lora_adapters=",".join(sorted(resident)),
            waiting_lora_adapters=",".join(sorted(waiting)[:MAX_NAMES]),
        )


def _info(name: str, text: str, value: float, **labels: object) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}_info", text, labels=list(labels))
    gauge.add_metric([str(each) for each in labels.values()], value)
    return gauge
