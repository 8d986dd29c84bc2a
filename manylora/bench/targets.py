"""What a benchmark runs against: an engine in this process, or a server."""

import bisect
import contextlib
import itertools
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from manylora.bench.workload import Request
from manylora.client import Client
from manylora.params import SamplingParams
from manylora.results import Piece

if TYPE_CHECKING:
    from manylora.frontend.engine import Engine

_MOST_CONNECTIONS = 512  # below the usual limit on open files. Later requests wait, and that counts as their latency


class Counts(NamedTuple):
    """Totals of an engine, under the names of its stats and metrics."""

    adapter_hits: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Timing:
    """Of one request, by time.perf_counter."""

    arrived: float
    tokens: list[float] = field(default_factory=list)

    def note(self, piece: Piece) -> None:
        self.tokens += [time.perf_counter()] * len(piece.token_ids)


def _from_now(requests: list[Request]) -> list[Timing]:
    start = time.perf_counter()
    return [Timing(start + request.arrival) for request in requests]


def _params(request: Request) -> SamplingParams:
    return SamplingParams(
        max_tokens=request.new_tokens, temperature=0, ignore_eos=True, num_beams=1, cache_salt=request.cache_salt
    )


class Target(ABC):
    vocab_size: int
    max_model_len: int
    has_encoder: bool
    adapters: list[str]

    @abstractmethod
    def run(self, requests: list[Request]) -> list[Timing]:
        """Sends each at its time, whether or not the earlier ones have been answered."""

    @abstractmethod
    def counts(self) -> Counts: ...


class InProcess(Target):
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.vocab_size = engine.vocab_size
        self.max_model_len = engine.max_model_len
        self.has_encoder = engine.has_encoder
        self.adapters = engine.adapters

    def run(self, requests: list[Request]) -> list[Timing]:
        prompts, names = [request.prompt for request in requests], [request.adapter for request in requests]
        generations = self._engine.generations(prompts, list(map(_params, requests)), names, streamed=True)
        timings = _from_now(requests)
        arrivals, num_sent = [timing.arrived for timing in timings], 0
        with self._engine.call() as call:
            while call.unfinished or num_sent < len(requests):
                if (num_due := bisect.bisect_right(arrivals, time.perf_counter())) > num_sent:
                    call.submit(generations[num_sent:num_due])
                    num_sent = num_due
                pause = max(0, arrivals[num_sent] - time.perf_counter()) if num_sent < len(requests) else None
                for event in call.wait(pause):
                    if isinstance(event, Piece):
                        timings[event.prompt_index].note(event)
                    elif event.error:
                        raise event.error
        return timings

    def counts(self) -> Counts:
        stats = self._engine.stats()
        return Counts(*(getattr(stats, name) for name in Counts._fields))


class OverHttp(Target):
    def __init__(self, client: Client) -> None:
        info = client._ask("manylora/v1/info")
        self._client, self.vocab_size, self.adapters = client, info["vocab_size"], info["adapters"]
        self.max_model_len, self.has_encoder = client.max_model_len, info["has_encoder"]

    def run(self, requests: list[Request]) -> list[Timing]:
        timings, stopped = _from_now(requests), threading.Event()

        def send(request: Request, timing: Timing) -> None:
            if stopped.wait(max(0, timing.arrived - time.perf_counter())):
                return
            with contextlib.closing(self._client.stream([request.prompt], _params(request), request.adapter)) as pieces:
                for piece in itertools.takewhile(lambda _: not stopped.is_set(), pieces):
                    timing.note(piece)

        with ThreadPoolExecutor(_MOST_CONNECTIONS) as pool:
            try:
                sent = [pool.submit(send, *each) for each in zip(requests, timings, strict=True)]
                for future in wait(sent, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                stopped.set()
        return timings

    def counts(self) -> Counts:
        with self._client._open("GET", "metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
        return Counts(*(int(totals.get(f"manylora_{name}", 0)) for name in Counts._fields))
