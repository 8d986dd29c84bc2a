"""The cases of the gated delta net."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from manylora.kernels.checks.bench import Bench, Case
from manylora.kernels.interface import DeltaNet, Recurrence


def _delta_net(
    bench: Bench, key_heads: int, value_heads: int, key_size: int, value_size: int, taps: int = 4, long: int = 19
) -> list[Tensor]:
    """Runs three steps. A state's order is the back end's own, so it is judged by the runs that go on from it."""
    kernels, outs, values = bench.kernels, [], value_heads * value_size
    channels = 2 * key_heads * key_size + values
    convolution = kernels.new_vector(bench.random(taps * channels, scale=0.5)).view(taps, channels)
    rates, biases = bench.random(value_heads).exp(), bench.random(value_heads) - 2
    net = DeltaNet(key_heads, value_heads, key_size, value_size, convolution, *map(kernels.new_vector, (rates, biases)))
    states = bench.unset(8, key_size * values + (taps - 1) * channels, dtype=torch.float32)
    # Each step has runs as (tokens, first position, state), and by token the states that are saved.
    steps: Sequence[tuple[list[tuple[int, int, int]], dict[int, int]]] = (
        ([(long, 0, 2), (1, 0, 0), (2, 0, 5)], {1: 1, long - 2: 3, long: 4}),
        ([(2, long, 2), (1, 2, 1), (4, long - 1, 3), (1, 1, 0)], {0: 6}),
        ([(1, long + 1, 6), (1, 1, 4), (1, 2, 5), (1, 0, 3), (1, long + 2, 2), (1, 2, 0)], {}),
    )
    for segments, saved in steps:
        runs, tokens = [], 0
        for count, position, state in segments:
            runs.append((tokens, count, position, state))
            tokens += count
        saves = [saved.get(token, -1) for token in range(tokens + 1)]
        qkv, gates = (
            bench.activations(tokens + 1, channels),
            bench.activations(tokens + 1, 5 + 2 * value_heads, scale=2),
        )
        qkv[-1], gates[-1], gates[2, -1], gates[3, -1] = torch.nan, torch.nan, 100, -100
        out = bench.unset(tokens + 1, values)
        kernels.delta_net(out, qkv, gates, states, Recurrence(bench.ints([*runs, (0,) * 4]), bench.ints(saves)), net)
        outs += [out[:-1] * key_size**0.5, out[-1].isnan(), states.isnan().any(1)]
    return outs


CASES: dict[str, Case] = {
    "delta net, narrow": partial(_delta_net, key_heads=2, value_heads=4, key_size=10, value_size=12),
    "delta net, two taps": partial(_delta_net, key_heads=1, value_heads=1, key_size=16, value_size=40, taps=2),
    "delta net, many tokens": partial(_delta_net, key_heads=1, value_heads=1, key_size=33, value_size=7, long=150),
    "delta net, Qwen's heads": partial(_delta_net, key_heads=1, value_heads=2, key_size=128, value_size=128, long=5),
}
