"""What all the Triton ops share: the launch, and the GPU's size and settings."""

import contextlib
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

import triton
from manylora.kernels.dense import DenseKernels
from manylora.kernels.stream import Stream
from manylora.kernels.triton.settings import settings_for

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_INTERPRETER = threading.Lock()  # the interpreter keeps the running program's id in a global


def power_of_2(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def compiler_options(settings: dict[str, int]) -> dict[str, int]:
    """Returns Triton's options for a launch. Programs that are to run at once share a multiprocessor's registers."""
    options = {"num_warps": settings["warps"], "num_stages": settings["stages"]}
    if "programs" in settings:
        # Left to choose a limit for itself, ptxas spills even where the kernel would fit.
        options["maxnreg"] = min(255, max(64, 65536 // (32 * settings["warps"] * settings["programs"])))
    return options


class TritonBase(DenseKernels):
    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        super().__init__(stream, dtype, dtype)
        gpu = torch.cuda.get_device_properties(self.device) if self.device.type == "cuda" else None
        self.processors: int = gpu.multi_processor_count if gpu else 2
        self.settings = settings_for(f"sm_{gpu.major}{gpu.minor}" if gpu else "default")
        self.has_fp8 = gpu is not None and (gpu.major, gpu.minor) >= (8, 9)  # conversions and tensor cores

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        with contextlib.ExitStack() as stack:
            if IS_INTERPRETED:
                stack.enter_context(_INTERPRETER)
                stack.enter_context(np.errstate(all="ignore"))  # masked lanes hold anything
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)

    def _by_row(self, kernel: Any, rows: int, width: int, *arguments: object, **constants: object) -> None:
        block = min(1024, power_of_2(width))
        self.launch(kernel, (rows, blocks(width, block)), *arguments, WIDTH=width, BLOCK=block, **constants)

    def _scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
