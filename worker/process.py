"""The body of a rank that has a process of its own."""

import functools
import gc
import os
import socket

from manylora.protocol.processes import collector_paused
from manylora.worker.comm.network import address_of
from manylora.worker.session import Session


class RankActor:
    def gpus(self) -> str:
        """The one that Ray gave this actor."""
        import ray

        return str(ray.get_gpu_ids()[0])

    def run(
        self, controller: tuple[str, int], token: str, rank: int, environment: dict[str, str], interface: str | None
    ) -> None:
        os.environ.update(environment)  # before torch, which reads it once
        connection = socket.create_connection(
            controller, source_address=(address_of(interface), 0) if interface else None
        )
        own_host = connection.getsockname()[0]
        session = Session(connection, token, rank)

        with collector_paused():
            from manylora.worker.comm.distributed import connect
            from manylora.worker.rank import Rank

            gc.freeze()  # or a full collection would walk all of torch, and hold up a step for a tenth of a second
        # Only leaving the process ends a collective whose peer has gone.
        Rank(session, functools.partial(connect, own_host)).serve(on_lost=functools.partial(os._exit, 0))
