"""Attention, the delta net and the MLP, as calls of the kernels. Every linear also applies each token's adapter."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Gating, Kernels, Linear, Routing
from manylora.model.layout import Layout
from manylora.worker.comm.groups import TPGroup
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.weights import AttentionWeights, DeltaNetWeights, ExpertWeights, LayerWeights, MlpWeights


@dataclass(frozen=True)
class Layer:
    """All that one layer needs to run on this rank."""

    weights: LayerWeights
    attention: Attention
    cache: Tensor  # the blocks of keys and values, or a delta net's states
    table: int = 0  # which of a sequence's block tables leads to those blocks

    @cached_property
    def cross_attention(self) -> Attention:
        return replace(self.attention, causal=False, bias=None)


def _rows(buffer: Tensor, rows: int, width: int) -> Tensor:
    """Returns a contiguous [rows, width] matrix at the start of a buffer that sublayers of several widths share."""
    return buffer.view(-1)[: rows * width].view(rows, width)


class Sublayers:
    """Each sublayer maps x [tokens, hidden] to an update of the residual, already summed over the TP ranks.

    All sublayers return the same buffer, so an update is valid only until the next one is computed.
    """

    def __init__(self, layout: Layout, kernels: Kernels, group: TPGroup, max_tokens: int) -> None:
        self._spec = spec = layout.spec
        self._kernels = kernels
        self._group = group
        self._is_first_tp_rank = layout.tp_rank == 0
        self._gating = Gating(spec.experts_per_token, layout.experts, spec.renormalises_experts)
        sizes = Counter({axis: len(span) for axis, span in layout.axes.items()})  # 0 for an axis that the model lacks
        hidden, values = sizes["hidden"], sizes["delta_values"]
        ffn = max(sizes["ffn"], sizes["shared_ffn"], spec.experts_per_token * sizes["expert_ffn"])
        self._update = kernels.buffer(max_tokens, hidden)
        self._qkv = kernels.buffer(max_tokens, max(sizes["q"] + 2 * sizes["kv"], 2 * sizes["delta_keys"] + values))
        self._gates = kernels.buffer(
            max_tokens, max(sizes["q"] * spec.attention_gate, values + 2 * sizes["delta_heads"], 1)
        )
        self._mixed = kernels.buffer(max_tokens, max(sizes["q"], values))
        self._gate_up = kernels.buffer(max_tokens, len(spec.mlp_inputs) * ffn)
        self._activated = kernels.buffer(max_tokens, ffn)
        self._by_expert = kernels.buffer(max_tokens * spec.experts_per_token, hidden)
        self._scores = kernels.buffer(max_tokens, spec.num_experts, torch.float32)

    def mixer(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        """Self-attention, or the delta net in its place."""
        weights, update = layer.weights.mixer, self._update[: len(x)]
        mixed = _rows(self._mixed, len(x), weights.o.weight.shape[1])
        qkv = self._project(self._qkv, x, weights.qkv, inputs.routing)
        if isinstance(weights, AttentionWeights):
            self._attention(mixed, qkv, layer, inputs)
            if weights.gate:
                self._kernels.gate(mixed, self._project(self._gates, x, weights.gate, inputs.routing), "sigmoid")
        else:
            self._delta_net(mixed, qkv, self._project(self._gates, x, weights.gates, inputs.routing), layer, inputs)
        self._kernels.linear(update, mixed, weights.o, inputs.routing)
        return self._finish(update, layer.weights, "attention_output_norm", inputs.routing)

    def _attention(self, out: Tensor, qkv: Tensor, layer: Layer, inputs: Inputs) -> None:
        kernels, norms, attention = self._kernels, layer.weights.norms, layer.attention
        if self._spec.head_norms:
            first_key_column = attention.heads * attention.head_size
            kernels.norm_in_place(qkv, 0, attention.heads, norms["q_norm"], inputs.routing)
            kernels.norm_in_place(qkv, first_key_column, attention.kv_heads, norms["k_norm"], inputs.routing)
        kernels.store_kv(qkv, layer.cache, inputs.batches[layer.table], attention)
        kernels.attend(out, qkv, layer.cache, inputs.batches[layer.table], attention)

    def _delta_net(self, out: Tensor, qkv: Tensor, gates: Tensor, layer: Layer, inputs: Inputs) -> None:
        kernels, weights = self._kernels, layer.weights.mixer
        assert isinstance(weights, DeltaNetWeights)
        assert inputs.recurrence is not None
        kernels.delta_net(out, qkv, gates, layer.cache, inputs.recurrence, weights.net)
        kernels.norm_in_place(out, 0, weights.net.value_heads, layer.weights.norms["delta_norm"], inputs.routing)
        kernels.gate(out, gates, "silu")

    def cross_attention(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        """Attends to the source's keys and values, which the step that encoded the source left in the cache."""
        kernels, weights, routing = self._kernels, layer.weights, inputs.routing
        assert weights.cross is not None
        assert inputs.to_source is not None
        queries = self._project(self._qkv, x, weights.cross.q, routing)
        attended, update = _rows(self._mixed, *queries.shape), self._update[: len(x)]
        kernels.attend(attended, queries, layer.cache, inputs.to_source, layer.cross_attention)
        kernels.linear(update, attended, weights.cross.o, routing)
        return self._finish(update, weights, "cross_output_norm", routing)

    def mlp(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        update = self._update[: len(x)]
        if isinstance(weights := layer.weights.mlp, ExpertWeights):
            self._experts(update, x, weights, inputs.routing)
        else:
            self._dense(update, x, weights, inputs.routing)
        return self._finish(update, layer.weights, "mlp_output_norm", inputs.routing)

    def _dense(self, out: Tensor, x: Tensor, weights: MlpWeights, routing: Routing | None) -> None:
        activated = _rows(self._activated, len(x), weights.down.weight.shape[1])
        gate_up = self._project(self._gate_up, x, weights.gate_up, routing)
        self._kernels.activate(activated, gate_up, self._spec.activation)
        self._kernels.linear(out, activated, weights.down, routing)

    def _experts(self, out: Tensor, x: Tensor, weights: ExpertWeights, routing: Routing | None) -> None:
        kernels, routed = self._kernels, weights.routed
        rows = len(x) * self._gating.choices
        by_expert = self._by_expert[:rows]
        gate_up = _rows(self._gate_up, rows, routed.gate_up.bounds[-1])
        activated = _rows(self._activated, rows, routed.down.weight.shape[1])
        scores = self._project(self._scores, x, weights.router, routing)
        if routing and routed.down.cut:
            # The ranks sum A x by sorted row, so all must sort alike, even on processors that round differently.
            if not self._is_first_tp_rank:
                kernels.add(scores, scores, None, 0)
            self._group.all_reduce(scores)
        dispatch = kernels.dispatch(by_expert, x, scores, self._gating, routing)
        kernels.expert_linear(gate_up, by_expert, routed.gate_up, dispatch)
        kernels.activate(activated, gate_up, self._spec.activation)
        kernels.expert_linear(by_expert, activated, routed.down, dispatch)
        kernels.combine(out, by_expert, dispatch)
        if weights.shared:
            router, mlp = weights.shared
            shared = by_expert[: len(x)]
            self._dense(shared, x, mlp, routing)
            kernels.gate(shared, self._project(self._gates, x, router, routing), "sigmoid")
            kernels.add(out, out, shared)

    def _project(self, buffer: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> Tensor:
        """Returns linear(x), which lies in `buffer`."""
        out = _rows(buffer, len(x), linear.bounds[-1])
        self._kernels.linear(out, x, linear, routing)
        return out

    def _finish(self, update: Tensor, weights: LayerWeights, norm: str, routing: Routing | None) -> Tensor:
        """Sums the TP ranks' partial outputs, and normalises or scales the sum in a family that does so."""
        self._group.all_reduce(update)
        if self._spec.output_norms:
            self._kernels.norm_in_place(update, 0, 1, weights.norms[norm], routing)
        if self._spec.branch_scale != 1:
            self._kernels.add(update, update, None, self._spec.branch_scale)
        return update
