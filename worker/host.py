"""What this process may use of its machine, which a container or a Slurm job may limit."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:  # a rank reports its CPUs before it imports torch
    import torch

_CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_files(controller: str, name: str) -> Iterator[Path]:
    """Yields the file `name` of this process's control group and of each group above it, for cgroups v1 and v2."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups = (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)
                yield from (path for each in groups if (path := _CGROUPS / controllers / each / name).exists())


def usable_cores() -> int:
    """Returns the number of physical cores that this process may use.

    Hyperthreads count once, since the kernels already fill a core's vector units. Two CPUs always count as two,
    because small virtual machines often present two separate cores as a pair of hyperthreads.
    """
    allowed = _allowed_cpus()
    return _within_quota(min(allowed, psutil.cpu_count(logical=False) or allowed) if allowed > 2 else allowed)


def granted_cpus() -> int:
    """Returns the number of CPUs, hyperthreads included, that this process has been given."""
    cpus = _within_quota(_allowed_cpus())
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")  # Slurm does not always enforce it
    return min(cpus, int(allocated)) if allocated.isdecimal() else cpus


def _allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _within_quota(cores: int) -> int:
    for file in _cgroup_files("cpu", "cpu.max"):
        quota, period = file.read_text().split()
        if quota != "max":
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_bytes(device: "torch.device", gpu_memory_utilization: float) -> int:
    if device.type == "cuda":
        import torch

        free, total = torch.cuda.mem_get_info(device)
        return max(0, int(free - total * (1 - gpu_memory_utilization)))
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory.limit_in_bytes"):
        for file in _cgroup_files("memory", name):
            if (limit := file.read_text().strip()) != "max":
                usage = dict(line.split() for line in file.with_name("memory.stat").read_text().splitlines())
                used = int(usage.get("anon") or usage.get("total_rss") or 0)  # the page cache can be reclaimed
                free = min(free, int(limit) - used)
    return max(0, free)
