"""The slow, obvious twin of every kernel, in plain torch and float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from manylora.kernels.interface import ROW_ALIGNMENT, Attention, Batch, Kernels, Linear, Norm, Routing, Weight
from manylora.plan import BLOCK_TOKENS

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x) ** 2,
}


class DenseWeight(Weight):
    def __init__(self, values: Tensor) -> None:
        self.values, self.shape = values, (values.shape[0], values.shape[1])

    def write(self, first_row: int, rows: Tensor) -> None:
        self.values[first_row : first_row + len(rows)] = rows


def dense(weight: Weight) -> Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.values


def _matrix_at(memory: Tensor, address: int, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    start, stride = address - memory.data_ptr(), -(-columns // ROW_ALIGNMENT) * ROW_ALIGNMENT
    assert 0 <= start < len(memory)
    return memory[start:].view(dtype)[: rows * stride].view(rows, stride)[:, :columns].float()


def _scramble(h: Tensor) -> Tensor:
    h = (h ^ h >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    h = (h ^ h >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return h ^ h >> 16


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, torch.float32)

    def new_weight(self, rows: int, columns: int) -> Weight:
        return DenseWeight(torch.empty(rows, columns, dtype=self.dtype, device=self.device))

    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (BLOCK_TOKENS, 2 * kv_heads, head_size)

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        rows = tokens - first_token
        here = (rows >= 0) & (rows < weight.shape[0])
        out.copy_(dense(weight)[rows * here].masked_fill(~here[:, None], 0))

    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm) -> None:
        if update is not None:
            residual += update
        x = residual - residual.mean(-1, keepdim=True) if norm.centred else residual
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.gain
        out.copy_(x if norm.bias is None else x + norm.bias)

    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        y = x @ dense(linear.weight).float().T
        if routing is not None:
            self._add_adapters(y, x, linear, routing)
        out.copy_(y if linear.bias is None else y + linear.bias)

    def _add_adapters(self, y: Tensor, x: Tensor, linear: Linear, routing: Routing) -> None:
        tables = routing.tables
        for start, length, slot in routing.chunks.tolist():
            tokens = routing.order[start : start + length].long()
            for part in range(len(linear.bounds) - 1):
                cell = (linear.first_module + part, linear.layer, slot)
                if not length or not (rank := int(tables.ranks[cell])):
                    continue
                first, end = linear.bounds[part : part + 2]
                a_address, b_address, gain_address = tables.pointers[cell].tolist()
                a = _matrix_at(tables.memory[slot], a_address, self.dtype, rank, x.shape[1])
                b = _matrix_at(tables.memory[slot], b_address, self.dtype, rank, end - first)
                y[tokens, first:end] += tables.scales[cell] * (x[tokens] @ a.T @ b)
                if gain_address:
                    y[tokens, first:end] *= _matrix_at(tables.memory[slot], gain_address, torch.float32, 1, end - first)

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        heads = qkv.view(len(qkv), -1, attention.head_size)
        if attention.rotary is not None:
            cosines, sines = attention.rotary[batch.positions, None].chunk(2, -1)
            turning = heads[:, : attention.heads + attention.kv_heads, : attention.rotary.shape[1]]
            x, y = turning.chunk(2, -1)
            turning.copy_(torch.cat([x * cosines - y * sines, y * cosines + x * sines], -1))
        real = batch.rows >= 0
        positions = batch.positions[real]
        blocks = batch.block_tables[batch.rows[real], positions // BLOCK_TOKENS]
        cache[blocks, positions % BLOCK_TOKENS] = heads[real, attention.heads :].to(cache.dtype)

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        for first, count, context, row in batch.tiles.tolist():
            if not count:
                continue
            tile = slice(first, first + count)
            stored = cache[batch.block_tables[row, : -(-context // BLOCK_TOKENS)]].flatten(0, 1)[:context].float()
            keys, values = stored.repeat_interleave(attention.heads // attention.kv_heads, 1).chunk(2, 1)
            queries = qkv[tile].view(count, -1, attention.head_size)[:, : attention.heads]
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.scale
            distance = torch.arange(context, device=self.device) - batch.positions[tile, None]
            if attention.soft_cap:
                scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
            if attention.bias is not None:
                reach = attention.bias.shape[1] // 2
                scores += attention.bias[:, distance.clamp(-reach, reach) + reach]
            if attention.causal:
                scores.masked_fill_(distance > 0, -torch.inf)
            if attention.window:
                scores.masked_fill_(distance <= -attention.window, -torch.inf)
            out[tile] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        width = out.shape[1]
        y = _ACTIVATIONS[kind](x[:, :width])
        out.copy_(y if x.shape[1] == width else y * x[:, width:])

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def cutoff(self, logits: Tensor, filters: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p = filters.T[:, :, None]
        ordered = logits.sort(descending=True).values
        kth = ordered.gather(1, (top_k.long().clamp(max=logits.shape[1]) - 1) % logits.shape[1])
        probabilities = (ordered.masked_fill(ordered < kth, -torch.inf) / temperature).softmax(-1)
        passes = (ordered >= kth) & ((probabilities.cumsum(-1) - probabilities < top_p) | (top_p >= 1))
        passes &= probabilities >= min_p * probabilities[:, :1]
        return ordered.masked_fill(~passes, torch.inf).amin(-1)

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        tokens = first_token + torch.arange(logits.shape[1], device=self.device)
        first_key, second_key = (keys.long() & 0xFFFFFFFF).T[:, :, None]
        uniform = ((_scramble(_scramble(tokens ^ first_key) + second_key & 0xFFFFFFFF) >> 9) + 0.5) / 2**23
        scores = logits - temperatures[:, None] * torch.log(-torch.log(uniform))
        best, column = scores.masked_fill(~(logits >= cutoffs[:, None]), -torch.inf).max(-1)
        return torch.stack([best, tokens[column].float()], 1)
