"""Choosing a back end."""

import os

import torch

from manylora.errors import ManyLoraError
from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.cpu.build import BuildError, cache_folder, load_library
from manylora.kernels.interface import Kernels
from manylora.kernels.reference import ReferenceKernels
from manylora.kernels.stream import CudaStream, Stream


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")


def may_use_gpus(backend: str) -> bool:
    return backend != "cpu" and not (backend != "reference" and is_interpreting())


def open_stream(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else Stream()


def select_kernels(backend: str, device: torch.device, dtype: torch.dtype, threads: int) -> tuple[Kernels, list[str]]:
    """Returns the back end, and any warnings, which are shown once for all ranks."""
    if backend == "reference":
        return ReferenceKernels(open_stream(device), dtype), []
    if backend == "triton" or device.type == "cuda":
        return _triton_kernels(device, dtype), []
    try:
        return CpuKernels(load_library(), dtype, threads), []
    except BuildError as error:
        if backend == "cpu":
            raise ManyLoraError(f"the C kernels are not available: {error}") from None
        return ReferenceKernels(Stream(), dtype), [f"using the much slower reference kernels, because {error}"]


def _triton_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type != "cuda" and not is_interpreting():
        raise ManyLoraError('backend "triton" needs a GPU, and torch sees none; use "auto", or set TRITON_INTERPRET=1')
    if device.type != "cuda" and dtype == torch.bfloat16:
        raise ManyLoraError("Triton's interpreter multiplies bfloat16 wrongly; use dtype float16 or float32")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ManyLoraError(f"{torch.cuda.get_device_name(device)} is older than Ampere, which the Triton kernels need")
    try:
        if "TRITON_CACHE_DIR" not in os.environ:
            os.environ["TRITON_CACHE_DIR"] = str(cache_folder() / "triton")
        from manylora.kernels.triton.backend import TritonKernels
    except (ImportError, OSError) as error:
        raise ManyLoraError(f"the Triton kernels are not available ({error}); run `manylora doctor`") from None
    return TritonKernels(open_stream(device), dtype)
