"""Python's side of the C library. Each call lists its arguments in the order of the op's struct."""

import contextlib
import ctypes
import functools
import mmap
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels import interface
from manylora.kernels.cpu.weights import (
    TYPES,
    Argument,
    Coding,
    PackedCodes,
    PackedFloats,
    fields_of,
    table_of,
    words_of,
)
from manylora.kernels.interface import (
    Attention,
    Batch,
    Cell,
    DeltaNet,
    Dispatch,
    FloatWeight,
    Gating,
    Kernels,
    Linear,
    Norm,
    QuantisedWeight,
    Recurrence,
    Routing,
    Tables,
    Weight,
)
from manylora.kernels.stream import Stream
from manylora.model.spec import ACTIVATIONS
from manylora.model.weight_format import WeightFormat
from manylora.protocol.commands import BLOCK_TOKENS

_CALL_BYTES = 36 * 8  # CALL_WORDS in team.h
_LARGEST_RECORDED = 64  # tokens; each recording takes memory, and in larger steps Python's time hardly counts


@dataclass
class _Recording:
    calls: list[bytes] = field(default_factory=list)
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)  # keeps the calls' memory alive


def _cells(tables: Tables, cell: Cell) -> tuple[Argument, ...]:
    return (tables.pointers[cell], tables.ranks[cell], tables.scales[cell], tables.extras[cell], tables.ranks.stride(0))


def _norm_fields(norm: Norm, routing: Routing | None) -> tuple[Argument, ...]:
    replacements = (routing.slots, routing.tables.extras[norm.cell]) if routing else (None, None)
    return (norm.gain, norm.bias, norm.gain.shape[0], norm.centred, float(norm.epsilon), *replacements)


@functools.cache
def _address(library: ctypes.CDLL, op: str) -> int:
    return ctypes.cast(library[op], ctypes.c_void_p).value or 0


class CpuKernels(Kernels):
    """The C kernels, for use by the thread that creates them. That thread's torch ops get the same thread count."""

    name = "cpu"

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, threads: int, slab_bytes: int = 256 << 20) -> None:
        super().__init__(Stream(), dtype, torch.float32)
        self.library, self._threads = library, threads
        torch.get_num_threads()  # torch sets a thread's count on its first use there, which would undo ours
        library.limit_this_thread(threads)
        self._recording: _Recording | None = None
        # Weights share large mappings, so that small ones get huge pages too. They are then freed only together.
        self._slab, self._slab_bytes = torch.empty(0, dtype=torch.uint8), slab_bytes
        self._scratches: dict[str, Tensor] = {}

    def call(self, op: str, *arguments: Argument) -> None:
        """Runs an op of the C library, or adds the call to the recording that is being made."""
        words = words_of(arguments)
        layout = "".join(["d" if isinstance(word, float) else "q" for word in words])
        call = struct.pack(f"q{layout}", _address(self.library, op), *words).ljust(_CALL_BYTES, b"\0")
        if self._recording is None:
            self.library.run(call, 1, self._threads)
        else:
            self._recording.calls.append(call)
            self._recording.arguments.append(arguments)

    def bucket(self, tokens: int, max_tokens: int, *, has_prompts: bool) -> int | None:
        is_full = tokens == max_tokens  # as most steps with prompts are
        return tokens if is_full or tokens <= _LARGEST_RECORDED else None

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._recording = recording = _Recording()
        try:
            step()
        finally:
            self._recording = None
        calls = b"".join(recording.calls)
        return lambda: self.library.run(calls, len(recording.calls), self._threads)

    def in_background(self) -> Kernels:
        return CpuKernels(self.library, self.dtype, 1, slab_bytes=0)

    def release(self) -> None:
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._scratches = {}

    def allocate(self, size: int) -> Tensor:
        """Returns zeros in a new mapping: untouched pages cost nothing, and freeing leaves no hole in the heap."""
        memory = mmap.mmap(-1, max(size, 64), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)[:size]

    def _scratch(self, use: str, size: int) -> Tensor:
        """Returns bytes that the ops of one use share. A recording keeps those that it was made with."""
        if use not in self._scratches or len(self._scratches[use]) < size:
            self._scratches[use] = torch.empty(2 * size, dtype=torch.uint8)
        return self._scratches[use]

    def _take(self, size: int) -> Tensor:
        """Returns zeros for a weight."""
        total = size + -size % 64
        if total > len(self._slab):
            self._slab = self.allocate(max(total, self._slab_bytes))
        data, self._slab = self._slab[:size], self._slab[total:]
        return data

    def new_weights(self, count: int, rows: int, columns: int) -> tuple[FloatWeight, ...]:
        panel = self.library.panel_width()
        size = -(-rows // panel) * panel * columns * self.dtype.itemsize
        parts = self._take(count * size).split(size)
        return tuple(PackedFloats(self.call, self.dtype, each, rows, columns) for each in parts)

    def new_quantised(self, format: WeightFormat, rows: int, groups: Tensor, *, rounds_inputs: bool) -> QuantisedWeight:
        return self.new_quantised_stack(format, rows, [groups], rounds_inputs=rounds_inputs)[0]

    def new_quantised_stack(
        self, format: WeightFormat, rows: int, groups: Sequence[Tensor], *, rounds_inputs: bool
    ) -> tuple[QuantisedWeight, ...]:
        codings: list[Coding] = []
        for expert, own in enumerate(groups):
            is_like_the_last = expert and torch.equal(own, groups[expert - 1])
            codings.append(codings[-1] if is_like_the_last else Coding(format, own, self.library.panel_width()))
        return tuple(
            PackedCodes(self.call, self.dtype, self._take(coding.size(rows)), rows, coding, rounds_inputs)
            for coding in codings
        )

    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (kv_heads, 2, BLOCK_TOKENS * (head_size + -head_size % 16))

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        self.call("embed", *fields_of(weight), out, tokens, len(tokens), first_token)

    def add(self, out: Tensor, x: Tensor, y: Tensor | None = None, scale: float = 1) -> None:
        self.call("add", out, x, y, *out.shape, float(scale))

    def adapt_embedding(self, out: Tensor, tokens: Tensor, owned: range, cell: Cell, routing: Routing) -> None:
        sizes = (*out.shape, TYPES[self.dtype], owned.start, owned.stop)
        self.call("adapt_embedding", *_cells(routing.tables, cell), routing.slots, tokens, out, *sizes)

    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, routing: Routing | None) -> None:
        self.call("norm", *_norm_fields(norm, routing), out, residual, update, out.shape[0])

    def norm_in_place(self, x: Tensor, column: int, count: int, norm: Norm, routing: Routing | None) -> None:
        self.call("norm_in_place", *_norm_fields(norm, routing), x, *x.shape, column, count)

    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        self._linear(out, x, linear, routing, None)

    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        self._linear(out, x, linear, dispatch.routing, dispatch.bounds)

    def _linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None, bounds: Tensor | None) -> None:
        for part, (first, weight) in enumerate(linear.stack):
            weights = (weight,) if bounds is None else linear.experts[part]
            experts = (None, None, 0) if bounds is None else (bounds, table_of(weights), len(weights))
            fields = (*fields_of(weight), out, x, linear.bias, 0, *out.shape, first, *experts)
            is_last = first + weight.shape[0] == out.shape[1]  # LoRA is added once the whole base product is there
            if routing and is_last and not linear.cut:
                fields += self._routing_fields(x, linear.cell, linear.bounds, routing)
            if isinstance(weight, PackedCodes) and weight.rounds_inputs:
                runs = max(each.coding.num_runs for each in weights if isinstance(each, PackedCodes))
                size = len(x) * runs * self.library.rounded_run_bytes()
                self.call("integer_linear", self._scratch("rounded inputs", size), runs, *fields)
            else:
                self.call("linear", *fields)
        if routing and linear.cut:
            self._add_sharded_lora(out, x, linear, routing)

    def _add_sharded_lora(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing) -> None:
        cut, exchange = linear.cut, routing.exchange
        assert cut is not None
        assert exchange is not None
        size = 4 * len(x) * (len(linear.bounds) - 1) * exchange.width
        sums, outputs = self._scratch("sums", size)[:size].view(torch.float32), cut.outputs or range(0)
        fields = (
            *(out, x.view(-1)[cut.inputs.start :], linear.bias, sums, exchange.width, x.shape[1], len(cut.inputs)),
            *(TYPES[self.dtype], outputs.start, len(outputs)),
            *self._routing_fields(x, linear.cell, linear.bounds, routing),
        )
        self.call("shrink_sharded", *fields)
        exchange.all_reduce(sums)
        self.call("expand_sharded", *fields)

    def _routing_fields(self, x: Tensor, cell: Cell, bounds: tuple[int, ...], routing: Routing) -> tuple[Argument, ...]:
        parts = len(bounds) - 1
        stride = bounds[-1] + parts * interface.ROW_ALIGNMENT
        deltas = self._scratch("deltas", 4 * x.shape[0] * stride)
        chunks = (routing.order, routing.chunks, routing.num_chunks)
        return (*_cells(routing.tables, cell), *chunks, deltas, stride, parts, *bounds)

    def bottleneck(self, out: Tensor, x: Tensor, cell: Cell, routing: Routing) -> None:
        self.call("bottleneck", out, x, TYPES[self.dtype], *self._routing_fields(x, cell, (0, x.shape[1]), routing))

    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, gating: Gating, routing: Routing | None) -> Dispatch:
        result = self.new_dispatch(len(x), gating, routing)
        rows = (out, x, result.places, result.weights, *result.places.shape, x.shape[1])
        experts = (scores.shape[1], gating.held.start, len(gating.held), gating.renormalises)
        scratch = (self._scratch("chunks by place", 4 * len(x)), self._scratch("chunks by row", 4 * len(out)))
        chunks: tuple[Argument, ...] = ()
        if routing and (own := result.routing):
            chunks = (routing.order, routing.chunks, routing.num_chunks, own.chunks, own.num_chunks)
        self.call("dispatch", *rows, scores, *experts, result.bounds, *scratch, *chunks)
        return result

    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        self.call("combine", out, x, dispatch.places, dispatch.weights, *dispatch.places.shape, out.shape[1])

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self.call("soft_cap", logits, *logits.shape, float(cap))

    def _paged_fields(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> tuple[Argument, ...]:
        sizes = (batch.block_tables.shape[1], attention.heads, attention.kv_heads, attention.head_size)
        scales = map(float, attention.kv_scales if cache.dtype == torch.uint8 else (1, 1))
        return (qkv, cache, batch.positions, batch.block_tables, TYPES[cache.dtype], qkv.shape[1], *sizes, *scales)

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        pairs = 0 if attention.rotary is None else attention.rotary.shape[1] // 2
        paged = self._paged_fields(qkv, cache, batch, attention)
        self.call("store_kv", *paged, batch.rows, attention.rotary, attention.query_scales, pairs, qkv.shape[0])

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        reach = 0 if attention.bias is None else attention.bias.shape[1] // 2
        paged = self._paged_fields(qkv, cache, batch, attention)
        masks = (attention.causal, attention.window, reach, attention.bias_by_key)
        options = (*masks, float(attention.scale), float(attention.soft_cap))
        self.call("attend", *paged, out, batch.tiles, attention.bias, attention.sinks, len(batch.tiles), *options)

    def delta_net(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, recurrence: Recurrence, net: DeltaNet
    ) -> None:
        tensors = (out, qkv, states, gates, net.convolution, net.decay_rates, net.decay_biases)
        runs = (recurrence.runs, recurrence.saves, len(recurrence.runs))
        widths = (qkv.shape[1], gates.shape[1], states.shape[1], len(net.convolution))
        self.call("delta_net", *tensors, *runs, *widths, net.key_heads, net.value_heads, net.key_size, net.value_size)

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        self.call("activate", out, x, *out.shape, x.shape[1] > out.shape[1], ACTIVATIONS.index(kind))

    def gate(self, x: Tensor, gates: Tensor, kind: str) -> None:
        self.call("gate", x, gates, *x.shape, gates.shape[1], ACTIVATIONS.index(kind))

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.call("log_sum_exp", out, logits, *logits.shape)
        return out

    def penalise(self, logits: Tensor, counts: Tensor, rows: Tensor, penalties: Tensor) -> None:
        self.call("penalise", logits, counts, rows, penalties, len(rows), logits.shape[1], counts.shape[1])

    def cutoff(self, logits: Tensor, filters: NDArray[np.float32]) -> Tensor:
        out = logits.new_empty(len(logits))
        self.call("cutoff", out, logits, *logits.shape, torch.from_numpy(filters), torch.empty_like(logits))
        return out

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        out = logits.new_empty(len(logits), 2)
        self.call("pick", out, logits, *logits.shape, temperatures, cutoffs, keys, first_token)
        return out
