"""Choosing a back end."""

import torch

from manylora.errors import ManyLoraError
from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.cpu.build import BuildError, load_library
from manylora.kernels.interface import Kernels
from manylora.kernels.reference import ReferenceKernels


def select_kernels(backend: str, device: torch.device, dtype: torch.dtype, threads: int) -> tuple[Kernels, list[str]]:
    """Also returns warnings, which the controller shows once for all ranks."""
    if backend == "reference" or device.type != "cpu":
        return ReferenceKernels(device, dtype), []
    try:
        return CpuKernels(load_library(), dtype, threads), []
    except BuildError as error:
        if backend == "cpu":
            raise ManyLoraError(f"the C kernels are not available: {error}") from None
        return ReferenceKernels(device, dtype), [f"using the much slower reference kernels, because {error}"]
