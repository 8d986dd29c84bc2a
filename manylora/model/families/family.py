"""What a family is: a function from its config to a spec, and a table of tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from manylora.model.families.rotary import parse_rotary
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, choice, integer

# Limits far above any real model's, so that a damaged config is refused at once.
MAX_LAYERS, MAX_HEAD_SIZE, MAX_EXPERTS = 1024, 512, 64
MAX_VOCAB_SIZE = 2**24  # token ids travel between ranks as float32
ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "up", "down")

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
}


@dataclass(frozen=True)
class Family:
    parse: Callable[[Fields], ModelSpec]
    # Our module names -> their paths in transformers' model, with {layer} and {expert}. Modules that have the same path
    # are fused there, in our order. With an encoder, {side} is "encoder" or "decoder", each counts its own layers, and
    # "encoder_" before a name gives a path that differs there.
    paths: Callable[[ModelSpec], Mapping[str, str]]
    transposed: bool = False  # the layers' weights are stored as [in, out]


def activation(config: Fields, key: str, default: str) -> str:
    return activation_named(config.label(key), config.get(key, default))


def activation_named(label: str, name: object) -> str:
    return _ACTIVATIONS[choice(label, name, _ACTIVATIONS)]


def optional(config: Fields, key: str, default: float) -> Any:
    """For the few fields where null means "off", and only an absent one takes the default. 0 for off."""
    return config.get(key, 0 if key in config.values else default)


def windows(config: Fields, layers: int, default: int, slides: Callable[[int], bool] | None = None) -> tuple[int, ...]:
    """Each layer's window. With `slides`, layers differ, by `layer_types` or else by that rule."""
    window = integer(config.label("sliding_window"), optional(config, "sliding_window", default), 0)
    if slides is None:
        return (window,) * layers
    kinds = ("full_attention", "sliding_attention")
    listed = config.listed("layer_types") or [kinds[slides(layer)] for layer in range(layers)]
    if len(listed) != layers:
        raise config.refuse("layer_types", f"expected an entry for each of the {layers} layers")
    return tuple(window * kinds.index(choice(config.label("layer_types"), kind, kinds)) for kind in listed)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What transformers assumes where a family's config is silent."""

    vocab: int
    hidden: int
    layers: int
    heads: int
    positions: int
    ffn: int = 0  # four times the hidden size
    kv_heads: int = 0  # as many as the heads
    head_size: int = 0  # the hidden size over the heads


def sizes(config: Fields, default: Sizes) -> dict[str, Any]:
    """The spec's fields that most configs name alike, with plain attention and no windows."""
    hidden, heads = config.integer("hidden_size", default.hidden), config.integer("num_attention_heads", default.heads)
    layers = config.integer("num_hidden_layers", default.layers, high=MAX_LAYERS)
    head_size = config.integer("head_dim", default.head_size or hidden // heads, high=MAX_HEAD_SIZE)
    kv_heads = optional(config, "num_key_value_heads", default.kv_heads) or heads
    return {
        "family": config.get("model_type"),
        "vocab_size": config.integer("vocab_size", default.vocab, high=MAX_VOCAB_SIZE),
        "hidden_size": hidden,
        "ffn_size": config.integer("intermediate_size", default.ffn or 4 * hidden),
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": integer(config.label("num_key_value_heads"), kv_heads),
        "head_size": head_size,
        "max_positions": config.integer("max_position_embeddings", default.positions, high=2**24),
        "attention_scales": (head_size**-0.5,) * layers,
        "windows": (0,) * layers,
    }


def with_rotary(
    config: Fields, fields: dict[str, Any], theta: float = 1e4, fraction: float | None = None
) -> dict[str, Any]:
    """`fraction` is the default share of a head that turns, in a family that lets it be chosen."""
    rotary, max_positions = parse_rotary(config, fields["head_size"], fields["max_positions"], theta, fraction)
    return fields | {"rotary": rotary, "max_positions": max_positions}
