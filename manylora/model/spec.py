"""Everything about a model's arithmetic, resolved once from its config."""

import functools
from dataclasses import dataclass

from manylora.protocol.wire import record

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")
ENCODER = "encoder_"  # before the name of one of the model's ends, for the encoder's own
STACK_DEPTH = 2  # a language adapter, and a task adapter on top of it
_CROSS = {
    "cross_q": ("q", "hidden"),
    "cross_k": ("kv", "hidden"),
    "cross_v": ("kv", "hidden"),
    "cross_o": ("hidden", "q"),
    "cross_norm": ("hidden",),
}

Axes = tuple[str, ...]  # a linear's (out, in), or a norm's one
Module = tuple[int | None, str]  # a global layer, or None at the model's ends; and a name such as "q" or "up.3"
TensorKey = tuple[int | None, str, str]  # a module, and "weight" or "bias"


@record
@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Feature i of a head turns with feature i + len(frequencies), by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    amplitude: float = 1


@record
@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    tied_head: bool
    biased: tuple[str, ...] = ()  # the linears that have a bias
    embedding_scale: float = 1
    logit_soft_cap: float = 0
    head_scale: float = 1  # of the head's input

    encoder_layers: int = 0  # so many of the layers come first and read the source; the rest attend to their result
    start_token: int | None = None  # of the decoder

    rotary: Rotary | None = None
    learned_positions: bool = False
    position_offset: int = 0  # rows of the learned table that come before position 0
    alibi: bool = False
    position_buckets: int = 0  # of T5's bias by distance
    position_reach: int = 0  # the distance from which on all fall in the last bucket

    attention_scales: tuple[float, ...]  # by layer
    windows: tuple[int, ...]  # by layer; 0 for the whole context
    attention_soft_cap: float = 0
    qkv_groups: int = 1  # a checkpoint's fused QKV is so many runs of (queries, keys, values)

    norm_epsilon: float
    centred_norms: bool = False  # LayerNorm, with a bias, rather than RMSNorm
    gain_offset: float = 0  # added to the gains that the checkpoint holds
    head_norms: bool = False  # on each query and key head
    output_norms: bool = False  # on what attention and the MLP add to the residual
    parallel: bool = False  # the MLP reads the layer's input, and not attention's result
    shared_norm: bool = False  # and then through attention's norm
    post_norms: bool = False  # a sublayer's norm comes after the sum with the residual, and not before the sublayer
    embedding_norm: bool = False
    final_norm: bool = True
    residual_scales: tuple[float, ...] = ()  # by layer, if the residual is scaled at every sublayer
    language_norm: bool = False  # each layer ends in a norm that the model's own language adapters read

    activation: str
    gated: bool = True
    num_experts: int = 0
    experts_per_token: int = 0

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
        return [f".{expert}" for expert in range(self.num_experts)] or [""]

    @property
    def mlp_inputs(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    def layer_modules(self, layer: int | None = None) -> dict[str, Axes]:
        """Of one layer, or of any. In the order of the pointer tables' rows: a fused linear's are neighbours."""
        has_cross = self.encoder_layers and (layer is None or layer >= self.encoder_layers)
        norms = ["attention_norm", *["mlp_norm"] * (not self.shared_norm)]
        norms += ["attention_output_norm", "mlp_output_norm"] * self.output_norms
        norms += ["language_norm"] * self.language_norm
        return {
            "q": ("q", "hidden"),
            "k": ("kv", "hidden"),
            "v": ("kv", "hidden"),
            "o": ("hidden", "q"),
            **{name + suffix: ("ffn", "hidden") for suffix in self.expert_suffixes for name in self.mlp_inputs},
            **{"down" + suffix: ("hidden", "ffn") for suffix in self.expert_suffixes},
            **({"router": ("experts", "hidden")} if self.num_experts else {}),
            **dict.fromkeys(norms, ("hidden",)),
            **dict.fromkeys(["q_norm", "k_norm"] * self.head_norms, ("head",)),
            **(_CROSS if has_cross else {}),
        }

    def end_modules(self) -> dict[str, Axes]:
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
        """Places where an adapter may put a small MLP of its own. The base has no weights there.

        After a sublayer, one reads the sublayer's "output" or its "sum" with the residual. An invertible adapter is
        two couplings on the encoder's embedding, and perhaps their inverses before the head.
        """
        sites = [f"{site}_{reads}" for site in ("attention", "cross", "mlp") for reads in ("output", "sum")]
        names = [f"{site}.{depth}" for site in sites for depth in range(STACK_DEPTH)]
        names += ["language", f"{ENCODER}coupling.0", f"{ENCODER}coupling.1", "uncoupling.0", "uncoupling.1"]
        return names if self.encoder_layers else []

    def tensors(self) -> dict[TensorKey, Axes]:
        tensors: dict[TensorKey, Axes] = {}
        for (layer, name), axes in modules_of(self).items():
            tensors[layer, name, "weight"] = axes
            if name in self.biased or (len(axes) == 1 and self.centred_norms):
                tensors[layer, name, "bias"] = axes[:1]
        return tensors


@functools.lru_cache(8)
def modules_of(spec: ModelSpec) -> dict[Module, Axes]:
    modules: dict[Module, Axes] = {
        (layer, name): axes for layer in range(spec.num_layers) for name, axes in spec.layer_modules(layer).items()
    }
    return modules | {(None, name): axes for name, axes in spec.end_modules().items()}
