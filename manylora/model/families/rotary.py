"""Rotary frequencies from a config of transformers 4 or 5.

They are computed in float32, as in training. Rounding matters: at position 16,000, a frequency's last bit moves the
angle by a thousandth.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from manylora.errors import ManyLoraError
from manylora.model.spec import Rotary
from manylora.protocol.fields import Fields, number

_ORIGINAL, _FRACTION = "original_max_position_embeddings", "partial_rotary_factor"
_COMMON_KEYS = {"rope_type", "type", "rope_theta", _FRACTION, "factor", _ORIGINAL}
_COMMON_KEYS |= {"mrope_section", "mrope_interleaved"}  # for images: in a text, time, height and width are the position
_OWN_KEYS: dict[str, set[str]] = {
    "default": set(),
    "linear": set(),
    "dynamic": set(),
    **{name: {"short_factor", "long_factor", "attention_factor"} for name in ("longrope", "su")},
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", "finetuned"},
}


def scaling_of(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def with_scaling(config: Fields, scaling: Mapping[str, object], **changes: object) -> Fields:
    """Returns the config with another rotary scaling, and with these other fields."""
    return replace(config, values={**config.values, "rope_scaling": None, "rope_parameters": scaling, **changes})


def parse_rotary(
    config: Fields, head_size: int, max_positions: int, default_theta: float, default_fraction: float | None
) -> tuple[Rotary, int]:
    """Returns the rotary positions, and the longest context for which their frequencies are valid."""
    scaling = scaling_of(config)
    kind = scaling.choice("rope_type", scaling.get("type", "default"), _OWN_KEYS)
    for key in scaling.values.keys() - _COMMON_KEYS - _OWN_KEYS[kind]:
        if scaling.get(key) is not None:
            raise scaling.refuse(key, f"{kind} rotary scaling has no such option")
    source = scaling if scaling.get(_FRACTION) is not None else config
    fraction = number(source.label(_FRACTION), source.get(_FRACTION, default_fraction or 1), 0, 1, above=True)
    if fraction != 1 and default_fraction is None:
        raise source.refuse(_FRACTION, "this family turns whole heads")
    if (size := int(head_size * fraction)) % 2 or not size:
        raise ManyLoraError(f"{config.origin}: {size} features of a head would turn; rotary positions need pairs")

    theta = scaling.positive("rope_theta", config.positive("rope_theta", default_theta))
    periods, amplitude = theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    original = config.integer(_ORIGINAL, scaling.integer(_ORIGINAL, max_positions))
    if kind in ("longrope", "su"):
        # Past the original length transformers changes every frequency, so no cached key would stay valid.
        periods *= torch.tensor(_factors(scaling, "short_factor", size // 2), dtype=torch.float32)
        growth = math.log(max(scaling.positive("factor", max_positions / original), 1), max(original, 2))
        amplitude, max_positions = scaling.positive("attention_factor", math.sqrt(1 + growth)), original
    frequencies = 1 / periods
    # "dynamic" also changes every frequency past max_positions, and equals "default" up to there.
    if kind in ("linear", "llama3", "yarn"):
        factor = scaling.positive("factor", max_positions / original if kind == "yarn" else None)
        kept = torch.zeros(())  # how much of each frequency stays as it was; the rest is slowed by the factor
        if kind == "llama3":
            kept = _kept_by_llama3(scaling, original * frequencies / (2 * math.pi))
        elif kind == "yarn":
            kept, amplitude = _kept_by_yarn(scaling, size, theta, original), _yarn_amplitude(scaling, factor)
        frequencies = frequencies / factor * (1 - kept) + frequencies * kept
        if kind != "llama3":  # such configs often still give the length before scaling
            max_positions = max(max_positions, min(int(original * factor), 2**24))
    return Rotary(frequencies=tuple(frequencies.tolist()), amplitude=amplitude), max_positions


def _factors(scaling: Fields, key: str, count: int) -> list[float]:
    if len(scaling.listed(key)) != count:
        raise scaling.refuse(key, f"expected {count} numbers")
    return [number(scaling.label(key), factor, 0, above=True) for factor in scaling.listed(key)]


def _kept_by_llama3(scaling: Fields, turns: torch.Tensor) -> torch.Tensor:
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)


def _kept_by_yarn(scaling: Fields, size: int, theta: float, original: int) -> torch.Tensor:
    if theta <= 1:
        raise ManyLoraError(f"{scaling.origin}: yarn scaling needs a rope_theta above 1, not {theta:g}")

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(original / (2 * math.pi * times), theta)

    first, last = pair_that_turns(scaling.positive("beta_fast", 32)), pair_that_turns(scaling.positive("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - ((torch.arange(size // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _yarn_amplitude(scaling: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = (1 + growth * scaling.positive("mscale")) / (1 + growth * scaling.positive("mscale_all_dim"))
        return scaling.positive("attention_factor", default)
    return scaling.positive("attention_factor", 1 + growth)
