"""Runs a core between the front end's socket and the ranks' sockets, on a thread, as `python -m` or in a Ray actor."""

import contextlib
import gc
import selectors
import socket
import traceback
from collections.abc import Callable

from manylora.cluster.core import Core
from manylora.protocol.messages import Attach, CoreConfig, Detach, Stats
from manylora.protocol.processes import connect_to_parent
from manylora.protocol.session import Failed
from manylora.protocol.wire import Channel, encode

_FRONT_END = -1  # in place of a rank

Accept = Callable[[str, int], list[socket.socket]]  # returns so many connections that have this token, by rank


class CoreLoop:
    """One thread does all the work, and waits on all sockets at once."""

    def __init__(self, front_end: Channel, config: CoreConfig, accept: Accept | None = None) -> None:
        self._front_end = front_end
        self._accept = accept
        self._config = config
        self._core = Core(config)
        self._ranks: list[Channel] = []
        self._stats: Stats | None = None  # as the front end last got them
        self._selector = selectors.DefaultSelector()
        self._selector.register(front_end.socket, selectors.EVENT_READ, _FRONT_END)

    def run(self) -> None:
        """Raises OSError once the front end has gone."""
        try:
            while True:
                self.turn(self._core.timeout())
        finally:
            self._detach()
            self._selector.close()

    def turn(self, timeout: float | None) -> None:
        """Waits for messages, passes them to the core, and sends what the core then has to say."""
        for sender in sorted((key.data for key, _ in self._selector.select(timeout)), reverse=True):
            if sender == _FRONT_END:  # last, as it may replace the ranks
                self._read_front_end()
            else:
                self._read_rank(sender)
        # Commands go first, so that the ranks do not wait for the report. But once ranks compute on every core of a
        # CPU, the caller's thread needs a few milliseconds to get one, so first tokens go before that.
        if self._core.has_first_tokens:
            self._report()
        for command in self._core.commands():
            self._broadcast(command)
        self._report()

    def _report(self) -> None:
        report = self._core.to_front_end
        if (stats := self._core.stats()) != self._stats:
            self._stats = stats
            report.insert(0, stats)  # so that a caller whose request has ended reads the counts from after that
        if report:
            self._front_end.send(report)
            report.clear()
        self._core.has_first_tokens = False

    def _read_front_end(self) -> None:
        for message in self._front_end.receive():
            if isinstance(message, Attach | Detach):
                self._detach()
            if isinstance(message, Attach):
                self._ranks = list(map(Channel, self._sockets_for(message)))
                for rank, channel in enumerate(self._ranks):
                    self._selector.register(channel.socket, selectors.EVENT_READ, rank)
            self._core.from_front_end(message)

    def _sockets_for(self, attach: Attach) -> list[socket.socket]:
        if self._accept and attach.token:
            return self._accept(attach.token, self._config.num_ranks)
        return [self._front_end.receive_socket() for _ in range(self._config.num_ranks)]

    def _read_rank(self, rank: int) -> None:
        try:
            replies = self._ranks[rank].receive_available()  # a rank may freeze in the middle of a message
        except OSError:  # the supervisor hears of a death over its own connection
            self._selector.unregister(self._ranks[rank].socket)
            return
        for reply in replies:
            self._core.from_rank(reply)

    def _broadcast(self, command: object) -> None:
        data, timeout = encode(command), self._config.step_timeout
        for rank, channel in enumerate(self._ranks):
            try:
                channel.send_within(data, timeout)
            except TimeoutError:
                self._core.report_stall(f"rank {rank} has read nothing for {timeout:g} s")
                self._detach()
                return
            except OSError:
                continue

    def _detach(self) -> None:
        for channel in self._ranks:
            with contextlib.suppress(KeyError):
                self._selector.unregister(channel.socket)
            channel.close()
        self._ranks = []


def serve(connection: socket.socket, accept: Accept | None = None) -> None:
    """Runs a core until the front end closes this connection."""
    front_end = Channel(connection)
    try:
        (config,) = front_end.receive()
        CoreLoop(front_end, config, accept).run()
    except Exception:  # either the front end has gone, or it should hear why the core has
        with contextlib.suppress(OSError):
            front_end.send([Failed(traceback.format_exc())])
    finally:
        front_end.close()


if __name__ == "__main__":
    gc.freeze()  # so that a full collection need not walk the imported modules
    serve(connect_to_parent())
