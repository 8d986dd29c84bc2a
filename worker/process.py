"""The body of a rank that has a process of its own: a Ray actor, or a child of the engine's process."""

import functools
import gc
import os
import socket

from manylora.protocol.processes import collector_paused, connect_to_parent
from manylora.protocol.wire import Channel
from manylora.worker.comm.network import Address, address_of
from manylora.worker.output import redirect_output
from manylora.worker.session import Session


class RankActor:
    def gpus(self) -> str:
        """The id of the GPU that Ray gave this actor."""
        import ray

        return str(ray.get_gpu_ids()[0])

    def run(
        self,
        peers: tuple[Address, Address],
        token: str,
        rank: int,
        environment: dict[str, str],
        interface: str | None,
    ) -> None:
        """`peers` has the addresses of the supervisor and of the core."""
        os.environ.update(environment)  # before torch, which reads it once
        source = (address_of(interface), 0) if interface else None
        to_supervisor, to_core = (socket.create_connection(peer, source_address=source) for peer in peers)
        _serve(to_supervisor, to_core, token, rank, own_host=to_supervisor.getsockname()[0])


def run_as_child() -> None:
    """Runs the rank that the parent's `ProcessLauncher` asks for."""
    with connect_to_parent() as connection:
        parent = Channel(connection)
        launch = parent.receive()
        to_supervisor, to_core = parent.receive_socket(), parent.receive_socket()
    _serve(to_supervisor, to_core, launch.token, launch.rank, own_host="127.0.0.1")


def _serve(to_supervisor: socket.socket, to_core: socket.socket, token: str, rank: int, own_host: str) -> None:
    """Carries out commands, and ends this process when the supervisor goes."""
    session = Session(to_supervisor, to_core, token, rank, redirect_output(token, rank))
    with collector_paused():
        from manylora.worker.comm.distributed import connect
        from manylora.worker.rank import Rank

        gc.freeze()  # or a full collection would walk all of torch, and hold up a step for a tenth of a second
    # Only leaving the process ends a collective whose peer has gone.
    Rank(session, functools.partial(connect, own_host)).serve(on_lost=functools.partial(os._exit, 0))


if __name__ == "__main__":
    run_as_child()
