"""How the memory that is left after the weights goes to KV and to adapters."""

from collections import Counter
from dataclasses import dataclass

from manylora.errors import ManyLoraError, warn
from manylora.model.spec import ModelSpec
from manylora.protocol.commands import BLOCK_TOKENS, Loaded, blocks_for
from manylora.protocol.options import Options

# Shares of a rank's free memory. A CPU rank shares its machine, and takes memory only as it is used.
_CPU_KV_SHARE = 0.4  # on a GPU, KV gets all that adapters leave
_ADAPTER_SHARE = {"cpu": 0.3, "cuda": 0.2}
_HOST_SHARE = 0.3  # of a GPU node, for the adapters of all its ranks
_IDLE_PREFIX_BYTES = 64 << 20


@dataclass(frozen=True)
class Budgets:
    """The limits that hold on every rank."""

    num_blocks: int
    max_idle_blocks: int  # KV blocks that the prefix cache may keep while no request uses them
    max_model_len: int
    adapter_bytes: int
    host_bytes: int = 0  # for a GPU rank's copies of adapters in host memory


def compute_budgets(
    options: Options, spec: ModelSpec, device: str, ranks: list[Loaded], places: list[str], hosts: list[str]
) -> Budgets:
    """Divides the ranks' free memory. Ranks with equal `places` share a device's, and with equal `hosts` a node's."""
    sharers = Counter(places)
    free = [rank.free_bytes // sharers[place] for rank, place in zip(ranks, places, strict=True)]
    limits = [options.adapter_cache_bytes, options.host_cache_bytes if device == "cpu" else None]  # one tier on a CPU
    adapter_bytes = min((limit for limit in limits if limit), default=int(min(free) * _ADAPTER_SHARE[device]))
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
        return Budgets(min(blocks, 2**31 - 1), blocks, length, adapter_bytes, host_bytes)
    if options.kv_cache_bytes:
        return Budgets(min(blocks, 2**31 - 1), blocks, length, adapter_bytes)
    idle = _IDLE_PREFIX_BYTES // block_bytes
    return Budgets(min(blocks, options.max_batch_size * blocks_per_request + idle), idle, length, adapter_bytes)
