"""Who holds what: a claim belongs to a call, and a call to a tenant."""

from dataclasses import dataclass, field

from manylora.cluster.scheduling.adapter_cache import CachedAdapter
from manylora.protocol.messages import Owner

ROWS, BLOCKS, ADAPTER_BYTES = range(3)  # the resources, as indices into `held`


@dataclass(eq=False, slots=True, kw_only=True)
class Holder:
    pinned: dict[CachedAdapter, dict["Claim", None]] = field(default_factory=dict)  # with the claims that pin each


@dataclass(eq=False, slots=True, kw_only=True)
class TenantShare(Holder):
    """A tenant's counts are in the policy's arrays, under this index."""

    index: int
    running: dict[int, dict["Claim", None]] = field(default_factory=dict)  # by priority, in order of admission
    crowded: dict["CallShare", None] = field(default_factory=dict)  # its calls that have several claims running


@dataclass(eq=False, slots=True, kw_only=True)
class CallShare(Holder):
    """The claims of one call that have the same priority."""

    tenant: TenantShare
    priority: int
    held: list[int] = field(default_factory=lambda: [0, 0, 0])
    running: dict["Claim", None] = field(default_factory=dict)  # in order of admission
    num_claims: int = 0
    due: int = 0  # of the claim that was admitted last


@dataclass(eq=False, slots=True, kw_only=True)
class Claim:
    """A request's need for an adapter on the ranks, and for room in the batch. With no width, it is a preload."""

    request: int
    owner: Owner
    adapter: CachedAdapter | None
    width: int = 0  # the rows that it takes in the batch: the most sequences that it will have at once
    call: CallShare = field(init=False)  # the policy sets this
    held: list[int] = field(default_factory=lambda: [0, 0])  # rows and blocks
    is_pinned: bool = False
    times_overtaken: int = 0
    due: int = 0  # its prompt's place among the others: the count of all prompt tokens at which it should be done
    last_prompt_step: int = 0  # the latest step that admitted it, or had part of its prompt
