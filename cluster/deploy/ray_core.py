"""A replica's core in a Ray actor. It outlives its ranks, and is replaced only if it has been lost itself."""

import socket
import threading
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from manylora.cluster import loop
from manylora.cluster.deploy.ray_session import ray_session
from manylora.errors import ManyLoraError
from manylora.protocol.options import Options
from manylora.protocol.session import Hello, code_version, read_hello
from manylora.protocol.wire import Channel
from manylora.worker.comm.network import Address, address_of, listen

_ACCEPT_SECONDS = 10  # short, since a core is told to accept connections only after they have been made
_SILENCE_SECONDS = 10  # after which the core's node counts as lost


def own_host(interface: str | None, *, is_local: bool) -> str:
    """Returns where this process should listen. `is_local` says whether all its peers are on its node."""
    return address_of(interface) if interface else "127.0.0.1" if is_local else ray.util.get_node_ip_address()


class CoreActor:
    def listen(self, token: str, interface: str | None, is_local: bool) -> Address:
        """Opens a port for those who have this token, in place of any earlier port."""
        if earlier := getattr(self, "_listener", None):
            earlier.close()
        self._token, self._listener = token, listen(host := own_host(interface, is_local=is_local))
        self._listener.settimeout(_ACCEPT_SECONDS)
        return host, self._listener.getsockname()[1]

    def start(self) -> None:
        """Runs the core for the front end that has connected."""
        (front_end,) = self._accept(self._token, 1)
        threading.Thread(target=loop.serve, args=(front_end, self._accept), daemon=True).start()

    def _accept(self, token: str, count: int) -> list[socket.socket]:
        if token != self._token:
            raise ConnectionError("these ranks have been replaced before the core heard of them")
        connections: dict[int, socket.socket] = {}
        while len(connections) < count:
            if hello := read_hello(connection := self._listener.accept()[0], token):
                connections[hello.rank] = connection
        return [connections[rank] for rank in range(count)]


class RayCore:
    """The supervisor's side of that actor. Ray ends the actor once nothing refers to it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._session = ExitStack()
        self._actor: Any = None
        self.node = ""
        self.channel: Channel | None = None  # the front end's, to the present actor

    def prepare(self, token: str, rank_nodes: list[str]) -> Address:
        """Returns where these new ranks find the core. If there is no core, this starts one beside the first."""
        if self._actor is not None:
            try:
                return self._listen(token, {self.node, *rank_nodes})
            except ManyLoraError:
                self.drop(self.channel)
        self._session.enter_context(ray_session(self._options.address))
        self.node = rank_nodes[0]
        remote: Any = ray.remote(num_cpus=0)(CoreActor)
        self._actor = remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False)).remote()
        try:
            self.channel = self._connect(token)
        except BaseException:
            self._actor = None
            raise
        return self._listen(token, set(rank_nodes))

    def drop(self, channel: Channel | None) -> bool:
        """Gives up the core behind this channel. Returns False if another has already taken its place."""
        if channel is None or channel is not self.channel:
            return False
        self._actor = self.channel = None
        channel.shut_down()
        return True

    def close(self) -> None:
        if channel := self.channel:
            self.drop(channel)
            channel.close()
        self._session.close()

    def _connect(self, token: str) -> Channel:
        address = self._listen(token, {self.node, ray.get_runtime_context().get_node_id()})
        try:
            channel = Channel(socket.create_connection(address, self._options.start_timeout))
        except OSError as error:
            raise ManyLoraError(f"cannot reach a replica's core at {address[0]}:{address[1]}: {error}") from None
        try:
            channel.give_up_after(_SILENCE_SECONDS)
            channel.send(Hello(token, code_version(), 0, "", 0))
            self._call("start")
        except BaseException:
            channel.close()
            raise
        return channel

    def _listen(self, token: str, nodes: set[str]) -> Address:
        address: Address = self._call("listen", token, self._options.network_interface, len(nodes) == 1)
        return address

    def _call(self, method: str, *arguments: object) -> Any:
        if (actor := self._actor) is None:
            raise ManyLoraError("a replica's core has ended")
        try:
            return ray.get(getattr(actor, method).remote(*arguments), timeout=self._options.start_timeout)
        except ray.exceptions.RayError as error:
            raise ManyLoraError(f"a replica's core does not answer: {' '.join(str(error).split())}") from None
