"""Finds the hosts on which GPU ranks have too few CPUs. A GPU then waits while its rank waits for a CPU."""

from collections.abc import Collection

from manylora.protocol.session import Hello

_CPUS_PER_RANK = 2  # one thread queues steps, while another waits for the GPU's outputs or drives NCCL's transfers
_CPUS_FOR_THE_ENGINE = 1  # the front end and the core


def cpu_shortages(hellos: Collection[Hello], engine_host: str) -> list[str]:
    """Returns a warning for each host that is short."""
    warnings = []
    for host in dict.fromkeys(hello.host for hello in hellos):
        cpus = [hello.cpus for hello in hellos if hello.host == host]
        needed = _CPUS_PER_RANK * len(cpus) + _CPUS_FOR_THE_ENGINE * (host == engine_host)
        if max(cpus) < needed:
            users = f"{len(cpus)} GPU ranks" if len(cpus) > 1 else "a GPU rank"
            users += " and the engine" if host == engine_host else ""
            warnings.append(
                f"{host} has {max(cpus)} of the {needed} CPUs needed for {users}, so steps will be slow. Raise the "
                f"container's limit, or give Slurm --cpus-per-task={needed} or more"
            )
    return warnings
