"""Who is served next, and who gives way. The same rules share out rows, KV blocks and adapter memory.

Tenants get tokens in proportion to their weights. While any tenant waits, each is charged for the tokens that are
computed for it, and free room goes to the one that has had the least for its weight. Within a tenant, a lower priority
number goes first, and calls of one priority get equal numbers of rows.

A claim that finds no room may take it from a tenant, or from a call of its own tenant, that would still hold as much as
the claim's own. So no two owners take the same room back and forth. The exception is a single large claim, such as a
beam search. It cannot give up a part of its room, so it takes turns with smaller ones.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.adapter_cache import CachedAdapter
from manylora.cluster.scheduling.line import Line
from manylora.cluster.scheduling.shares import ADAPTER_BYTES, BLOCKS, ROWS, CallShare, Claim, Holder, TenantShare
from manylora.protocol.commands import Ints
from manylora.protocol.messages import CoreConfig

# A row that is held counts as this many steps' tokens. Charges alone would come too late: every free row would go to
# one tenant until it had caught up, and then every one to the other.
HORIZON_STEPS = 64
# Nothing is taken from an owner that holds less than this part. With so many owners, room soon comes free anyway.
_SMALL_PART = 1 / 32


class Policy:
    def __init__(self, config: CoreConfig) -> None:
        self._capacity = (config.max_rows, config.num_blocks)
        self._largest_debt = HORIZON_STEPS * (config.max_rows + config.max_step_tokens)  # in tokens
        self._step_tokens = config.max_step_tokens
        self._largest_weight = 0.0
        self._tenants: list[TenantShare] = []
        self._by_name: dict[str, TenantShare] = {}
        self._calls: dict[tuple[int, int], CallShare] = {}  # by the call's id and the priority
        # By tenant:
        self._weights = np.zeros(0)
        self._debts = np.zeros(0)  # its tokens for its weight, beyond those of the waiting tenant that has had least
        self._held = np.zeros((3, 0))
        self._num_running = np.zeros(0, np.int64)

        self._large_above = (max(1, _SMALL_PART * config.max_rows), config.num_blocks / 2)
        self._large: tuple[dict[Claim, None], ...] = ({}, {})  # by rows, and by blocks
        self._prompt_tokens = 0  # computed so far, for everyone
        self.needing_adapters = Line(self.usage)
        self.needing_rows = Line(self.usage)  # each has room for its adapter, which may still be loading

    def usage(self, tenant: int | slice) -> Any:
        """What a tenant has had, and is about to have, for its weight."""
        return self._debts[tenant] + HORIZON_STEPS / self._weights[tenant] * self._held[ROWS, tenant]

    def has_adapters(self, claim: Claim) -> bool:
        """Whether its tenant has pinned any."""
        return bool(claim.call.tenant.pinned)

    def is_flooding(self, claim: Claim, beside: Claim) -> bool:
        """Whether the first claim's tenant holds most of the batch, and the other's is far behind it."""
        ours, theirs = claim.call.tenant.index, beside.call.tenant.index
        return bool(2 * self._held[ROWS, ours] > self._capacity[ROWS] and 4 * self.usage(theirs) < self.usage(ours))

    def due(self, claim: Claim, prompt_tokens: int) -> int:
        """The count of all prompt tokens at which this prompt should be done.

        In this order, a short prompt passes a long one, but never one of its own call.
        """
        return max(claim.call.due, self._prompt_tokens) + prompt_tokens

    def prompt_rank(self, claim: Claim, due: int) -> tuple[float, bool, int]:
        """Prompts are computed in this order.

        Usage counts only in whole steps. Otherwise each tenant's prompt would yield to the next after one chunk.
        """
        call = claim.call
        steps = self.usage(call.tenant.index) * self._largest_weight // self._step_tokens
        return steps, call.priority > min(call.tenant.running, default=call.priority), due

    # Keeping count

    def join(self, claim: Claim) -> None:
        owner = claim.owner
        tenant = self._by_name.get(owner.tenant) or self._add_tenant(owner.tenant)
        self._weights[tenant.index] = owner.weight
        self._largest_weight = max(self._largest_weight, owner.weight)
        if (key := (owner.call, owner.priority)) not in self._calls:
            self._calls[key] = CallShare(tenant=tenant, priority=owner.priority)
        claim.call = self._calls[key]
        claim.call.num_claims += 1

    def leave(self, claim: Claim) -> None:
        claim.call.num_claims -= 1
        if not claim.call.num_claims:
            del self._calls[claim.owner.call, claim.owner.priority]

    def count_pin(self, claim: Claim) -> None:
        """Notes that `claim.is_pinned` has changed."""
        if adapter := claim.adapter:
            call = claim.call
            call.held[ADAPTER_BYTES] += _count_pin(call, claim, adapter)
            self._held[ADAPTER_BYTES, call.tenant.index] += _count_pin(call.tenant, claim, adapter)

    def start(self, claim: Claim, step: int, prompt_tokens: int) -> None:
        call, tenant = claim.call, claim.call.tenant
        claim.last_prompt_step, claim.times_overtaken = step, 0
        claim.due = call.due = self.due(claim, prompt_tokens)
        call.running[claim] = tenant.running.setdefault(call.priority, {})[claim] = None
        if len(call.running) > 1:
            tenant.crowded[call] = None
        self._count_rows(claim, 1)

    def stop(self, claim: Claim) -> None:
        call, tenant = claim.call, claim.call.tenant
        del call.running[claim], tenant.running[call.priority][claim]
        if not tenant.running[call.priority]:
            del tenant.running[call.priority]
        if len(call.running) == 1:
            del tenant.crowded[call]
        self._count_rows(claim, -1)

    def hold(self, claim: Claim, resource: int, change: int) -> None:
        claim.held[resource] += change
        claim.call.held[resource] += change
        self._held[resource, claim.call.tenant.index] += change
        if claim.held[resource] > self._large_above[resource]:
            self._large[resource][claim] = None
        else:
            self._large[resource].pop(claim, None)

    def charge(self, claim: Claim, tokens: int) -> None:
        self._debts[claim.call.tenant.index] += tokens / self._weights[claim.call.tenant.index]

    def charge_step(self, tenants: Ints, tokens: Ints, prompt_tokens: int, prefilling: Ints) -> None:
        """Enters a step's tokens, by segment. The tenants in `prefilling` still wait. If none waits, debts lapse."""
        self._prompt_tokens += prompt_tokens
        if len(self._tenants) == 1:
            self._debts[0] = 0
            return
        is_waiting = self.needing_adapters.has_tenant | self.needing_rows.has_tenant
        is_waiting[prefilling] = True
        self._debts += np.bincount(tenants, tokens, len(self._tenants)) / self._weights
        least = self._debts[is_waiting].min() if is_waiting.any() else np.inf
        self._debts = np.minimum(np.maximum(self._debts - least, 0), self._largest_debt / self._weights)

    # Giving way

    def victim(self, claim: Claim, resource: int, need: int, step: int) -> Claim | None:
        """A running claim that should give up its rows or blocks to this one, which needs so many."""
        call, tenant = claim.call, claim.call.tenant
        small = _SMALL_PART * self._capacity[resource]
        could_give = (self._held[resource] > small) & (self._num_running > 1)
        if (other := self._fullest(resource, could_give)) and other is not tenant:
            victim = _least_deserving(other, resource)
            if self._tenant_may_take(tenant, other, resource, need, victim.held[resource]):
                return victim
        if tenant.running:
            victim = _least_deserving(tenant, resource)
            is_spared = victim.call.priority == call.priority and victim.call.held[resource] <= small
            if not is_spared and _call_may_take(call, victim.call, resource, need, victim.held[resource]):
                return victim
        # A large claim takes turns only with calls that have nothing running.
        for large in () if call.running else self._past_their_turn(resource, step):
            giver = large.call.tenant
            if giver is tenant:
                may_displace = large.call.priority >= call.priority
            else:
                ours = self._held[resource, tenant.index]
                theirs = self._held[resource, giver.index] / self._weights[giver.index]
                may_displace = not ours or (ours + need) / self._weights[tenant.index] < theirs
            if may_displace and need < large.held[resource]:
                return large
        return None

    def victim_of_growth(self, youngest: Claim, step: int) -> Claim:
        """The running claim that gives up its blocks when none is free. Of equals, the oldest always goes on."""
        tenant = self._fullest(BLOCKS, self._num_running > 1)
        fullest = self._fullest(BLOCKS, self._num_running > 0)
        if fullest is not tenant:
            for large in self._past_their_turn(BLOCKS, step):
                if large.call.tenant is fullest and large is not youngest:
                    return large
        return _least_deserving(tenant, BLOCKS) if tenant else youngest

    def _past_their_turn(self, resource: int, step: int) -> list[Claim]:
        """The large claims that have had their turn. A turn begins once the prompt is done, so each makes progress."""
        return [claim for claim in self._large[resource] if step >= claim.last_prompt_step + HORIZON_STEPS]

    def victims_for_adapter(self, claim: Claim) -> list[Claim]:
        """The claims that should give up one adapter's room to this claim's adapter."""
        assert claim.adapter is not None
        call, tenant, need = claim.call, claim.call.tenant, claim.adapter.size
        other = self._fullest(ADAPTER_BYTES, self._held[ADAPTER_BYTES] > 0)
        spare = _spare_adapter(other) if other and other is not tenant and len(other.pinned) > 1 else None
        if other and spare and self._tenant_may_take(tenant, other, ADAPTER_BYTES, need, spare.size):
            return list(other.pinned[spare])
        owners = dict.fromkeys(next(iter(claims)).call for claims in tenant.pinned.values())
        rival = max(owners, key=lambda each: (each.priority, each.held[ADAPTER_BYTES]), default=None)
        spare = _spare_adapter(rival) if rival and rival is not call else None
        if rival and spare and _call_may_take(call, rival, ADAPTER_BYTES, need, spare.size):
            return list(rival.pinned[spare])
        return []

    def _tenant_may_take(self, taker: TenantShare, giver: TenantShare, resource: int, need: int, loss: int) -> bool:
        ours, theirs = self._held[resource, taker.index], self._held[resource, giver.index] - loss
        our_usage, their_usage = self.usage(taker.index), self.usage(giver.index)
        if not ours and theirs >= need:  # whatever its weight, a tenant gets started
            return bool(our_usage <= their_usage)
        # Tenants whose usage is about equal are evened out as their answers end, which wastes nothing.
        is_far_behind = 2 * our_usage <= their_usage
        return bool(is_far_behind and (ours + need) / self._weights[taker.index] <= theirs / self._weights[giver.index])

    def _fullest(self, resource: int, among: NDArray[np.bool_]) -> TenantShare | None:
        """The tenant that holds most for its weight."""
        if not len(indices := among.nonzero()[0]):
            return None
        return self._tenants[int(indices[(self._held[resource, indices] / self._weights[indices]).argmax()])]

    def _count_rows(self, claim: Claim, sign: int) -> None:
        self._num_running[claim.call.tenant.index] += sign
        self.hold(claim, ROWS, sign * claim.width)
        self.needing_adapters.reorder(claim.call)
        self.needing_rows.reorder(claim.call)

    def _add_tenant(self, name: str) -> TenantShare:
        """A tenant is never forgotten. Their names come from the operator, so they are few."""
        tenant = self._by_name[name] = TenantShare(index=len(self._tenants))
        self._tenants.append(tenant)
        self._weights = np.append(self._weights, 1)
        self._debts = np.append(self._debts, 0)
        self._held = np.append(self._held, np.zeros((3, 1)), axis=1)
        self._num_running = np.append(self._num_running, 0)
        for line in (self.needing_adapters, self.needing_rows):
            line.has_tenant = np.append(line.has_tenant, False)
        return tenant


def _count_pin(holder: Holder, claim: Claim, adapter: CachedAdapter) -> int:
    """Returns the change in the holder's bytes."""
    claims = holder.pinned.setdefault(adapter, {})
    if claim.is_pinned:
        claims[claim] = None
        return adapter.size if len(claims) == 1 else 0
    del claims[claim]
    if not claims:
        del holder.pinned[adapter]
    return 0 if claims else -adapter.size


def _least_deserving(tenant: TenantShare, resource: int) -> Claim:
    """Among the tenant's least urgent claims, the youngest of the call that holds most; or else the youngest."""
    priority = max(tenant.running)
    crowded = (call for call in tenant.crowded if call.priority == priority)
    fullest = max(crowded, key=lambda call: call.held[resource], default=None)
    return next(reversed(fullest.running if fullest else tenant.running[priority]))


def _call_may_take(taker: CallShare, giver: CallShare, resource: int, need: int, loss: int) -> bool:
    """Whether a call may take room from another of its tenant."""
    if taker.priority != giver.priority:
        return taker.priority < giver.priority
    return taker.held[resource] + need <= giver.held[resource] - loss


def _spare_adapter(holder: Holder) -> CachedAdapter | None:
    """An adapter whose room would be free without this holder: the latest of those with the fewest claims."""
    own = (each for each in reversed(holder.pinned) if each.may_leave and each.pins == len(holder.pinned[each]))
    return min(own, key=lambda each: each.pins, default=None)
