"""Everything about a model's arithmetic, resolved once from its config."""

from dataclasses import dataclass

from manylora.wire import record

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared")

# A layer's linears, with the axes of their (out, in) dimensions. The order is that of the pointer tables' rows, and
# modules that are computed as one fused linear are neighbours.
MODULE_AXES = {
    "q": ("q", "hidden"),
    "k": ("kv", "hidden"),
    "v": ("kv", "hidden"),
    "o": ("hidden", "q"),
    "gate": ("ffn", "hidden"),
    "up": ("ffn", "hidden"),
    "down": ("hidden", "ffn"),
}
MODULE_INDEX = {module: index for index, module in enumerate(MODULE_AXES)}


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
    norm_epsilon: float
    activation: str
    rotary: Rotary
    biased: tuple[str, ...]  # the modules that have a bias
    tied_head: bool

    def axis_size(self, axis: str) -> int:
        return {
            "hidden": self.hidden_size,
            "q": self.num_heads * self.head_size,
            "kv": self.num_kv_heads * self.head_size,
            "ffn": self.ffn_size,
            "vocab": self.vocab_size,
        }[axis]

    def shape(self, axes: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(map(self.axis_size, axes))

    def tensors(self) -> dict[tuple[int | None, str, str], tuple[str, ...]]:
        """The axes of every tensor, by (global layer or None, module, "weight" or "bias")."""
        axes: dict[tuple[int | None, str, str], tuple[str, ...]] = {(None, "embedding", "weight"): ("vocab", "hidden")}
        for layer in range(self.num_layers):
            axes |= {(layer, norm, "weight"): ("hidden",) for norm in ("attention_norm", "mlp_norm")}
            axes |= {(layer, module, "weight"): MODULE_AXES[module] for module in MODULE_AXES}
            axes |= {(layer, module, "bias"): MODULE_AXES[module][:1] for module in self.biased}
        return axes | {(None, "final_norm", "weight"): ("hidden",), (None, "head", "weight"): ("vocab", "hidden")}
