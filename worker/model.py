"""The forward pass of one rank's layers: one block, for every family."""

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Batch, Kernels, Routing
from manylora.layout import Layout
from manylora.worker.groups import Group
from manylora.worker.positions import attention_by_layer
from manylora.worker.weights import Block


class Layers:
    """Activations live in buffers that are allocated once, so that a recorded step stays valid."""

    def __init__(self, blocks: list[Block], layout: Layout, kernels: Kernels, group: Group, max_tokens: int) -> None:
        self._blocks, self._layout, self._spec, self._kernels, self._group = blocks, layout, layout.spec, kernels, group
        hidden, q, kv, ffn = (len(layout.axes[axis]) for axis in ("hidden", "q", "kv", "ffn"))
        self._choices = self._spec.experts_per_token or 1
        self.residual, self._scores = (
            kernels.buffer(max_tokens, width, torch.float32) for width in (hidden, self._spec.num_experts)
        )
        self._normed, self._mlp_normed, self._update, self._qkv, self._attended = (
            kernels.buffer(max_tokens, width) for width in (hidden, hidden, hidden, q + 2 * kv, q)
        )
        self._gate_up, self._activated, self._sorted = (
            kernels.buffer(max_tokens * self._choices, width)
            for width in (len(self._spec.mlp_inputs) * ffn, ffn, hidden)
        )
        self._block_shape = kernels.block_shape(len(layout.kv_heads), self._spec.head_size)
        self.block_bytes = len(blocks) * torch.Size(self._block_shape).numel() * kernels.dtype.itemsize

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        memory = self._kernels.allocate(num_blocks * self.block_bytes)
        self.caches = memory.view(self._kernels.dtype).view(len(self._blocks), num_blocks, *self._block_shape)
        self._attentions = attention_by_layer(self._layout, max_model_len, self._kernels.device)

    def forward(self, batch: Batch, routing: Routing | None) -> None:
        """Takes `residual` through this rank's layers. It calls nothing that cannot be recorded."""
        kernels, spec, count = self._kernels, self._spec, len(batch.positions)
        residual, normed, update = self.residual[:count], self._normed[:count], self._update[:count]
        mlp_normed = self._mlp_normed[:count] if spec.parallel and not spec.shared_norm else normed
        pending = None  # the last sublayer's output, which the next norm adds to the residual
        for block, attention, cache in zip(self._blocks, self._attentions, self.caches, strict=True):
            kernels.norm(normed, residual, pending, block.norms["attention_norm"], routing)
            if mlp_normed is not normed:
                kernels.norm(mlp_normed, residual, None, block.norms["mlp_norm"], routing)
            self._attention(update, normed, block, attention, cache, batch, routing)
            self._sum_over_ranks(update, block, "attention_output_norm", routing)
            if spec.parallel:
                kernels.add(residual, update)
            else:
                kernels.norm(mlp_normed, residual, update, block.norms["mlp_norm"], routing)
            (self._experts if block.router else self._mlp)(update, mlp_normed, block, routing)
            self._sum_over_ranks(update, block, "mlp_output_norm", routing)
            pending = update
        kernels.add(residual, update)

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

    def _sum_over_ranks(self, update: Tensor, block: Block, norm: str, routing: Routing | None) -> None:
        self._group.all_reduce(update)
        if self._spec.output_norms:
            self._kernels.norm_in_place(update, 0, 1, block.norms[norm], routing)
