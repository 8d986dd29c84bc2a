"""Ray places the ranks and reports their deaths. Each actor gets one long call, so Ray has no part in a step."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from manylora.cluster.deploy.launcher import Launcher, forwarded_environment, open_store
from manylora.cluster.deploy.ray_core import RayCore, own_host
from manylora.cluster.deploy.ray_session import ray_session
from manylora.errors import ManyLoraError
from manylora.kernels.select import may_use_gpus
from manylora.protocol.options import Options
from manylora.worker.comm.network import listen
from manylora.worker.process import RankActor

# A token share, so that there can be more ranks than cores, and several engines on one cluster.
_CPUS_PER_RANK = 0.01
_RELEASE_SECONDS = 5.0


def _live_nodes() -> dict[str, dict[str, float]]:
    """Returns the resources of each node, in an order that every replica agrees on."""
    return dict(sorted((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]))


class RayLauncher(Launcher):
    def __init__(
        self, options: Options, device: str | None = None, replica: int | None = None, core: RayCore | None = None
    ) -> None:
        """With no `device`, the ranks run on GPUs if the cluster has any."""
        self._options = options
        self._required_device = device
        self.replica = replica
        self.core = core
        self._undo = ExitStack()
        self._calls: list[Any] = []
        self._store: object = None

    def successor(self) -> "RayLauncher":
        return RayLauncher(self._options, self.device, self.replica, self.core)

    def start(self, token: str) -> None:
        options = self._options
        self._undo.enter_context(ray_session(options.address))
        nodes = _live_nodes()
        gpus = [int(resources.get("GPU", 0)) for resources in nodes.values()]
        self.device = self._required_device or ("cuda" if sum(gpus) and may_use_gpus(options.backend) else "cpu")
        self._check_size(sum(gpus), int(sum(resources.get("CPU", 0) for resources in nodes.values())))
        # A TP group talks twice a layer, so it gets one bundle, and with that one node, wherever it fits.
        groups_fit = self.device == "cpu" or sum(count // options.tp for count in gpus) >= options.pp * options.dp
        per_bundle = options.tp if groups_fit else 1
        stage_nodes = self._deal_stages(nodes) if self.device == "cpu" and options.dp > 1 else []
        group, rank_nodes = self._place(per_bundle, stage_nodes[options.pp * (self.replica or 0) :][: options.pp])

        own = Counter(rank_nodes)
        ranks_on = Counter(stage_nodes * options.tp) | own  # of all replicas
        if self.device == "cuda" and options.dp > 1:
            ranks_on |= Counter(dict(zip(nodes, gpus, strict=True)))
        self.node_share = min(count / ranks_on[node] for node, count in own.items())
        self.device_share = 1 if self.device == "cuda" else self.node_share
        self.threads = tuple(max(1, int(nodes.get(node, {}).get("CPU", 1)) // ranks_on[node]) for node in rank_nodes)
        self.places = [f"GPU {rank}" if self.device == "cuda" else node for rank, node in enumerate(rank_nodes)]
        is_local = set(rank_nodes) == {ray.get_runtime_context().get_node_id()}
        interface = options.network_interface
        address = self._listen(own_host(interface, is_local=is_local))
        remote: Any = ray.remote(num_cpus=_CPUS_PER_RANK, num_gpus=int(self.device == "cuda"))(RankActor)
        actors = []
        for rank in range(options.world_size):
            strategy = PlacementGroupSchedulingStrategy(group, rank // per_bundle)
            actors.append(remote.options(scheduling_strategy=strategy).remote())
            self._on_stop(ray.kill, actors[-1])
        peers = (address, self.core.prepare(token, rank_nodes) if self.core else address)

        environment = forwarded_environment()
        if interface:
            environment["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign, NCCL takes it for a prefix
        elif is_local:
            environment.setdefault("NCCL_SOCKET_IFNAME", "=lo")
        self.devices, visible = ("cpu",) * len(actors), [dict[str, str]()] * len(actors)
        if self.device == "cuda":
            self.devices, visible = self._share_gpus(actors, rank_nodes)
        for rank, actor in enumerate(actors):
            self._calls.append(actor.run.remote(peers, token, rank, environment | visible[rank], interface))

    def _check_size(self, gpus: int, cpus: int) -> None:
        """Refuses what the cluster could never hold. A restart needs room for only its own replica."""
        options, on_gpus = self._options, self.device == "cuda"
        shape = f"tp {options.tp} x pp {options.pp}"
        if on_gpus and gpus < options.world_size:
            raise ManyLoraError(
                f"{shape} needs {options.world_size} GPUs, but the Ray cluster has {gpus}; use fewer ranks, or "
                'backend="cpu"'
            )
        most = gpus // options.world_size if on_gpus else max(1, cpus)
        if options.dp > most and not self._required_device:
            reason = f"{gpus} GPUs, and a replica of {shape} takes {options.world_size}"
            reason = reason if on_gpus else f"{cpus} CPUs, and a replica takes at least one"
            raise ManyLoraError(f"dp is {options.dp}, but the Ray cluster has room for {most}: it has {reason}")

    def _deal_stages(self, nodes: dict[str, dict[str, float]]) -> list[str]:
        """Returns the node of every replica's every stage on CPUs. Ray would spread each replica only by itself."""
        cpus = {node: resources["CPU"] for node, resources in nodes.items() if resources.get("CPU")}
        dealt = Counter[str]()
        stage_nodes = []
        for _ in range(self._options.dp * self._options.pp if cpus else 0):
            stage_nodes.append(node := min(cpus, key=lambda each: dealt[each] / cpus[each]))
            dealt[node] += 1
        return stage_nodes

    def _share_gpus(self, actors: list[Any], nodes: list[str]) -> tuple[tuple[str, ...], list[dict[str, str]]]:
        """Ray shows an actor its own GPU alone. NCCL's direct transfers want to see the peers', as under Ray Train."""
        own = []
        for rank, answer in enumerate([actor.gpus.remote() for actor in actors]):
            try:
                own.append(str(ray.get(answer, timeout=self._options.start_timeout)))
            except ray.exceptions.RayError as error:
                raise ManyLoraError(f"rank {rank} did not start: {' '.join(str(error).split())}") from None
        on_node = [[gpu for gpu, other in zip(own, nodes, strict=True) if other == node] for node in nodes]
        devices = tuple(f"cuda:{gpus.index(gpu)}" for gpu, gpus in zip(own, on_node, strict=True))
        return devices, [{"CUDA_VISIBLE_DEVICES": ",".join(gpus)} for gpus in on_node]

    def _place(self, per_bundle: int, chosen_nodes: list[str]) -> tuple[Any, list[str]]:
        """Returns a placement group and each rank's node. Ray chooses the bundles' nodes, unless they are given."""
        options, on_gpus = self._options, self.device == "cuda"
        bundle = {"CPU": round(_CPUS_PER_RANK * per_bundle, 4)} | ({"GPU": per_bundle} if on_gpus else {})
        group = ray.util.placement_group(
            [bundle] * (options.world_size // per_bundle),
            "PACK" if on_gpus else "SPREAD",  # GPUs are best close together; stages on CPUs want all the cores
            bundle_label_selector=[{"ray.io/node-id": node} for node in chosen_nodes] or None,
        )
        self._on_stop(ray.util.remove_placement_group, group)
        deadline = time.monotonic() + options.start_timeout
        while not (is_placed := group.wait(1)) and time.monotonic() < deadline:
            if not _live_nodes().keys() >= set(chosen_nodes):
                raise ManyLoraError("a node that was to hold some ranks has left the Ray cluster")
        if not is_placed:
            raise ManyLoraError(
                f"Ray found no room for ranks 0 to {options.world_size - 1} in {options.start_timeout:g} s: they need "
                f"{group.bundle_count} times {bundle}, and free are {ray.available_resources()}. "
                "End other jobs, or raise start_timeout"
            )
        bundle_nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        return group, [bundle_nodes[rank // per_bundle] for rank in range(options.world_size)]

    def _listen(self, host: str) -> tuple[str, int]:
        self._listener = self._undo.enter_context(listen(host))
        self._store, self.store = open_store(host, self._options.start_timeout)
        return host, self._listener.getsockname()[1]

    def _on_stop(self, release: Callable[[Any], None], resource: object) -> None:
        def attempt() -> None:
            # If the program has left Ray, that released everything, and any further call would start a new cluster.
            if ray.is_initialized():
                release(resource)

        def attempt_briefly() -> None:  # a call to a cluster that has died never returns
            try:
                (thread := threading.Thread(target=attempt, daemon=True)).start()
            except RuntimeError:  # Python 3.12 starts no threads during its exit
                attempt()
            else:
                thread.join(_RELEASE_SECONDS)

        self._undo.callback(attempt_briefly)

    def accept(self, timeout: float) -> socket.socket | None:
        self._listener.settimeout(timeout)
        try:
            return self._listener.accept()[0]
        except TimeoutError:
            return None

    def death(self, rank: int, timeout: float) -> str | None:
        try:
            if ray.is_initialized():
                ray.get(self._calls[rank], timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError as error:
            return " ".join(str(error).split())
        return "its call ended"

    def stop(self) -> None:
        self._calls.clear()
        try:
            self._undo.close()
        finally:
            self._store = None
