"""Proves a machine or a cluster: what it has, that its kernels are right, and that its ranks can talk."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from manylora.cluster.deploy.launcher import forwarded_environment, uses_child_process, uses_ray
from manylora.doctor.node import Finding, examine_node
from manylora.doctor.ranks import examine_ranks
from manylora.errors import ManyLoraError
from manylora.protocol.options import Options


def examine(options: Options) -> Iterator[Finding]:
    ranks: Iterable[Finding] = _examine_ranks(options)
    if uses_child_process(options):
        ranks = list(ranks)  # before this process takes the GPU, which in exclusive mode admits only one
    with ExitStack() as stack:
        if uses_ray(options):
            from manylora.cluster.deploy.ray_session import ray_session

            stack.enter_context(ray_session())
            yield from _examine_every_node(options)
        else:
            yield from examine_node(options.backend, options.network_interface)
        yield from ranks


def _examine_ranks(options: Options) -> Iterator[Finding]:
    try:
        yield from examine_ranks(options)
    except ManyLoraError as error:
        yield Finding("ranks", f"TP {options.tp} x PP {options.pp}", str(error), is_fine=False)


def _examine_every_node(options: Options) -> Iterator[Finding]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    tasks: dict[Any, Any] = {}
    remote: Any = ray.remote
    for node in (node for node in ray.nodes() if node["Alive"]):
        task = remote(
            num_cpus=0,
            num_gpus=min(1, node["Resources"].get("GPU", 0)),
            max_calls=1,  # so that it gives its GPU back
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )(_examine_here)
        tasks[task.remote(options.backend, options.network_interface, forwarded_environment())] = node
    for answer, node in tasks.items():
        host, offered = node["NodeManagerHostname"], node["Resources"]
        yield Finding(host, "Ray", f"{offered.get('CPU', 0):g} CPUs and {offered.get('GPU', 0):g} GPUs")
        try:
            yield from ray.get(answer, timeout=options.step_timeout)
        except ray.exceptions.RayError as error:
            ray.cancel(answer, force=True)
            yield Finding(host, "node", f"it did not answer: {' '.join(str(error).split())}", is_fine=False)


def _examine_here(backend: str, interface: str | None, environment: dict[str, str]) -> list[Finding]:
    os.environ.update(environment)
    return list(examine_node(backend, interface))
