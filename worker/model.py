"""The forward pass of one rank's layers."""

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Batch, Kernels, Routing
from manylora.layout import Layout
from manylora.spec import Rotary
from manylora.worker.groups import Group
from manylora.worker.weights import Weights


def rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """Angles are float32 products, as in training. Their float64 cosines round alike on every rank."""
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
    table = torch.empty(positions, 2 * len(frequencies), dtype=torch.float32)
    for band in torch.arange(positions).split(8192):
        angles = (band[:, None] * frequencies).double()
        table[band] = (torch.cat([angles.cos(), angles.sin()], 1) * rotary.amplitude).float()
    return table


class Model:
    """Activations live in buffers that are allocated once, so that a recorded step stays valid."""

    def __init__(
        self, weights: Weights, layout: Layout, kernels: Kernels, group: Group, max_tokens: int, max_outputs: int
    ) -> None:
        self._weights, self._layout, self._kernels, self._group = weights, layout, kernels, group
        hidden, q, kv, ffn, vocab = (len(layout.axes[axis]) for axis in ("hidden", "q", "kv", "ffn", "vocab"))

        def buffer(rows: int, width: int, dtype: torch.dtype) -> Tensor:
            return kernels.allocate(rows * width * dtype.itemsize).view(dtype).view(rows, width)

        self.residual = buffer(max_tokens, hidden, torch.float32)
        widths = (hidden, hidden, q + 2 * kv, q, 2 * ffn, ffn)
        self._activations = [buffer(max_tokens, width, kernels.activation_dtype) for width in widths]
        self._logits = buffer(max_outputs if layout.is_last_stage else 1, vocab, torch.float32)
        self.block_shape = kernels.block_shape(len(layout.kv_heads), layout.spec.head_size)
        self.block_bytes = len(layout.layers) * torch.Size(self.block_shape).numel() * kernels.dtype.itemsize

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        layout, kernels, spec = self._layout, self._kernels, self._layout.spec
        memory = kernels.allocate(num_blocks * self.block_bytes)
        self.caches = memory.view(kernels.dtype).view(len(layout.layers), num_blocks, *self.block_shape)
        rotary = rotary_table(spec.rotary, max_model_len).to(kernels.device)
        self._attention = Attention(
            len(layout.heads), len(layout.kv_heads), spec.head_size, spec.head_size**-0.5, rotary
        )

    def forward(self, tokens: Tensor, batch: Batch, routing: Routing | None) -> None:
        """Takes `residual` through this rank's layers. It calls nothing that cannot be recorded."""
        kernels, group, attention = self._kernels, self._group, self._attention
        residual = self.residual[: len(tokens)]
        normed, update, qkv, attended, gate_up, activated = (buffer[: len(tokens)] for buffer in self._activations)
        if self._weights.embedding is not None:
            kernels.embed(residual, self._weights.embedding, tokens, self._layout.axes["vocab"].start)
            group.all_reduce(residual)
        pending = None  # the last sublayer's output, which the next norm adds to the residual
        for block, cache in zip(self._weights.blocks, self.caches, strict=True):
            kernels.norm(normed, residual, pending, block.attention_norm)
            kernels.linear(qkv, normed, block.qkv, routing)
            kernels.store_kv(qkv, cache, batch, attention)
            kernels.attend(attended, qkv, cache, batch, attention)
            kernels.linear(update, attended, block.o, routing)
            group.all_reduce(update)
            kernels.norm(normed, residual, update, block.mlp_norm)
            kernels.linear(gate_up, normed, block.gate_up, routing)
            kernels.activate(activated, gate_up, self._layout.spec.activation)
            kernels.linear(update, activated, block.down, routing)
            group.all_reduce(update)
            pending = update
        kernels.add(residual, update)

    def logits(self, tokens: Tensor) -> Tensor:
        """This rank's share of the vocabulary, for some tokens of the last forward pass."""
        assert self._weights.final_norm is not None
        assert self._weights.head is not None
        normed, logits = self._activations[0][: len(tokens)], self._logits[: len(tokens)]
        self._kernels.norm(normed, self.residual.index_select(0, tokens), None, self._weights.final_norm)
        self._kernels.linear(logits, normed, self._weights.head, None)
        return logits
