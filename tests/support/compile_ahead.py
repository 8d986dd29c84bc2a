"""Compiles what a GPU would launch, with no driver: python tests/support/compile_ahead.py 90 8B > report.json

After the capability comes a model from MODELS or FAMILIES, or "quantised", or else names of kernel checks. The real
runner warms up on the model's shape while a stand-in driver names the target, so Triton specialises every argument as
it would there. This needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import stub_gpu
import torch
import triton
from packed import published
from stub_gpu import LLAMA_3_8B, LLAMA_3_70B, StubKernels, assert_launchable, make_runner, make_step, pretend_gpu

from manylora.adapters.slices import TableEntry
from manylora.kernels.checks import CASES
from manylora.kernels.checks.bench import Bench
from manylora.kernels.interface import Linear
from manylora.worker import warmup

MODELS = {"8B": (LLAMA_3_8B, 1), "70B": (LLAMA_3_70B, 8)}  # with their TP
FAMILIES = {
    "Qwen3-30B-A3B": stub_gpu.QWEN3_30B_A3B,
    "Gemma-3-27B": stub_gpu.GEMMA_3_27B,
    "gpt-oss-120b": stub_gpu.GPT_OSS_120B,
    "Qwen3.5": stub_gpu.QWEN3_5,
}
variants = {}  # the kernels compiled so far, by hash


class Compiling(StubKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        assert_launchable(kernel, grid)
        compiled = kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)
        variants[compiled.hash] = compiled, constants
        stub_gpu.zero_indices(kernel, arguments)


class CompilingQuantised(Compiling):
    """Leaves out the kernels that are the same for every model."""

    def launch(self, kernel, *arguments, **constants):
        is_wanted = kernel.fn.__module__.endswith("quantised") or kernel.__name__ in ("store_kv", "attend")
        (Compiling if is_wanted else StubKernels).launch(self, kernel, *arguments, **constants)


class CompilingLayers(Compiling):
    """Leaves out the sampler's kernels."""

    def launch(self, kernel, *arguments, **constants):
        (StubKernels if kernel.fn.__module__.endswith("sampling") else Compiling).launch(
            self, kernel, *arguments, **constants
        )


def serve_other_steps(runner, layout):
    adapter, scratch = warmup.empty_adapter(layout), torch.empty(1, 784)
    entries = adapter.entries | {(0, 0): TableEntry((0, "q"), rank=777)}
    runner.tables.install(300, replace(adapter, entries=entries, scratch=scratch))
    rng = np.random.default_rng(0)
    samplings = [{}, {"temperature": 1, "top_k": 5}, {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1}]
    for rows in (1, 3, 16, 39):
        for longest, sampling in zip((1, 2, 15), samplings, strict=True):
            for slot in (300, -1):
                runner.step(make_step(rng.integers(1, longest + 1, rows).tolist(), slot, 400, **sampling))
    # As a DoRA adapter's load does.
    for weight in {weight for (layer, _), (weight, _) in runner._decoder._weights.places.items() if layer == 0}:
        runner._kernels.embed(torch.empty(3, weight.shape[1]), weight, torch.zeros(3, dtype=torch.int32), -4096)


def disassemble(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.nvdisasm if option == "-c" else triton.knobs.nvidia.cuobjdump
        return subprocess.check_output([tool.path, option, file.name], text=True)


def main_loops(compiled):
    """Lists the innermost loops that have matrix instructions, or the delta net's, each as its instructions' names."""
    wanted = "FFMA" if compiled.name == "recur" else "MMA"
    labels, names, loops = {}, [], []
    for line in disassemble(compiled, "-c").splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+\s+)?(\w+)", line):
            names.append(instruction[1])
            if (target := re.search(r"BRA.*`\((\.L\w+)\)", line)) and target[1] in labels:
                loops.append(range(labels[target[1]], len(names)))
    loops = [loop for loop in loops if any(wanted in names[index] for index in loop)]
    inner = [
        loop for loop in loops if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    ]
    return [names[loop.start : loop.stop] for loop in inner]


def describe(compiled, constants):
    ptx, usage = compiled.asm["ptx"], disassemble(compiled, "--dump-resource-usage")
    return {
        "kernel": compiled.name,
        "constants": {name: value for name, value in constants.items() if isinstance(value, int | str)},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "16-byte loads": len(
            re.findall(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.c[ag]\.shared\.global[^;]*0x10", ptx)
        ),
        "2-byte loads": len(re.findall(r"ld\.global(\.\w+)*(?<!\.v[248])\.[bu]16", ptx)),
        "loops": main_loops(compiled) if compiled.name in ("attend", "multiply_codes", "recur") else [],
    }


def compile_cases(capability, cases):
    """A case's name may end in ": float32"."""
    for case in cases:
        dtype = torch.float32 if case.endswith(": float32") else torch.bfloat16
        CASES[case.partition(":")[0]](Bench(Compiling(dtype, capability), dtype, torch.Generator()))
    return {"variants": [describe(*each) for each in variants.values()]}


def compile_model(kernels, config, tp, **options):
    variants.clear()
    sizes = {"max_batch_size": 40, "max_num_batched_tokens": 600, "slots": 304}
    runner, layout, _ = make_runner(kernels, config, tp=tp, **sizes | options)
    runner.warm_up(lambda: None, record=False)
    runner.warm_up(lambda: None, record=True)
    at_start, recordings = dict(variants), kernels.recordings
    serve_other_steps(runner, layout)
    return {
        "variants": [describe(*each) for each in at_start.values()],
        "compiled later": [compiled.name for key, (compiled, _) in variants.items() if key not in at_start],
        "recorded later": kernels.recordings - recordings,
    }


def compile_quantised(capability):
    """Returns a report for each mode at Llama-3-8B's shape, and one for the formats that only checkpoints have."""
    kernels, config = CompilingQuantised(torch.bfloat16, capability), LLAMA_3_8B | {"num_hidden_layers": 2}
    options = {"kv_cache_dtype": "fp8", "kv_scales": {0: (1, 1), 1: (0.3, 16)}}
    reports = {
        mode: compile_model(kernels, config, 1, quantization=mode, **options) for mode in ("w4a16", "w8a16", "fp8")
    }
    variants.clear()
    for format, groups in published(4096).values():
        linear = Linear(kernels.new_quantised(format, 4096, groups, rounds_inputs=False), None, (0, 4096), (0, 0))
        for tokens in (16, 1024):
            kernels.linear(kernels.buffer(tokens, 4096), kernels.buffer(tokens, 4096), linear, None)
    return reports | {"published": {"variants": [describe(*each) for each in variants.values()]}}


if __name__ == "__main__":
    capability, names = int(sys.argv[1]), sys.argv[2:]
    pretend_gpu(capability)
    if names[0] in MODELS:
        report = compile_model(Compiling(torch.bfloat16, capability), *MODELS[names[0]])
    elif names == ["fully sharded"]:
        kernels = CompilingLayers(torch.bfloat16, capability)
        report = compile_model(kernels, LLAMA_3_70B, 8, rank=3, fully_sharded_loras=True)
    elif names[0] in FAMILIES:
        kernels = CompilingLayers(torch.bfloat16, capability)
        config = FAMILIES[names[0]] | {"vocab_size": 4096}  # or most of the time would go to ranking logits
        report = compile_model(kernels, config, 1, max_num_batched_tokens=4096)
    else:
        report = compile_quantised(capability) if names == ["quantised"] else compile_cases(capability, names)
    json.dump(report, sys.stdout)
