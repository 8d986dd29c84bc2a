"""Each row's sampling rules, in one array, so that a step reads them without a loop over its rows."""

import numpy as np
from numpy.typing import NDArray

from manylora.protocol.commands import Ints, Sampling

Rules = NDArray[np.void]
RULES = np.dtype(
    [
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("filters", np.float32, 4),  # as Kernels.cutoff takes them
        ("is_filtered", bool),
        ("penalties", np.float32, 4),  # as Kernels.penalise takes them
        ("is_penalised", bool),
        ("has_biases", bool),  # or bans of n-grams and words
        ("first_stop", np.int64),  # the first position that a stop token may follow
        ("top_logprobs", np.int32),
        ("candidates", np.int32),
        ("renormalises", bool),
        ("follows_logprobs_mode", bool),
    ]
)


def rules_of(sampling: Sampling) -> tuple[object, ...]:
    """Returns an entry of a RULES array."""
    return (
        sampling.seed,
        sampling.temperature,
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
        sampling.is_filtered,
        (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty, 0),
        sampling.is_penalised,
        bool(sampling.logit_bias or sampling.bans_runs),
        sampling.prompt_length + sampling.min_tokens - 1,
        sampling.top_logprobs,
        sampling.candidates,
        sampling.renormalises,
        sampling.follows_logprobs_mode,
    )


def noise_keys(seeds: NDArray[np.uint64], positions: Ints) -> Ints:
    """Hashes each seed and position to two keys, by SplitMix64. So the noise is the same in any batch and topology."""

    def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    return mix(mix(seeds) + positions.astype(np.uint64)).view(np.int32).reshape(-1, 2)
