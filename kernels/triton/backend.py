"""Launches the Triton kernels. Grids and block sizes depend only on tensors' shapes, so a graph may freeze them."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import triton
import triton.language as tl
from manylora.kernels.dense import DenseKernels, dense
from manylora.kernels.interface import Attention, Batch, Cell, Dispatch, Linear, Norm, Routing, Weight
from manylora.kernels.stream import Stream
from manylora.kernels.triton import attention as attention_kernels
from manylora.kernels.triton import experts, lora, rowwise, sampling
from manylora.model.spec import ACTIVATIONS
from manylora.protocol.commands import BLOCK_TOKENS

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_INTERPRETER = threading.Lock()  # the interpreter keeps the running program's id in a global
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST_BUCKET = 512
_TILE_ROWS = 64  # of attention: queries times the heads that share a KV head
_PROGRAMS_PER_PROCESSOR, _MAX_SPLITS = 4, 32  # a decode's context is split until the GPU has that many programs


@dataclass(frozen=True)
class _LoraShape:
    rows: int
    ranks: int
    rank_lanes: int
    splits: int
    depth: int
    columns: int


# With few tokens, the time goes to reading adapters, which takes many programs. With many, it goes to activations.
_FEW_TOKENS = 256
_THIN = _LoraShape(rows=16, ranks=16, rank_lanes=4, splits=8, depth=256, columns=256)
_WIDE = _LoraShape(rows=64, ranks=32, rank_lanes=1, splits=2, depth=128, columns=128)


def _power_of_2(size: int, least: int = 1) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


class TritonKernels(DenseKernels):
    name = "triton"

    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        super().__init__(stream, dtype, dtype)
        on_gpu = self.device.type == "cuda"
        self.processors = torch.cuda.get_device_properties(self.device).multi_processor_count if on_gpu else 4

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        with contextlib.ExitStack() as stack:
            if IS_INTERPRETED:
                stack.enter_context(_INTERPRETER)
                stack.enter_context(np.errstate(all="ignore"))  # masked lanes hold anything
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)

    def _by_row(self, kernel: Any, rows: int, width: int, *arguments: object, **constants: object) -> None:
        block = min(1024, _power_of_2(width))
        self.launch(kernel, (rows, _blocks(width, block)), *arguments, WIDTH=width, BLOCK=block, **constants)

    def _scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def chunk_tokens(self, tokens: int) -> int:
        return (_THIN if tokens <= _FEW_TOKENS else _WIDE).rows

    def tile_tokens(self, heads_per_kv_head: int) -> int:
        return max(1, _TILE_ROWS // heads_per_kv_head)

    def new_bias(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype)  # cuBLAS adds it

    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (2, kv_heads, BLOCK_TOKENS, head_size)

    def bucket(self, tokens: int) -> int | None:
        if not self.stream.is_asynchronous or tokens > _LARGEST_BUCKET:
            return None
        return _power_of_2(tokens) if tokens <= 8 else tokens + -tokens % (8 if tokens <= 64 else 16)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.stream.capture(step)

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        grid = (len(out), _blocks(out.shape[1], 1024))
        self.launch(rowwise.embed, grid, out, dense(weight), tokens, first_token, *weight.shape, BLOCK=1024)

    def adapt_embedding(self, out: Tensor, tokens: Tensor, owned: range, cell: Cell, routing: Routing) -> None:
        tables = routing.tables
        self.launch(
            lora.adapt_embedding,
            (len(out), _blocks(out.shape[1], 256)),
            *(out, tokens, routing.slots, tables.pointers[cell], tables.ranks[cell], tables.scales[cell]),
            *(tables.extras[cell], owned.start, owned.stop),
            DTYPE=_TYPES[self.dtype],
            WIDTH=out.shape[1],
            BLOCK_R=16,
            BLOCK_N=256,
        )

    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, routing: Routing | None) -> None:
        self._norm(out, residual, update, 0, 1, norm, routing)

    def norm_in_place(self, x: Tensor, column: int, count: int, norm: Norm, routing: Routing | None) -> None:
        self._norm(x, x, None, column, count, norm, routing)

    def _norm(
        self, out: Tensor, x: Tensor, y: Tensor | None, column: int, count: int, norm: Norm, routing: Routing | None
    ) -> None:
        block = _power_of_2(len(norm.gain))
        replacements = (routing.slots, routing.tables.extras[norm.cell]) if routing else (None, None)
        self.launch(
            rowwise.norm,
            (len(x), count),
            *(out, x, y, norm.gain, norm.bias, *replacements, float(norm.epsilon)),
            STRIDE=x.shape[1],
            COLUMN=column,
            WIDTH=len(norm.gain),
            CENTRED=norm.centred,
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )

    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        weight = dense(linear.weight).T
        if out.dtype == x.dtype and linear.bias is not None:
            torch.addmm(linear.bias, x, weight, out=out)
        else:
            if out.dtype == x.dtype:
                torch.mm(x, weight, out=out)
            elif x.is_cuda:
                torch.mm(x, weight, out.dtype, out=out)
            else:  # torch has that form only for GPUs
                torch.mm(x.float(), weight.float(), out=out)
            if linear.bias is not None:
                out += linear.bias
        if routing is not None:
            self._adapt(out, x, linear.cell, linear, routing, len(x))

    def bottleneck(self, out: Tensor, x: Tensor, cell: Cell, routing: Routing) -> None:
        self._adapt(out, x, cell, None, routing, len(x))

    def _adapt(self, out: Tensor, x: Tensor, cell: Cell, linear: Linear | None, routing: Routing, tokens: int) -> None:
        edges, bias = (linear.bounds, linear.bias) if linear else ((0, x.shape[1]), None)
        tables, parts, chunks = routing.tables, len(edges) - 1, len(routing.chunks)
        shape = _THIN if tokens <= _FEW_TOKENS else _WIDE
        depth = shape.depth * 2 // self.dtype.itemsize
        splits = min(shape.splits, _blocks(x.shape[1], depth))
        partials = self._scratch(len(x), parts, splits, tables.rank_bound)
        lookup = (routing.order, routing.chunks, tables.pointers[cell], tables.ranks[cell])
        strides = (tables.ranks.stride(0), tables.rank_bound)
        common = {"PARTS": parts, "SPLITS": splits, "BLOCK_M": shape.rows, "BLOCK_R": shape.ranks}
        self.launch(
            lora.shrink,
            (parts * shape.rank_lanes, chunks, splits),
            *(partials, x, *lookup, *strides),
            DEPTH=x.shape[1],
            RANK_LANES=shape.rank_lanes,
            BLOCK_K=depth,
            **common,
        )
        bounds = (*edges, edges[-1], edges[-1])[1:4]
        self.launch(
            lora.expand,
            (_blocks(int(np.diff(edges).max()), shape.columns), chunks, parts),
            *(out, partials, bias, *lookup, tables.scales[cell], tables.extras[cell], *strides, *bounds),
            DTYPE=_TYPES[self.dtype],
            IS_BOTTLENECK=linear is None,
            BLOCK_N=shape.columns,
            **common,
        )

    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, routing: Routing | None) -> Dispatch:
        (tokens, count), choices = scores.shape, len(out) // len(x)
        result = self.new_dispatch(tokens, choices, count, routing)
        chosen, before = torch.empty_like(result.places), self._scratch(count, tokens + 1, dtype=torch.int32)
        sizes = {"EXPERTS": count, "CHOICES": choices, "BLOCK_E": _power_of_2(count, 2)}
        self.launch(experts.choose, (tokens,), chosen, result.weights, scores, **sizes, num_warps=1)
        self.launch(
            experts.sort_by_expert,
            (count,),
            *(result.places, result.bounds, result.routing.chunks if result.routing else None, before, chosen),
            *((routing.order, routing.chunks, tokens, len(routing.chunks)) if routing else (None, None, tokens, 0)),
            CHOICES=choices,
            BLOCK=256,
        )
        self._by_row(experts.scatter, tokens, x.shape[1], out, x, result.places, CHOICES=choices)
        return result

    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        count, tokens = len(linear.experts), len(dispatch.places)
        rows, columns, depth = (16, 64, 256) if tokens <= _FEW_TOKENS // 4 else (64, 128, 64)
        self.launch(
            experts.multiply,
            (min(len(x), len(x) // rows + count), _blocks(out.shape[1], columns)),
            *(out, x, dense(linear.weight), dispatch.bounds),
            EXPERTS=count,
            WIDTH=out.shape[1],
            DEPTH=x.shape[1],
            BLOCK_E=_power_of_2(count, 2),
            BLOCK_M=rows,
            BLOCK_N=columns,
            BLOCK_K=depth * 2 // self.dtype.itemsize,
            num_stages=2 if rows == 16 else 3,
        )
        if dispatch.routing is not None:
            self._adapt(out, x, linear.cell, linear, dispatch.routing, tokens)

    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        choices = dispatch.places.shape[1]
        self._by_row(
            experts.combine, len(out), out.shape[1], out, x, dispatch.places, dispatch.weights, CHOICES=choices
        )

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        pairs = 0 if attention.rotary is None else attention.rotary.shape[1] // 2
        self.launch(
            attention_kernels.store_kv,
            (len(qkv), _blocks(attention.heads + 2 * attention.kv_heads, 16)),
            *(qkv, cache, batch.positions, batch.rows, batch.block_tables, attention.rotary),
            batch.block_tables.shape[1],
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            SIZE=attention.head_size,
            PAIRS=pairs,
            BLOCK_H=16,
            BLOCK_P=_power_of_2(pairs),
            BLOCK_D=_power_of_2(attention.head_size),
        )

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        tokens, tiles, size = len(qkv), len(batch.tiles), attention.head_size
        is_decode, features = tiles == tokens, _power_of_2(size, 16)
        wanted = _PROGRAMS_PER_PROCESSOR * self.processors // (tiles * attention.kv_heads)
        splits = max(1, min(_MAX_SPLITS, wanted)) if is_decode else 1
        partials, log_sums, row_bytes = out, None, features * self.dtype.itemsize
        if splits > 1:
            partials, log_sums = (self._scratch(tokens, attention.heads, splits, width) for width in (size, 1))
        stages = 3 if row_bytes <= 256 and attention.bias is None else 2
        self.launch(
            attention_kernels.attend,
            (tiles, attention.kv_heads, splits),
            *(partials, log_sums, qkv, cache, batch.positions, batch.tiles, batch.block_tables, attention.bias),
            batch.block_tables.shape[1],
            attention.window or 2**30,
            0 if attention.bias is None else attention.bias.shape[1] // 2,
            float(attention.scale),
            float(attention.soft_cap) or None,
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            SIZE=size,
            QKV_STRIDE=qkv.shape[1],
            CAUSAL=attention.causal,
            BIAS_BY_KEY=attention.bias_by_key,
            BLOCK_M=_power_of_2(attention.heads // attention.kv_heads, 16 if is_decode else _TILE_ROWS),
            BLOCK_N=max(16, min(64, 16384 // row_bytes if row_bytes <= 256 or is_decode else 16)),
            BLOCK_D=features,
            num_warps=8 if features > 128 and not is_decode else 4,
            num_stages=1 if row_bytes > 512 else stages,  # as many as fit in 99 KiB of shared memory
        )
        if splits > 1:
            self.launch(
                attention_kernels.merge_splits,
                (tokens, attention.heads),
                *(out, partials, log_sums, batch.rows, splits),
                SIZE=size,
                BLOCK_S=_MAX_SPLITS,
                BLOCK_D=features,
            )

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        is_gated = x.shape[1] > out.shape[1]
        self._by_row(rowwise.activate, len(out), out.shape[1], out, x, GATED=is_gated, KIND=ACTIVATIONS.index(kind))

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self._scratch(len(logits))
        self.launch(sampling.log_sum_exp, (len(logits),), out, logits, logits.shape[1], BLOCK=8192, num_warps=16)
        return out

    def cutoff(self, logits: Tensor, filters: Tensor) -> Tensor:
        out = self._scratch(len(logits))
        self.launch(sampling.cutoff, (len(logits),), out, logits, filters, logits.shape[1], BLOCK=2048, num_warps=16)
        return out

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        out = self._scratch(len(logits), 2)
        arguments = (out, logits, temperatures, cutoffs, keys, logits.shape[1], first_token)
        self.launch(sampling.pick, (len(logits),), *arguments, BLOCK=4096, num_warps=16)
        return out
