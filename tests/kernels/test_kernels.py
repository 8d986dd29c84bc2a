"""One suite for every back end, on the same tables: the cases of kernels/checks/."""

from dataclasses import replace

import pytest
import torch

from manylora.kernels.checks import CASES, check
from manylora.kernels.checks.bench import CELL, RANKS, Bench
from manylora.kernels.checks.quantised import ROUNDED_INPUTS
from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.cpu.build import _NATIVE, load_library
from manylora.kernels.interface import Attention, Batch, Linear, StepShape
from manylora.kernels.ranking import largest, largest_values
from manylora.kernels.reference import ReferenceKernels
from manylora.kernels.select import select_kernels
from manylora.kernels.stream import Stream

pytestmark = pytest.mark.long
CPU = torch.device("cpu")
OTHER_CPUS = ["4 lanes", "16 lanes"] + ["AVX2 lanes"] * (torch.backends.cpu.get_cpu_capability() == "AVX512")
C_BACKENDS = ["cpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in OTHER_CPUS)]


def make_kernels(backend, dtype):
    if backend == "AVX2 lanes":
        return CpuKernels(load_library("-march=haswell"), dtype, threads=2)
    if backend.endswith("lanes"):  # the code that other CPUs run, through plain C
        return CpuKernels(load_library(f"-O1 {_NATIVE} -DPORTABLE_LANES={backend.split()[0]}"), dtype, threads=2)
    return select_kernels(backend, CPU, dtype, 2)[0]


BACKENDS = [("cpu", dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
BACKENDS += [("4 lanes", torch.float16), ("16 lanes", torch.bfloat16), ("triton", torch.float16)]
BACKENDS += [(each, torch.bfloat16) for each in OTHER_CPUS[2:]]


SLOW_TO_INTERPRET = ("many tokens", "FP8 and", "Llama 3", "soft cap", "long window", "sinks", "scaled", "delta net")
SLOW_TO_INTERPRET += ("quantised experts", "512", "held")


def marks_of(backend, dtype, case):
    if backend == "triton":
        return pytest.mark.thorough if any(word in case for word in SLOW_TO_INTERPRET) else ()
    repeats_a_stack = dtype != torch.bfloat16 and ("quantised experts" in case or "512" in case)
    return pytest.mark.thorough if "lanes" in backend or repeats_a_stack else ()


@pytest.mark.parametrize(
    ("backend", "dtype", "case"),
    [
        pytest.param(backend, dtype, case, marks=marks_of(backend, dtype, case))
        for backend, dtype in BACKENDS
        for case in CASES
    ],
    ids=str,
)
def test_against_the_reference(backend, dtype, case):
    check(make_kernels(backend, dtype), CASES[case])


@pytest.mark.parametrize("case", ROUNDED_INPUTS)
@pytest.mark.parametrize("backend", C_BACKENDS)
def test_rounded_inputs_against_the_reference(backend, case):
    check(make_kernels(backend, torch.bfloat16), ROUNDED_INPUTS[case])


@pytest.mark.parametrize("slot", range(len(RANKS)))
@pytest.mark.parametrize("backend", C_BACKENDS)
def test_a_rows_lora_has_the_same_bits_beside_any_number_of_rows(backend, slot):
    """The C kernels choose their tiles, and when to expand, by the number of rows."""
    kernels, widths = make_kernels(backend, torch.bfloat16), [300, 40, 147]
    bench = Bench(kernels, torch.float32, torch.Generator().manual_seed(slot))
    routing, x = bench.routing([slot] * 30, 101, widths), bench.activations(30, 101)
    linear = Linear(bench.weights(1, 487, 101)[0], kernels.new_bias(bench.random(487)), (0, 300, 340, 487), CELL)
    whole, plain = bench.unset(30, 487), bench.unset(30, 487)
    kernels.linear(whole, x, linear, routing)
    kernels.linear(plain, x, linear, None)
    assert not torch.equal(whole, plain)
    for rows in range(1, 14):
        out, chunks = bench.unset(rows, 487), bench.ints([[0, rows, slot, 0]])
        kernels.linear(out, x[:rows], linear, replace(routing, chunks=chunks))
        assert torch.equal(out, whole[:rows]), rows


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(
    "case",
    ["experts, some held", "quantised experts, each with its own groups, many tokens, rounded", "delta net, narrow"],
)
def test_other_numbers_of_threads(case, threads):
    check(select_kernels("cpu", CPU, torch.bfloat16, threads)[0], (CASES | ROUNDED_INPUTS)[case])


@pytest.mark.parametrize(("width", "count"), [(9001, 10), (9001, 256), (70, 70), (1, 1)])
def test_the_quick_ranking_equals_a_stable_sort(width, count):
    logits = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    logits[0, -3:] += 9
    logits[1, 64:74] += 9
    logits[2], logits[3], logits[4, 3:] = logits[2].round() - 9, 1, -torch.inf  # ties
    values, columns = (part[:, :count] for part in logits.sort(descending=True, stable=True))
    assert all(map(torch.equal, largest(logits, count), (values, columns)))
    assert torch.equal(largest_values(logits, count), values)


def test_the_checks_can_fail():
    class Careless(ReferenceKernels):
        def linear(self, out, x, linear, routing):
            super().linear(out, x, linear, None)

    with pytest.raises(AssertionError):
        check(Careless(Stream(), torch.float32), CASES["head"])


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_offsets_past_2_to_the_31(backend):
    """Only the pages that are touched take memory."""
    kernels = make_kernels(backend, torch.float16)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32)

    rows, values = 2**31 // 64 + 100, torch.randn(1, 64).half()
    weight, out = kernels.new_weight(rows, 64), torch.empty(1, 64)
    weight.write(rows - 1, values)
    kernels.embed(out, weight, ints(rows - 1), 0)
    assert torch.equal(out, values.float())

    blocks, attention = 2**31 // (2 * 16 * 64) + 9, Attention(1, 1, 64, 1)
    cache = kernels.allocate(blocks * 2 * 16 * 64 * 2).view(torch.float16).view(blocks, *kernels.block_shape(1, 64))
    tiles = ints([0, 1, 1, 0])
    tasks = kernels.attention_tasks(tiles.numpy(), ints(1).numpy(), StepShape(1, 1, False, 1, 1, 64))
    batch = Batch(ints(0), ints(0), tiles, ints([blocks - 1]), tuple(map(torch.from_numpy, tasks)))
    qkv, out = values.repeat(1, 3).to(kernels.activation_dtype), torch.empty(1, 64, dtype=kernels.activation_dtype)
    kernels.store_kv(qkv, cache, batch, attention)
    kernels.attend(out, qkv, cache, batch, attention)
    assert torch.equal(out.half(), values)
    assert values[0, 0] in cache[-1]
