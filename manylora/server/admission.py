"""Whether a request may enter: the bound on pending answers, and each tenant's own limits."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from manylora.frontend.openai.errors import Refusal
from manylora.server.tenants import Account


@dataclass
class _Pending:
    weight: float
    answers: int = 0
    counted: int = 0  # toward --max-pending


class Admission:
    def __init__(self, max_pending: int) -> None:
        self._max_pending = max_pending
        # A call counts for at most the square root of the limit, so it takes many large calls to fill the queue.
        self._most_for_a_call = math.isqrt(max_pending + 1)
        self.pending = 0
        self.by_tenant: dict[str, _Pending] = {}  # those that have answers pending

    @contextlib.contextmanager
    def admit(self, account: Account, answers: int) -> Iterator[None]:
        """Counts a request's answers as pending. Any request fits while there is room, so none is refused for ever."""
        own = self.by_tenant.get(account.name) or _Pending(account.weight)
        own.weight = account.weight
        if account.max_pending and own.answers >= account.max_pending:
            raise Refusal(f"you have {own.answers} answers pending, and may have {account.max_pending}", 429)
        if self.pending >= self._max_pending and own.counted and own.counted >= self._fair_share(own):
            raise Refusal("the queue is full; try again shortly", 429)
        if not answers:
            yield
            return
        counted = min(answers, self._most_for_a_call)
        self.by_tenant[account.name] = own
        self._count(own, answers, counted)
        try:
            yield
        finally:
            self._count(own, -answers, -counted)
            if not own.answers:
                del self.by_tenant[account.name]

    def _fair_share(self, own: _Pending) -> float:
        return self._max_pending * own.weight / math.fsum(each.weight for each in self.by_tenant.values())

    def _count(self, own: _Pending, answers: int, counted: int) -> None:
        own.answers += answers
        own.counted += counted
        self.pending += counted


class TokenRates:
    """A tenant may use a minute's tokens at once. A request that has begun may use more, and its tenant then waits."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._used: dict[str, tuple[float, float]] = {}  # by tenant: tokens that time has not made up for, and when

    def check(self, account: Account) -> None:
        if (rate := account.tokens_per_minute) and (excess := self._owed(account.name, rate) - rate) >= 0:
            wait = math.floor(60 * excess / rate) + 1
            raise Refusal(f"you are over {rate} tokens a minute; try again in {wait} s", 429, wait)

    def charge(self, account: Account, tokens: int) -> None:
        if rate := account.tokens_per_minute:
            self._used[account.name] = self._owed(account.name, rate) + tokens, self._clock()

    def _owed(self, name: str, rate: int) -> float:
        tokens, then = self._used.get(name, (0, 0))
        return max(0, tokens - (self._clock() - then) * rate / 60)
