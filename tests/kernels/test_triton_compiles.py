"""Every kernel compiles for real GPUs, into the instructions that it was written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from caches import keyed_folder

from manylora.kernels.triton import attention, experts, lora, rowwise, sampling

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # per block; sm_86 and sm_89 have less than sm_80 itself
HELPERS = {"activation_of", "pointer_to", "vector_or"}


def compile_ahead(cache, capability, *cases):
    # Triton keys each kernel on its source and options. The folder's key does not rely on that.
    compiled = keyed_folder(cache, "triton", Path(lora.__file__).parent.glob("*.py"), ["triton"])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(compiled)}
    command = [sys.executable, Path(__file__).parents[1] / "support" / "compile_ahead.py", str(capability), *cases]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def test_the_lora_kernels_compile_to_tensor_core_instructions(cache):
    variants = compile_ahead(cache, 90, "linear 64 to [64, 16, 16], distinct")
    assert {variant["kernel"] for variant in variants if variant["tensor cores"]} == {"shrink", "expand"}
    assert [v for v in variants if v["shared"] > SHARED_MEMORY[90] or v["atomics"]] == []


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_ahead_of_time(capability, cache):
    report = compile_ahead(cache, capability)
    variants = report["llama"] + report["others"]

    kernels = {
        name
        for module in (attention, experts, lora, rowwise, sampling)
        for name, value in vars(module).items()
        if isinstance(value, triton.KernelInterface) and not name.startswith("_")
    }
    assert {variant["kernel"] for variant in variants} == kernels - HELPERS
    assert report["compiled later"] == []  # not by other batches, a new rank of 777, or wider tables
    assert [v for v in variants if v["shared"] > SHARED_MEMORY[capability] or v["atomics"]] == []
    for variant in report["llama"]:
        if variant["kernel"] in ("shrink", "expand", "attend"):
            assert (variant["tensor cores"], variant["2-byte loads"]) == (True, 0), variant
            assert variant["16-byte loads"], variant
    assert all(variant["tensor cores"] for variant in variants if variant["kernel"] == "multiply")
