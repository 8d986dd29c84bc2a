"""Runs the cases in turns, so that a machine whose speed drifts treats them alike, and works out the figures."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from manylora.bench.targets import Counts, Target, Timing
from manylora.bench.workload import Case, Request, unseen
from manylora.errors import ManyLoraError

PERCENTILES = (50, 90, 99)
_WARMED_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one case. Throughput is the median of the runs; the rest is over all of them."""

    mix: str
    num_adapters: int
    adapters_used: int
    requests: int
    prompt_tokens: int
    generated_tokens: int
    tokens_per_s: float  # generated, from the first arrival to the last token
    runs: list[float]
    share_of_base: float
    first_token_ms: dict[str, float]  # from a request's arrival
    per_token_ms: dict[str, float]  # between one token of an answer and the next; empty if none has two
    adapter_hits: int
    adapter_loads: int
    adapter_evictions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class _Tally:
    rates: list[float] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    counts: Counts = Counts()  # noqa: RUF009 (a tuple)


class Bench:
    def __init__(self, target: Target) -> None:
        self._target = target

    def run(self, requests: list[Request]) -> list[Timing]:
        timings = self._target.run(unseen(requests))
        for index, (request, timing) in enumerate(zip(requests, timings, strict=True)):
            if len(timing.tokens) != request.new_tokens:
                raise ManyLoraError(f"request {index} got {len(timing.tokens)} tokens, and not {request.new_tokens}")
        return timings

    def measure(self, cases: list[Case], runs: int, on_progress: Callable[[int, int], None]) -> list[Figures]:
        """The first case is the base model's."""
        join = max if self._target.has_encoder else sum
        longest = max(join((len(request.prompt), request.new_tokens)) for request in cases[0].requests)
        if longest > self._target.max_model_len:
            raise ManyLoraError(
                f"a request needs {longest} positions, but max_model_len is {self._target.max_model_len}; "
                "use shorter ones, or raise that"
            )
        on_progress(0, runs * len(cases))
        names = [None, *sorted({name for case in cases for name in case.adapters})]
        for first in range(0, len(names), _WARMED_AT_ONCE):  # each is opened and checked once, on its first use
            self.run([Request([0], 2, name) for name in names[first : first + _WARMED_AT_ONCE]])
        tallies = [_Tally() for _ in cases]
        for done, (case, tally) in enumerate([*zip(cases, tallies, strict=True)] * runs, 1):
            before, timings = self._target.counts(), self.run(case.requests)
            tally.counts = Counts(*(np.array(tally.counts) + self._target.counts() - before).tolist())
            seconds = max(timing.tokens[-1] for timing in timings) - timings[0].arrived
            tally.rates.append(sum(len(timing.tokens) for timing in timings) / seconds)
            tally.timings += timings
            on_progress(done, runs * len(cases))
        return [_figures(case, tally, tallies[0]) for case, tally in zip(cases, tallies, strict=True)]


def _percentiles(seconds: list[float]) -> dict[str, float]:
    values = np.percentile(seconds, PERCENTILES).tolist() if seconds else []
    return {f"p{place}": 1000 * value for place, value in zip(PERCENTILES, values, strict=False)}


def _figures(case: Case, tally: _Tally, base: _Tally) -> Figures:
    return Figures(
        mix=case.mix,
        num_adapters=case.num_adapters,
        adapters_used=len(case.adapters),
        requests=len(case.requests),
        prompt_tokens=sum(len(request.prompt) for request in case.requests),
        generated_tokens=sum(request.new_tokens for request in case.requests),
        tokens_per_s=statistics.median(tally.rates),
        runs=tally.rates,
        share_of_base=statistics.median(tally.rates) / statistics.median(base.rates),
        first_token_ms=_percentiles([timing.tokens[0] - timing.arrived for timing in tally.timings]),
        per_token_ms=_percentiles([gap for timing in tally.timings for gap in np.diff(timing.tokens).tolist()]),
        **tally.counts._asdict(),
    )
