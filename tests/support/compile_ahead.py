"""Compiles what a GPU would launch, with no driver: python tests/support/compile_ahead.py 90 > report.json

Names of kernel checks may follow the capability, and then only their kernels are compiled.

The real runner warms up on real models' shapes while a stand-in driver names the target, so Triton specialises every
argument as it would there. The weights are never touched, and so take no memory. This needs a process of its own,
without TRITON_INTERPRET.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.adapters.slices import TableEntry
from manylora.kernels.checks import CASES, Bench
from manylora.kernels.dense import DenseWeight
from manylora.kernels.stream import Stream
from manylora.kernels.triton.backend import TritonKernels
from manylora.model.families import parse_config
from manylora.model.layout import Layout
from manylora.protocol.commands import Allocate
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options
from manylora.worker import warmup
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import Communicator, SingleRank
from manylora.worker.model.weights import WeightReader
from manylora.worker.runner import Runner

LLAMA_3_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
# What Llama does not use. Their sizes matter little, but the widest heads set the need for shared memory.
OTHER_CASES = [
    "experts, few tokens",
    "experts, many tokens",
    "attention, wide heads",
    "attention, soft cap",
    "norms of 54",
    "bottleneck",
]
variants = {}  # the kernels compiled so far, by hash


class Compiling(TritonKernels):
    def __init__(self, dtype):
        super().__init__(Stream(), dtype)
        self.processors, self.stream.is_asynchronous = 20, True

    def launch(self, kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)
        variants[compiled.hash] = compiled
        for argument in arguments[:1]:  # the output, which Python may go on to use as indices
            argument.view(-1)[:4096].zero_()

    def linear(self, out, x, linear, routing):
        """Without cuBLAS's part."""
        if routing is not None:
            self._adapt(out, x, linear.cell, linear, routing, len(x))

    def add(self, *arguments):
        pass

    def record(self, step):
        return step


def warm_runner(config):
    spec = parse_config(Fields(config | {"num_hidden_layers": 1}, "config"))
    layout, kernels = Layout(spec, 1, 1, 0), Compiling(torch.bfloat16)
    unread = SimpleNamespace(read=lambda rows, columns=None: torch.zeros(len(rows)))
    weights = WeightReader(dict.fromkeys(spec.tensors(), unread), layout, kernels).read(lambda _: None)
    options = Options(max_batch_size=24, max_num_batched_tokens=300)
    runner = Runner(
        weights, PointerTables(layout, kernels.stream), layout, options, kernels, Communicator(SingleRank(), None, None)
    )
    runner.allocate(Allocate(9, 512))
    runner.warm_up(lambda: None, record=True)
    return runner, layout


def serve_other_steps(runner, layout):
    adapter = warmup.empty_adapter(layout)
    runner.tables.install(300, replace(adapter, entries=adapter.entries | {(0, 0): TableEntry((0, "q"), rank=777)}))
    rng = np.random.default_rng(0)
    for rows in (1, 3, 16, 23):
        for longest in (1, 2, 13):
            for slot in (300, -1):
                runner.step(warmup.dummy_step(slot, rng.integers(1, longest + 1, rows).tolist(), rows))


def describe(compiled):
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "tensor cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "16-byte loads": len(
            re.findall(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.c[ag]\.shared\.global[^;]*0x10", ptx)
        ),
        "2-byte loads": len(re.findall(r"ld\.global(\.\w+)*(?<!\.v[248])\.[bu]16", ptx)),
    }


def pretend_gpu(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def compile_cases(cases, dtype):
    variants.clear()
    for case in cases:
        CASES[case](Bench(Compiling(dtype), dtype, torch.Generator()))
    return list(map(describe, variants.values()))


def compile_everything(capability):
    runner, layout = warm_runner(LLAMA_3_8B)
    at_start = dict(variants)
    serve_other_steps(runner, layout)
    later = [compiled.name for key, compiled in variants.items() if key not in at_start]
    if capability < 90:  # only the older GPUs are short of shared memory
        others = compile_cases(OTHER_CASES, torch.float16) + compile_cases(["attention, wide heads"], torch.float32)
    else:
        others = compile_cases([case for case in OTHER_CASES if "attention" not in case], torch.float16)
    return {"llama": list(map(describe, at_start.values())), "compiled later": later, "others": others}


if __name__ == "__main__":
    DenseWeight.write = lambda *arguments: None
    capability, cases = int(sys.argv[1]), sys.argv[2:]
    pretend_gpu(capability)
    json.dump(compile_cases(cases, torch.bfloat16) if cases else compile_everything(capability), sys.stdout)
