"""Everything about a model's arithmetic, resolved once from its config."""

import functools
from dataclasses import field, replace
from typing import Any, Literal

from manylora.protocol.wire import record

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")
ENCODER = "encoder_"  # the prefix of the encoder's own end modules, as in "encoder_final_norm"
STACK_DEPTH = 2  # bottleneck adapters in a stack: a language adapter, and a task adapter on top
_CROSS_ATTENTION = {
    "cross_q": ("q", "hidden"),
    "cross_k": ("kv", "hidden"),
    "cross_v": ("kv", "hidden"),
    "cross_o": ("hidden", "q"),
    "cross_norm": ("hidden",),
}

Axes = tuple[str, ...]  # names of dimensions: (out, in) for a linear, and one for a norm
Module = tuple[int | None, str]  # a global layer number, or None for an end module; and a name such as "q" or "up.3"
TensorKey = tuple[int | None, str, str]  # a module, and "weight" or "bias"


@record(kw_only=True)
class Rotary:
    """Rotary positions: features i and i + len(frequencies) of a head rotate by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    amplitude: float = 1


@record(kw_only=True)
class LayerSpec:
    """The options that may differ between the layers of one model."""

    # How tokens see each other. An encoder is a run of bidirectional layers before the causal ones.
    mixer: Literal["causal_attention", "bidirectional_attention"] = "causal_attention"
    attention_scale: float
    window: int = 0  # of sliding attention, in tokens; 0 for the whole context
    rotary: Rotary | None = None
    cross_attention: bool = False  # to the encoder's output
    mlp: Literal["dense", "experts"] = "dense"
    residual_scale: float = 1  # multiplies the residual at every sublayer
    kv_scales: tuple[float, float] = (1, 1)  # an FP8 cache holds the keys and the values divided by these

    def as_encoder_and_decoder(self, in_encoder: int, in_decoder: int) -> tuple["LayerSpec", ...]:
        """Returns that many encoder layers and then that many decoder layers, all otherwise like this one."""
        encoder = (replace(self, mixer="bidirectional_attention"),) * in_encoder
        return encoder + (replace(self, cross_attention=True),) * in_decoder


@record(kw_only=True)
class ModelSpec:
    """A model's sizes, its layers, and the options that all its layers share."""

    family: str
    layers: tuple[LayerSpec, ...] = field(hash=False)  # slow to hash, and specs are keys of caches
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    tied_head: bool
    biased: tuple[str, ...] = ()  # the linears that have a bias
    embedding_scale: float = 1
    logit_soft_cap: float = 0
    head_scale: float = 1  # multiplies the head's input
    start_token: int | None = None  # the first input of an encoder-decoder model's decoder

    learned_positions: bool = False
    position_offset: int = 0  # rows of the learned table that come before position 0
    alibi: bool = False
    position_buckets: int = 0  # of T5's relative position bias
    position_reach: int = 0  # distances of this much or more all fall in the last bucket

    attention_soft_cap: float = 0
    qkv_groups: int = 1  # a checkpoint's fused QKV holds this many runs of (queries, keys, values)

    norm_epsilon: float
    centred_norms: bool = False  # LayerNorm, with a bias, rather than RMSNorm
    gain_offset: float = 0  # added to the gains that the checkpoint holds
    head_norms: bool = False  # on each query and key head
    output_norms: bool = False  # on what attention and the MLP add to the residual
    parallel: bool = False  # the MLP reads the layer's input, and not attention's result
    shared_norm: bool = False  # in a parallel layer, attention and the MLP share one norm
    post_norms: bool = False  # a sublayer's norm comes after the sum with the residual, and not before the sublayer
    embedding_norm: bool = False
    final_norm: bool = True
    language_norm: bool = False  # each layer has a norm for the input of the model's built-in language adapters

    activation: str
    gated: bool = True
    num_experts: int = 0  # in each layer whose MLP is "experts"
    experts_per_token: int = 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def encoder_layers(self) -> int:
        """How many of the layers are the encoder's; 0 for a decoder-only model."""
        return next(number for number, layer in enumerate(self.layers) if layer.mixer != "bidirectional_attention")

    def with_layers(self, **changes: Any) -> "ModelSpec":
        """Returns a copy with these fields of every LayerSpec changed. A list gives each layer its own value."""
        columns = [value if isinstance(value, list) else [value] * self.num_layers for value in changes.values()]
        layers = (
            replace(layer, **dict(zip(changes, values, strict=True)))
            for layer, *values in zip(self.layers, *columns, strict=True)
        )
        return replace(self, layers=tuple(layers))

    def differences(self, other: "ModelSpec") -> list[str]:
        """Returns the names of the fields, of the model or of a layer, in which two equally deep models differ."""
        pairs = [(self, other), *zip(self.layers, other.layers, strict=True)]
        names = (name for own, theirs in pairs for name, value in vars(own).items() if value != getattr(theirs, name))
        return [name for name in dict.fromkeys(names) if name != "layers"]

    def axis_size(self, axis: str) -> int:
        return {
            "hidden": self.hidden_size,
            "q": self.num_heads * self.head_size,
            "kv": self.num_kv_heads * self.head_size,
            "ffn": self.ffn_size,
            "vocab": self.vocab_size,
            "head": self.head_size,
            "experts": self.num_experts,
            "positions": self.max_positions + self.position_offset,
            "buckets": self.position_buckets,
            "heads": self.num_heads,
        }[axis]

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(map(self.axis_size, axes))

    @property
    def expert_suffixes(self) -> list[str]:
        """What follows "gate", "up" and "down" in each expert's module names; [""] for a model without experts."""
        return [f".{expert}" for expert in range(self.num_experts)] or [""]

    @property
    def mlp_inputs(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    def layer_modules(self, layer: int) -> dict[str, Axes]:
        """Returns a layer's modules, in the order of the pointer tables' rows. A fused linear's parts are adjacent."""
        has_experts = self.layers[layer].mlp == "experts"
        suffixes = self.expert_suffixes if has_experts else [""]
        norms = {
            "attention_norm": True,
            "mlp_norm": not self.shared_norm,
            "attention_output_norm": self.output_norms,
            "mlp_output_norm": self.output_norms,
            "language_norm": self.language_norm,
        }
        return {
            "q": ("q", "hidden"),
            "k": ("kv", "hidden"),
            "v": ("kv", "hidden"),
            "o": ("hidden", "q"),
            **{name + suffix: ("ffn", "hidden") for suffix in suffixes for name in self.mlp_inputs},
            **{"down" + suffix: ("hidden", "ffn") for suffix in suffixes},
            **({"router": ("experts", "hidden")} if has_experts else {}),
            **{name: ("hidden",) for name, is_there in norms.items() if is_there},
            **({"q_norm": ("head",), "k_norm": ("head",)} if self.head_norms else {}),
            **(_CROSS_ATTENTION if self.layers[layer].cross_attention else {}),
        }

    def end_modules(self) -> dict[str, Axes]:
        """Returns the modules outside the layers: embeddings, the norms before and after the layers, and the head."""
        present = {
            "embedding": (True, ("vocab", "hidden")),
            "positions": (self.learned_positions, ("positions", "hidden")),
            "position_bias": (self.position_buckets, ("buckets", "heads")),
            "embedding_norm": (self.embedding_norm, ("hidden",)),
            "final_norm": (self.final_norm, ("hidden",)),
        }
        ends: dict[str, Axes] = {name: axes for name, (is_there, axes) in present.items() if is_there}
        of_encoder = {ENCODER + name: axes for name, axes in ends.items() if self.encoder_layers}
        return ends | of_encoder | {"head": ("vocab", "hidden")}

    def bottleneck_modules(self) -> list[str]:
        """Returns the places where an adapter may put a small MLP of its own. The base has no weights there.

        A bottleneck after a sublayer reads that sublayer's "output", or the output's "sum" with the residual. An
        invertible adapter is two couplings on the encoder's embedding, and perhaps their inverses before the head.
        """
        sites = [f"{site}_{reads}" for site in ("attention", "cross", "mlp") for reads in ("output", "sum")]
        names = [f"{site}.{depth}" for site in sites for depth in range(STACK_DEPTH)]
        names += ["language", f"{ENCODER}coupling.0", f"{ENCODER}coupling.1", "uncoupling.0", "uncoupling.1"]
        return names if self.encoder_layers else []

    def tensors(self) -> dict[TensorKey, Axes]:
        """Returns every weight and bias that a checkpoint must provide."""
        tensors: dict[TensorKey, Axes] = {}
        for (layer, name), axes in modules_of(self).items():
            tensors[layer, name, "weight"] = axes
            if name in self.biased or (len(axes) == 1 and self.centred_norms):
                tensors[layer, name, "bias"] = axes[:1]
        return tensors


@functools.lru_cache(8)
def modules_of(spec: ModelSpec) -> dict[Module, Axes]:
    """Returns every module of the model that has weights: layer by layer, and then the end modules."""
    modules: dict[Module, Axes] = {
        (layer, name): axes for layer in range(spec.num_layers) for name, axes in spec.layer_modules(layer).items()
    }
    return modules | {(None, name): axes for name, axes in spec.end_modules().items()}
