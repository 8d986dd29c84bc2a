"""Which requests a benchmark sends, with which adapters, and when."""

import itertools
import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

MIXES = ("uniform", "zipf", "distinct", "identical")
BASE, FROM_DATASET = "base", "dataset"  # cases that are no mix


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    adapter: str | None = None
    arrival: float = 0  # seconds after the start
    cache_salt: str | None = None


@dataclass(frozen=True)
class Case:
    mix: str
    num_adapters: int  # to choose from
    requests: list[Request]

    @property
    def adapters(self) -> list[str]:
        return sorted({request.adapter for request in self.requests if request.adapter is not None})


@dataclass(frozen=True)
class Length:
    """Normally distributed."""

    mean: int
    deviation: int = 0

    def draw(self, rng: random.Random) -> int:
        return max(1, round(rng.gauss(self.mean, self.deviation)))


def random_requests(count: int, prompt: Length, answer: Length, vocab_size: int, rng: random.Random) -> list[Request]:
    return [Request(rng.choices(range(vocab_size), k=prompt.draw(rng)), answer.draw(rng)) for _ in range(count)]


def arriving(requests: list[Request], rate: float | None, rng: random.Random) -> list[Request]:
    """As a Poisson process of so many a second, or else all at once."""
    if rate is None:
        return requests
    times = itertools.accumulate((rng.expovariate(rate) for _ in requests), initial=0.0)
    return [replace(request, arrival=time) for request, time in zip(requests, times, strict=False)]


def mixed(requests: list[Request], mix: str, names: Sequence[str], rng: random.Random) -> Case:
    """`distinct` deals the adapters in turn, so that neighbours never share one while there are enough."""
    names = names[: {BASE: 0, "identical": 1}.get(mix)]
    if mix in ("uniform", "zipf"):
        weights = [1 / place for place in range(1, len(names) + 1)] if mix == "zipf" else None
        chosen: Sequence[str | None] = rng.choices(names, weights, k=len(requests))
    else:
        chosen = [names[index % len(names)] if names else None for index in range(len(requests))]
    return Case(mix, len(names), [replace(each, adapter=name) for each, name in zip(requests, chosen, strict=True)])


def unseen(requests: list[Request]) -> list[Request]:
    """Gives the requests one new salt, so that neither the prefix cache nor drafts draw on an earlier run."""
    salt = secrets.token_hex(8)
    return [replace(each, cache_salt=salt) for each in requests]
