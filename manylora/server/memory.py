"""The memory that open requests hold in this process: their bodies, their answers, and output that is still unread.

The sizes are estimates for Python's objects at their peak, which is while the response is being made.
"""

from collections import Counter

from manylora.frontend.openai.errors import Refusal
from manylora.server.visit import Visit

ANSWER_BYTES = 2048
PROMPT_TOKEN_BYTES = 40
TOKEN_BYTES = 128
LOGPROB_BYTES = 256  # a token's own, and each alternative's
PIECE_BYTES = 512  # of a stream's, until it has been written


def parsed_bytes(body: bytes) -> int:
    """The size of a JSON body once its values have been parsed, or its texts tokenised."""
    values = sum(map(body.count, (b",", b"[", b"{")))
    return max(12 * len(body), 3 * len(body) + 64 * values)


class Memory:
    """Past its limit, it ends the largest request of the tenant that holds most for its weight."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[Visit, int] = {}
        self.total = 0

    def hold(self, visit: Visit, size: int) -> None:
        """Sets a request's size. Raises if that request is the one to end."""
        self.release(visit)
        if size > self._limit:
            raise Refusal(
                f"the request needs about {size} bytes of the server's memory, and --max-pending-bytes is "
                f"{self._limit}; ask for fewer answers, tokens or log-probabilities, or read a stream as it comes",
                400,
            )
        if visit.abortion is None:
            self._held[visit] = size
            self.total += size
        while self.total > self._limit:
            self.release(largest := self._largest())
            error = Refusal("the server is short of memory, and this is the largest request; try again shortly", 429)
            if largest is visit:
                raise error
            largest.abort(error)

    def release(self, visit: Visit) -> None:
        self.total -= self._held.pop(visit, 0)

    def _largest(self) -> Visit:
        shares = Counter[str]()
        for visit, size in self._held.items():
            shares[visit.account.name] += int(size / visit.account.weight)
        return max(self._held, key=lambda visit: (shares[visit.account.name], self._held[visit]))
