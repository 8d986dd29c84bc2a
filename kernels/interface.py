"""The ops that a back end provides, and the records that they read.

Ops write into tensors that they are given, and read whatever varies between steps from tensors, so a recorded step
can be replayed on another batch. T is the number of tokens in the step. All tensors are contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

ROW_ALIGNMENT = 16  # elements; every row of an adapter's factors starts at a multiple of it


class Weight(ABC):
    """An [out, in] matrix, in whatever layout its back end multiplies fastest."""

    shape: tuple[int, int]

    @abstractmethod
    def write(self, first_row: int, rows: Tensor) -> None:
        """Fills some rows. Every row is written once, before the first use."""


@dataclass(frozen=True)
class Linear:
    """Modules that share an input, stacked along `out`."""

    weight: Weight
    bias: Tensor | None  # from Kernels.new_vector
    bounds: tuple[int, ...]  # part i makes output columns bounds[i] to bounds[i + 1]
    first_module: int  # part i is row first_module + i of the tables
    layer: int  # counted from this rank's first


@dataclass(frozen=True)
class Norm:
    gain: Tensor  # float32, like the bias
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Tensor | None = None  # float32 [position, 2 * pairs]: cosines, then sines
    causal: bool = True
    window: int = 0  # if not 0, a query sees no key that is this many positions before it, or more
    soft_cap: float = 0  # if not 0, a score s becomes soft_cap * tanh(s / soft_cap), before the bias
    bias: Tensor | None = None  # float32 [heads, 2 * reach + 1], by key minus query position, clamped to the reach


@dataclass(frozen=True)
class Batch:
    """Where each token's context lives. All int32."""

    positions: Tensor  # [T]
    rows: Tensor  # [T]: the token's row of block_tables, or -1 for padding
    tiles: Tensor  # [n, 4]: first token, tokens (0 for padding), context length, row. Runs of one sequence's queries
    block_tables: Tensor  # [rows, blocks]


@dataclass(frozen=True)
class Tables:
    """A column per resident adapter. Factors are row-major, in the engine's dtype, with aligned rows."""

    pointers: Tensor  # int64 [module, layer, slot, 3]: A as [rank, in]; B transposed, [rank, out]; float32 gain or 0
    ranks: Tensor  # int32 [module, layer, slot]; 0 where the adapter leaves the module alone
    scales: Tensor  # float32 [module, layer, slot]
    memory: dict[int, Tensor]  # by slot: the bytes that the column points into


@dataclass(frozen=True)
class Routing:
    """Which adapter each token uses. Tokens in no chunk use the base."""

    tables: Tables
    order: Tensor  # int32 [T]: tokens, grouped by adapter
    chunks: Tensor  # int32 [n, 3]: start in order, length (0 for padding, at most Kernels.chunk_tokens), slot


class Kernels(ABC):
    name: str
    chunk_tokens = 48

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights, adapters and KV
        self.activation_dtype = activation_dtype  # residuals, logits and all sums are float32

    def tile_tokens(self, group: int) -> int:
        """The most queries in a tile, when `group` heads share a KV head."""
        return max(1, 48 // group)

    def use_threads(self, count: int) -> None:  # noqa: B027
        """Sets the cores that the calling thread's torch ops may use."""

    def allocate(self, size: int) -> Tensor:
        """Uninitialised bytes, aligned to 64."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def new_vector(self, values: Tensor) -> Tensor:
        """A float32 copy that vector loads may run past the end of."""
        return torch.nn.functional.pad(values.to(self.device, torch.float32), (0, 64))[: len(values)]

    @abstractmethod
    def new_weight(self, rows: int, columns: int) -> Weight: ...

    @abstractmethod
    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        """Of one layer's keys and values for BLOCK_TOKENS positions. A cache is [blocks, *block_shape]."""

    def bucket(self, tokens: int) -> int | None:
        """The T to which a decode step is padded so that it can be replayed; None if this back end cannot record."""
        return None

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the ops which `step` calls, on the same tensors. They are not run now."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        """out[t] = weight[tokens[t] - first_token], or zeros where there is no such row."""

    def add(self, residual: Tensor, update: Tensor) -> None:
        residual += update

    @abstractmethod
    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm) -> None:
        """residual += update; out = norm(residual). All are [T, hidden]."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        """out = gain * (W x + scale * B A x) + bias, each token and part with its own adapter's factors."""

    @abstractmethod
    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        """Rotates the queries of qkv [T, (heads + 2 kv_heads) * head_size] in place, and stores keys and values."""

    @abstractmethod
    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        """out [T, heads * head_size] = softmax(scale * q K + bias) V, with K and V from the cache alone."""

    @abstractmethod
    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        """out = f(x), or f(first half of x) * second half where x is twice as wide as out."""

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """[rows]; not finite where a logit is NaN or +inf."""

    @abstractmethod
    def cutoff(self, logits: Tensor, filters: Tensor) -> Tensor:
        """[rows]: the lowest logit that passes. filters is [rows, 4]: temperature above 0, top_k, top_p, min_p.

        They apply in that order, as in transformers. Tokens that tie with one that passes also pass.
        """

    @abstractmethod
    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        """[rows, 2]: the best logit + temperature * noise among those that reach the cutoff, and its token.

        The noise is Gumbel, from a hash of the row's two int32 keys and the token, which is first_token + column.
        So the best of several ranks' picks is a sample from the whole vocabulary. Ties go to the lowest token.
        """
