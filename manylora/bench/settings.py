"""What a benchmark is asked to run, and the cases that follow from it."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from manylora.bench.dataset import read_dataset
from manylora.bench.workload import BASE, FROM_DATASET, Case, Length, Request, arriving, mixed, random_requests
from manylora.errors import ManyLoraError, show, some

DEFAULT_ADAPTERS, DEFAULT_MIX, DEFAULT_REQUESTS = 32, "distinct", 32


def request_count(asked: int | None, num_adapters: list[int]) -> int:
    """Of a run without a dataset. By default, every adapter can have one."""
    return asked or max([DEFAULT_REQUESTS, *num_adapters])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An empty list, like None, stands for what was not asked for."""

    num_adapters: list[int]
    mixes: list[str]
    num_requests: int | None
    input_len: Length
    output_len: Length
    dataset: Path | None
    request_rate: float | None
    seed: int

    def requests(self, vocab_size: int) -> list[Request]:
        rng = random.Random(self.seed)
        if self.dataset:
            requests = read_dataset(self.dataset, vocab_size)[: self.num_requests]
            if len(requests) < (self.num_requests or 0):
                raise ManyLoraError(f"--num-requests is {self.num_requests}, but {self.dataset} has {len(requests)}")
        else:
            count = request_count(self.num_requests, self.num_adapters)
            requests = random_requests(count, self.input_len, self.output_len, vocab_size, rng)
        return arriving(requests, self.request_rate, rng)

    def _own_case(self, requests: list[Request]) -> Case | None:
        """A dataset's task ids choose the adapters, unless a mix or a count is asked for."""
        own = Case(FROM_DATASET, len({request.adapter for request in requests} - {None}), requests)
        return own if own.num_adapters and not self.mixes and not self.num_adapters else None

    def random_names(self, requests: list[Request]) -> list[str]:
        """Of the adapters to make, where there are no real ones."""
        own = self._own_case(requests)
        return own.adapters if own else list(map(str, range(max(self.num_adapters, default=DEFAULT_ADAPTERS))))

    def cases(self, requests: list[Request], adapters: list[str]) -> list[Case]:
        """The base model's comes first."""
        base = mixed(requests, BASE, [], random.Random(self.seed))
        if own := self._own_case(requests):
            if missing := sorted(set(own.adapters) - set(adapters)):
                raise ManyLoraError(
                    f"{self.dataset} has the task id {show(missing[0])}, but the adapters are "
                    f"{some(adapters) or 'none'}; name each by its id, or give --mix"
                )
            return [base, own]
        if (most := max(self.num_adapters, default=1)) > len(adapters):
            raise ManyLoraError(
                f"the benchmark needs {most} adapter{'s' * (most > 1)}, and there are {len(adapters)}; "
                "add some, or lower --num-adapters"
            )
        names = sorted(adapters, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        cases = (
            mixed(requests, mix, names[:count], random.Random(self.seed))
            for mix in self.mixes or [DEFAULT_MIX]
            for count in self.num_adapters or [len(names)]
            if count
        )
        return [base, *{(case.mix, case.num_adapters): case for case in cases}.values()]
