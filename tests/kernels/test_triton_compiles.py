"""Every kernel compiles for real GPUs, into the instructions that it was written for."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import triton
from caches import keyed_folder
from packaging.version import Version

from manylora.kernels.triton import attention, delta_net, experts, lora, quantised, rowwise, sampling

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # per block; sm_86 and sm_89 have less than sm_80 itself
HELPERS = {"activation_of", "pointer_to", "vector_or", "from_fp8", "to_fp8", "widened", "rebiased", "find_tile"}


def kernels_of(*modules):
    members = (each for module in modules for each in vars(module).items())
    return {name for name, value in members if isinstance(value, triton.KernelInterface) and name[0] != "_"} - HELPERS


def compile_ahead(cache, capability, *cases):
    # Triton keys each kernel on its source and options. The folder's key does not rely on that.
    compiled = keyed_folder(cache, "triton", Path(lora.__file__).parent.glob("*.py"), ["triton"])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(compiled)}
    command = [sys.executable, Path(__file__).parents[1] / "support" / "compile_ahead.py", str(capability), *cases]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def assert_fit(variants, capability):
    faulty = [v for v in variants if v["shared"] > SHARED_MEMORY[capability] or v["atomics"]]
    assert [(v["kernel"], v["constants"], v["shared"]) for v in faulty] == []


def test_the_lora_kernels_compile_to_tensor_core_instructions(cache):
    variants = compile_ahead(cache, 90, "linear 64 to [64, 16, 16], distinct")["variants"]
    assert {variant["kernel"] for variant in variants if variant["tensor cores"]} == {"shrink", "expand"}
    assert_fit(variants, 90)


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("model", ["8B", "70B"])
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_llama_3(capability, model, cache):
    report = compile_ahead(cache, capability, model)
    variants = report["variants"]
    unused = {"gate"} | ({"search_turn"} if model == "8B" else set())  # that one is for TP
    assert {variant["kernel"] for variant in variants} == kernels_of(attention, lora, rowwise, sampling) - unused
    # Other batches, other ways of sampling, a rank of 777 and a 301st slot need nothing new.
    assert (report["compiled later"], report["recorded later"]) == ([], 0)
    assert_fit(variants, capability)
    assert [(v["kernel"], v["constants"]) for v in variants if v["spilled"]] == []
    for variant in variants:
        if variant["kernel"] in ("shrink", "expand", "attend"):
            assert (variant["tensor cores"], variant["2-byte loads"]) == (True, 0), variant
            assert variant["16-byte loads"], variant

    (for_prompts,) = (variant for variant in variants if variant["constants"].get("FOR_PROMPTS"))
    unmasked, masked = sorted(map(Counter, for_prompts["loops"]), key=Counter.total)
    sizes = for_prompts["constants"]
    assert (sizes["BLOCK_M"], sizes["BLOCK_N"]) == (128, 64 if capability == 90 else 32)
    # Each thread has these scores in one turn of a loop. Masking takes a comparison and a choice for each.
    scores = sizes["BLOCK_M"] * sizes["BLOCK_N"] // (32 * sizes["num_warps"])
    assert unmasked["FSEL"] + unmasked["ISETP"] < scores / 2
    assert masked["FSEL"] >= scores
    assert capability != 90 or unmasked.total() < 450


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Qwen3-30B-A3B", kernels_of(experts)),
        ("Gemma-3-27B", set()),
        ("gpt-oss-120b", kernels_of(experts) - {"multiply"} | {"multiply_codes"}),
        ("Qwen3.5", kernels_of(experts, delta_net) | {"gate"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_newer_families_on_sm_90(model, expected, cache):
    """Steps have up to 4,096 tokens, and compile_ahead.py checks each launch's grid against CUDA's limits."""
    report = compile_ahead(cache, 90, model)
    variants = report["variants"]
    assert {variant["kernel"] for variant in variants} >= expected | kernels_of(attention, lora)
    assert (report["compiled later"], report["recorded later"]) == ([], 0)
    assert_fit(variants, 90)
    assert [(v["kernel"], v["constants"]) for v in variants if v["spilled"]] == []
    for variant in variants:
        if variant["kernel"] in ("shrink", "attend", "multiply", "multiply_codes"):
            assert variant["tensor cores"], variant
            assert variant["16-byte loads"], variant
        if variant["kernel"] == "recur":  # a prompt's time is its length times this loop
            (loop,) = variant["loops"]
            assert len(loop) < 450


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_quantised_weights_and_an_fp8_cache(capability, cache):
    reports = compile_ahead(cache, capability, "quantised")
    variants = [variant for report in reports.values() for variant in report["variants"]]
    unused = {"round_inputs"} if capability < 89 else set()
    assert {variant["kernel"] for variant in variants} == kernels_of(quantised) - unused | {"store_kv", "attend"}
    assert_fit(variants, capability)
    assert [(v["kernel"], v["constants"]) for v in variants if v["spilled"]] == []
    for variant in variants:
        if variant["kernel"] in ("multiply_codes", "attend"):
            assert (variant["tensor cores"], variant["2-byte loads"]) == (True, 0), variant
            assert variant["16-byte loads"], variant

    for mode in ("w4a16", "w8a16", "fp8"):
        assert (reports[mode]["compiled later"], reports[mode]["recorded later"]) == ([], 0)
        counts = Counter(variant["kernel"] for variant in reports[mode]["variants"])
        assert (counts["store_kv"], counts["attend"]) == (1, 2)  # although the layers' scales differ

    # At its full bandwidth, an H100 has time for about five instructions for each 4-bit weight.
    decodes = [
        v
        for v in reports["w4a16"]["variants"]
        if (v["constants"].get("CODES"), v["constants"].get("BLOCK_M")) == ("int4", 8)
    ]
    assert decodes
    if capability == 90 and Version(triton.__version__) >= Version("3.9"):
        for variant in decodes:
            sizes, (loop,) = variant["constants"], variant["loops"]
            assert len(loop) * 32 * sizes["num_warps"] < 4.5 * sizes["BLOCK_N"] * sizes["RUNS"] * sizes["RUN"]


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_what_llama_does_not_use(capability, cache):
    """Sizes matter little here, but the widest heads set the need for shared memory, of which older GPUs are short."""
    cases = ["experts, few tokens", "experts, many tokens", "norms of 54", "bottleneck", "delta net, narrow"]
    cases += ["quantised experts, each with its own groups, few tokens"]
    wide = ["attention, wide heads", "attention, soft cap", "attention, bias by key", "attention, wide heads: float32"]
    variants = compile_ahead(cache, capability, *cases, *(wide if capability < 90 else []))["variants"]
    assert {variant["kernel"] for variant in variants} >= kernels_of(experts)
    assert_fit(variants, capability)
    assert all(variant["tensor cores"] for variant in variants if variant["kernel"] == "multiply")


@pytest.mark.thorough
def test_fully_sharded_adapters(cache):
    report = compile_ahead(cache, 90, "fully sharded")
    variants = [variant for variant in report["variants"] if variant["kernel"] in ("shrink", "expand")]
    assert any(variant["constants"].get("B_FIRST") == 3 * 1024 for variant in variants)
    assert report["compiled later"] == []  # a rank of 777 records its steps anew, with the same kernels
    assert report["recorded later"]
    assert_fit(variants, 90)
    assert [v for v in variants if v["spilled"] or v["2-byte loads"] or not v["tensor cores"]] == []
