"""The forward pass of one rank's layers: one block, for every family."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Batch, Kernels, Norm, Routing
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER, STACK_DEPTH
from manylora.worker.comm.groups import Group
from manylora.worker.model.positions import attention_by_layer
from manylora.worker.model.weights import Block, Weights


class Layers:
    """A rank's layers of the encoder, or of the decoder, which is all that most models have.

    Activations live in buffers that are allocated once, so that a recorded step stays valid.
    """

    def __init__(
        self, weights: Weights, layers: range, layout: Layout, kernels: Kernels, group: Group, max_tokens: int
    ) -> None:
        self._layers, self._layout, self._spec, self._kernels, self._group = layers, layout, layout.spec, kernels, group
        self._blocks = [block for block in weights.blocks if block.layer in layers]
        side = ENCODER if layers.start < self._spec.encoder_layers else ""
        self._by_bucket = weights.position_biases.get(f"{side}position_bias")
        hidden, q, kv, ffn = (len(layout.axes[axis]) for axis in ("hidden", "q", "kv", "ffn"))
        self._choices, rows = self._spec.experts_per_token or 1, max_tokens * bool(layers)
        self.residual = kernels.buffer(max_tokens, hidden, torch.float32)
        self._sum, self._scores = (
            kernels.buffer(rows, width, torch.float32)
            for width in (hidden * bool(self._spec.encoder_layers), self._spec.num_experts)
        )
        self._normed, self._mlp_normed, self._update, self._qkv, self._attended = (
            kernels.buffer(rows, width) for width in (hidden, hidden, hidden, q + 2 * kv, q)
        )
        self._queries = self._qkv.view(-1)[: rows * q].view(rows, q)
        self._gate_up, self._activated, self._sorted = (
            kernels.buffer(rows * self._choices, width) for width in (len(self._spec.mlp_inputs) * ffn, ffn, hidden)
        )
        self._pending: Tensor | None = None  # the last sublayer's output, which the next norm adds to the residual

    def attach(self, caches: Sequence[Tensor], max_model_len: int) -> None:
        """A cache for each layer."""
        self._caches, device = caches, self._kernels.device
        self._attentions = attention_by_layer(self._layout, self._layers, self._by_bucket, max_model_len, device)
        self._cross = replace(self._attentions[0], causal=False, bias=None) if self._attentions else None

    def forward(self, batch: Batch, routing: Routing | None, to_source: Batch | None = None) -> None:
        """Takes `residual` through these layers. It calls nothing that cannot be recorded."""
        kernels, spec, count = self._kernels, self._spec, len(batch.positions)
        residual, normed, update = self.residual[:count], self._normed[:count], self._update[:count]
        mlp_normed = self._mlp_normed[:count] if spec.parallel and not spec.shared_norm else normed
        for block, attention, cache in zip(self._blocks, self._attentions, self._caches, strict=True):
            self._enter(normed, residual, block, "attention", routing)
            if mlp_normed is not normed:
                kernels.norm(mlp_normed, residual, None, block.norms["mlp_norm"], routing)
            self._attention(update, normed, block, attention, cache, batch, routing)
            self._leave(update, residual, block, "attention", routing)
            if block.cross and to_source:
                self._enter(normed, residual, block, "cross", routing)
                self._cross_attention(update, normed, block, cache, to_source, routing)
                self._leave(update, residual, block, "cross", routing)
            if spec.parallel:
                self._settle(residual)
            else:
                self._enter(normed, residual, block, "mlp", routing)
            (self._experts if block.router else self._mlp)(update, mlp_normed, block, routing)
            self._leave(update, residual, block, "mlp", routing)
            if routing and "language" in routing.bottlenecks:
                self._norm(normed, residual, block.norms["language_norm"], routing)
                self._bottleneck(residual, normed, block, "language", routing)
        self._settle(residual)

    def store_source(self, kv: Tensor, encoded: Tensor, batch: Batch, routing: Routing | None) -> None:
        """Projects the encoder's result to the keys and values that cross-attention will read. `kv` is scratch."""
        for block, cache in zip(self._blocks, self._caches, strict=True):
            assert block.cross is not None
            assert self._cross is not None
            self._kernels.linear(kv, encoded, block.cross.kv, routing)
            self._kernels.store_kv(kv, cache, batch, replace(self._cross, heads=0))

    def _norm(self, out: Tensor, residual: Tensor, norm: Norm, routing: Routing | None) -> None:
        self._kernels.norm(out, residual, self._pending, norm, routing)
        self._pending = None

    def _settle(self, residual: Tensor) -> None:
        if self._pending is not None:
            self._kernels.add(residual, residual, self._pending)
            self._pending = None

    def _enter(self, x: Tensor, residual: Tensor, block: Block, site: str, routing: Routing | None) -> None:
        """Makes a sublayer's input."""
        if self._spec.post_norms:
            self._kernels.add(x, residual)
        else:
            self._norm(x, residual, block.norms[f"{site}_norm"], routing)
        if (scale := self._spec.layers[block.layer].residual_scale) != 1:
            self._kernels.add(residual, residual, None, scale)

    def _leave(self, update: Tensor, residual: Tensor, block: Block, site: str, routing: Routing | None) -> None:
        """Takes this rank's term of a sublayer's output."""
        self._group.all_reduce(update)
        if self._spec.output_norms:
            self._kernels.norm_in_place(update, 0, 1, block.norms[f"{site}_output_norm"], routing)
        if routing and routing.bottlenecks:
            self._adapt_output(update, residual, block, site, routing)
        self._pending = update
        if self._spec.post_norms:
            self._norm(residual, residual, block.norms[f"{site}_norm"], routing)

    def _adapt_output(self, update: Tensor, residual: Tensor, block: Block, site: str, routing: Routing) -> None:
        """Every rank holds a bottleneck whole, and runs it on the summed output, so it adds no collective."""
        kernels, x, total = self._kernels, self._normed[: len(update)], self._sum[: len(update)]
        for depth in range(STACK_DEPTH):
            if (name := f"{site}_output.{depth}") in routing.bottlenecks:
                self._bottleneck(update, update, block, name, routing)
            if (name := f"{site}_sum.{depth}") in routing.bottlenecks:
                kernels.add(total if self._spec.post_norms else x, residual, update)
                if self._spec.post_norms:
                    kernels.norm(x, total, None, block.norms[f"{site}_norm"], routing)
                self._bottleneck(update, x, block, name, routing)

    def _bottleneck(self, out: Tensor, x: Tensor, block: Block, name: str, routing: Routing) -> None:
        self._kernels.bottleneck(out, x, (self._layout.table_rows[name], block.qkv.cell[1]), routing)

    def _cross_attention(
        self, out: Tensor, x: Tensor, block: Block, cache: Tensor, batch: Batch, routing: Routing | None
    ) -> None:
        assert block.cross is not None
        assert self._cross is not None
        kernels, queries, attended = self._kernels, self._queries[: len(x)], self._attended[: len(x)]
        kernels.linear(queries, x, block.cross.q, routing)
        kernels.attend(attended, queries, cache, batch, self._cross)
        kernels.linear(out, attended, block.cross.o, routing)

    def _attention(
        self,
        out: Tensor,
        x: Tensor,
        block: Block,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        routing: Routing | None,
    ) -> None:
        kernels, qkv, attended = self._kernels, self._qkv[: len(x)], self._attended[: len(x)]
        kernels.linear(qkv, x, block.qkv, routing)
        if self._spec.head_norms:
            kernels.norm_in_place(qkv, 0, attention.heads, block.norms["q_norm"], routing)
            kernels.norm_in_place(qkv, block.qkv.bounds[1], attention.kv_heads, block.norms["k_norm"], routing)
        kernels.store_kv(qkv, cache, batch, attention)
        kernels.attend(attended, qkv, cache, batch, attention)
        kernels.linear(out, attended, block.o, routing)

    def _mlp(self, out: Tensor, x: Tensor, block: Block, routing: Routing | None) -> None:
        kernels, gate_up, activated = self._kernels, self._gate_up[: len(x)], self._activated[: len(x)]
        kernels.linear(gate_up, x, block.gate_up, routing)
        kernels.activate(activated, gate_up, self._spec.activation)
        kernels.linear(out, activated, block.down, routing)

    def _experts(self, out: Tensor, x: Tensor, block: Block, routing: Routing | None) -> None:
        assert block.router is not None
        kernels, scores, rows = self._kernels, self._scores[: len(x)], len(x) * self._choices
        by_expert, gate_up, activated = self._sorted[:rows], self._gate_up[:rows], self._activated[:rows]
        kernels.linear(scores, x, block.router, routing)
        dispatch = kernels.dispatch(by_expert, x, scores, routing)
        kernels.expert_linear(gate_up, by_expert, block.gate_up, dispatch)
        kernels.activate(activated, gate_up, self._spec.activation)
        kernels.expert_linear(by_expert, activated, block.down, dispatch)
        kernels.combine(out, by_expert, dispatch)
