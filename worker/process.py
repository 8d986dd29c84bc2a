"""The body of a rank that has a process of its own."""

import functools
import os
import socket

from manylora.worker.session import Session


class RankActor:
    def run(self, controller: tuple[str, int], token: str, rank: int) -> None:
        connection = socket.create_connection(controller)
        own_host = connection.getsockname()[0]
        session = Session(connection, token, rank)

        from manylora.worker.distributed import connect
        from manylora.worker.rank import Rank

        # Only leaving the process ends a collective whose peer has gone.
        Rank(session, functools.partial(connect, own_host)).serve(on_lost=functools.partial(os._exit, 0))
