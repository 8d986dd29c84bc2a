"""Gives a spec's layers the windows and rotary positions that a config asks for."""

from collections.abc import Callable
from dataclasses import replace

from manylora.model.families.family import optional
from manylora.model.families.rotary import parse_rotary
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, choice, integer


def with_rotary(config: Fields, spec: ModelSpec, theta: float = 1e4, fraction: float | None = None) -> ModelSpec:
    """Gives every layer the config's rotary positions, whose scaling may change `max_positions`.

    `fraction` is the default `partial_rotary_factor`. With None, a config that rotates only part of a head is refused.
    """
    rotary, max_positions = parse_rotary(config, spec.head_size, spec.max_positions, theta, fraction)
    return replace(spec, max_positions=max_positions).with_layers(rotary=rotary)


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
    layers = spec.num_layers
    kinds = ("full_attention", "sliding_attention")
    listed = config.listed("layer_types") or [kinds[1] if slides(layer) else kinds[0] for layer in range(layers)]
    if len(listed) != layers:
        raise config.refuse("layer_types", f"expected an entry for each of the {layers} layers")
    chosen = [choice(config.label("layer_types"), kind, kinds) for kind in listed]
    return spec.with_layers(window=[window if kind == "sliding_attention" else 0 for kind in chosen])
