"""This machine's peak float32 arithmetic and rate of reading memory, on all its cores: python benchmarks/limits.py"""

import ctypes
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch

from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.cpu.build import SOURCES, load_library
from manylora.worker.host import usable_cores

ROUNDS, BYTES = 20_000_000, 2 << 30


def best_seconds(function, *arguments):
    return min(timeit.repeat(lambda: function(*map(ctypes.c_long, arguments)), number=1, repeat=20))


def main():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-fPIC", "-shared", "-I", SOURCES]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        probes, cores = ctypes.CDLL(built), usable_cores()
    memory = CpuKernels(load_library(), torch.float32, cores).allocate(BYTES).view(torch.float32).fill_(1)
    flops = cores * ROUNDS * probes.flops_per_round() / best_seconds(probes.multiply_add, ROUNDS, cores)
    rate = BYTES / best_seconds(probes.read_all, memory.data_ptr(), len(memory), cores)
    print(f"{cores} cores: {flops / 1e9:.0f} GFLOP/s, {rate / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
