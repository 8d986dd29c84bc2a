"""Gives a spec's layers the windows, rotary positions and experts that a config asks for."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from manylora.model.families.family import MAX_EXPERTS, optional
from manylora.model.families.rotary import parse_rotary, scaling_of, with_scaling
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, choice, integer


def with_rotary(config: Fields, spec: ModelSpec, theta: float = 1e4, fraction: float | None = None) -> ModelSpec:
    """Gives every layer the config's rotary positions, whose scaling may change `max_positions`.

    `fraction` is the default `partial_rotary_factor`. With None, a config that rotates only part of a head is refused.
    """
    rotary, max_positions = parse_rotary(config, spec.head_size, spec.max_positions, theta, fraction)
    return replace(spec, max_positions=max_positions).with_layers(rotary=rotary)


def scaled_by_default(config: Fields, scaling: Mapping[str, object]) -> Fields:
    """Returns the config, with this rotary scaling if it has none of its own."""
    return config if scaling_of(config).values else with_scaling(config, scaling)


def layers_of_type(config: Fields, spec: ModelSpec, kind: str, rule: Callable[[int], bool]) -> list[bool]:
    """Says which layers `layer_types` calls `kind`. The others have full attention. `rule` serves without that list."""
    kinds = ("full_attention", kind)
    listed = config.listed("layer_types") or [kinds[rule(layer)] for layer in range(spec.num_layers)]
    if len(listed) != spec.num_layers:
        raise config.refuse("layer_types", f"expected an entry for each of the {spec.num_layers} layers")
    return [choice(config.label("layer_types"), each, kinds) == kind for each in listed]


def with_windows(
    config: Fields, spec: ModelSpec, default: int, slides: Callable[[int], bool] | None = None
) -> ModelSpec:
    """Gives the layers the config's `sliding_window`.

    Without `slides`, every layer gets the window. With it, the config's `layer_types` says which layers do, and
    `slides(layer)` is the rule for a config that has no such list.
    """
    window = integer(config.label("sliding_window"), optional(config, "sliding_window", default), 0)
    if slides is None:
        return spec.with_layers(window=window)
    sliding = layers_of_type(config, spec, "sliding_attention", slides)
    return spec.with_layers(window=[window if is_sliding else 0 for is_sliding in sliding])


def with_experts(config: Fields, spec: ModelSpec, count: int, chosen: int, ffn_size: int) -> ModelSpec:
    """Makes every MLP a mixture of experts of `ffn_size` units. `count` and `chosen` are the family's defaults."""
    named = replace(config, aliases={"num_local_experts": "num_experts"})
    count = named.integer("num_local_experts", count, high=MAX_EXPERTS)
    chosen = config.integer("num_experts_per_tok", chosen, high=count)
    spec = replace(spec, num_experts=count, experts_per_token=chosen, expert_ffn_size=ffn_size)
    return spec.with_layers(mlp="experts")
