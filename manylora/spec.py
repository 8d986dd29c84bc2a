"""Everything about a model's arithmetic, resolved once from its config."""

import functools
from dataclasses import dataclass

from manylora.wire import record

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")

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

    rotary: Rotary | None = None
    learned_positions: bool = False
    alibi: bool = False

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
            "positions": self.max_positions,
        }[axis]

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(map(self.axis_size, axes))

    @property
    def expert_suffixes(self) -> list[str]:
        return [f".{expert}" for expert in range(self.num_experts)] or [""]

    @property
    def mlp_inputs(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    def layer_modules(self) -> dict[str, Axes]:
        """In the order of the pointer tables' rows: modules that run as one fused linear are neighbours."""
        norms = ["attention_norm", *["mlp_norm"] * (not self.shared_norm)]
        norms += ["attention_output_norm", "mlp_output_norm"] * self.output_norms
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
        }

    def end_modules(self) -> dict[str, Axes]:
        positions = {"positions": ("positions", "hidden")} if self.learned_positions else {}
        return {"embedding": ("vocab", "hidden"), **positions, "final_norm": ("hidden",), "head": ("vocab", "hidden")}

    def tensors(self) -> dict[TensorKey, Axes]:
        tensors: dict[TensorKey, Axes] = {}
        for (layer, name), axes in modules_of(self).items():
            tensors[layer, name, "weight"] = axes
            if name in self.biased or (len(axes) == 1 and self.centred_norms):
                tensors[layer, name, "bias"] = axes[:1]
        return tensors


@functools.lru_cache(8)
def modules_of(spec: ModelSpec) -> dict[Module, Axes]:
    in_a_layer = spec.layer_modules().items()
    modules: dict[Module, Axes] = {(layer, name): axes for layer in range(spec.num_layers) for name, axes in in_a_layer}
    return modules | {(None, name): axes for name, axes in spec.end_modules().items()}
