"""Python's side of the C library. Each call lists its arguments in the order of the op's struct."""

import contextlib
import ctypes
import functools
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manylora.kernels.interface import ROW_ALIGNMENT, Attention, Batch, Kernels, Linear, Norm, Routing, Weight
from manylora.plan import BLOCK_TOKENS
from manylora.spec import ACTIVATIONS

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_CALL_BYTES = 32 * 8
_SLAB_BYTES = 256 << 20

Argument = Tensor | int | float | None


@dataclass
class _Recording:
    calls: list[bytes] = field(default_factory=list)
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)  # keeps the calls' memory alive


class PackedWeight(Weight):
    def __init__(self, kernels: "CpuKernels", data: Tensor, rows: int, columns: int) -> None:
        self.shape, self._dtype, self._call = (rows, columns), kernels.dtype, kernels.call
        self.fields = (data, _TYPES[kernels.dtype], rows, columns)

    def write(self, first_row: int, rows: Tensor) -> None:
        assert first_row + len(rows) <= self.shape[0]
        assert rows.shape[1] == self.shape[1]
        self._call("pack", *self.fields, rows.to(self._dtype).contiguous(), first_row, len(rows))


def _fields(weight: Weight) -> tuple[Argument, ...]:
    assert isinstance(weight, PackedWeight)
    return weight.fields


@functools.cache
def _address(library: ctypes.CDLL, op: str) -> int:
    return ctypes.cast(library[op], ctypes.c_void_p).value or 0


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype, torch.float32)
        self.library, self._threads = library, threads
        self._recording: _Recording | None = None
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._deltas = torch.empty(0, dtype=torch.float32)

    def call(self, op: str, *arguments: Argument) -> None:
        words = [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]
        layout = "".join(["d" if isinstance(word, float) else "q" for word in words])
        call = struct.pack(f"q{layout}", _address(self.library, op), *words).ljust(_CALL_BYTES, b"\0")
        if self._recording is None:
            self.library.run(call, 1, self._threads)
        else:
            self._recording.calls.append(call)
            self._recording.arguments.append(arguments)

    def bucket(self, tokens: int) -> int:
        return tokens

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._recording = recording = _Recording()
        try:
            step()
        finally:
            self._recording = None
        calls = b"".join(recording.calls)
        return lambda: self.library.run(calls, len(recording.calls), self._threads)

    def use_threads(self, count: int) -> None:
        torch.get_num_threads()  # torch sets a thread's count on its first use there, which would undo ours
        self.library.limit_this_thread(count)

    def allocate(self, size: int) -> Tensor:
        """Zeros, in a mapping of their own: untouched pages cost nothing, and freeing leaves no hole in the heap."""
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)[:size]

    def new_weight(self, rows: int, columns: int) -> Weight:
        panel = self.library.panel_width()
        size = -(-rows // panel) * panel * columns * self.dtype.itemsize
        size += -size % 64
        if size > len(self._slab):  # weights share slabs, so that small ones get huge pages too
            self._slab = self.allocate(max(size, _SLAB_BYTES))
        data, self._slab = self._slab[:size], self._slab[size:]
        return PackedWeight(self, data, rows, columns)

    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (kv_heads, 2, BLOCK_TOKENS * (head_size + -head_size % 16))

    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        self.call("embed", *_fields(weight), out, tokens, len(tokens), first_token)

    def add(self, residual: Tensor, update: Tensor) -> None:
        self.call("add", residual, update, *residual.shape)

    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm) -> None:
        self.call("norm", out, residual, update, norm.gain, norm.bias, *out.shape, norm.centred, float(norm.epsilon))

    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        adapters = () if routing is None else self._routing_fields(linear, routing, x.shape[0])
        self.call("linear", *_fields(linear.weight), out, x, linear.bias, x.shape[0], *adapters)

    def _routing_fields(self, linear: Linear, routing: Routing, tokens: int) -> tuple[Argument, ...]:
        tables, parts, cell = routing.tables, len(linear.bounds) - 1, (linear.first_module, linear.layer)
        stride = linear.bounds[-1] + parts * ROW_ALIGNMENT
        if self._deltas.shape[0] < tokens * stride:
            self._deltas = torch.empty(2 * tokens * stride, dtype=torch.float32)
        cells = (tables.pointers[cell], tables.ranks[cell], tables.scales[cell], tables.ranks.stride(0))
        return (
            routing.order,
            routing.chunks,
            routing.chunks.shape[0],
            *cells,
            self._deltas,
            stride,
            parts,
            *linear.bounds,
        )

    def _paged_fields(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> tuple[Argument, ...]:
        sizes = (batch.block_tables.shape[1], attention.heads, attention.kv_heads, attention.head_size)
        return (qkv, cache, batch.positions, batch.block_tables, _TYPES[self.dtype], *sizes)

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        pairs = 0 if attention.rotary is None else attention.rotary.shape[1] // 2
        paged = self._paged_fields(qkv, cache, batch, attention)
        self.call("store_kv", *paged, batch.rows, attention.rotary, pairs, qkv.shape[0])

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        reach = 0 if attention.bias is None else attention.bias.shape[1] // 2
        paged = self._paged_fields(qkv, cache, batch, attention)
        options = (attention.causal, attention.window, reach, float(attention.scale), float(attention.soft_cap))
        self.call("attend", *paged, out, batch.tiles, attention.bias, batch.tiles.shape[0], *options)

    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        self.call("activate", out, x, *out.shape, x.shape[1] > out.shape[1], ACTIVATIONS.index(kind))

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.call("log_sum_exp", out, logits, *logits.shape)
        return out

    def cutoff(self, logits: Tensor, filters: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.call("cutoff", out, logits, *logits.shape, filters, torch.empty_like(logits))
        return out

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        out = logits.new_empty(len(logits), 2)
        self.call("pick", out, logits, *logits.shape, temperatures, cutoffs, keys, first_token)
        return out
