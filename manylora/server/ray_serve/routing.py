"""Which copy gets a request: the same one for an adapter, until that copy is much busier than the others.

Serve's model multiplexing keeps an adapter on one copy until that is full, so a new copy would stay idle.
"""

import hashlib
from collections.abc import Mapping

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# A copy keeps its adapters' requests up to this multiple of the mean load, plus a few that any batch has room for.
_MOST_OF_MEAN = 1.25
_SPARE_REQUESTS = 4


def ranked_copies(adapter: str, loads: Mapping[str, int]) -> list[str]:
    """Returns the copies, best first, given each one's open requests.

    This is rendezvous hashing with bounded loads. Every ingress gets the same order without sharing any state,
    and a new copy takes only its own share of the adapters.
    """
    most = _MOST_OF_MEAN * sum(loads.values()) / max(1, len(loads)) + _SPARE_REQUESTS

    def order(copy: str) -> tuple[bool, bytes]:
        return loads[copy] > most, hashlib.blake2b(ascii((adapter, copy)).encode(), digest_size=8).digest()

    return sorted(loads, key=order)


class AdapterRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve takes the least busy replica of the first list that has one with room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve would spin while every copy is full
        if not (adapter := pending_request.metadata.multiplexed_model_id):
            return [candidate_replicas]
        copies = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(each.replica_id) or 0 for name, each in copies.items()}
        return [[copies[name]] for name in ranked_copies(adapter, loads)]
