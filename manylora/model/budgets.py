"""How the memory that is left after the weights goes to KV and to adapters."""

from collections import Counter
from dataclasses import dataclass

from manylora.errors import ManyLoraError, warn
from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec
from manylora.protocol.commands import BLOCK_TOKENS, Loaded, blocks_for
from manylora.protocol.options import Options

# Shares of a rank's free memory. A CPU rank shares its machine, and takes memory only as it is used.
_CPU_KV_SHARE = 0.4  # on a GPU, KV gets all that adapters leave
_ADAPTER_SHARE = {"cpu": 0.3, "cuda": 0.2}
_HOST_SHARE = 0.3  # of a GPU node, for the adapters of all its ranks
_IDLE_PREFIX_BYTES = 64 << 20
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
class Budgets:
    """The limits that hold on every rank."""

    num_blocks: int
    max_idle_blocks: int  # KV blocks that the prefix cache may keep while no request uses them
    max_model_len: int
    adapter_bytes: int
    host_bytes: int = 0  # for a GPU rank's copies of adapters in host memory
    num_slots: int = 0  # on a GPU, the most resident adapters. A CPU's tables grow, since recording is cheap there.


def _num_slots(options: Options, adapter_bytes: int, ranks: list[Loaded]) -> int:
    """Returns slots for a running and a waiting batch of distinct adapters, and more where their room is large."""
    affordable = int(adapter_bytes * _TABLES_SHARE) // max(1, *(rank.slot_bytes for rank in ranks))
    slots = max(2 * options.max_batch_size, min(affordable, _MOST_SLOTS))
    return slots + -slots % 16  # with another stride, Triton would compile its kernels again


def compute_budgets(
    options: Options, spec: ModelSpec, device: str, ranks: list[Loaded], places: list[str], hosts: list[str]
) -> Budgets:
    """Divides the ranks' free memory. Ranks with equal `places` share a device's, and with equal `hosts` a node's."""
    sharers = Counter(places)
    free = [rank.free_bytes // sharers[place] for rank, place in zip(ranks, places, strict=True)]
    free = [max(0, room - LOADING_BYTES) for room in free] if device == "cuda" else free
    limits = [options.adapter_cache_bytes, options.host_cache_bytes if device == "cpu" else None]  # one tier on a CPU
    adapter_bytes = min((limit for limit in limits if limit), default=int(min(free) * _ADAPTER_SHARE[device]))
    num_slots = _num_slots(options, adapter_bytes, ranks) if device == "cuda" else 0
    free = [max(0, room - num_slots * rank.slot_bytes) for room, rank in zip(free, ranks, strict=True)]
    if device == "cuda" and options.kv_cache_bytes:
        adapter_bytes = options.adapter_cache_bytes or max(0, min(adapter_bytes, min(free) - options.kv_cache_bytes))
        if options.kv_cache_bytes + adapter_bytes > min(free):
            raise ManyLoraError(
                f"KV and adapters are to get {options.kv_cache_bytes} and {adapter_bytes} bytes, but {min(free)} bytes "
                "are free on a GPU; lower them, or raise gpu_memory_utilization"
            )
    shares = [room - adapter_bytes if device == "cuda" else int(room * _CPU_KV_SHARE) for room in free]
    blocks = min(
        (options.kv_cache_bytes or share) // rank.block_bytes for share, rank in zip(shares, ranks, strict=True)
    )

    length, block_bytes = options.max_model_len or spec.max_positions, max(rank.block_bytes for rank in ranks)
    sides = 2 if spec.encoder_layers else 1  # the source and the answer may each be that long
    blocks_per_request = sides * blocks_for(length)
    if blocks < blocks_per_request:
        problem = (
            f"the KV cache holds {max(blocks, 0) * BLOCK_TOKENS} tokens, and a request of {length} needs "
            f"{blocks_per_request * block_bytes} bytes on a rank"
        )
        if options.max_model_len or blocks < sides:
            raise ManyLoraError(f"{problem}; lower max_model_len, or raise kv_cache_bytes")
        length = blocks // sides * BLOCK_TOKENS
        warn(f"{problem}, so max_model_len is lowered to {length}")

    if device == "cuda":
        on_host = Counter(hosts)
        spare = min(rank.free_host_bytes // on_host[host] for rank, host in zip(ranks, hosts, strict=True))
        host_bytes = options.host_cache_bytes or int(spare * _HOST_SHARE)
        return Budgets(min(blocks, 2**31 - 1), blocks, length, adapter_bytes, host_bytes, num_slots)
    if options.kv_cache_bytes:
        return Budgets(min(blocks, 2**31 - 1), blocks, length, adapter_bytes)
    idle = _IDLE_PREFIX_BYTES // block_bytes
    return Budgets(min(blocks, options.max_batch_size * blocks_per_request + idle), idle, length, adapter_bytes)
