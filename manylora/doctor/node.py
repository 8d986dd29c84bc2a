"""What one machine has, and whether its kernels agree with the reference."""

import os
import platform
import shutil
import socket
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from manylora.doctor.limits import locked_memory, shared_memory
from manylora.errors import ManyLoraError
from manylora.kernels.checks import CASES, check
from manylora.kernels.checks.quantised import ROUNDED_INPUTS
from manylora.kernels.select import may_use_gpus, select_kernels
from manylora.protocol.session import code_version
from manylora.worker.comm.network import address_of
from manylora.worker.host import free_bytes, usable_cores


class Finding(NamedTuple):
    place: str
    subject: str
    detail: str
    is_fine: bool = True


def examine_node(backend: str, interface: str | None) -> Iterator[Finding]:
    has_gpus = may_use_gpus(backend) and torch.cuda.is_available()
    device = torch.device("cuda", 0) if has_gpus else torch.device("cpu")
    return (Finding(socket.gethostname(), *each) for each in (*_facts(device, interface), _kernels(backend, device)))


def _facts(device: torch.device, interface: str | None) -> Iterator[tuple[str, str, bool]]:
    """Yields (subject, detail, whether it is fine) for the software, the devices and the network."""
    packages = [
        f"{name} {found.version}"
        for name in ("torch", "triton", "ray")
        for found in list(metadata.distributions(name=name))[:1]
    ]
    versions = [f"manylora source {code_version()}", f"Python {platform.python_version()}", *packages]
    yield "versions", ", ".join(versions), True
    memory = free_bytes(torch.device("cpu"), 1) / 2**30
    yield "CPU", f"{usable_cores()} cores ({torch.backends.cpu.get_cpu_capability()}), {memory:.0f} GiB free", True
    gpus = [torch.cuda.get_device_properties(index) for index in range(min(1, torch.cuda.device_count()))]
    described = ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus)
    no_gpu = "none" if torch.version.cuda else "none that this CPU-only build of torch could use"
    yield "GPU", described or no_gpu, True

    compiler = shutil.which((os.environ.get("CC") or "cc").split()[0]) or shutil.which("gcc")
    yield "C compiler", compiler or "none, and both tuned back ends need one; install gcc", compiler is not None
    header = Path(sysconfig.get_path("include"), "Python.h")
    advice = "missing; on a GPU, Triton needs them to build its launchers (install python3-dev)"
    yield "Python headers", str(header) if header.exists() else advice, header.exists() or device.type != "cuda"
    if device.type == "cuda":
        cards = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        yield "NCCL", f"{nccl}, CUDA {torch.version.cuda}; InfiniBand cards: {', '.join(cards) or 'none'}", True
    # These only advise, since NCCL may need neither. The check of the ranks shows whether it works.
    yield "locked memory", locked_memory(has_gpus=device.type == "cuda"), True
    yield "/dev/shm", shared_memory(has_gpus=device.type == "cuda"), True
    if interface:
        try:
            yield "network", f"{interface} is {address_of(interface)}", True
        except ManyLoraError as error:
            yield "network", str(error), False


def _kernels(backend: str, device: torch.device) -> tuple[str, str, bool]:
    """Checks each kernel against the reference. Triton's interpreter gets float16, as its bfloat16 is wrong."""
    dtype = torch.float16 if backend == "triton" and device.type == "cpu" else torch.bfloat16
    try:
        kernels, warnings = select_kernels(backend, device, dtype, usable_cores())
    except ManyLoraError as error:
        return "kernels", str(error), False
    if kernels.name == "reference":
        return "kernels", " ".join(warnings) or "the reference, as asked", not warnings
    faults = []
    cases = CASES | ROUNDED_INPUTS if kernels.name == "cpu" else CASES
    for name, case in cases.items():
        try:
            check(kernels, case)
        except Exception as error:  # compilers and drivers raise all kinds
            faults.append(f"{name}: {' '.join(str(error).split())[:200]}")
    summary = f"{kernels.name}: {len(cases) - len(faults)} of {len(cases)} checks agree with the reference"
    return "kernels", "\n".join([summary, *faults]), not faults
