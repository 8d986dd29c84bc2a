"""The cases of the ops that most models use."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import cut
from manylora.kernels.checks.bench import CELL, RANKS, Bench, Case
from manylora.kernels.interface import (
    Attention,
    Batch,
    Linear,
    Norm,
    StepShape,
)
from manylora.model.spec import ACTIVATIONS
from manylora.protocol.commands import BLOCK_TOKENS

_PLAIN_ACTIVATIONS = ACTIVATIONS[: ACTIVATIONS.index("clamped_swiglu")]  # those that need no second input


def _linear(bench: Bench, depth: int, widths: list[int], slots: list[int]) -> list[Tensor]:
    kernels, width, routing = bench.kernels, sum(widths), bench.routing(slots, depth, widths)
    bias = kernels.new_bias(bench.activations(width)) if len(slots) % 2 else None
    linear = Linear(bench.weights(1, width, depth)[0], bias, (0, *itertools.accumulate(widths)), CELL)
    x, adapted, plain = bench.activations(len(slots), depth), *(bench.unset(len(slots) + 1, width) for _ in range(2))
    kernels.linear(adapted[:-1], x, linear, routing)
    kernels.linear(plain[:-1], x, linear, None)
    return [adapted[:-1], plain[:-1], adapted[-1].isnan(), plain[-1].isnan()]


def _head(bench: Bench) -> list[Tensor]:
    out, linear = bench.unset(3, 301, dtype=torch.float32), Linear(bench.weights(1, 301, 54)[0], None, (0, 301), CELL)
    bench.kernels.linear(out, bench.activations(3, 54), linear, bench.routing([4, -1, 1], 54, [301]))
    bench.kernels.soft_cap(out, 2)
    return [out]


def _bottleneck(bench: Bench, width: int, slots: list[int]) -> list[Tensor]:
    routing = bench.routing(slots, width, [width])
    tables = routing.tables
    for slot, rank in enumerate(RANKS):  # each has an offset and an inner bias, and the activations take turns
        vectors = bench.random(2, 144)
        vectors[1, rank] = slot % len(_PLAIN_ACTIVATIONS)
        old = tables.memory[slot]
        tables.memory[slot] = torch.cat([old, vectors.view(torch.uint8).ravel()])
        tables.pointers[1, 1, slot, :2] += tables.memory[slot].data_ptr() - old.data_ptr()
        tables.pointers[1, 1, slot, 2] = 0
        tables.extras[1, 1, slot] = tables.memory[slot].data_ptr() + len(old) + bench.ints([0, 144 * 4]).long()
    tables.extras[1, 1, 2] = 0  # slot 2 has no factors here, so it gets no vectors
    x, residual = bench.activations(len(slots), width), bench.random(len(slots), width)
    bench.kernels.bottleneck(residual, x, CELL, routing)
    bench.kernels.bottleneck(x, x, CELL, routing)
    return [residual, x]


def _attention(
    bench: Bench, heads: int, kv_heads: int, size: int, pairs: int = 0, reach: int = 0, **options: Any
) -> list[Tensor]:
    """Runs three steps: three prefills; then a further chunk of one beside a decode; then three decodes."""
    kernels, outs = bench.kernels, []
    rotary, bias = bench.random(320, 2 * pairs).cos(), bench.random(heads, 2 * reach + 1)
    for name, length in (("sinks", heads), ("query_scales", 320)):
        if options.get(name):
            options[name] = kernels.new_vector(
                bench.random(length, scale=3) + 3 if name == "sinks" else bench.random(length).cos() + 1
            )
    attention = Attention(
        heads, kv_heads, size, 0.7 * size**-0.5, rotary if pairs else None, bias=bias if reach else None, **options
    )
    cache = bench.unset(64, *kernels.block_shape(kv_heads, size), dtype=kernels.dtype)
    if "kv_scales" in options:
        cache = torch.full_like(cache, 0x7F, dtype=torch.uint8)  # NaN in FP8
    unused = cache[-1].clone()
    block_tables, long = bench.ints(torch.randperm(60, generator=bench.generator).view(3, 20)), 300 if heads < 9 else 70
    steps = (
        [(0, 0, long), (1, 0, 1), (2, 0, 17)],
        [(2, 17, 20), (0, long, 1)],
        [(1, 1, 1), (0, long + 1, 1), (2, 37, 1)],
    )
    for segments in steps:
        for row, start, _ in segments if attention.window else ():  # as if another sequence had taken those blocks
            cache[block_tables[row, : max(0, start + 1 - attention.window) // BLOCK_TOKENS]] = unused
        rows, starts, lengths = np.array(segments, np.int32).T
        shape = StepShape(int(lengths.sum()) + 1, 3, bool(lengths.max() > 1), heads, kv_heads, size)
        tiles = cut(lengths, kernels.tile_tokens(shape), starts + lengths, rows)
        # As if the first context were far longer, so that it is split even into parts that have no keys.
        tasks = kernels.attention_tasks(tiles, np.where(tiles[:, 0] == 0, 40, 1).astype(np.int32) * tiles[:, 2], shape)
        positions = [position for _, start, length in segments for position in range(start, start + length)]
        padded = ([*positions, 0], [*rows.repeat(lengths), -1], [*tiles, [0] * 4])
        batch = Batch(
            bench.ints(padded[0]),
            bench.ints(padded[1]),
            bench.ints(padded[2]),
            block_tables,
            (*map(bench.ints, tasks),),
        )
        qkv = bench.activations(len(positions) + 1, (heads + 2 * kv_heads) * size)
        out = bench.unset(len(positions) + 1, heads * size)
        qkv[-1] = torch.nan
        kernels.store_kv(qkv, cache, batch, attention)
        kernels.attend(out, qkv if attention.causal else qkv[:, : heads * size].contiguous(), cache, batch, attention)
        outs.append(out[:-1])
    return outs


def _norms(bench: Bench, width: int, centred: bool) -> list[Tensor]:
    kernels, routing = bench.kernels, bench.routing([0, -1, 5, 5, 1], 1, [width])
    gain, bias = (kernels.new_vector(bench.random(width)) for _ in range(2))
    routing.tables.extras[1, 1, 5, 1] = routing.tables.extras[1, 1, 5, 0]  # a vector of the right length, as a gain
    norm = Norm(gain, 1e-2, CELL, bias if centred else None, centred)
    residual, update, heads = bench.random(5, width) + 2, bench.activations(5, width), bench.activations(5, 4 * width)
    first, second = bench.unset(5, width), bench.unset(5, width)
    kernels.norm(first, residual, None, norm, None)
    kernels.norm(second, residual, update, norm, routing)
    kernels.norm_in_place(heads, width, 2, norm, routing)
    kernels.add(residual, residual, update)
    kernels.add(third := bench.unset(5, width), residual, None, 0.5)
    kernels.norm(normed := residual.clone(), normed, update, norm, routing)
    return [first, second, third, heads, residual, normed]


def _activation(bench: Bench, kind: str) -> list[Tensor]:
    outs = []
    for width in (91, 182) if kind in _PLAIN_ACTIVATIONS else (182,):
        out, x = bench.unset(3, 91), bench.activations(3, width, scale=5 if kind == "clamped_swiglu" else 3)
        x[0, :5] = x.new_tensor([0, 2**-12, 100, -100, -8192])
        bench.kernels.activate(out, x, kind)
        outs.append(out)
    return outs


def _gates(bench: Bench, width: int) -> list[Tensor]:
    outs = [bench.activations(3, width) for _ in range(3)]
    for x, (columns, kind) in zip(outs, ((width, "sigmoid"), (width + 6, "silu"), (1, "sigmoid")), strict=True):
        bench.kernels.gate(x, bench.activations(3, columns, scale=3), kind)
    return outs


def _embedding(bench: Bench) -> list[Tensor]:
    tokens, out = bench.ints([99, 100, 117, 144, 145, 0, 120, 101]), bench.unset(8, 37, dtype=torch.float32)
    bench.kernels.embed(out, bench.weights(1, 45, 37)[0], tokens, 100)
    plain, routing = out.clone(), bench.routing([0, 1, 5, 3, 3, 4, -1, 2], 45, [37], is_embedding=True)
    bench.kernels.adapt_embedding(out, tokens, range(100, 145), CELL, routing)
    return [plain, out]


def _penalties(bench: Bench) -> list[Tensor]:
    logits, counts = bench.random(4, 2100, scale=3), (bench.random(5, 2133) * 3).int().clamp(min=0)
    logits[:, 1] = -torch.inf
    penalties = logits.new_tensor([[1.3, 0, 0, 0], [1, 0.5, -0.25, 0], [0.5, -1, 2, 4]])
    bench.kernels.penalise(logits, counts, bench.ints([[3, 0], [0, 4], [1, 1]]), penalties)
    return [logits]


def _sampling(bench: Bench, width: int) -> list[Tensor]:
    kernels, logits = bench.kernels, bench.random(7, width, scale=3) - 5
    logits[:, 1], logits[6, [2, width - 1]] = -torch.inf, 20  # a banned token, and a tie
    filters = [
        [1, 0, 1, 0.2],
        [0.5, 7, 1, 0],
        [2, 0, 0.9, 0],
        [0.7, 40, 0.5, 0.05],
        [1, 1, 1, 0],
        [1, 1e6, 1e-9, 0],
        [1, 1, 1, 0],
    ]
    cutoffs, keys = kernels.cutoff(logits, np.array(filters, np.float32)), (bench.random(7, 2) * 4e8).int()
    temperatures, unfiltered = logits.new_tensor([1, 0, 2, 9, 1, 0.1, 0]), torch.full_like(cutoffs, -torch.inf)
    picks = torch.cat([kernels.pick(logits, temperatures, bars, keys, 1000) for bars in (cutoffs, unfiltered)])
    results = [kernels.log_sum_exp(logits), (logits >= cutoffs[:, None]).sum(1), picks[:, 0], picks[:, 1].long()]
    logits[0, -1], logits[1, 0] = torch.nan, torch.inf
    return [*results, kernels.log_sum_exp(logits).isfinite()]


_MIXES = {"one token": [0], "distinct": [4, 2, -1, 0, 5, 1, 3], "lopsided": [1] * 60 + [-1, 5, 2] + [1] * 45 + [4]}
CASES: dict[str, Case] = {
    **{
        f"linear {depth} to {widths}, {mix}": partial(_linear, depth=depth, widths=widths, slots=slots)
        for depth, widths in ((64, [64, 16, 16]), (37, [21, 5, 300]), (2101, [75]), (1, [1, 2]))
        for mix, slots in _MIXES.items()
    },
    "linear, many tokens": partial(_linear, depth=300, widths=[130, 70], slots=[4] * 451 + [5, 2, -1] * 21 + [0, 1, 1]),
    "linear, many tokens and deep": partial(_linear, depth=2101, widths=[130, 9, 3], slots=[0, 1, 2, 3, -1] * 15),
    "linear, as deep as a real model's": partial(_linear, depth=4096, widths=[1040, 32], slots=[3, 4, 4, -1]),
    "head": _head,
    "bottleneck": partial(_bottleneck, width=54, slots=[4, 2, -1, 0, 5, 1, 3, *[5] * 9]),
    "attention, grouped": partial(_attention, heads=9, kv_heads=3, size=64, pairs=32),
    "attention, Llama 3's heads": partial(_attention, heads=8, kv_heads=2, size=128, pairs=64),
    # Powers of two, so that every back end rounds alike. The second is so small that some values are clamped.
    "attention, FP8": partial(_attention, heads=4, kv_heads=2, size=64, kv_scales=(4, 2**-8)),
    "attention, FP8 and narrow": partial(_attention, heads=3, kv_heads=1, size=10, window=21, kv_scales=(1, 1)),
    "attention, long window": partial(_attention, heads=4, kv_heads=1, size=32, window=150),
    "attention, window": partial(_attention, heads=2, kv_heads=2, size=10, pairs=3, window=21),
    "attention, soft cap": partial(_attention, heads=71, kv_heads=1, size=16, soft_cap=1.5),
    "attention, wide heads": partial(_attention, heads=2, kv_heads=1, size=256, window=270, reach=9),
    "attention, bias by key": partial(_attention, heads=1, kv_heads=1, size=128, reach=320, bias_by_key=True),
    "attention, sinks": partial(_attention, heads=6, kv_heads=2, size=12, pairs=6, sinks=True),
    "attention, sinks and FP8": partial(
        _attention, heads=2, kv_heads=1, size=64, window=40, sinks=True, kv_scales=(4, 2)
    ),
    "attention, scaled queries": partial(_attention, heads=9, kv_heads=1, size=20, pairs=5, query_scales=True),
    "attention, scaled and unturned": partial(_attention, heads=9, kv_heads=1, size=16, query_scales=True),
    "attention, not causal": partial(_attention, heads=2, kv_heads=1, size=80, causal=False, reach=400),
    **{
        f"norms of {width}": partial(_norms, width=width, centred=width in (1, 54, 8192))
        for width in (1, 54, 576, 4096, 8192)
    },
    **{f"activation {kind}": partial(_activation, kind=kind) for kind in ACTIVATIONS},
    **{f"gates of {width}": partial(_gates, width=width) for width in (1, 91, 1100)},
    "embedding": _embedding,
    "penalties": _penalties,
    **{f"sampling from {width}": partial(_sampling, width=width) for width in (4, 301, 9000)},
}
