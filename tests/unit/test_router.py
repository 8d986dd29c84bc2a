import random

from manylora.frontend.router import Demand, Router
from manylora.protocol.messages import BASE

ALL = range(4)


def test_an_adapter_stays_on_its_replica_until_it_is_hot():
    router = Router(4, 64)
    homes = {adapter: router.place(Demand("", adapter, 1, ()), ALL) for adapter in range(1, 101)}
    assert all(router.place(Demand("", adapter, 1, ()), ALL) == home for adapter, home in homes.items())
    for _ in range(400):
        router.place(Demand("", 1, 1, ()), ALL)
    assert router.loads == [150] * 4


def test_the_longest_prefix_wins_but_only_under_the_same_tenant_and_salt():
    router, start = Router(4, 64), list(range(200))
    for replica, prompt in ((1, start), (2, start[:100]), (3, [7, *start])):
        router.release(demand := Demand("a", BASE, 1, prompt), router.place(demand, [replica]))

    def choice(*facts):
        router.release(demand := Demand(*facts), replica := router.place(demand, ALL))
        return replica

    assert choice("a", BASE, 1, [*start, 5]) == 1
    assert choice("a", BASE, 1, [7, *start[:50]]) == 3
    assert choice("b", BASE, 1, start) == choice("a", BASE, 1, start, "salt") == 0
    router.forget_replica(1)
    assert choice("a", BASE, 1, start) == 2


def test_busy_tenants_meet_on_every_replica():
    """Otherwise each would have replicas to itself, and their weights would count for nothing."""
    router, placed = Router(2, 16), {"a": [0, 0], "b": [0, 0]}
    for _ in range(64):
        for adapter, tenant in enumerate(placed, 1):
            placed[tenant][router.place(Demand(tenant, adapter, 1, ()), range(2))] += 1
    assert min(*placed["a"], *placed["b"]) >= 28


def test_loads_stay_even_and_nothing_is_left_over():
    rng, router, running = random.Random(0), Router(4, 64), []
    for _ in range(5000):
        demand = Demand(rng.choice("abc"), int(rng.paretovariate(1)), 1, [rng.randrange(3)] * rng.randrange(200))
        running.append((demand, router.place(demand, ALL)))
        if len(running) > 400:
            router.release(*running.pop(rng.randrange(400)))
            assert max(router.loads) <= 1.25 * 100
    for each in running:
        router.release(*each)
    assert (router.loads, router._by_tenant) == ([0] * 4, {})
