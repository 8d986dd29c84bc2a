"""The cases of quantised weights."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from manylora.kernels.checks.bench import CELL, Bench
from manylora.kernels.checks.experts import mixture
from manylora.kernels.interface import Gating, Linear, QuantisedWeight, Weight
from manylora.model.weight_format import WeightFormat
from manylora.storage.quantised import Block


def _groups(depth: int, size: int, offset: int = 0, *, is_shuffled: bool = False, seed: int = 0) -> Tensor:
    """Returns the groups of a rank whose first column is `offset` into a group. Shuffled ones differ in size."""
    shuffled = torch.randperm(3 * depth, generator=torch.Generator().manual_seed(seed))[:depth]
    columns = shuffled if is_shuffled else offset + torch.arange(depth)
    groups: Tensor = (columns // size).unique(return_inverse=True)[1]
    return groups


def _weight(bench: Bench, format: WeightFormat | None, rows: int, groups: Tensor, rounds_inputs: bool) -> Weight:
    """Returns a matrix of random codes whose scales have both signs; or with no format, of floats."""
    if format is None:
        return bench.weights(1, rows, len(groups))[0]
    weight = bench.kernels.new_quantised(format, rows, groups, rounds_inputs=rounds_inputs)
    return _filled(bench, weight, format, groups)


def _filled(bench: Bench, weight: QuantisedWeight, format: WeightFormat, groups: Tensor) -> Weight:
    rows = weight.shape[0]
    count, largest = (
        int(groups.max()) + 1,
        {"fp8": 100, "table4": max(format.table or [1])}.get(format.codes, format.middle),
    )

    def draw(*shape: int) -> Tensor:
        return bench.ints(torch.randint(2**format.bits, shape, generator=bench.generator)).to(torch.uint8)

    for first, height in ((0, rows // 3), (rows // 3, rows - rows // 3)):
        codes, zeros = draw(height, len(groups)), draw(height, count) if format.has_zeros else None
        if format.codes == "fp8":
            codes[codes & 0x7F == 0x7F] = 1  # not NaN
        scales = bench.random(height, count, scale=len(groups) ** -0.5 / largest).to(getattr(torch, format.scale_type))
        weight.write(first, Block(format, codes, scales, zeros, groups.to(codes.device)))
    return weight


def _linear(
    bench: Bench, formats: Sequence[WeightFormat | None], groups: Tensor, tokens: int, *, rounds_inputs: bool = False
) -> list[Tensor]:
    """Multiplies by a linear that has a weight in each format, and reads rows of the first."""
    kernels, depth, widths = bench.kernels, len(groups), [77, 16, 35][: len(formats)]
    first, *below = (_weight(bench, *each, groups, rounds_inputs) for each in zip(formats, widths, strict=True))
    bias = kernels.new_bias(bench.activations(sum(widths))) if tokens % 2 else None
    linear = Linear(first, bias, (0, *itertools.accumulate(widths)), CELL, below=tuple(below))
    x, slots = bench.activations(tokens, depth), [token % 5 - 1 for token in range(1, tokens + 1)]
    x[1:2, : depth // 2] = 0
    adapted, plain = bench.unset(tokens + 1, sum(widths)), bench.unset(tokens, sum(widths), dtype=torch.float32)
    kernels.linear(adapted[:-1], x, linear, bench.routing(slots, depth, widths))
    kernels.linear(plain, x, linear, None)
    kernels.embed(rows := bench.unset(5, depth, dtype=torch.float32), first, bench.ints([9, 10, 86, 87, 43]), 10)
    return [adapted[:-1], adapted[-1].isnan(), plain, rows]


def _experts(
    bench: Bench,
    formats: Sequence[WeightFormat | None],
    groups: Sequence[Tensor],
    tokens: int,
    *,
    rounds_inputs: bool = False,
) -> list[Tensor]:
    """Runs an expert for each of the `groups`, with a stack in each format."""
    stacks, widths = [], [45, 16, 7][: len(formats)]
    for format, rows in zip(formats, widths, strict=True):
        if format is None:
            stacks.append(bench.weights(len(groups), rows, len(groups[0])))
        else:
            empty = bench.kernels.new_quantised_stack(format, rows, groups, rounds_inputs=rounds_inputs)
            stacks.append(tuple(_filled(bench, each, format, own) for each, own in zip(empty, groups, strict=True)))
    slots = [token % 4 - 1 for token in range(1, tokens + 1)]
    results = mixture(bench, stacks, widths, Gating(2, range(1, 1 + len(groups))), 1 + len(groups), slots)
    read = bench.unset(2, len(groups[0]), dtype=torch.float32)
    bench.kernels.embed(read, stacks[0][-1], bench.ints([44, 0]), 0)
    return [*results, read]


_INT4, _INT8 = WeightFormat("int4", "float16"), WeightFormat("int8", "float16")
_TABLE = WeightFormat("table4", table=tuple((code - 7) ** 3 / 400 for code in range(16)))
_MATRICES: dict[str, tuple[list[WeightFormat | None], Tensor]] = {
    "int4": ([_INT4], _groups(576, 32)),
    "int8": ([_INT8], _groups(200, 32)),
    "int4 with zeros, cut inside a group": ([WeightFormat("int4", "bfloat16", True)], _groups(2190, 128, 77)),
    "int4 in shuffled groups": ([WeightFormat("int4", "float16", True)], _groups(171, 32, is_shuffled=True)),
    "int8 with zeros, by row": ([WeightFormat("int8", "float32", True)], _groups(301, 301)),
    "fp8 by row": ([WeightFormat("fp8")], _groups(128, 128)),
    "fp8 in blocks": ([WeightFormat("fp8", "bfloat16")], _groups(333, 128, 64)),
    "a table": ([_TABLE], _groups(192, 64)),
    "a table, in groups of 16": ([replace(_TABLE, scale_type="float16")], _groups(75, 16, 5)),
    "unlike parts": ([_INT4, None, _INT8], _groups(96, 32)),
}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MXFP4 = WeightFormat("table4", "bfloat16", table=(*_FP4, *(-value for value in _FP4)))
_GPTQ = WeightFormat("int4", "float16", True)
_STACKS: dict[str, tuple[list[WeightFormat | None], list[Tensor]]] = {
    "MXFP4": ([_MXFP4], [_groups(288, 32)] * 3),
    "int8 with zeros, by row": ([WeightFormat("int8", "float32", True)], [_groups(75, 75)] * 3),
    "fp8 in blocks": ([WeightFormat("fp8", "bfloat16")], [_groups(200, 128, 64)] * 3),
    "cut inside a group": ([_GPTQ], [_groups(90, 32, 5)] * 3),
    "each in its own order": ([_GPTQ], [_groups(96, 32).roll(7 * expert) for expert in range(3)]),
    "each with its own groups": ([_GPTQ], [_groups(71, 32, is_shuffled=e > 0, seed=e) for e in range(3)]),
    "unlike parts": ([_INT4, None, _INT8], [_groups(96, 32)] * 3),
}
CASES: dict[str, partial[list[Tensor]]] = {
    **{
        f"quantised, {name}, {tokens} tokens": partial(_linear, formats=formats, groups=groups, tokens=tokens)
        for name, (formats, groups) in _MATRICES.items()
        for tokens in (1, 38)
    },
    **{
        f"quantised experts, {name}, {size} tokens": partial(_experts, formats=formats, groups=groups, tokens=tokens)
        for name, (formats, groups) in _STACKS.items()
        for size, tokens in (("few", 5), ("many", 150))
    },
    "quantised, many tokens": partial(_linear, formats=[_INT4], groups=_groups(320, 32), tokens=531),
}
# For a back end that rounds the inputs of integer weights as the reference does, which only the C one has to.
ROUNDED_INPUTS = {f"{name}, rounded": partial(case, rounds_inputs=True) for name, case in CASES.items()}
