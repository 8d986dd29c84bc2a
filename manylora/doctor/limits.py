"""The two limits that containers and Slurm often set too low for NCCL."""

import resource
import shutil

_ENOUGH_SHARED_BYTES = 1 << 30


def locked_memory(*, has_gpus: bool) -> str:
    """Describes the limit on locked memory, with advice if NCCL may run into it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return "unlimited"
    advice = (
        "; NCCL over InfiniBand or RoCE may fail unless it is unlimited. Use `ulimit -l unlimited`, Docker's "
        "`--ulimit memlock=-1`, or Slurm's `--propagate=NONE`"
    )
    return _size(limit) + (advice if has_gpus else "")


def shared_memory(*, has_gpus: bool) -> str:
    """Describes the room in /dev/shm, with advice if NCCL may run out of it."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        free, found = 0, "missing"
    else:
        free, found = usage.free, f"{_size(usage.free)} free of {_size(usage.total)}"
    advice = (
        f"; NCCL may fail between this node's GPUs with under {_size(_ENOUGH_SHARED_BYTES)}. Use Docker's "
        "`--shm-size=2g`, or in Kubernetes mount an emptyDir with `medium: Memory` there"
    )
    return found + (advice if has_gpus and free < _ENOUGH_SHARED_BYTES else "")


def _size(count: int) -> str:
    unit, shift = ("GiB", 30) if count >= 1 << 30 else ("MiB", 20) if count >= 1 << 20 else ("KiB", 10)
    return f"{count >> shift} {unit}"
