"""What a family is: a function from its config to a spec, and a table of tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from manylora.model.spec import LayerSpec, ModelSpec
from manylora.protocol.fields import Fields, choice, integer

# Limits far above any real model's, so that a damaged config is refused at once.
MAX_LAYERS, MAX_HEAD_SIZE, MAX_EXPERTS = 1024, 512, 512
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
    # Maps our module names to their paths in transformers' model, with {layer} and {expert} as placeholders.
    # An expert's modules go by "expert_gate", "expert_up" and "expert_down". A constant's path is its tensor's name.
    # Modules with the same path are one fused tensor in the checkpoint, in our order.
    # With an encoder, {side} is "encoder" or "decoder", and each side counts its layers from 0. A name that starts
    # with "encoder_" overrides the path for the encoder.
    paths: Callable[[ModelSpec], Mapping[str, str]]
    transposed: bool = False  # the layers' weights are stored as [in, out]
    interleaves_experts: bool = False  # stacks of experts are [expert, in, out], and gate and up outputs alternate


def activation(config: Fields, key: str, default: str) -> str:
    return activation_named(config.label(key), config.get(key, default))


def activation_named(label: str, name: object) -> str:
    return _ACTIVATIONS[choice(label, name, _ACTIVATIONS)]


def optional(config: Fields, key: str, default: float) -> Any:
    """Reads a field for which null means "off": returns 0 for null, and the default only for an absent field."""
    return config.get(key, 0 if key in config.values else default)


def biases(config: Fields, key: str, linears: tuple[str, ...], default: bool = False) -> tuple[str, ...]:
    """Returns `linears` if the config's flag gives them a bias, and otherwise none."""
    return linears if config.flag(key, default) else ()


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
    """Returns the ModelSpec fields that most configs name alike. Every layer has full attention and a dense MLP."""
    hidden = config.integer("hidden_size", default.hidden)
    heads = config.integer("num_attention_heads", default.heads)
    layers = config.integer("num_hidden_layers", default.layers, high=MAX_LAYERS)
    head_size = config.integer("head_dim", default.head_size or hidden // heads, high=MAX_HEAD_SIZE)
    kv_heads = optional(config, "num_key_value_heads", default.kv_heads) or heads
    return {
        "family": config.get("model_type"),
        "vocab_size": config.integer("vocab_size", default.vocab, high=MAX_VOCAB_SIZE),
        "hidden_size": hidden,
        "ffn_size": config.integer("intermediate_size", default.ffn or 4 * hidden),
        "layers": (LayerSpec(attention_scale=head_size**-0.5),) * layers,
        "num_heads": heads,
        "num_kv_heads": integer(config.label("num_key_value_heads"), kv_heads),
        "head_size": head_size,
        "max_positions": config.integer("max_position_embeddings", default.positions, high=2**24),
    }
