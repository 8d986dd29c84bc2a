"""The cases of mixtures of experts."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from manylora.kernels.checks.bench import CELL, Bench, Case
from manylora.kernels.interface import Dispatch, Gating, Linear, Weight


def _rows_by_job(dispatch: Dispatch) -> Tensor:
    """Returns each sorted row that has an adapter, with its slot and its expert. Back ends cut chunks differently."""
    assert dispatch.routing is not None
    chunks = dispatch.routing.chunks[: int(dispatch.routing.num_chunks)].tolist()
    assert all(length > 0 for _, length, _, _ in chunks)
    return torch.tensor([(row, *job) for start, length, *job in chunks for row in range(start, start + length)]).long()


def mixture(
    bench: Bench,
    stacks: Sequence[tuple[Weight, ...]],
    widths: Sequence[int],
    gating: Gating,
    count: int,
    slots: list[int],
) -> list[Tensor]:
    """Dispatches to the held ones of `count` experts, multiplies and combines, with adapters and without."""
    kernels, tokens, held, depth, width = (
        bench.kernels,
        len(slots),
        len(gating.held),
        stacks[0][0].shape[1],
        sum(widths),
    )
    bias = kernels.new_bias(bench.activations(held * width)) if tokens % 2 else None
    bounds, below = (0, *itertools.accumulate(widths)), tuple(stack[0] for stack in stacks[1:])
    linear = Linear(stacks[0][0], bias, bounds, CELL, tuple(stacks), below)
    x, scores, results = bench.activations(tokens, depth), bench.random(tokens, count), []
    scores[:, gating.held[held // 2]] = -9  # an expert that nobody needs
    scores[0] = scores[0].round()  # ties
    for routing in (bench.routing(slots, depth, widths, held), None):
        by_expert, computed = (bench.unset(tokens * gating.choices, size) for size in (depth, width))
        dispatch = kernels.dispatch(by_expert, x, scores, gating, routing)
        kernels.expert_linear(computed, by_expert, linear, dispatch)
        kernels.combine(out := bench.unset(tokens, width), computed, dispatch)
        results += [dispatch.places, dispatch.bounds, dispatch.weights, computed[: int(dispatch.bounds[-1])], out]
        results += [_rows_by_job(dispatch)] if routing else []
    return results


def _experts(bench: Bench, count: int, gating: Gating, slots: list[int]) -> list[Tensor]:
    return mixture(bench, [bench.weights(len(gating.held), 42, 37)], [21, 21], gating, count, slots)


def _padding(bench: Bench) -> list[Tensor]:
    """A padding token's scores may be NaN, and it must still get rows of its own."""
    scores, by_expert = bench.random(3, 6), bench.unset(6, 8)
    scores[1], scores[2, ::2] = torch.nan, torch.nan
    dispatch = bench.kernels.dispatch(by_expert, bench.activations(3, 8), scores, Gating(2, range(6)), None)
    return [dispatch.places.ravel().sort().values, by_expert[dispatch.places[0]], dispatch.weights[0]]


CASES: dict[str, Case] = {
    f"experts, {name}": partial(_experts, count=count, gating=gating, slots=slots)
    for name, (count, gating, slots) in {
        "few tokens": (5, Gating(2, range(5)), [4, 2, -1, 1, 5]),
        "many tokens": (3, Gating(2, range(3)), [1, 1, 1, -1, 5] * 105),
        "some held": (13, Gating(3, range(4, 9), renormalises=False), [4, 2, -1, 0, 5, 1, 3] * 3),
        "none chosen": (4, Gating(1, range(3, 4)), [1, -1]),
        "one held": (2, Gating(2, range(1, 2)), [1, -1, 2]),
        "512 of them": (512, Gating(10, range(512)), [2, 1, -1]),
    }.items()
}
CASES["experts, padding"] = _padding
