"""Attention and the MLP, as calls of the kernels. Every linear also applies each token's adapter."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Kernels, Routing
from manylora.model.layout import Layout
from manylora.worker.comm.groups import TPGroup
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.weights import LayerWeights


@dataclass(frozen=True)
class Layer:
    """All that one layer needs to run on this rank."""

    weights: LayerWeights
    attention: Attention
    cache: Tensor  # of keys and values

    @cached_property
    def cross_attention(self) -> Attention:
        return replace(self.attention, causal=False, bias=None)


class Sublayers:
    """Each sublayer maps x [tokens, hidden] to an update of the residual, already summed over the TP ranks.

    All sublayers return the same buffer, so an update is valid only until the next one is computed.
    """

    def __init__(self, layout: Layout, kernels: Kernels, group: TPGroup, max_tokens: int) -> None:
        self._spec = spec = layout.spec
        self._kernels = kernels
        self._group = group
        hidden, q, kv, ffn = (len(layout.axes[axis]) for axis in ("hidden", "q", "kv", "ffn"))
        self._update = kernels.buffer(max_tokens, hidden)
        self._qkv = kernels.buffer(max_tokens, q + 2 * kv)
        self._queries = self._qkv.view(-1)[: max_tokens * q].view(max_tokens, q)
        self._attended = kernels.buffer(max_tokens, q)
        mlp_rows = max_tokens * max(spec.experts_per_token, 1)
        self._gate_up = kernels.buffer(mlp_rows, len(spec.mlp_inputs) * ffn)
        self._activated = kernels.buffer(mlp_rows, ffn)
        self._by_expert = kernels.buffer(mlp_rows, hidden)
        self._scores = kernels.buffer(max_tokens, spec.num_experts, torch.float32)

    def attention(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        kernels, weights, routing = self._kernels, layer.weights, inputs.routing
        qkv, attended, update = self._qkv[: len(x)], self._attended[: len(x)], self._update[: len(x)]
        kernels.linear(qkv, x, weights.qkv, routing)
        if self._spec.head_norms:
            first_key_column = weights.qkv.bounds[1]
            kernels.norm_in_place(qkv, 0, layer.attention.heads, weights.norms["q_norm"], routing)
            kernels.norm_in_place(qkv, first_key_column, layer.attention.kv_heads, weights.norms["k_norm"], routing)
        kernels.store_kv(qkv, layer.cache, inputs.batch, layer.attention)
        kernels.attend(attended, qkv, layer.cache, inputs.batch, layer.attention)
        kernels.linear(update, attended, weights.o, routing)
        return self._finish(update, weights, "attention_output_norm", routing)

    def cross_attention(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        """Attends to the source's keys and values, which the step that encoded the source left in the cache."""
        kernels, weights, routing = self._kernels, layer.weights, inputs.routing
        assert weights.cross is not None
        assert inputs.to_source is not None
        queries, attended, update = self._queries[: len(x)], self._attended[: len(x)], self._update[: len(x)]
        kernels.linear(queries, x, weights.cross.q, routing)
        kernels.attend(attended, queries, layer.cache, inputs.to_source, layer.cross_attention)
        kernels.linear(update, attended, weights.cross.o, routing)
        return self._finish(update, weights, "cross_output_norm", routing)

    def mlp(self, x: Tensor, layer: Layer, inputs: Inputs) -> Tensor:
        update = self._update[: len(x)]
        if layer.weights.router:
            self._experts(update, x, layer.weights, inputs.routing)
        else:
            self._dense(update, x, layer.weights, inputs.routing)
        return self._finish(update, layer.weights, "mlp_output_norm", inputs.routing)

    def _dense(self, out: Tensor, x: Tensor, weights: LayerWeights, routing: Routing | None) -> None:
        gate_up, activated = self._gate_up[: len(x)], self._activated[: len(x)]
        self._kernels.linear(gate_up, x, weights.gate_up, routing)
        self._kernels.activate(activated, gate_up, self._spec.activation)
        self._kernels.linear(out, activated, weights.down, routing)

    def _experts(self, out: Tensor, x: Tensor, weights: LayerWeights, routing: Routing | None) -> None:
        assert weights.router is not None
        kernels = self._kernels
        scores = self._scores[: len(x)]
        rows = len(x) * self._spec.experts_per_token
        by_expert, gate_up, activated = self._by_expert[:rows], self._gate_up[:rows], self._activated[:rows]
        kernels.linear(scores, x, weights.router, routing)
        dispatch = kernels.dispatch(by_expert, x, scores, routing)
        kernels.expert_linear(gate_up, by_expert, weights.gate_up, dispatch)
        kernels.activate(activated, gate_up, self._spec.activation)
        kernels.expert_linear(by_expert, activated, weights.down, dispatch)
        kernels.combine(out, by_expert, dispatch)

    def _finish(self, update: Tensor, weights: LayerWeights, norm: str, routing: Routing | None) -> Tensor:
        """Sums the TP ranks' partial outputs, and normalises the sum in a family that has output norms."""
        self._group.all_reduce(update)
        if self._spec.output_norms:
            self._kernels.norm_in_place(update, 0, 1, weights.norms[norm], routing)
        return update
