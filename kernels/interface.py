"""The ops that a back end provides, and the records that they read.

Ops write into tensors that they are given, and read whatever varies between steps from tensors. So a recorded step
can be replayed on another batch. T is the number of tokens in the step. All tensors are contiguous.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.kernels.stream import Stream
from manylora.model.weight_format import WeightFormat
from manylora.protocol.commands import Ints
from manylora.storage.quantised import Block

ROW_ALIGNMENT = 16  # elements; every row of an adapter's factors starts at a multiple of it

Cell = tuple[int, int]  # in the pointer tables: a module's row, and a layer counted from this rank's first


class Weight:
    """An [out, in] matrix, in whatever layout its back end multiplies fastest."""

    shape: tuple[int, int]
    tensors: list[Tensor]  # that hold its values, perhaps with those of other weights


class FloatWeight(Weight, ABC):
    @abstractmethod
    def write(self, first_row: int, rows: Tensor) -> None:
        """Fills some rows. Every row is written once, before the first use."""


class QuantisedWeight(Weight, ABC):
    @abstractmethod
    def write(self, first_row: int, rows: Block) -> None:
        """Fills some rows, likewise. The block has the format and the groups that this weight was made with."""


@dataclass(frozen=True)
class LoraCut:
    """The columns that this rank's factors have, where both are cut over TP. Gains and offsets have all columns."""

    inputs: range  # of x, in A
    outputs: range | None  # of a linear with one part, in B; None for all


@dataclass(frozen=True)
class Linear:
    """Modules that share an input, stacked along `out`."""

    weight: Weight
    bias: Tensor | None  # from Kernels.new_bias. With experts, it has each one's `out` values in turn
    bounds: tuple[int, ...]  # part i makes output columns bounds[i] to bounds[i + 1]
    cell: Cell  # the first part's; the following rows have the other parts
    # For each weight of `stack`: that matrix of every expert on this rank, with the weight itself first. They come
    # from one call of Kernels.new_weights or Kernels.new_quantised_stack.
    experts: tuple[tuple[Weight, ...], ...] = ()
    below: tuple[Weight, ...] = ()  # the rows after those of `weight`, where the parts are not quantised alike
    cut: LoraCut | None = None  # with one, A x is summed over the TP ranks by Routing.exchange

    @property
    def stack(self) -> list[tuple[int, Weight]]:
        """Each of the weights, after its first output column."""
        weights = (self.weight, *self.below)
        return list(zip(accumulate((each.shape[0] for each in weights), initial=0), weights, strict=False))


@dataclass(frozen=True)
class Norm:
    gain: Tensor  # float32, like the bias
    epsilon: float
    cell: Cell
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
    bias_by_key: bool = False  # the bias is indexed by the key's position, and not by the distance
    kv_scales: tuple[float, float] = (1, 1)  # an FP8 cache holds keys and values divided by these, within ±448
    query_scales: Tensor | None = None  # float32 [position]: multiplies the queries as they are rotated
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, whose value is zero


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net's sizes on this rank, and its constants from Kernels.new_vector."""

    key_heads: int
    value_heads: int  # value head h reads the query and the key of head h // (value_heads // key_heads)
    key_size: int
    value_size: int
    convolution: Tensor  # float32 [taps, channels]. The last tap multiplies the token itself
    decay_rates: Tensor  # float32 [value_heads]
    decay_biases: Tensor  # float32 [value_heads]


@dataclass(frozen=True)
class Recurrence:
    """Which state each token updates. All int32."""

    runs: Tensor  # [n, 4], at most one per sequence: first token, tokens (0 for padding), first position, state
    saves: Tensor  # [T]: another state, which gets a copy of the sequence's as it is after this token; or -1


@dataclass(frozen=True)
class StepShape:
    """What a recorded step has in common with every step that replays it."""

    tokens: int  # T
    max_rows: int  # the most sequences
    has_prompts: bool  # whether a sequence may have several tokens
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Batch:
    """Where each token's context lives. All int32."""

    positions: Tensor  # [T]
    rows: Tensor  # [T]: the token's row of block_tables, or -1 for padding
    tiles: Tensor  # [n, 4] runs of a sequence's queries: first token, tokens (0 for padding), context length, row
    block_tables: Tensor  # [rows, blocks]
    tasks: tuple[Tensor, ...] = ()  # from Kernels.attention_tasks


@dataclass(frozen=True)
class Tables:
    """The pointer tables, with a slot per resident adapter. Factors are row-major and in the engine's dtype.

    A stack of experts has one cell, with one rank and one scale. Each of its addresses is that of this rank's first
    expert, and the others follow with no gap: `rank` padded rows apart for A and B, and for a vector, its length
    rounded up to ROW_ALIGNMENT.
    """

    pointers: Tensor  # int64 [module, layer, slot, 3]: A as [rank, in]; B transposed, [rank, out]; float32 gain or 0
    ranks: Tensor  # int32 [module, layer, slot]; 0 where the adapter leaves the module alone
    scales: Tensor  # float32 [module, layer, slot]
    # int64 [module, layer, slot, 2]: float32 vectors or 0. For a linear, an offset [out] and a weight per row of A;
    # for a norm, the bias and the gain that replace its own; for a bottleneck, an offset, and a bias per row of A
    # followed by its activation's index in ACTIVATIONS.
    extras: Tensor
    memory: dict[int, Tensor]  # by slot: the bytes that the slot's pointers point into
    # int64 [slot, 2]: the address of float32 memory that holds A x between two launches, and the length of its rows,
    # which is a multiple of 16 and at least the adapter's rank. Only the Triton back end reads it.
    scratch: Tensor
    scratch_rows: int


@dataclass(frozen=True)
class Exchange:
    """Sums A x over the TP ranks, as float32 [place in order, part, width]. What no adapter writes holds anything."""

    all_reduce: Callable[[Tensor], None]
    width: int  # a multiple of 16, and at least the rank of each of the step's cut LoRAs. A recording freezes it


@dataclass(frozen=True)
class Routing:
    """Which adapter each token uses. Tokens in no chunk use the base."""

    tables: Tables
    order: Tensor  # int32 [T]: tokens, grouped by adapter
    chunks: Tensor  # int32 [n, 4]: start in order, length (0 for padding, at most Kernels.chunk_tokens), slot, expert
    num_chunks: Tensor  # int32 [1]: only padding comes after that many
    slots: Tensor  # int32 [T]: each token's slot, or -1 for the base
    bottlenecks: frozenset[str] = frozenset()  # the modules where any of these adapters has one
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Gating:
    """How a router's scores choose experts."""

    choices: int  # for each token: the best by score, and of equal ones the lowest
    held: range  # the experts on this rank. Dispatch, Linear and Tables count them from the first of these
    renormalises: bool = True  # the weights are the softmax of the chosen scores, and not of all scores


@dataclass(frozen=True)
class Dispatch:
    """Each token's choice of experts, as rows of a matrix that is sorted by expert and then by adapter."""

    places: Tensor  # int32 [T, choices]: the sorted row of each choice, or -1 for an expert that is not held
    weights: Tensor  # float32 [T, choices]
    bounds: Tensor  # int32 [held + 1]: expert e has rows bounds[e] to bounds[e + 1]. Later rows hold anything
    # For the sorted rows. Each expert in turn has a copy of every chunk that chose it, cut to the tokens that did. So
    # there is a chunk only for the pairs of expert and adapter that occur. Entries from num_chunks on are not written.
    routing: Routing | None


class Kernels(ABC):
    name: str

    def __init__(self, stream: Stream, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.stream, self.device = stream, stream.device
        self.dtype = dtype  # of adapters, and of weights and KV unless those are quantised
        self.activation_dtype = activation_dtype  # residuals, logits and all sums are float32

    def chunk_tokens(self, tokens: int) -> int:
        """Returns the most tokens in a chunk of a Routing, when T is `tokens`."""
        return 48

    def tile_tokens(self, shape: StepShape) -> int:
        """Returns the most tokens in a tile of a Batch."""
        return max(1, (48 if shape.has_prompts else 16) * shape.kv_heads // shape.heads)

    def attention_tasks(self, tiles: Ints, keys: Ints, shape: StepShape) -> tuple[Ints, ...]:
        """Returns what `attend` needs beside the tiles, in sizes that depend only on `shape`.

        `keys` has the number of keys that each tile reads. It guides only how the work is shared out.
        """
        return ()

    def in_background(self) -> "Kernels":
        """Returns the back end for use on the calling background thread, where it takes no cores from the steps."""
        return self

    def release(self) -> None:
        """Gives the system back the memory of all weights and recordings that have been dropped."""
        self.stream.release()

    def allocate(self, size: int) -> Tensor:
        """Returns uninitialised bytes, aligned to 64."""
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def buffer(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns an uninitialised [rows, width] tensor, by default in the activation type."""
        dtype = dtype or self.activation_dtype
        return self.allocate(rows * width * dtype.itemsize).view(dtype).view(rows, width)

    def new_vector(self, values: Tensor) -> Tensor:
        """Returns a float32 copy with padding behind it, since vector loads may run past the end."""
        return torch.nn.functional.pad(values.to(self.device, torch.float32), (0, 64))[: len(values)]

    def new_bias(self, values: Tensor) -> Tensor:
        return self.new_vector(values)

    def new_weight(self, rows: int, columns: int) -> FloatWeight:
        return self.new_weights(1, rows, columns)[0]

    @abstractmethod
    def new_weights(self, count: int, rows: int, columns: int) -> tuple[FloatWeight, ...]:
        """Returns `count` empty matrices of one shape, which lie end to end in memory."""

    @abstractmethod
    def new_quantised(self, format: WeightFormat, rows: int, groups: Tensor, *, rounds_inputs: bool) -> QuantisedWeight:
        """Returns an empty quantised matrix, with a Block's `groups`. It serves `linear` and `embed`.

        With `rounds_inputs`, W x may be taken with x rounded to 8 bits, each token by itself. LoRA reads x as it is.
        """

    def new_quantised_stack(
        self, format: WeightFormat, rows: int, groups: Sequence[Tensor], *, rounds_inputs: bool
    ) -> tuple[QuantisedWeight, ...]:
        """Returns a matrix for each expert's `groups`, which mostly are equal. They also serve `expert_linear`."""
        return tuple(self.new_quantised(format, rows, own, rounds_inputs=rounds_inputs) for own in groups)

    @abstractmethod
    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        """Returns the shape of one layer's KV for BLOCK_TOKENS positions. A cache is [blocks, *block_shape].

        It is in the engine's dtype, or else uint8, for E4M3 floats.
        """

    def new_dispatch(self, tokens: int, gating: Gating, routing: Routing | None) -> Dispatch:
        """Returns an empty Dispatch, for `dispatch` to fill."""

        def ints(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=self.device)

        choices, experts = gating.choices, len(gating.held)
        if routing is not None:
            rows = torch.arange(tokens * choices, dtype=torch.int32, device=self.device)
            most_chunks = min(experts * len(routing.chunks), len(rows))
            routing = replace(routing, order=rows, chunks=ints(most_chunks, 4), num_chunks=ints(1), slots=ints(0))
        return Dispatch(ints(tokens, choices), ints(tokens, choices).view(torch.float32), ints(experts + 1), routing)

    def bucket(self, tokens: int, max_tokens: int, *, has_prompts: bool) -> int | None:
        """Returns the T, at most `max_tokens`, to which a step is padded for replay; or None if it is not recorded."""
        return None

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays the ops which `step` calls, on the same tensors. They are not run now."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, out: Tensor, weight: Weight, tokens: Tensor, first_token: int) -> None:
        """out[t] = weight[tokens[t] - first_token], or zeros where there is no such row."""

    @abstractmethod
    def adapt_embedding(self, out: Tensor, tokens: Tensor, owned: range, cell: Cell, routing: Routing) -> None:
        """out[t] = gain * (out[t] + scale * B A[:, tokens[t]]), for the tokens in `owned`.

        This module's A is stored transposed and unpadded, as [token - owned.start, rank].
        """

    def add(self, out: Tensor, x: Tensor, y: Tensor | None = None, scale: float = 1) -> None:
        """out = scale * x + y. `out` may be x, and each of them may be float32 or in the activation type."""
        if y is not None:
            torch.add(y, x, alpha=scale, out=out)
        else:
            torch.mul(x, scale, out=out)

    @abstractmethod
    def norm(self, out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm, routing: Routing | None) -> None:
        """residual += update; out = norm(residual). All are [T, hidden], and `out` may be the residual."""

    @abstractmethod
    def norm_in_place(self, x: Tensor, column: int, count: int, norm: Norm, routing: Routing | None) -> None:
        """Normalises `count` vectors that lie side by side in each row of x, from `column` on."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, linear: Linear, routing: Routing | None) -> None:
        """out = gain * (W x + scale * B (weights * A x)) + bias + offset, each token and part by its own adapter.

        out is in the activation type, or float32. With a Routing, a linear that has a `cut` makes one all-reduce.
        """

    @abstractmethod
    def bottleneck(self, out: Tensor, x: Tensor, cell: Cell, routing: Routing) -> None:
        """out += scale * B f(A x + bias) + offset, each token by its own adapter. `out` may be x, or float32."""

    @abstractmethod
    def dispatch(self, out: Tensor, x: Tensor, scores: Tensor, gating: Gating, routing: Routing | None) -> Dispatch:
        """Copies each token of x to a row of out [T * choices, hidden] for each held expert that its scores choose.

        scores is float32 [T, experts], for all the model's experts.
        """

    @abstractmethod
    def expert_linear(self, out: Tensor, x: Tensor, linear: Linear, dispatch: Dispatch) -> None:
        """`linear` on the sorted rows, each with its expert's weight and bias, and that expert's LoRA factors."""

    @abstractmethod
    def combine(self, out: Tensor, x: Tensor, dispatch: Dispatch) -> None:
        """out[t] = the weighted sum of token t's rows of x, in the order of its choices; or zeros if it has none."""

    @abstractmethod
    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        """Rotates the queries of qkv [T, (heads + 2 kv_heads) * head_size] in place, and stores keys and values."""

    @abstractmethod
    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        """out [T, heads * head_size] = softmax(scale * q K + bias) V, with K and V from the cache alone.

        A row of qkv needs to hold only the queries. A block that lies wholly behind the window of a tile's first query
        may belong to another sequence by now, and may hold NaN.
        """

    @abstractmethod
    def delta_net(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, recurrence: Recurrence, net: DeltaNet
    ) -> None:
        """Takes each run's tokens through a gated delta net, in order. All arithmetic is float32.

        qkv [T, channels] has the key heads' queries, then their keys, then the value heads' values, and may be
        overwritten. The last 2 * value_heads columns of gates [T, any] are b, then a. For each value head and token:

            q, k, v = silu(the causal convolution of qkv), with q and k divided by sqrt(their sum of squares + 1e-6)
            S *= exp(-decay_rate * softplus(a + decay_bias))
            S += outer(k, sigmoid(b) * (v - k S))
            out = q S / sqrt(key_size)

        out is [T, value_heads * value_size]. A row of states, float32 [states, KVSpec.state_floats], has every S and
        the convolution's last taps - 1 inputs, in the back end's own order. A run from position 0 starts from zeros,
        whatever its state holds.
        """

    @abstractmethod
    def activate(self, out: Tensor, x: Tensor, kind: str) -> None:
        """out = f(x), or f(first half of x) * second half where x is twice as wide as out."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, kind: str) -> None:
        """x *= f(the first columns of gates). If gates has only one column, that serves the whole row."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """Returns log(sum(exp(logits))) as [rows]. It is not finite where a logit is NaN or +inf."""

    @abstractmethod
    def penalise(self, logits: Tensor, counts: Tensor, rows: Tensor, penalties: Tensor) -> None:
        """Applies penalties in place. rows is int32 [n, 2]: a row of logits, and its row of counts.

        counts is int32, and at least as wide as logits: twice the times that the answer has the token, plus 1 if the
        prompt has it. penalties is [n, 4]: repetition, presence, frequency, and the score from which the first scales.
        The repetition penalty counts the prompt too, as in transformers. The others count the answer, as at OpenAI.
        """

    @abstractmethod
    def cutoff(self, logits: Tensor, filters: NDArray[np.float32]) -> Tensor:
        """Returns each row's lowest logit that passes. filters is [rows, 4]: temperature above 0, top_k, top_p, min_p.

        The filters apply in that order, as in transformers. Tokens that tie with one that passes also pass.
        """

    def sharded_cutoff(
        self, logits: Tensor, filters: NDArray[np.float32], widest: int, all_gather: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`cutoff` for rows that are split over TP ranks, which all call this. None has over `widest` columns."""
        own = torch.nn.functional.pad(logits, (0, widest - logits.shape[1]), value=-torch.inf)
        return self.cutoff(all_gather(own).transpose(0, 1).reshape(len(logits), -1).contiguous(), filters)

    @abstractmethod
    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor, first_token: int) -> Tensor:
        """Returns [rows, 2]: the best logit + temperature * noise among those that reach the cutoff, and its token.

        The noise is Gumbel, from a hash of the row's two int32 keys and the token, which is first_token + column.
        So the best of several ranks' picks is a sample from the whole vocabulary. Ties go to the lowest token.
        """
