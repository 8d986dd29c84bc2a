"""Launches the Triton kernels. Grids and block sizes depend only on tensors' shapes, so a graph may freeze them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton.language as tl
from manylora.kernels.dense import dense
from manylora.kernels.interface import Cell, Dispatch, Linear, Norm, Routing, Weight
from manylora.kernels.triton import experts, lora, rowwise
from manylora.kernels.triton.attention_ops import AttentionOps
from manylora.kernels.triton.base import blocks, compiler_options, power_of_2
from manylora.kernels.triton.packing import PackedWeight
from manylora.kernels.triton.quantised_ops import QuantisedOps
from manylora.kernels.triton.sampling_ops import SamplingOps
from manylora.model.spec import ACTIVATIONS

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST_BUCKET = 2048  # a larger step keeps the GPU busy for longer than Python takes to launch it
_FEW_TOKENS = 512  # up to here, LoRA's time goes to reading adapters. Beyond, it goes to activations.
_FEW_TOKENS_PER_EXPERT_STEP = 64


class TritonKernels(AttentionOps, QuantisedOps, SamplingOps):
    name = "triton"

    def _by_row(self, kernel: Any, rows: int, width: int, *arguments: object, **constants: object) -> None:
        block = min(1024, power_of_2(width))
        self.launch(kernel, (rows, blocks(width, block)), *arguments, WIDTH=width, BLOCK=block, **constants)

    def _lora_settings(self, kernel: str, tokens: int) -> dict[str, int]:
        return self.settings[f"{kernel}, {'few' if tokens <= _FEW_TOKENS else 'many'} tokens"]

    def chunk_tokens(self, tokens: int) -> int:
        return 16 if tokens <= _FEW_TOKENS else 64

    def new_bias(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype)  # cuBLAS adds it

    def bucket(self, tokens: int, max_tokens: int, *, has_prompts: bool) -> int | None:
        if not self.stream.is_asynchronous or tokens > _LARGEST_BUCKET:
            return None
        unit = max(16, power_of_2(tokens) // 16) if has_prompts or tokens > 64 else min(8, power_of_2(tokens))
        return min(tokens + -tokens % unit, max_tokens)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.stream.capture(step)

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        if isinstance(weight, PackedWeight):
            self._embed_codes(out, weight, tokens, first_token)
            return
        grid = (len(out), blocks(out.shape[1], 1024))
        self.launch(rowwise.embed, grid, out, dense(weight), tokens, first_token, *weight.shape, BLOCK=1024)

    def adapt_embedding(self, out: Tensor, tokens: Tensor, owned: range, cell: Cell, routing: Routing) -> None:
        tables = routing.tables
        self.launch(
            lora.adapt_embedding,
            (len(out), blocks(out.shape[1], 256)),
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
        block = power_of_2(len(norm.gain))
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
        for first, weight in linear.stack:
            part, bias = out, linear.bias
            if linear.below:
                columns = slice(first, first + weight.shape[0])
                part, bias = out[:, columns], None if bias is None else bias[columns]
            if isinstance(weight, PackedWeight):
                self._multiply_codes(part, x, weight, bias)
            else:
                self._multiply_floats(part, x, dense(weight).T, bias)
        if routing is not None:
            self._adapt(out, x, linear.cell, linear, routing, len(x))

    def _multiply_floats(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if out.dtype == x.dtype and bias is not None:
            torch.addmm(bias, x, weight, out=out)
        else:
            if out.dtype == x.dtype:
                torch.mm(x, weight, out=out)
            elif x.is_cuda:
                torch.mm(x, weight, out.dtype, out=out)
            else:  # torch has that form only for GPUs
                torch.mm(x.float(), weight.float(), out=out)
            if bias is not None:
                out += bias

    def bottleneck(self, out: Tensor, x: Tensor, cell: Cell, routing: Routing) -> None:
        self._adapt(out, x, cell, None, routing, len(x))

    def _adapt(self, out: Tensor, x: Tensor, cell: Cell, linear: Linear | None, routing: Routing, tokens: int) -> None:
        edges, bias = (linear.bounds, linear.bias) if linear else ((0, x.shape[1]), None)
        tables, parts, chunks = routing.tables, len(edges) - 1, len(routing.chunks)
        shrink, expand = self._lora_settings("shrink", tokens), self._lora_settings("expand", tokens)
        depth = shrink["depth"] * 2 // self.dtype.itemsize
        splits = min(shrink["splits"], blocks(x.shape[1], depth), tables.scratch_rows // (len(x) * parts))
        assert splits, "the scratch is too small for this step"
        programs = min(shrink["programs"] * self.processors, chunks * parts * splits)
        work = (routing.order, routing.chunks, routing.num_chunks)
        lookup = (tables.pointers[cell], tables.ranks[cell], tables.scratch)
        self.launch(
            lora.shrink,
            (programs,),
            *(x, *work, *lookup, tables.ranks.stride(0), splits),
            DEPTH=x.shape[1],
            PARTS=parts,
            BLOCK_M=self.chunk_tokens(tokens),
            BLOCK_R=shrink["ranks"],
            BLOCK_K=depth,
            **compiler_options(shrink),
        )
        spans = sum(blocks(end - start, expand["columns"]) for start, end in itertools.pairwise(edges))
        self.launch(
            lora.expand,
            (min(expand["programs"] * self.processors, chunks * spans),),
            *(out, bias, *work, *lookup, tables.scales[cell], tables.extras[cell], tables.ranks.stride(0)),
            *(programs, splits, *(*edges, edges[-1], edges[-1])[1:4]),
            DTYPE=_TYPES[self.dtype],
            IS_BOTTLENECK=linear is None,
            PARTS=parts,
            BLOCK_M=self.chunk_tokens(tokens),
            BLOCK_R=16,
            BLOCK_N=expand["columns"],
            ONE_ROW_N=expand["one_row_columns"],
            **compiler_options(expand),
        )

    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, routing: Routing | None) -> Dispatch:
        (tokens, count), choices = scores.shape, len(out) // len(x)
        result = self.new_dispatch(tokens, choices, count, routing)
        chosen, before = torch.empty_like(result.places), self._scratch(count, tokens + 1, dtype=torch.int32)
        sizes = {"EXPERTS": count, "CHOICES": choices, "BLOCK_E": power_of_2(count, 2)}
        self.launch(experts.choose, (tokens,), chosen, result.weights, scores, **sizes, num_warps=1)
        self.launch(
            experts.sort_by_expert,
            (count,),
            *(result.places, result.bounds),
            *((result.routing.chunks, result.routing.num_chunks) if result.routing else (None, None)),
            *(before, chosen),
            *((routing.order, routing.chunks, routing.num_chunks) if routing else (None, None, None)),
            tokens,
            CHOICES=choices,
            BLOCK=256,
        )
        self._by_row(experts.scatter, tokens, x.shape[1], out, x, result.places, CHOICES=choices)
        return result

    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        count, tokens = len(linear.experts), len(dispatch.places)
        settings = self.settings[f"experts, {'few' if tokens <= _FEW_TOKENS_PER_EXPERT_STEP else 'many'} tokens"]
        rows, columns, depth = settings["rows"], settings["columns"], settings["depth"]
        self.launch(
            experts.multiply,
            (min(len(x), len(x) // rows + count), blocks(out.shape[1], columns)),
            *(out, x, dense(linear.weight), dispatch.bounds),
            EXPERTS=count,
            WIDTH=out.shape[1],
            DEPTH=x.shape[1],
            BLOCK_E=power_of_2(count, 2),
            BLOCK_M=rows,
            BLOCK_N=columns,
            BLOCK_K=depth * 2 // self.dtype.itemsize,
            **compiler_options(settings),
        )
        if dispatch.routing is not None:
            self._adapt(out, x, linear.cell, linear, dispatch.routing, tokens)

    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        choices = dispatch.places.shape[1]
        self._by_row(
            experts.combine, len(out), out.shape[1], out, x, dispatch.places, dispatch.weights, CHOICES=choices
        )

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        is_gated = x.shape[1] > out.shape[1]
        self._by_row(rowwise.activate, len(out), out.shape[1], out, x, GATED=is_gated, KIND=ACTIVATIONS.index(kind))
