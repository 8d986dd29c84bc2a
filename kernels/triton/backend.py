"""Launches the Triton kernels. Grids and block sizes depend only on tensors' shapes, so a graph may freeze them."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import triton.language as tl
from manylora.kernels.dense import dense
from manylora.kernels.interface import Cell, DeltaNet, Dispatch, Linear, Norm, Recurrence, Routing, Weight
from manylora.kernels.triton import delta_net, lora, rowwise
from manylora.kernels.triton.attention_ops import AttentionOps
from manylora.kernels.triton.base import blocks, compiler_options, power_of_2
from manylora.kernels.triton.expert_ops import ExpertOps
from manylora.kernels.triton.packing import PackedWeight
from manylora.kernels.triton.quantised_ops import QuantisedOps
from manylora.kernels.triton.sampling_ops import SamplingOps
from manylora.model.spec import ACTIVATIONS

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST_BUCKET = 2048  # a larger step keeps the GPU busy for longer than Python takes to launch it
_FEW_TOKENS = 512  # up to here, LoRA's time goes to reading adapters. Beyond, it goes to activations.


class TritonKernels(AttentionOps, ExpertOps, QuantisedOps, SamplingOps):
    name = "triton"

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
        is_stack = linear is not None and any(len(stack) > 1 for stack in linear.experts)
        tables, parts, chunks = routing.tables, len(edges) - 1, len(routing.chunks)
        shrink, expand = self._lora_settings("shrink", tokens), self._lora_settings("expand", tokens)
        depth = shrink["depth"] * 2 // self.dtype.itemsize
        splits = min(shrink["splits"], blocks(x.shape[1], depth), tables.scratch_rows // (len(x) * parts))
        assert splits, "the scratch is too small for this step"
        scratch, exchange, inputs, outputs = tables.scratch, None, x, range(0)
        if linear and (cut := linear.cut):
            exchange, inputs, outputs = (
                routing.exchange,
                x[:, cut.inputs.start : cut.inputs.stop],
                cut.outputs or outputs,
            )
            assert exchange is not None
            scratch, splits = self._scratch(len(x), parts, exchange.width), 1
        programs = min(shrink["programs"] * self.processors, chunks * parts * splits)
        work = (routing.order, routing.chunks, routing.num_chunks)
        lookup = (tables.pointers[cell], tables.ranks[cell], scratch, exchange and exchange.width)
        self.launch(
            lora.shrink,
            (programs,),
            *(inputs, *work, *lookup, tables.ranks.stride(0), splits),
            X_STRIDE=x.shape[1],
            DEPTH=inputs.shape[1],
            IS_STACK=is_stack,
            PARTS=parts,
            BLOCK_M=self.chunk_tokens(tokens),
            BLOCK_R=shrink["ranks"],
            BLOCK_K=depth,
            **compiler_options(shrink),
        )
        if exchange:
            exchange.all_reduce(scratch)
        widths = [end - start for start, end in itertools.pairwise(edges)]
        columns, one_row = (min(expand[name], power_of_2(max(widths), 16)) for name in ("columns", "one_row_columns"))
        spans = sum(blocks(width, columns) for width in widths)
        self.launch(
            lora.expand,
            (min(expand["programs"] * self.processors, chunks * spans),),
            *(out, bias, *work, *lookup, tables.scales[cell], tables.extras[cell], tables.ranks.stride(0)),
            *(programs, splits, *(*edges, edges[-1], edges[-1])[1:4]),
            B_FIRST=outputs.start,
            B_COLUMNS=len(outputs),
            DTYPE=_TYPES[self.dtype],
            IS_BOTTLENECK=linear is None,
            IS_STACK=is_stack,
            PARTS=parts,
            BLOCK_M=self.chunk_tokens(tokens),
            BLOCK_R=16,
            BLOCK_N=columns,
            ONE_ROW_N=one_row,
            **compiler_options(expand),
        )

    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        for first, weight in linear.stack:
            part, bias = out[:, first : first + weight.shape[0]], None if linear.bias is None else linear.bias[first:]
            if isinstance(weight, PackedWeight):
                self._multiply_expert_codes(part, x, weight, bias, dispatch)
            else:
                self._multiply_experts(part, x, weight, bias, dispatch)
        if dispatch.routing is not None:
            self._adapt(out, x, linear.cell, linear, dispatch.routing, len(dispatch.places))

    def delta_net(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, recurrence: Recurrence, net: DeltaNet
    ) -> None:
        settings, runs = self.settings["delta net"], (recurrence.runs, recurrence.saves)
        prepared = (self._scratch(*qkv.shape), self._scratch(len(qkv), net.value_heads, 2))
        sizes = {
            "KEY_HEADS": net.key_heads,
            "VALUE_HEADS": net.value_heads,
            "KEY_SIZE": net.key_size,
            "VALUE_SIZE": net.value_size,
            "CHANNELS": qkv.shape[1],
            "STATE_FLOATS": states.shape[1],
        }
        self.launch(
            delta_net.convolve,
            (2 * net.key_heads + net.value_heads, len(recurrence.runs)),
            *(*prepared, states, qkv, gates, *runs, net.convolution, net.decay_rates, net.decay_biases),
            **sizes,
            GATES=gates.shape[1],
            TAPS=len(net.convolution),
            BLOCK_T=settings["tokens"],
            BLOCK_D=power_of_2(max(net.key_size, net.value_size)),
        )
        self.launch(
            delta_net.recur,
            (net.value_heads * blocks(net.value_size, settings["strip"]), len(recurrence.runs)),
            *(out, states, *prepared, *runs),
            **sizes,
            BLOCK_K=power_of_2(net.key_size),
            BLOCK_V=settings["strip"],
            STAGES=settings["stages"],
            **compiler_options(settings),
        )

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        is_gated = x.shape[1] > out.shape[1]
        self._by_row(rowwise.activate, len(out), out.shape[1], out, x, GATED=is_gated, KIND=ACTIVATIONS.index(kind))

    def gate(self, x: Tensor, gates: Tensor, kind: str) -> None:
        self._by_row(rowwise.gate, len(x), x.shape[1], x, gates, GATES=gates.shape[1], KIND=ACTIVATIONS.index(kind))
