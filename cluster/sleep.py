"""Takes the ranks to sleep and back, one order at a time."""

from collections import deque
from collections.abc import Callable, Generator

from manylora.protocol.commands import Done, Sleep, Wake, WarmUp
from manylora.protocol.messages import Finished, SetSleep

_NO_REQUEST = 0


class Sleeper:
    """An order is a few commands. Each is sent once every rank has answered the one before."""

    def __init__(self, num_ranks: int, to_front_end: list[object], forget: Callable[[int], None]) -> None:
        """`forget` drops the core's record of what the ranks are about to lose at a level."""
        self._num_ranks = num_ranks
        self._to_front_end = to_front_end
        self._forget = forget
        self.level = 0  # 0 while the ranks are awake
        self.orders = deque[SetSleep]()  # the first may be under way
        self.replies_owed = 0
        self._error: str | None = None
        self._plan: Generator[object, None, None] | None = None

    @property
    def is_awake(self) -> bool:
        return not self.level

    def reset(self) -> None:
        """For new ranks, which are awake. An order under way starts again."""
        if self.level and not self.orders:
            self.orders.append(SetSleep(_NO_REQUEST, self.level))
        self.level = self.replies_owed = 0
        self._plan = None

    def take(self, reply: Done) -> None:
        self.replies_owed -= 1
        self._error = self._error or reply.error

    def next_command(self) -> object | None:
        """Call this only while the ranks sleep, or have no other work."""
        while self.orders and not self.replies_owed:
            self._plan = self._plan or self._carry_out(self.orders[0])
            if command := next(self._plan, None):
                self.replies_owed = self._num_ranks
                return command
            self._to_front_end.append(Finished(self.orders.popleft().id, self._error))
            self._plan = None
        return None

    def _carry_out(self, order: SetSleep) -> Generator[object, None, None]:
        self._error = None
        if order.level > self.level:
            self.level = order.level
            self._forget(self.level)
            yield Sleep(self.level)
        elif self.level and not order.level:
            yield Wake()
            if self._error:  # the other ranks give back what they took, and the caller may try again
                yield Sleep(self.level)
            else:
                yield WarmUp()
                self.level = 0
