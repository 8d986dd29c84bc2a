"""Everything about a model's arithmetic, resolved once from its config."""

import functools
from dataclasses import field, replace
from typing import Any, Literal

from manylora.protocol.wire import record

# "clamped_swiglu" is gpt-oss's, and always gated: g * sigmoid(1.702 g) * (up + 1), with g at most 7 and up within ±7.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared", "sigmoid", "clamped_swiglu")
EVERY_EXPERT = ".*"  # in place of an expert's number, as in "up.*": that module of all experts, stacked
ENCODER = "encoder_"  # the prefix of the encoder's own end modules, as in "encoder_final_norm"
STACK_DEPTH = 2  # bottleneck adapters in a stack: a language adapter, and a task adapter on top
_CROSS_ATTENTION = {
    "cross_q": ("q", "hidden"),
    "cross_k": ("kv", "hidden"),
    "cross_v": ("kv", "hidden"),
    "cross_o": ("hidden", "q"),
    "cross_norm": ("hidden",),
}
_DELTA_NET = {
    "delta_q": ("delta_keys", "hidden"),
    "delta_k": ("delta_keys", "hidden"),
    "delta_v": ("delta_values", "hidden"),
    "delta_z": ("delta_values", "hidden"),  # gates the output
    "delta_b": ("delta_heads", "hidden"),  # how strongly a token writes to the state
    "delta_a": ("delta_heads", "hidden"),  # how much the state decays
    "delta_o": ("hidden", "delta_values"),
    "delta_norm": ("delta_head",),
}
_DELTA_NET_CONSTANTS = {
    "convolution_q": ("delta_keys", "taps"),
    "convolution_k": ("delta_keys", "taps"),
    "convolution_v": ("delta_values", "taps"),
    "log_decay_rates": ("delta_heads",),
    "decay_biases": ("delta_heads",),
}

Axes = tuple[str, ...]  # names of dimensions: (out, in) for a linear, and one for a norm
Module = tuple[int | None, str]  # a global layer number, or None for an end module; and a name such as "q" or "up.3"
TensorKey = tuple[int | None, str, str]  # a module, and "weight" or "bias"


@record(kw_only=True)
class Rotary:
    """Rotary positions: features i and i + len(frequencies) of a head rotate by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    amplitude: float = 1
    # A query is multiplied by 1 + query_growth * ln(1 + position // growth_period).
    query_growth: float = 0
    growth_period: int = 1


@record(kw_only=True)
class Sinusoids:
    """Fixed positions: sines and then cosines of position * 10000 ** (-i / steps), added to the embedding."""

    steps: float
    first_position: int = 0
    skipped_token: int | None = None  # transformers gives this token no position, so no sequence may hold it


@record(kw_only=True)
class DeltaNetSpec:
    """The sizes of a gated delta net. It keeps a matrix per value head and sequence, in place of keys and values."""

    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_size: int
    value_size: int
    taps: int  # of the causal convolution before it
    is_interleaved: bool = False  # a checkpoint's fused projections have a group of rows for each key head


@record(kw_only=True)
class LayerSpec:
    """The options that may differ between the layers of one model."""

    # How tokens see each other. An encoder is a run of bidirectional layers before the causal ones.
    mixer: Literal["causal_attention", "bidirectional_attention", "delta_net"] = "causal_attention"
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
    logit_scale: float = 1  # multiplies the head's output
    branch_scale: float = 1  # multiplies what each sublayer adds to the residual
    start_token: int | None = None  # the first input of an encoder-decoder model's decoder

    learned_positions: bool = False
    position_offset: int = 0  # rows of the learned table that come before position 0
    sinusoids: Sinusoids | None = None  # with learned_positions, they stand in for a table that was not saved
    alibi: bool = False
    position_buckets: int = 0  # of T5's relative position bias
    position_reach: int = 0  # distances of this much or more all fall in the last bucket

    attention_soft_cap: float = 0
    attention_sinks: bool = False  # each head has one more score in its softmax, which has no value
    attention_gate: bool = False  # attention's result is multiplied by the sigmoid of one more projection
    qkv_groups: int = 1  # the checkpoint's tensor with the queries holds this many runs of all its modules
    delta_net: DeltaNetSpec | None = None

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
    expert_ffn_size: int = 0
    renormalises_experts: bool = True  # the router's softmax is over the chosen experts, and not over all
    shared_ffn_size: int = 0  # of an expert that every token uses, weighted by the sigmoid of its own router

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
        return self.axis_sizes()[axis]

    def axis_sizes(self) -> dict[str, int]:
        sizes = {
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
            "expert_ffn": self.expert_ffn_size,
            "shared_ffn": self.shared_ffn_size,
            "one": 1,
        }
        if net := self.delta_net:
            sizes |= {"delta_keys": net.key_heads * net.key_size, "delta_values": net.value_heads * net.value_size}
            sizes |= {"delta_heads": net.value_heads, "delta_head": net.value_size, "taps": net.taps}
        return sizes

    def gain_offset_of(self, norm: str) -> float:
        """Returns what is added to the gain that a checkpoint holds for this norm."""
        return 0 if norm == "delta_norm" else self.gain_offset

    def fused_groups(self, first: str) -> int:
        """Returns how many groups of rows the checkpoint's tensor has whose first module is `first`."""
        if self.delta_net and self.delta_net.is_interleaved and first in ("delta_q", "delta_b"):
            return self.delta_net.key_heads
        return self.qkv_groups if first == "q" else 1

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
        """Returns a layer's modules, in the order of the pointer tables' rows. A fused linear's parts are adjacent.

        Experts are an axis: "up.*" stands for that module of every expert, and has the axes of one of them.
        """
        own = self.layers[layer]
        norms = {
            "attention_norm": True,
            "mlp_norm": not self.shared_norm,
            "attention_output_norm": self.output_norms,
            "mlp_output_norm": self.output_norms,
            "language_norm": self.language_norm,
        }
        is_attention = own.mixer != "delta_net"
        return {
            **(self._attention_modules() if is_attention else _DELTA_NET),
            **(self._expert_modules() if own.mlp == "experts" else self._mlp_modules("{}", "ffn")),
            **{name: ("hidden",) for name, is_there in norms.items() if is_there},
            **({"q_norm": ("head",), "k_norm": ("head",)} if self.head_norms and is_attention else {}),
            **(_CROSS_ATTENTION if own.cross_attention else {}),
        }

    def _attention_modules(self) -> dict[str, Axes]:
        modules: dict[str, Axes] = {"q": ("q", "hidden"), "k": ("kv", "hidden"), "v": ("kv", "hidden")}
        return modules | {"o": ("hidden", "q")} | ({"q_gate": ("q", "hidden")} if self.attention_gate else {})

    def _mlp_modules(self, pattern: str, axis: str) -> dict[str, Axes]:
        inputs: dict[str, Axes] = {pattern.format(name): (axis, "hidden") for name in self.mlp_inputs}
        return inputs | {pattern.format("down"): ("hidden", axis)}

    def _expert_modules(self) -> dict[str, Axes]:
        modules = self._mlp_modules("{}" + EVERY_EXPERT, "expert_ffn") | {"router": ("experts", "hidden")}
        if self.shared_ffn_size:
            modules |= self._mlp_modules("shared_{}", "shared_ffn") | {"shared_router": ("one", "hidden")}
        return modules

    def layer_constants(self, layer: int) -> dict[str, Axes]:
        """Returns a layer's parameters that are neither a linear nor a norm. No adapter can change them."""
        if self.layers[layer].mixer == "delta_net":
            return dict(_DELTA_NET_CONSTANTS)
        return {"sinks": ("heads",)} if self.attention_sinks else {}

    def axes_of(self, module: Module) -> Axes:
        """Returns the axes of a module's weight, or of one expert's. That is quicker than listing every module."""
        layer, name = module
        return (self.end_modules() if layer is None else self.layer_modules(layer))[stack_of(name)]

    def has_bias(self, module: Module) -> bool:
        return module[1].partition(".")[0] in self.biased or (self.centred_norms and len(self.axes_of(module)) == 1)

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
        for module, axes in modules_of(self).items():
            tensors[*module, "weight"] = axes
            if self.has_bias(module):
                tensors[*module, "bias"] = axes[:1]
        for layer in range(self.num_layers):
            tensors |= {(layer, name, "weight"): axes for name, axes in self.layer_constants(layer).items()}
        return tensors


def stack_of(name: str) -> str:
    """Returns the stack that an expert's module is in, such as "up.*" for "up.3". Any other name stays as it is."""
    kind, dot, _ = name.partition(".")
    return kind + EVERY_EXPERT if dot and kind in ("gate", "up", "down") else name


@functools.lru_cache(8)
def stacked_modules_of(spec: ModelSpec) -> dict[Module, Axes]:
    """Returns every module that has weights, with experts as stacks: layer by layer, and then the end modules."""
    modules: dict[Module, Axes] = {
        (layer, name): axes for layer in range(spec.num_layers) for name, axes in spec.layer_modules(layer).items()
    }
    return modules | {(None, name): axes for name, axes in spec.end_modules().items()}


@functools.lru_cache(8)
def modules_of(spec: ModelSpec) -> dict[Module, Axes]:
    """Returns every module that has weights, as files name them: each expert's by its number, as in "up.3"."""
    suffixes = spec.expert_suffixes
    return {
        (layer, name.removesuffix(EVERY_EXPERT) + suffix): axes
        for (layer, name), axes in stacked_modules_of(spec).items()
        for suffix in (suffixes if name.endswith(EVERY_EXPERT) else [""])
    }
