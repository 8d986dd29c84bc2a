"""Reads this rank's slice of the base model into the back end's storage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from manylora.formats.canonical import TensorKey
from manylora.formats.tensors import LazyTensor
from manylora.kernels.interface import Kernels, Linear, Norm, Weight
from manylora.layout import Layout
from manylora.spec import MODULE_AXES, MODULE_INDEX

_BAND_ELEMENTS = 4 << 20  # matrices are read a band of rows at a time, so that loading needs little spare memory


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    o: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Weight | None
    blocks: list[Block]
    final_norm: Norm | None
    head: Linear | None


class WeightReader:
    def __init__(self, tensors: Mapping[TensorKey, LazyTensor], layout: Layout, kernels: Kernels) -> None:
        self._tensors, self._layout, self._kernels = tensors, layout, kernels
        self._axes = layout.spec.tensors()

    def read(self, report: Callable[[int], None]) -> Weights:
        layout = self._layout
        blocks: list[Block] = []
        embedding = self._weight([(None, "embedding", "weight")]) if layout.is_first_stage else None
        for layer in layout.layers:
            report(len(blocks))
            blocks.append(self._block(layer))
        final_norm = head = None
        if layout.is_last_stage:
            is_tied = self._tensors[None, "head", "weight"] == self._tensors[None, "embedding", "weight"]
            weight = embedding if is_tied and embedding else self._weight([(None, "head", "weight")])
            final_norm, head = self._norm(None, "final_norm"), Linear(weight, None, (0, weight.shape[0]), 0, 0)
        report(len(blocks))
        return Weights(embedding, blocks, final_norm, head)

    def _block(self, layer: int) -> Block:
        return Block(
            attention_norm=self._norm(layer, "attention_norm"),
            qkv=self._linear(layer, "q", "k", "v"),
            o=self._linear(layer, "o"),
            mlp_norm=self._norm(layer, "mlp_norm"),
            gate_up=self._linear(layer, "gate", "up"),
            down=self._linear(layer, "down"),
        )

    def _spans(self, key: TensorKey) -> list[range]:
        return [self._layout.axes[axis] for axis in self._axes[key]]

    def _vector(self, keys: list[TensorKey]) -> Tensor:
        return self._kernels.new_vector(torch.cat([self._tensors[key].read(*self._spans(key)) for key in keys]))

    def _norm(self, layer: int | None, module: str) -> Norm:
        return Norm(self._vector([(layer, module, "weight")]), self._layout.spec.norm_epsilon)

    def _weight(self, keys: list[TensorKey]) -> Weight:
        spans = [self._spans(key) for key in keys]
        weight = self._kernels.new_weight(sum(len(rows) for rows, _ in spans), len(spans[0][1]))
        written, band = 0, max(1, _BAND_ELEMENTS // weight.shape[1])
        for key, (rows, columns) in zip(keys, spans, strict=True):
            for first in range(0, len(rows), band):
                weight.write(written + first, self._tensors[key].read(rows[first : first + band], columns))
            written += len(rows)
        return weight

    def _linear(self, layer: int, *modules: str) -> Linear:
        layout, out_axes = self._layout, [MODULE_AXES[module][0] for module in modules]
        # Every rank's output on the hidden axis is a term of one sum, which must hold the bias once.
        has_bias = modules[0] in layout.spec.biased and (out_axes[0] != "hidden" or layout.tp_rank == 0)
        return Linear(
            weight=self._weight([(layer, module, "weight") for module in modules]),
            bias=self._vector([(layer, module, "bias") for module in modules]) if has_bias else None,
            bounds=tuple(accumulate((len(layout.axes[axis]) for axis in out_axes), initial=0)),
            first_module=MODULE_INDEX[modules[0]],
            layer=layer - layout.layers.start,
        )
