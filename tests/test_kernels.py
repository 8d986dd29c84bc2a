"""Every fast kernel against the reference, on the same tables, with odd sizes and NaN in all unused memory."""

import numpy as np
import pytest
import torch

from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.cpu.build import load_library
from manylora.kernels.interface import ROW_ALIGNMENT, Attention, Batch, Linear, Norm, Routing, Tables
from manylora.kernels.reference import ReferenceKernels
from manylora.spec import ACTIVATIONS
from manylora.worker.inputs import cut

NAN = float("nan")
LIBRARIES = {"native": (), "4 lanes": ("-O1 -DPORTABLE_LANES=4",), "16 lanes": ("-O1 -DPORTABLE_LANES=16",)}


@pytest.fixture(
    params=[(library, dtype) for library in LIBRARIES for dtype in ("float32", "float16", "bfloat16")], ids=" ".join
)
def kernels(request):
    library, dtype = request.param
    torch.manual_seed(0)
    return CpuKernels(load_library(*LIBRARIES[library]), getattr(torch, dtype), threads=2)


def agree(kernels, compute, tolerance=2e-5):
    """`compute` draws its inputs at random, and gets the same ones for both back ends."""
    results = []
    for each in (kernels, ReferenceKernels(kernels.device, kernels.dtype)):
        torch.manual_seed(1)
        results.append(compute(each))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def ints(values):
    return torch.tensor(np.array(values), dtype=torch.int32)


def random_weight(kernels, rows, columns):
    weight, values = kernels.new_weight(rows, columns), torch.randn(rows, columns) / columns**0.5
    weight.write(0, values[: rows // 3])
    weight.write(rows // 3, values[rows // 3 :])
    return weight


def random_tables(dtype, depth, widths, ranks):
    """Slot s has ranks[s] on module 1 and onwards, in layer 1; but every third leaves a part out, or has a gain."""
    shape = (1 + len(widths), 2, len(ranks))
    tables = Tables(torch.zeros(*shape, 3, dtype=torch.int64), ints(np.zeros(shape)), torch.rand(shape) + 0.5, {})

    def padded(values):
        return (
            torch.nn.functional.pad(values, (0, -values.shape[1] % ROW_ALIGNMENT), value=NAN).view(torch.uint8).ravel()
        )

    for slot, rank in enumerate(ranks):
        pieces = []
        for width in widths:
            a, b = torch.randn(rank, depth) / depth**0.5, torch.randn(rank, width) / rank**0.5
            pieces += [padded(a.to(dtype)), padded(b.to(dtype)), padded(torch.rand(1, width) + 0.5)]
        tables.memory[slot] = torch.cat(pieces)
        starts = torch.tensor([0, *map(len, pieces)]).cumsum(0)[:-1].view(-1, 3)
        tables.pointers[1:, 1, slot] = tables.memory[slot].data_ptr() + starts
        tables.pointers[1:, 1, slot, 2] *= slot % 3 == 1
        tables.ranks[1 + (slot % 3 == 2) :, 1, slot] = rank
    return tables


MIXES = {
    "one token": [0],
    "shared": [3] * 70,
    "distinct": [4, 2, -1, 0, 5, 1, 3],
    "lopsided": [1] * 60 + [-1, 5, 2] + [1] * 45 + [4],
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("depth", "widths"), [(64, [64, 16, 16]), (37, [21, 5, 50]), (2101, [75]), (1, [1, 2])])
def test_linear_with_adapters(kernels, depth, widths, mix):
    slots = np.array(MIXES[mix])

    def compute(k):
        tables = random_tables(k.dtype, depth, widths, [1, 3, 8, 17, 64, 131])
        used, counts = np.unique(slots, return_counts=True)
        chunks = [chunk for chunk in cut(counts, k.chunk_tokens, used).tolist() if chunk[2] >= 0] + [[0, 0, 0]]
        routing = Routing(tables, ints(slots.argsort()), ints(chunks))
        bias = k.new_vector(torch.randn(sum(widths))) if len(slots) % 2 else None
        linear = Linear(random_weight(k, sum(widths), depth), bias, (0, *np.cumsum(widths).tolist()), 1, 1)
        x, out = torch.randn(len(slots), depth), torch.full((2, len(slots) + 1, sum(widths)), NAN)
        k.linear(out[0, :-1], x, linear, routing)
        k.linear(out[1, :-1], x, linear, None)
        assert out[:, -1].isnan().all()
        return out[:, :-1]

    agree(kernels, compute)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 9, "kv_heads": 3, "head_size": 64, "pairs": 32},
        {"heads": 2, "kv_heads": 2, "head_size": 10, "pairs": 3, "window": 21},
        {"heads": 71, "kv_heads": 1, "head_size": 16, "soft_cap": 1.5},
        {"heads": 2, "kv_heads": 1, "head_size": 256, "window": 270, "reach": 9},
        {"heads": 4, "kv_heads": 2, "head_size": 80, "causal": False, "reach": 400},
    ],
    ids=str,
)
def test_attention(kernels, options):
    """Three sequences are prefilled; then one decodes, one goes on with a chunk, and a token is padding."""
    pairs, reach = options.get("pairs"), options.get("reach")
    fields = {key: value for key, value in options.items() if key not in ("pairs", "reach")}

    def compute(k):
        attention = Attention(
            **fields,
            scale=0.7 / options["head_size"] ** 0.5,
            rotary=torch.randn(320, 2 * pairs).cos() if pairs else None,
            bias=torch.randn(options["heads"], 2 * reach + 1) if reach else None,
        )
        cache = torch.full((64, *k.block_shape(attention.kv_heads, attention.head_size)), NAN, dtype=k.dtype)
        block_tables, outs = torch.randperm(60, dtype=torch.int32).view(3, 20), []
        for segments in ([(0, 0, 300), (1, 0, 1), (2, 0, 17)], [(2, 17, 20), (0, 300, 1)]):
            rows, starts, lengths = np.array(segments).T
            tiles = cut(lengths, k.tile_tokens(attention.heads // attention.kv_heads), starts + lengths, rows)
            positions = [position for _, start, length in segments for position in range(start, start + length)]
            batch = Batch(
                ints([*positions, 0]), ints([*rows.repeat(lengths), -1]), ints([*tiles, [0] * 4]), block_tables
            )
            qkv = torch.randn(len(positions) + 1, (attention.heads + 2 * attention.kv_heads) * attention.head_size)
            qkv[-1] = NAN
            out = torch.full((len(qkv), attention.heads * attention.head_size), NAN)
            k.store_kv(qkv, cache, batch, attention)
            k.attend(out, qkv, cache, batch, attention)
            outs.append(out[:-1])
        return torch.cat(outs)

    agree(kernels, compute)


@pytest.mark.parametrize("width", [1, 52, 576])
@pytest.mark.parametrize("centred", [False, True])
def test_norm_and_add(kernels, width, centred):
    def compute(k):
        norm = Norm(
            k.new_vector(torch.randn(width)), 1e-2, k.new_vector(torch.randn(width)) if centred else None, centred
        )
        first, second, residual, update = torch.randn(4, 7, width) + 2
        k.norm(first, residual, None, norm)
        k.norm(second, residual, update, norm)
        k.add(residual, update)
        return first, second, residual

    agree(kernels, compute)


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations(kernels, kind, gated):
    def compute(k):
        x, out = torch.randn(5, 91 * (1 + gated)) * 3, torch.full((5, 91), NAN)
        x[0, :6] = torch.tensor([0, 1e-20, 100, -100, 1e4, -1e4])
        k.activate(out, x, kind)
        return out

    agree(kernels, compute)


def test_embed(kernels):
    def compute(k):
        out = torch.full((6, 37), NAN)
        k.embed(out, random_weight(k, 45, 37), ints([99, 100, 117, 144, 145, 0]), 100)
        return out

    agree(kernels, compute, tolerance=0)


@pytest.mark.parametrize("width", [3, 301, 5000])
def test_sampling(kernels, width):
    filters = [[1, 0, 1, 0.2], [0.5, 7, 1, 0], [2, 0, 0.9, 0], [0.7, 40, 0.5, 0.05], [1, 1, 1, 0], [1, 10**6, 1e-9, 0]]

    def compute(k):
        logits = torch.randn(6, width) * 3 - 5
        logits[:, 1] = -torch.inf
        cutoffs = k.cutoff(logits, torch.tensor(filters))
        keys, temperatures = (
            torch.randint(-(2**31), 2**31, (6, 2), dtype=torch.int32),
            torch.tensor([1, 0, 2, 9, 1, 0.1]),
        )
        picks = [k.pick(logits, temperatures, bars, keys, 1000) for bars in (cutoffs, torch.full((6,), -torch.inf))]
        return k.log_sum_exp(logits), (logits >= cutoffs[:, None]).sum(1), *picks, [pick[:, 1].long() for pick in picks]

    agree(kernels, compute)


def test_ties_go_to_the_lowest_token_and_bad_logits_show(kernels):
    logits = torch.zeros(3, 70)
    logits[0, [13, 18, 66]], logits[1, 69], logits[2, 5] = 1, NAN, torch.inf
    picks = kernels.pick(logits, torch.zeros(3), torch.full((3,), -torch.inf), ints(np.zeros((3, 2))), 0)
    assert picks[0].tolist() == [1, 13]
    assert kernels.log_sum_exp(logits).isfinite().tolist() == [True, False, False]
