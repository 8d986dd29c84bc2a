"""How the memory that is left after the weights goes to KV and to adapters."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from manylora.errors import ManyLoraError, warn
from manylora.model.kv_spec import table_windows
from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec
from manylora.protocol.commands import BLOCK_TOKENS, Loaded, blocks_for, most_blocks
from manylora.protocol.options import Options

# Shares of a rank's free memory. A CPU rank shares its machine, and takes memory only as it is used.
_CPU_KV_SHARE = 0.4  # on a GPU, KV gets all that adapters leave
_ADAPTER_SHARE = {"cpu": 0.3, "cuda": 0.2}  # the least by default. The adapters at hand may take more, from KV
_KEPT_TOKENS_PER_ROW = 2048  # of KV, which those adapters leave, unless that is over half of what the two share
_SPARE_ADAPTERS = 1.125  # room beyond a batch's, to load the next ones; and beyond a replica's part, for shared ones
_HOST_SHARE = 0.3  # of a GPU node, for the adapters of all its ranks
_IDLE_PREFIX_BYTES, _IDLE_STATE_BYTES = 64 << 20, 512 << 20
_STATE_SHARE = 0.5  # the most of the KV's room that recurrent states get
_BATCHED_TOKENS = {"cpu": 192, "cuda": 4096}  # a CPU gains nothing from more, and its activations leave the cache
_TABLES_SHARE = 0.01  # a GPU's pointer tables, as a share of the room for adapters
_MOST_SLOTS = 2**14
LOADING_BYTES = 64 << 20  # on a GPU: DoRA's temporaries, and cuBLAS's workspace for the stream that loads adapters
_USUAL_RANK = 128


def max_outputs(options: Options) -> int:
    """Returns the most rows of logits at once. A limit lets the scoring of a long prompt fit in memory."""
    return max(options.max_batch_size, 64)


def max_source_tokens(options: Options, spec: ModelSpec) -> int:
    """Returns the most tokens in a pass of the encoder, which takes each source whole."""
    return max(options.max_num_batched_tokens or 0, options.max_model_len or spec.max_positions) * bool(
        spec.encoder_layers
    )


def slot_bytes(layout: Layout) -> int:
    """Returns the bytes of one adapter's column in the pointer tables: five addresses, a rank and a scale per cell."""
    return 48 * len(layout.table_rows) * len(layout.layers) + 16


@dataclass(frozen=True)
class LoraScratch:
    """The float32 memory in which Triton's LoRA kernels keep A x. Other back ends have no rows.

    Adapters share one block. One with a higher rank than that holds gets a block of its own, and is charged for it.
    So no adapter changes what the others' recorded steps use.
    """

    rows: int = 0
    shared_rank: int = 0

    @classmethod
    def of(cls, backend: str, options: Options, spec: ModelSpec) -> "LoraScratch":
        if backend != "triton":
            return cls()
        tokens = max(options.max_num_batched_tokens or 0, max_outputs(options), max_source_tokens(options, spec))
        # A linear has up to three parts. A small step splits each sum 16 ways, to keep the GPU busy.
        rows = 3 * max(spec.experts_per_token, 1) * max(tokens, min(16 * tokens, 8192))
        # Bottleneck adapters are commonly half as wide as the model.
        rank = max(_USUAL_RANK, spec.hidden_size) if spec.bottleneck_modules() else _USUAL_RANK
        return cls(rows, rank + -rank % 16)

    def own_width(self, rank: int) -> int:
        """Returns the row length of an adapter's own block, or 0 if it uses the shared one."""
        return rank + -rank % 16 if self.rows and rank > self.shared_rank else 0

    def own_bytes(self, rank: int) -> int:
        return 4 * self.rows * self.own_width(rank)


@dataclass(frozen=True)
class AdaptersAtHand:
    """The adapters that start-up knows of."""

    count: int = 0
    sizes: tuple[tuple[int, int], ...] = ()  # of all or of a sample: the bytes on the fullest rank, and the LoRA rank
    all_resident: bool = False  # whether all should fit at once, and not only those of one batch

    def on_a_replica(self, options: Options) -> int:
        """Returns how many should fit on each replica. The router keeps the replicas' adapters mostly apart."""
        share = self.count / options.dp
        needed = share if self.all_resident else min(share, options.max_batch_size)
        return min(self.count, math.ceil(needed * _SPARE_ADAPTERS))


@dataclass(frozen=True)
class Budgets:
    """The limits that hold on every rank."""

    num_blocks: int
    max_idle_blocks: int  # KV blocks that the prefix cache may keep while no request uses them
    max_model_len: int
    adapter_bytes: int
    host_bytes: int = 0  # for a GPU rank's copies of adapters in host memory
    num_slots: int = 0  # on a GPU, the most resident adapters. A CPU's tables grow, since recording is cheap there.
    max_rows: int = 0  # max_batch_size, or fewer if there are not enough recurrent states
    num_states: int = 0
    max_idle_states: int = 0
    kv_tokens: int = 0  # in requests of full length. With windows, a token of a short one takes more room
    usual_adapter_bytes: int = 0  # the mean of the adapters at hand; 0 if there are none

    @property
    def num_adapters(self) -> int:
        """How many adapters of the usual size fit at once."""
        count = self.adapter_bytes // self.usual_adapter_bytes if self.usual_adapter_bytes else 0
        return min(count, self.num_slots or count)

    def describe_adapter_room(self) -> str:
        room = f"{self.adapter_bytes / 1e6:,.1f} MB on each rank"
        return f"{room}, for {self.num_adapters:,} adapters like those at hand" if self.usual_adapter_bytes else room


def step_tokens(options: Options, device: str) -> int:
    return options.max_num_batched_tokens or max(_BATCHED_TOKENS[device], options.max_batch_size)


def _num_slots(options: Options, adapter_bytes: int, ranks: list[Loaded]) -> int:
    """Returns slots for a running and a waiting batch of distinct adapters, and more where their room is large."""
    affordable = int(adapter_bytes * _TABLES_SHARE) // max(1, *(rank.slot_bytes for rank in ranks))
    slots = max(2 * options.max_batch_size, min(affordable, _MOST_SLOTS))
    return slots + -slots % 16  # with another stride, Triton would compile its kernels again


def blocks_per_request(options: Options, spec: ModelSpec, device: str, tokens: int) -> int:
    """Returns the most KV blocks that a request of that length holds. A source may be as long as its answer."""
    return (2 if spec.encoder_layers else 1) * most_blocks(tokens, table_windows(spec), step_tokens(options, device))


def _kept_for_kv(options: Options, spec: ModelSpec, device: str, rank: Loaded, shared: int) -> int:
    """Returns how much KV keeps of the bytes that it shares with adapters: a usual batch's, and a longest request's."""
    length, rows = options.max_model_len or spec.max_positions, options.max_batch_size
    longest, usual = (
        rank.block_bytes * blocks_per_request(options, spec, device, tokens)
        for tokens in (length, min(length, _KEPT_TOKENS_PER_ROW))
    )
    states = (2 * rows + 2) * rank.state_bytes
    return max(longest + min(max(longest, 2 * rank.state_bytes), states), min(rows * usual + states, shared // 2))


def _adapter_room(
    options: Options, spec: ModelSpec, device: str, ranks: list[Loaded], free: list[int], wanted: int
) -> int:
    """Returns the default room for adapters: their usual share, or as much of `wanted` as KV can spare."""
    least = int(min(free) * _ADAPTER_SHARE[device])
    if wanted <= least:
        return least
    spare = []
    for room, rank in zip(free, ranks, strict=True):
        if device == "cuda":
            shared = room - _num_slots(options, min(wanted, room), ranks) * rank.slot_bytes
        else:
            shared = int(room * (_CPU_KV_SHARE + _ADAPTER_SHARE["cpu"]))
        spare.append(shared - (options.kv_cache_bytes or _kept_for_kv(options, spec, device, rank, shared)))
    return max(least, min(wanted, *spare))


def compute_budgets(
    options: Options,
    spec: ModelSpec,
    device: str,
    ranks: list[Loaded],
    places: list[str],
    hosts: list[str],
    at_hand: AdaptersAtHand | None = None,
) -> Budgets:
    """Divides the ranks' free memory. Ranks with equal `places` share a device's, and with equal `hosts` a node's."""
    sharers = Counter(places)
    free = [rank.free_bytes // sharers[place] for rank, place in zip(ranks, places, strict=True)]
    free = [max(0, room - LOADING_BYTES) for room in free] if device == "cuda" else free
    usual = wanted = 0
    if at_hand and at_hand.sizes:
        scratch = LoraScratch.of(ranks[0].backend, options, spec)
        sizes = [size + scratch.own_bytes(rank) for size, rank in at_hand.sizes]
        usual = math.ceil(sum(sizes) / len(sizes))
        wanted = max(usual * at_hand.on_a_replica(options), *sizes)
    default = _adapter_room(options, spec, device, ranks, free, wanted)
    limits = [options.adapter_cache_bytes, options.host_cache_bytes if device == "cpu" else None]  # one tier on a CPU
    adapter_bytes = min((limit for limit in limits if limit), default=default)
    num_slots = _num_slots(options, adapter_bytes, ranks) if device == "cuda" else 0
    free = [max(0, room - num_slots * rank.slot_bytes) for room, rank in zip(free, ranks, strict=True)]
    if device == "cuda" and options.kv_cache_bytes:
        adapter_bytes = options.adapter_cache_bytes or max(0, min(adapter_bytes, min(free) - options.kv_cache_bytes))
        if options.kv_cache_bytes + adapter_bytes > min(free):
            raise ManyLoraError(
                f"KV and adapters are to get {options.kv_cache_bytes} and {adapter_bytes} bytes, but {min(free)} bytes "
                "are free on a GPU; lower them, or raise gpu_memory_utilization"
            )
    shares = [room - adapter_bytes for room in free]
    if device == "cpu":
        taken = min(adapter_bytes, default)
        shares = [int(room * _CPU_KV_SHARE) - max(0, taken - int(room * _ADAPTER_SHARE["cpu"])) for room in free]
    budgets = _divide_kv(options, spec, device, ranks, [options.kv_cache_bytes or share for share in shares])
    host_bytes = 0
    if device == "cuda":
        on_host = Counter(hosts)
        spare = min(rank.free_host_bytes // on_host[host] for rank, host in zip(ranks, hosts, strict=True))
        host_bytes = options.host_cache_bytes or int(spare * _HOST_SHARE)
    return replace(
        budgets, adapter_bytes=adapter_bytes, host_bytes=host_bytes, num_slots=num_slots, usual_adapter_bytes=usual
    )


def _num_states(options: Options, ranks: list[Loaded], rooms: list[int]) -> tuple[int, int]:
    """Returns how many recurrent states there are, and how many rows. The other states are for the prefix cache."""
    sized = [(room, rank.state_bytes) for room, rank in zip(rooms, ranks, strict=True) if rank.state_bytes]
    if not sized:
        return 0, options.max_batch_size
    states = min(2 * options.max_batch_size + 2, *(int(room * _STATE_SHARE) // size for room, size in sized))
    if states < 2:
        least = int(2 * max(size for _, size in sized) / _STATE_SHARE)
        raise ManyLoraError(f"the model's recurrent layers need a KV cache of {least} bytes; raise kv_cache_bytes")
    return states, min(options.max_batch_size, states - max(1, states // 8))


def _divide_kv(options: Options, spec: ModelSpec, device: str, ranks: list[Loaded], rooms: list[int]) -> Budgets:
    """Divides each rank's room for KV between recurrent states and blocks."""
    states, rows = _num_states(options, ranks, rooms)
    blocks = min(
        (room - states * rank.state_bytes) // rank.block_bytes for room, rank in zip(rooms, ranks, strict=True)
    )
    length, block_bytes = options.max_model_len or spec.max_positions, max(rank.block_bytes for rank in ranks)
    sides, needed = 2 if spec.encoder_layers else 1, partial(blocks_per_request, options, spec, device)
    if blocks < needed(length):
        longest = bisect_right(range(1, length), blocks, key=needed)
        problem = (
            f"the KV cache holds {longest * sides} tokens, and a request of {length} needs "
            f"{needed(length) * block_bytes} bytes on a rank"
        )
        if options.max_model_len or not longest:
            raise ManyLoraError(f"{problem}; lower max_model_len, or raise kv_cache_bytes")
        length = longest
        warn(f"{problem}, so max_model_len is lowered to {length}")

    idle_blocks, idle_states = blocks, states
    if device == "cpu" and not options.kv_cache_bytes:
        idle_blocks = _IDLE_PREFIX_BYTES // block_bytes
        idle_states = max(4, _IDLE_STATE_BYTES // max(1, *(rank.state_bytes for rank in ranks)))
        blocks = min(blocks, options.max_batch_size * needed(length) + idle_blocks)
    blocks = min(blocks, 2**31 - 1)
    return Budgets(
        num_blocks=blocks,
        max_idle_blocks=idle_blocks,
        max_model_len=length,
        adapter_bytes=0,
        max_rows=rows,
        num_states=states,
        max_idle_states=idle_states,
        kv_tokens=blocks * sides * blocks_for(length) * BLOCK_TOKENS // needed(length),
    )
