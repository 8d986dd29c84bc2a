"""Recovers the factors of a rescaled base by comparing it with the original model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show, some
from manylora.formats.canonical import Checkpoint
from manylora.formats.derived import is_copy
from manylora.model.spec import Module, modules_of
from manylora.model.weight_format import ROUTERS
from manylora.storage.quantised import source_of
from manylora.storage.tensors import LazyTensor, bands

_MIXER_INPUTS = ("q", "k", "v", "q_gate", "delta_q", "delta_k", "delta_v", "delta_z", "delta_b", "delta_a")
_FITTED = 2048  # weights for each factor. Errors of 4-bit rounding then average out to about 0.3%
_CHECKED_ROWS = 32
_MOST_ERROR = 0.5  # relative to a matrix's norm. Rounding to 4 bits gives about 0.1, and an unrelated matrix 1.4
_MOST_NOISE = 2  # factors whose squared distance from 1 is on average below this many variances are taken to be 1


@dataclass
class ChannelFactors:
    """The base's matrix is outputs[:, None] * the original's * inputs. A norm has only outputs. None means all 1."""

    inputs: dict[Module, LazyTensor] = field(default_factory=dict)
    outputs: dict[Module, LazyTensor] = field(default_factory=dict)


def read_factors(factors: LazyTensor | None, span: range | None = None) -> Tensor:
    return factors.read(span) if factors else torch.ones(1)


def recover(base: Checkpoint, original: Checkpoint) -> ChannelFactors:
    """Returns the factors. Refuses an original that they do not turn into the base, up to rounding."""
    return _Recovery(base, original).run()


class _Recovery:
    def __init__(self, base: Checkpoint, original: Checkpoint) -> None:
        self._base = base
        self._original = original
        self._spec = base.spec
        self._factors = ChannelFactors()

    def run(self) -> ChannelFactors:
        spec = self._spec
        self._check_shape()
        self._from_norm((None, "final_norm"), [(None, "head")])
        for layer in range(spec.num_layers):
            self._from_layer(layer)
        for module in modules_of(spec):
            self._check(module)
        return self._factors

    def _from_layer(self, layer: int) -> None:
        spec, own = self._spec, self._spec.layers[layer]
        patterns, routers = ["{}"], []
        if own.mlp == "experts":
            patterns = [f"{{}}{suffix}" for suffix in spec.expert_suffixes] + ["shared_{}"] * bool(spec.shared_ffn_size)
            routers = [name for name in ROUTERS if name in spec.layer_modules(layer)]
        mixer: list[Module] = [(layer, name) for name in _MIXER_INPUTS if name in spec.layer_modules(layer)]
        names = [pattern.format(name) for pattern in patterns for name in spec.mlp_inputs] + routers
        mlp: list[Module] = [(layer, name) for name in names]
        if spec.shared_norm:
            self._from_norm((layer, "attention_norm"), mixer + mlp)
        else:
            self._from_norm((layer, "attention_norm"), mixer)
            self._from_norm((layer, "mlp_norm"), mlp)
        if own.mixer != "delta_net":
            self._from_pair((layer, "v"), (layer, "o"), spec.num_heads // spec.num_kv_heads, spec.head_size)
        # A factor passes through no other activation, and not through gpt-oss's clamp.
        if (spec.gated and spec.activation != "clamped_swiglu") or spec.activation == "relu":
            for pattern in patterns:
                self._from_pair((layer, pattern.format("up")), (layer, pattern.format("down")), 1, 1)

    def _refuse(self, reason: str) -> ManyLoraError:
        return ManyLoraError(
            f"original_model is {show(self._original.names[0])}, but {reason}; "
            f"give the unquantised model that {show(self._base.names[0])} was made from"
        )

    def _check_shape(self) -> None:
        spec, own = self._spec, self._original.spec
        if spec.encoder_layers or spec.post_norms:
            raise ManyLoraError("original_model is not supported for a model with an encoder")
        if self._original.quantisation:
            raise self._refuse("that is quantised too")
        found = spec.differences(own) if spec.num_layers == own.num_layers else ["layers"]
        if found := [name for name in found if name not in ("family", "max_positions", "tied_head")]:
            raise self._refuse(f"that differs from the base in {some(found)}")

    def _weights(self, module: Module) -> tuple[LazyTensor, LazyTensor]:
        """Returns the base's weight, and the original's."""
        own, original = (model.tensors[*module, "weight"] for model in (self._base, self._original))
        if own.shape != original.shape:
            raise self._refuse(f"its {show(original.name)} has another shape")
        return own, original

    def _keep(self, maker: Module, readers: list[Module], divisors: Tensor, inputs: Tensor) -> None:
        if not (divisors.isfinite() & (divisors > 0)).all():
            raise self._refuse(f"its {show(self._weights(maker)[1].name)} is not the base's times positive factors")
        if (divisors != 1).any():
            self._factors.outputs[maker] = LazyTensor.holding("factors", "original_model", 1 / divisors)
            self._factors.inputs |= dict.fromkeys(readers, LazyTensor.holding("factors", "original_model", inputs))

    def _from_norm(self, norm: Module, readers: list[Module]) -> None:
        """The ratio of two gains is exactly the ratio of the two norms' outputs, however the gains were rounded."""
        own, original = self._weights(norm)
        if is_copy(own, original, own.shape[0]):
            return
        gains = [each.read().float() + self._spec.gain_offset for each in (own, original)]
        factors = gains[1] / gains[0]
        if (is_dead := (gains[0] == 0) | (gains[1] == 0)).any():  # a bias or an adapter's own norm may still use these
            factors = torch.where(is_dead, self._fit(readers[0], 1)[0].exp(), factors)
        self._keep(norm, readers, factors, factors)

    def _from_pair(self, maker: Module, reader: Module, repeats: int, head_size: int) -> None:
        """Fits factors that divide one linear's rows and multiply the next's columns. `repeats` heads share each.

        Both matrices give an estimate. Clipping shrinks both, which moves those estimates in opposite directions.
        """
        row_logs, row_weights = self._fit(maker, 0)
        logs, weights = (each.view(-1, repeats, head_size) for each in self._fit(reader, 1))
        total = row_weights + weights.sum(1).flatten()
        mean = ((logs * weights).sum(1).flatten() - row_logs * row_weights) / total.clamp(min=1e-30)
        if (mean.square() * total).mean() > _MOST_NOISE:
            factors = mean.exp()
            self._keep(maker, [reader], factors, factors.view(-1, 1, head_size).expand(-1, repeats, -1).flatten())

    def _fit(self, module: Module, axis: int) -> tuple[Tensor, Tensor]:
        """Returns the logarithm of each row's or column's least-squares factor, and the inverse of its variance."""
        own, original = self._weights(module)
        spans = [range(size if each == axis else min(size, _FITTED)) for each, size in enumerate(own.shape)]
        inputs = read_factors(self._factors.inputs.get(module), spans[1])
        parts = []
        for band in bands(spans[0], len(spans[1])):
            found, known = own.read(band, spans[1]).float(), original.read(band, spans[1]).float() * inputs
            pairs = ((found, known), (known, known), (found, found))
            parts.append(torch.stack([(one * other).sum(1 - axis) for one, other in pairs]).double())
        cross, known_squares, found_squares = torch.stack(parts).sum(0) if axis else torch.cat(parts, 1)
        explained = cross.square() / (known_squares * found_squares)
        weights = len(spans[1 - axis]) * explained / (1 - explained).clamp(min=1e-7)
        logs, weights = (torch.where(cross > 0, each, 0).float() for each in ((cross / known_squares).log(), weights))
        return logs, weights

    def _check(self, module: Module) -> None:
        """Compares a module's first rows. The embedding and other norms are exact, so they tell fine-tunes apart."""
        own, original = self._weights(module)
        inputs, outputs = self._factors.inputs.get(module), self._factors.outputs.get(module)
        if len(own.shape) == 1:
            is_same = bool(outputs) or is_copy(own, original, own.shape[0])
        elif module[1] == "embedding" and not source_of(own):
            is_same = is_copy(own, original, _FITTED)
        else:
            rows = range(min(own.shape[0], _CHECKED_ROWS))
            expected = original.read(rows).float() * read_factors(inputs) * read_factors(outputs, rows)[:, None]
            is_same = bool(torch.dist(own.read(rows).float(), expected) <= _MOST_ERROR * expected.norm())
        if not is_same:
            raise self._refuse(f"its {show(original.name)} differs from the base's by more than rescaling and rounding")
