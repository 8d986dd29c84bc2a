"""The slow, obvious twin of every kernel, in plain torch and float32."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from manylora.kernels.dense import DenseKernels, dense
from manylora.kernels.interface import (
    ROW_ALIGNMENT,
    Attention,
    Batch,
    Cell,
    DeltaNet,
    Dispatch,
    Gating,
    Linear,
    LoraCut,
    Norm,
    QuantisedWeight,
    Recurrence,
    Routing,
    Weight,
)
from manylora.kernels.runs import runs_of
from manylora.kernels.stream import Stream
from manylora.model.kv_spec import FP8_LARGEST
from manylora.model.spec import ACTIVATIONS
from manylora.model.weight_format import WeightFormat
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.storage.quantised import Block

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
}


def _at(
    memory: Tensor,
    address: int,
    dtype: torch.dtype,
    rows: int,
    columns: int,
    unit: int = ROW_ALIGNMENT,
    expert: int = 0,
) -> Tensor:
    stride = columns + -columns % unit
    start = address - memory.data_ptr() + expert * rows * stride * dtype.itemsize
    assert 0 <= start < len(memory)
    return memory[start : start + rows * stride * dtype.itemsize].view(dtype).view(rows, stride)[:, :columns].float()


def _vector_at(memory: Tensor, address: int, size: int, default: Tensor | float, expert: int = 0) -> Tensor | float:
    return _at(memory, address, torch.float32, 1, size, expert=expert)[0] if address else default


def _scramble(h: Tensor) -> Tensor:
    h = (h ^ h >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    h = (h ^ h >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return h ^ h >> 16


class _Codes(QuantisedWeight):
    """A quantised matrix with a byte for each code. It is dequantised whole at every use."""

    def __init__(self, format: WeightFormat, rows: int, groups: Tensor, rounds_inputs: bool) -> None:
        self.shape, self.rounds_inputs = (rows, len(groups)), rounds_inputs and format.is_integer
        codes = groups.new_empty(self.shape, dtype=torch.uint8)
        scales = groups.new_empty(rows, int(groups.max()) + 1, dtype=getattr(torch, format.scale_type))
        zeros = torch.empty_like(scales, dtype=torch.uint8) if format.has_zeros else None
        self.block = Block(format, codes, scales, zeros, groups)
        self.tensors = [each for each in (codes, scales, zeros) if each is not None]

    def write(self, first_row: int, rows: Block) -> None:
        for own, given in zip(self.tensors, (rows.codes, rows.scales, rows.zeros), strict=False):
            assert given is not None
            own[first_row : first_row + len(given)] = given


def _values(weight: Weight) -> Tensor:
    return weight.block.dequantised() if isinstance(weight, _Codes) else dense(weight)


def _product(x: Tensor, weight: Weight) -> Tensor:
    inputs = _rounded(x, weight.block.groups) if isinstance(weight, _Codes) and weight.rounds_inputs else x
    return inputs @ _values(weight).float().T


def _rounded(x: Tensor, groups: Tensor) -> Tensor:
    """Rounds each run of x to whole steps. Neither an input nor the sum of a pair of neighbours is over 127 steps."""
    columns = torch.from_numpy(runs_of(groups.cpu().numpy())[0]).to(x.device)
    runs = functional.pad(x, (0, 1))[:, columns]
    reach = torch.cat([runs, runs[:, :, ::2] + runs[:, :, 1::2]], 2).abs().amax(2, keepdim=True)
    step = (reach / 127).clamp(min=2**-100)
    out = torch.empty_like(x)
    out[:, columns[columns >= 0]] = ((runs * (1 / step)).round() * step)[:, columns >= 0]
    return out


class ReferenceKernels(DenseKernels):
    name = "reference"

    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        super().__init__(stream, dtype, torch.float32)

    def new_quantised(self, format: WeightFormat, rows: int, groups: Tensor, *, rounds_inputs: bool) -> QuantisedWeight:
        return _Codes(format, rows, groups.to(self.device), rounds_inputs)

    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (BLOCK_TOKENS, 2 * kv_heads, head_size)

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        rows = tokens - first_token
        here = (rows >= 0) & (rows < weight.shape[0])
        out.copy_(_values(weight)[rows * here].masked_fill(~here[:, None], 0))

    def adapt_embedding(self, out: Tensor, tokens: Tensor, owned: range, cell: Cell, routing: Routing) -> None:
        tables, width = routing.tables, out.shape[1]
        for index, (token, slot) in enumerate(zip(tokens.tolist(), routing.slots.tolist(), strict=True)):
            if slot < 0 or token not in owned or not (rank := int(tables.ranks[cell][slot])):
                continue
            memory, (a, b, gain) = tables.memory[slot], tables.pointers[cell][slot].tolist()
            shrunk = _at(memory, a + owned.index(token) * rank * self.dtype.itemsize, self.dtype, 1, rank, unit=1)[0]
            shrunk = shrunk * _vector_at(memory, int(tables.extras[cell][slot, 1]), rank, 1)
            out[index] += tables.scales[cell][slot] * (shrunk @ _at(memory, b, self.dtype, rank, width))
            out[index] *= _vector_at(memory, gain, width, 1)

    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, routing: Routing | None) -> None:
        if update is not None:
            residual += update
        out.copy_(residual)
        self.norm_in_place(out, 0, 1, norm, routing)

    def norm_in_place(self, x: Tensor, column: int, count: int, norm: Norm, routing: Routing | None) -> None:
        width = len(norm.gain)
        vectors = x[:, column : column + count * width].unflatten(1, (count, width))
        plain = vectors - vectors.mean(-1, keepdim=True) if norm.centred else vectors
        plain = plain * torch.rsqrt(plain.square().mean(-1, keepdim=True) + norm.epsilon)
        own_bias = 0 if norm.bias is None else norm.bias
        vectors.copy_(plain * norm.gain + own_bias)
        if routing is None:
            return
        for slot in set(routing.slots.tolist()) - {-1}:
            memory, (bias, gain) = routing.tables.memory.get(slot, x), routing.tables.extras[norm.cell][slot].tolist()
            scaled = plain[routing.slots == slot] * _vector_at(memory, gain, width, norm.gain)
            vectors[routing.slots == slot] = scaled + _vector_at(memory, bias, width, own_bias)

    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        for first, weight in linear.stack:
            out[:, first : first + weight.shape[0]] = _product(x, weight)
        self._adapt(out, x, linear, routing)
        if linear.bias is not None:
            out += linear.bias

    def _adapt(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        if routing is None:
            return
        tables, parts, cut = routing.tables, len(linear.bounds) - 1, linear.cut or LoraCut(range(x.shape[1]), None)
        jobs = [
            (slice(start, start + length), part, (linear.cell[0] + part, linear.cell[1], slot), expert)
            for start, length, slot, expert in routing.chunks[: int(routing.num_chunks)].tolist()
            for part in range(parts)
        ]
        exchange = routing.exchange if linear.cut else None
        highest = max((int(tables.ranks[cell]) for _, _, cell, _ in jobs), default=0)
        sums = x.new_zeros(len(x), parts, exchange.width if exchange else highest)
        for places, part, cell, expert in jobs:
            if rank := int(tables.ranks[cell]):
                memory, address = tables.memory[cell[2]], int(tables.pointers[cell][0])
                a = _at(memory, address, self.dtype, rank, len(cut.inputs), expert=expert)
                sums[places, part, :rank] = x[routing.order[places].long(), cut.inputs.start : cut.inputs.stop] @ a.T
        if exchange:
            exchange.all_reduce(sums)
        for places, part, cell, expert in jobs:
            tokens, (first, end) = routing.order[places].long(), linear.bounds[part : part + 2]
            memory, rank, y = tables.memory.get(cell[2], x), int(tables.ranks[cell]), out[tokens, first:end]
            (_, b, gain), (offset, weights) = tables.pointers[cell].tolist(), tables.extras[cell].tolist()
            if rank:
                shrunk, own = sums[places, part, :rank], cut.outputs or range(end - first)
                shrunk *= _vector_at(memory, weights, rank, 1, expert)
                delta = shrunk @ _at(memory, b, self.dtype, rank, len(own), expert=expert)
                y[:, own.start : own.stop] += tables.scales[cell] * delta
            y *= _vector_at(memory, gain, end - first, 1, expert)
            out[tokens, first:end] = y + _vector_at(memory, offset, end - first, 0, expert)

    def bottleneck(self, out: Tensor, x: Tensor, cell: Cell, routing: Routing) -> None:
        tables, width = routing.tables, x.shape[1]
        for start, length, slot, _ in routing.chunks.tolist():
            if not length or not (rank := int(tables.ranks[cell][slot])):
                continue
            tokens, memory = routing.order[start : start + length].long(), tables.memory[slot]
            (a, b, _), (offset, inner) = tables.pointers[cell][slot].tolist(), tables.extras[cell][slot].tolist()
            bias, kind = _at(memory, inner, torch.float32, 1, rank + 1)[0].split([rank, 1])
            shrunk = _ACTIVATIONS[ACTIVATIONS[int(kind)]](x[tokens] @ _at(memory, a, self.dtype, rank, width).T + bias)
            delta = tables.scales[cell][slot] * (shrunk @ _at(memory, b, self.dtype, rank, width))
            out[tokens] += delta + _vector_at(memory, offset, width, 0)

    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, gating: Gating, routing: Routing | None) -> Dispatch:
        dispatch = self.new_dispatch(len(x), gating, routing)
        best, chosen = (values[:, : gating.choices] for values in scores.sort(descending=True, stable=True))
        dispatch.weights.copy_(best.softmax(-1) if gating.renormalises else scores.softmax(-1).gather(1, chosen))
        order = torch.arange(len(x), device=self.device) if routing is None else routing.order.long()
        dispatch.places.fill_(-1)
        dispatch.bounds[0] = 0
        chunks = []
        for index, expert in enumerate(gating.held):
            picks, first = chosen[order] == expert, int(dispatch.bounds[index])
            before = first + functional.pad(picks.sum(1).cumsum(0), (1, 0))  # the row of each place in the order
            place, choice = picks.nonzero().T
            dispatch.places[order[place], choice], out[before[place]] = before[place].int(), x[order[place]]
            dispatch.bounds[index + 1] = before[-1]
            for start, length, slot, _ in routing.chunks.tolist() if routing else ():
                if count := int(before[start + length] - before[start]):
                    chunks.append((int(before[start]), count, slot, index))
        if dispatch.routing:
            dispatch.routing.chunks[: len(chunks)] = torch.tensor(chunks, dtype=torch.int32).view(-1, 4)
            dispatch.routing.num_chunks.fill_(len(chunks))
        return dispatch

    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        rows = [slice(*bounds) for bounds in itertools.pairwise(dispatch.bounds.tolist())]
        for (first, _), weights in zip(linear.stack, linear.experts, strict=True):
            for own, weight in zip(rows, weights, strict=True):
                if own.start < own.stop:
                    out[own, first : first + weight.shape[0]] = _product(x[own], weight)
        self._adapt(out, x, linear, dispatch.routing)
        if linear.bias is not None:
            for own, bias in zip(rows, linear.bias.view(len(rows), -1), strict=True):
                out[own] += bias

    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        terms = x[dispatch.places] * dispatch.weights[:, :, None]
        out.copy_(terms.masked_fill(dispatch.places[:, :, None] < 0, 0).sum(1))

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        heads = qkv.view(len(qkv), -1, attention.head_size)
        if attention.rotary is not None:
            cosines, sines = attention.rotary[batch.positions, None].chunk(2, -1)
            turning = heads[:, : attention.heads + attention.kv_heads, : attention.rotary.shape[1]]
            x, y = turning.chunk(2, -1)
            turning.copy_(torch.cat([x * cosines - y * sines, y * cosines + x * sines], -1))
        if attention.query_scales is not None:
            heads[:, : attention.heads] *= attention.query_scales[batch.positions, None, None]
        real = batch.rows >= 0
        positions = batch.positions[real]
        blocks = batch.block_tables[batch.rows[real], positions // BLOCK_TOKENS]
        stored = heads[real, attention.heads :]
        if cache.dtype == torch.uint8:
            stored = (stored / self._kv_scales(attention)).clamp(-FP8_LARGEST, FP8_LARGEST)
            stored = stored.to(torch.float8_e4m3fn).view(torch.uint8)
        cache[blocks, positions % BLOCK_TOKENS] = stored.to(cache.dtype)

    def _kv_scales(self, attention: Attention) -> Tensor:
        scales = torch.tensor(attention.kv_scales, dtype=torch.float32, device=self.device)
        return scales.repeat_interleave(attention.kv_heads)[:, None]

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        for first, count, context, row in batch.tiles.tolist():
            if not count:
                continue
            tile = slice(first, first + count)
            start = max(0, int(batch.positions[first]) + 1 - attention.window) if attention.window else 0
            stored = cache[batch.block_tables[row, : -(-context // BLOCK_TOKENS)]].flatten(0, 1)[start:context]
            if cache.dtype == torch.uint8:
                stored = stored.view(torch.float8_e4m3fn).float() * self._kv_scales(attention)
            keys, values = stored.float().repeat_interleave(attention.heads // attention.kv_heads, 1).chunk(2, 1)
            queries = qkv[tile].view(count, -1, attention.head_size)[:, : attention.heads]
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.scale
            distance = torch.arange(start, context, device=self.device) - batch.positions[tile, None]
            if attention.soft_cap:
                scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
            if attention.bias is not None:
                reach = attention.bias.shape[1] // 2
                index = distance + batch.positions[tile, None] if attention.bias_by_key else distance
                scores += attention.bias[:, index.clamp(-reach, reach) + reach]
            if attention.causal:
                scores.masked_fill_(distance > 0, -torch.inf)
            if attention.window:
                scores.masked_fill_(distance <= -attention.window, -torch.inf)
            if attention.sinks is not None:
                scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, count, 1)], -1)
            out[tile] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, : len(values)], values).flatten(1)

    def delta_net(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, recurrence: Recurrence, net: DeltaNet
    ) -> None:
        heads, keys = net.value_heads, net.key_heads * net.key_size
        b, a = gates[:, -2 * heads :].chunk(2, 1)
        strengths, decays = b.sigmoid(), torch.exp(-net.decay_rates * functional.softplus(a + net.decay_biases))
        for first, count, position, state in recurrence.runs.tolist():
            if count and not position:
                states[state] = 0
            matrices = states[state, : net.key_size * out.shape[1]].view(heads, net.key_size, net.value_size)
            earlier = states[state, matrices.numel() :].view(-1, qkv.shape[1])
            for token in range(first, first + count):
                inputs = torch.cat([earlier, qkv[token, None]])
                earlier.copy_(inputs[1:])
                q, k, v = functional.silu((inputs * net.convolution).sum(0)).split([keys, keys, out.shape[1]])
                q, k = (x.view(net.key_heads, -1, 1).repeat_interleave(heads // net.key_heads, 0) for x in (q, k))
                q, k = (x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1e-6) for x in (q, k))
                matrices *= decays[token, :, None, None]
                matrices += k * (strengths[token, :, None] * (v.view(heads, -1) - (k * matrices).sum(1)))[:, None]
                out[token] = (q * matrices).sum(1).flatten() * net.key_size**-0.5
                if (saved := int(recurrence.saves[token])) >= 0:
                    states[saved] = states[state]

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        width = out.shape[1]
        if kind == "clamped_swiglu":
            gate, up = x[:, :width].clamp(max=7), x[:, width:].clamp(-7, 7)
            out.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))
        else:
            y = _ACTIVATIONS[kind](x[:, :width])
            out.copy_(y if x.shape[1] == width else y * x[:, width:])

    def gate(self, x: Tensor, gates: Tensor, kind: str) -> None:
        x *= _ACTIVATIONS[kind](gates[:, : x.shape[1]])

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def penalise(self, logits: Tensor, counts: Tensor, rows: Tensor, penalties: Tensor) -> None:
        repetition, presence, frequency, zero = penalties.T[:, :, None]
        scores, count = logits[rows[:, 0]], counts[rows[:, 1], : logits.shape[1]]
        scaled = zero + torch.where(scores < zero, (scores - zero) * repetition, (scores - zero) / repetition)
        logits[rows[:, 0]] = scaled.where(count > 0, scores) - (presence + frequency * (count // 2)) * (count > 1)

    def cutoff(self, logits: Tensor, filters: NDArray[np.float32]) -> Tensor:
        temperature, top_k, top_p, min_p = self.stream.upload(filters).T[:, :, None]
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
