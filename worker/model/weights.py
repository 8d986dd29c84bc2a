"""Reads this rank's slice of the base model into the back end's storage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.sinusoids import sinusoid_table
from manylora.kernels.interface import DeltaNet, FloatWeight, Kernels, Linear, LoraCut, Norm, QuantisedWeight, Weight
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER, Module, Sinusoids, TensorKey
from manylora.storage.quantised import read_block, source_of
from manylora.storage.rounding import Rounded
from manylora.storage.tensors import LazyTensor

_BAND_ELEMENTS = 1 << 20
_LARGE_BAND_ELEMENTS = 1 << 24


def _band_elements(tensor: LazyTensor) -> int:
    """Each band of a transposed matrix costs a read for every column. AWQ, GPTQ and gpt-oss store theirs so."""
    stored = tensor.source.original if isinstance(tensor.source, Rounded) else tensor
    return _LARGE_BAND_ELEMENTS if source_of(stored) or stored.strides[0] < stored.strides[1] else _BAND_ELEMENTS


def bands(weight: Weight, rows: int | None = None, elements: int = _BAND_ELEMENTS) -> list[range]:
    """Cuts a matrix's rows, or its first `rows`, into bands. Loading band by band needs little spare memory."""
    every = range(weight.shape[0] if rows is None else rows)
    size = max(1, elements // weight.shape[1])
    return [every[first : first + size] for first in every[::size]]


@dataclass(frozen=True)
class CrossAttentionWeights:
    q: Linear
    kv: Linear
    o: Linear


@dataclass(frozen=True)
class AttentionWeights:
    qkv: Linear
    o: Linear
    gate: Linear | None
    sinks: Tensor | None


@dataclass(frozen=True)
class DeltaNetWeights:
    qkv: Linear
    gates: Linear  # z, b and a
    o: Linear
    net: DeltaNet


@dataclass(frozen=True)
class MlpWeights:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class ExpertWeights:
    router: Linear
    routed: MlpWeights
    shared: tuple[Linear, MlpWeights] | None  # the shared expert, after its own router


@dataclass(frozen=True)
class LayerWeights:
    number: int  # the global layer number
    norms: dict[str, Norm]
    mixer: AttentionWeights | DeltaNetWeights
    cross: CrossAttentionWeights | None
    mlp: MlpWeights | ExpertWeights


@dataclass(frozen=True)
class Weights:
    """This rank's slice of the base model. The first three dicts hold the end modules that it has, by name."""

    embeddings: dict[str, Weight]  # of tokens and of learned positions
    norms: dict[str, Norm]
    position_biases: dict[str, Tensor]  # [bucket, head]
    layers: list[LayerWeights]
    head: Linear | None
    places: dict[Module, tuple[Weight, int]]  # each matrix's storage, and its first row there


class WeightReader:
    def __init__(
        self,
        tensors: Mapping[TensorKey, LazyTensor],
        layout: Layout,
        kernels: Kernels,
        rounds_inputs_of: tuple[str, ...] = (),
    ) -> None:
        self._tensors = tensors
        self._rounds_inputs_of = rounds_inputs_of  # kinds of codes
        self._layout = layout
        self._kernels = kernels
        self._axes = layout.spec.tensors()
        self._places: dict[Module, tuple[Weight, int]] = {}

    def read(self, report: Callable[[int], None]) -> Weights:
        """Reads every tensor. `report` is called with the number of layers that are done."""
        layout = self._layout
        layers: list[LayerWeights] = []
        for layer in layout.layers:
            report(len(layers))
            layers.append(self._layer(layer))
        embeddings: dict[str, Weight] = {}
        norms, biases, head = {}, {}, None
        for name, axes in layout.spec.end_modules().items():
            if not layout.cell((None, name)):
                continue
            if len(axes) == 1:
                norms[name] = self._norm(None, name)
            elif axes[0] == "buckets":
                biases[name] = self._vector(None, [name], "weight")
            else:
                embeddings[name] = self._table(name, embeddings)
        for side in ("", ENCODER):
            if layout.spec.sinusoids and f"{side}embedding" in embeddings and f"{side}positions" not in embeddings:
                embeddings[f"{side}positions"] = self._sinusoids(layout.spec.sinusoids)
        if weight := embeddings.pop("head", None):
            has_bias = (None, "head", "bias") in self._axes
            bias = self._kernels.new_bias(self._vector(None, ["head"], "bias")) if has_bias else None
            head = Linear(weight, bias, (0, weight.shape[0]), self._cell(None, "head"))
        report(len(layers))
        return Weights(embeddings, norms, biases, layers, head, self._places)

    def _table(self, name: str, others: dict[str, Weight]) -> Weight:
        """Reads an embedding or the head. One that is tied to any of `others` shares its storage."""
        own = self._tensors[None, name, "weight"]
        tied = next((weight for other, weight in others.items() if self._tensors[None, other, "weight"] == own), None)
        self._places[None, name] = (tied or self._weights(None, [name])[0], 0)
        return self._places[None, name][0]

    def _sinusoids(self, sinusoids: Sinusoids) -> Weight:
        spec = self._layout.spec
        weight, table = self._kernels.new_weight(spec.max_positions, spec.hidden_size), sinusoid_table(sinusoids, spec)
        for band in bands(weight):
            weight.write(band.start, table[band.start : band.stop])
        return weight

    def _layer(self, layer: int) -> LayerWeights:
        spec = self._layout.spec
        own = spec.layers[layer]
        return LayerWeights(
            number=layer,
            norms={name: self._norm(layer, name) for name, axes in spec.layer_modules(layer).items() if len(axes) == 1},
            mixer=self._delta_net(layer) if own.mixer == "delta_net" else self._attention(layer),
            cross=self._cross_attention(layer) if own.cross_attention else None,
            mlp=self._experts(layer) if own.mlp == "experts" else self._mlp(layer, "{}"),
        )

    def _attention(self, layer: int) -> AttentionWeights:
        spec = self._layout.spec
        return AttentionWeights(
            qkv=self._linear(layer, ["q", "k", "v"]),
            o=self._linear(layer, ["o"]),
            gate=self._linear(layer, ["q_gate"]) if spec.attention_gate else None,
            sinks=self._kernels.new_vector(self._vector(layer, ["sinks"], "weight")) if spec.attention_sinks else None,
        )

    def _delta_net(self, layer: int) -> DeltaNetWeights:
        sizes, axes, new_vector = self._layout.spec.delta_net, self._layout.axes, self._kernels.new_vector
        assert sizes is not None
        convolution = self._vector(layer, ["convolution_q", "convolution_k", "convolution_v"], "weight")
        return DeltaNetWeights(
            qkv=self._linear(layer, ["delta_q", "delta_k", "delta_v"]),
            gates=self._linear(layer, ["delta_z", "delta_b", "delta_a"]),
            o=self._linear(layer, ["delta_o"]),
            net=DeltaNet(
                key_heads=len(axes["delta_keys"]) // sizes.key_size,
                value_heads=len(axes["delta_heads"]),
                key_size=sizes.key_size,
                value_size=sizes.value_size,
                convolution=new_vector(convolution.T.flatten()).view(sizes.taps, -1),
                decay_rates=new_vector(self._vector(layer, ["log_decay_rates"], "weight").exp()),
                decay_biases=new_vector(self._vector(layer, ["decay_biases"], "weight")),
            ),
        )

    def _mlp(self, layer: int, *patterns: str) -> MlpWeights:
        """Reads an MLP, or with several patterns for the modules' names, a stack of them."""
        inputs = self._layout.spec.mlp_inputs
        return MlpWeights(
            gate_up=self._linear(layer, *([pattern.format(name) for name in inputs] for pattern in patterns)),
            down=self._linear(layer, *([pattern.format("down")] for pattern in patterns)),
        )

    def _experts(self, layer: int) -> ExpertWeights:
        has_shared = self._layout.spec.shared_ffn_size
        return ExpertWeights(
            router=self._linear(layer, ["router"]),
            routed=self._mlp(layer, *(f"{{}}.{expert}" for expert in self._layout.experts)),
            shared=(self._linear(layer, ["shared_router"]), self._mlp(layer, "shared_{}")) if has_shared else None,
        )

    def _cross_attention(self, layer: int) -> CrossAttentionWeights:
        fused = (["cross_q"], ["cross_k", "cross_v"], ["cross_o"])
        return CrossAttentionWeights(*(self._linear(layer, names) for names in fused))

    def _cell(self, layer: int | None, name: str) -> tuple[int, int]:
        cell = self._layout.cell((layer, name))
        assert cell is not None
        return cell

    def _spans(self, key: TensorKey) -> list[range]:
        return [self._layout.axes[axis] for axis in self._axes[key]]

    def _vector(self, layer: int | None, names: list[str], kind: str) -> Tensor:
        keys = [(layer, name, kind) for name in names]
        return torch.cat([self._tensors[key].read(*self._spans(key)) for key in keys]).float()

    def _norm(self, layer: int | None, name: str) -> Norm:
        spec, kernels = self._layout.spec, self._kernels
        return Norm(
            gain=kernels.new_vector(self._vector(layer, [name], "weight") + spec.gain_offset_of(name)),
            epsilon=spec.norm_epsilon,
            cell=self._cell(layer, name),
            bias=kernels.new_vector(self._vector(layer, [name], "bias")) if spec.centred_norms else None,
            centred=spec.centred_norms,
        )

    def _weights(self, layer: int | None, *experts: list[str]) -> tuple[Weight, ...]:
        """Returns a Weight for each list of module names, with those modules stacked along its rows."""
        spans = [self._spans((layer, name, "weight")) for name in experts[0]]
        height, columns = sum(len(rows) for rows, _ in spans), spans[0][1]
        weights: tuple[Weight, ...]
        firsts = [self._tensors[layer, names[0], "weight"] for names in experts]
        source = source_of(firsts[0])
        for tensor in firsts:
            if ((own := source_of(tensor)) and own.format) != (source and source.format):
                raise ManyLoraError(f"{tensor.label} is not quantised like {firsts[0].name}; a layer's experts must be")
        if source:
            groups = [own.groups(columns) for tensor in firsts if (own := source_of(tensor))]
            rounds = source.format.codes in self._rounds_inputs_of
            if "." in experts[0][0]:
                weights = self._kernels.new_quantised_stack(source.format, height, groups, rounds_inputs=rounds)
            else:
                weights = (self._kernels.new_quantised(source.format, height, groups[0], rounds_inputs=rounds),)
        else:
            weights = self._kernels.new_weights(len(experts), height, len(columns))
        for weight, names in zip(weights, experts, strict=True):
            first_row = 0
            for name, (rows, columns) in zip(names, spans, strict=True):
                self._places[layer, name] = (weight, first_row)
                tensor = self._tensors[layer, name, "weight"]
                for band in bands(weight, len(rows), _band_elements(tensor)):
                    some = rows[band.start : band.stop]
                    if isinstance(weight, QuantisedWeight):
                        weight.write(first_row + band.start, read_block(tensor, some, columns, self._kernels.device))
                    else:
                        assert isinstance(weight, FloatWeight)
                        weight.write(first_row + band.start, tensor.read(some, columns))
                first_row += len(rows)
        return weights

    def _storage(self, key: TensorKey) -> object:
        """Returns what the modules that share a Weight must have in common."""
        source = source_of(self._tensors[key])
        return source and (source.format, source.groups(self._spans(key)[1]).numpy().tobytes())

    def _linear(self, layer: int, *experts: list[str]) -> Linear:
        """Reads modules that share an input as one fused linear. Each expert has its own list of names."""
        layout, names = self._layout, experts[0]

        def storage(part: int) -> list[object]:
            return [self._storage((layer, own[part], "weight")) for own in experts]

        alike = [list(parts) for _, parts in groupby(range(len(names)), storage)]
        stacks = tuple(self._weights(layer, *([own[part] for part in parts] for own in experts)) for parts in alike)
        has_bias = (layer, names[0], "bias") in self._axes and layout.adds_bias((layer, names[0]))
        every = [name for own in experts for name in own]
        return Linear(
            weight=stacks[0][0],
            bias=self._kernels.new_bias(self._vector(layer, every, "bias")) if has_bias else None,
            bounds=tuple(accumulate((len(self._spans((layer, name, "weight"))[0]) for name in names), initial=0)),
            cell=self._cell(layer, names[0]),
            experts=stacks,
            below=tuple(stack[0] for stack in stacks[1:]),
            cut=self._cut((layer, names[0])),
        )

    def _cut(self, module: Module) -> LoraCut | None:
        layout = self._layout
        if not layout.cuts_both_factors(module):
            return None
        if layout.has_partial_sums(module):
            return LoraCut(range(len(self._spans((*module, "weight"))[1])), layout.hidden_share)
        return LoraCut(layout.hidden_share, None)
