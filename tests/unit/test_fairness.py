"""How the core shares rows, KV and adapter memory between tenants and calls."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
from simulation import SimulatedRank, Simulation

from manylora.cluster.scheduling.policy import HORIZON_STEPS
from manylora.protocol import messages
from manylora.protocol.commands import Outputs


@pytest.fixture(autouse=True)
def quick_model(monkeypatch):
    """test_core.py checks the answers of several tenants. Here only their number matters."""

    def step(_, command):
        count = len(command.targets)
        candidates = dict.fromkeys(range(count), np.array([(-rank, -rank, rank) for rank in range(9)], np.float32))
        zeros = {"tokens": np.zeros(count, np.int32), "logprobs": np.zeros(count, np.float32)}
        return Outputs(**zeros, top_logprobs={}, candidates=candidates)

    monkeypatch.setattr(SimulatedRank, "step", step)


def run_steps(sim, count):
    goal = len(sim.steps) + count
    while len(sim.steps) < goal and sim.open:
        sim.advance()


def steps_until_first_token(sim, request):
    before = len(sim.steps)
    while not request.answers:
        sim.advance()
    return len(sim.steps) - before


def unique_prompts():
    serials = itertools.count()
    return lambda length: [next(serials)] * length


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 30))])
def test_tokens_follow_weights_and_nobody_starves(seed):
    """Each tenant keeps a queue, with requests of its own shape. By the seed, rows, KV or adapter memory is short."""
    rng, prompt = random.Random(seed), unique_prompts()
    short = [{"rows": rng.choice([2, 8, 16])}, {"blocks": 40}, {"budget": 5}][seed % 3]
    pipeline = {"stages": rng.choice([1, 1, 2]), "is_asynchronous": seed % 2}
    sim = Simulation(**{"blocks": 999, "rows": 16, "tokens": rng.choice([24, 99]), "budget": 99} | short | pipeline)
    weights = {name: rng.choice([1, 1, 2, 3, 5]) for name in "abcd"[: rng.randint(2, 4)]}
    shapes = {name: (rng.choice([4, 40]), rng.choice([4, 30])) for name in weights}
    adapters = {name: [sim.adapter(1) for _ in range(6)] for name in weights}
    served = Counter()

    def send(name):
        sim.as_caller(name, weights[name])
        lengths = [rng.randint(1, 2 * mean) for mean in shapes[name]]
        sim.generate(prompt(lengths[0]), lengths[1], rng.choice(adapters[name]))

    for name in [*weights] * 20:
        send(name)
    while len(sim.steps) < 3000:
        sim.advance()
        while sim.finished:
            done = sim.finished.pop()
            assert done.finished.error is None
            served[done.message.owner.tenant] += done.message.max_length - 1 if len(sim.steps) > 500 else 0
            send(done.message.owner.tenant)
    shares = {name: tokens / served.total() for name, tokens in served.items()}
    assert shares == pytest.approx({name: weight / sum(weights.values()) for name, weight in weights.items()}, rel=0.1)
    for name in weights:  # no request has been passed by many of its tenant's later ones
        own = [each.id for each in sim.submitted if each.owner.tenant == name]
        assert sim.open.keys().isdisjoint(own[:-150])


@pytest.mark.parametrize("tenant", ["flood", "other"])
@pytest.mark.parametrize("short", [{"rows": 8}, {"blocks": 24}, {"budget": 3}], ids=str)
def test_a_newcomer_starts_at_once_beside_one_callers_long_answers(short, tenant):
    sim, prompt = Simulation(**{"blocks": 999, "rows": 32, "budget": 99} | short), unique_prompts()
    sim.as_caller("flood", 100)
    for _ in range(96):
        sim.generate(prompt(40), 50, sim.adapter(1))
    run_steps(sim, 25)
    assert not sim.finished
    sim.as_caller(tenant, 100 if tenant == "flood" else 1)
    assert steps_until_first_token(sim, sim.generate(prompt(20), 5, sim.adapter(1))) <= 3
    assert sim.core.stats().preemptions > 0
    sim.drain()
    assert len(sim.finished) == 97


def test_a_newcomer_starts_at_once_beside_one_request_with_very_many_answers():
    sim = Simulation(blocks=999)
    sim.as_caller()
    sim.generate([1], 50, n=1100)
    run_steps(sim, 5)
    sim.as_caller()
    assert steps_until_first_token(sim, sim.generate([2], 5)) <= 2


def test_a_newcomers_prompt_gets_half_of_a_step_that_decoding_would_fill():
    sim = Simulation(blocks=999, rows=16, tokens=16)
    sim.as_caller()
    sim.generate([1], 999, n=99)
    run_steps(sim, 9)
    assert len(sim.steps[-1].targets) == 16
    sim.as_caller()
    assert steps_until_first_token(sim, sim.generate([2] * 24, 5)) <= 4


def test_calls_of_one_tenant_share_equally():
    sim, calls = Simulation(blocks=999, rows=12), []
    for count in (200, 50, 20):
        sim.as_caller()
        calls.append([sim.generate([1], 100) for _ in range(count)])
        run_steps(sim, 1)
    run_steps(sim, 300)
    tokens = [sum(len(request.answers.get(0, ())) for request in call) for call in calls]
    assert tokens == pytest.approx([4 * 300] * 3, rel=0.03)


def test_calls_with_one_answer_each_run_in_order_and_are_never_preempted():
    sim, requests = Simulation(rows=4), []
    for _ in range(20):
        sim.as_caller()
        requests.append(sim.generate([1], 2 * HORIZON_STEPS))
    sim.drain()
    assert (sim.finished, sim.core.stats().preemptions) == (requests, 0)


def test_a_large_call_is_not_starved_by_an_endless_stream_of_small_ones():
    sim = Simulation(rows=2)
    sim.as_caller()
    large = [sim.generate([1], 4) for _ in range(5)]
    while not all(request.finished for request in large):
        assert len(sim.steps) < 200
        while len(sim.open) < 15:
            sim.as_caller()
            sim.generate([2], 4)
        sim.advance()


def test_priority_orders_a_tenants_own_work_and_no_one_elses():
    sim, requests = Simulation(rows=1), {}
    for tenant, priority in (("a", 5), ("a", 0), ("a", -5), ("a", -5), ("b", 99)):
        sim.as_caller(tenant, priority=priority)
        requests[sim.generate([1], 9)] = (tenant, priority)
    sim.drain()
    assert [requests[each] for each in sim.finished] == [("a", -5), ("b", 99), ("a", -5), ("a", 0), ("a", 5)]


def test_an_urgent_request_displaces_its_tenants_others():
    sim = Simulation(rows=2)
    for priority in (1, 1, 0):
        sim.as_caller(priority=priority)
        assert steps_until_first_token(sim, sim.generate([1], 50)) <= 2


@pytest.mark.parametrize("tenant", ["first", "other"])
def test_a_short_prompt_passes_a_long_one_that_has_begun(tenant):
    sim = Simulation(blocks=999, tokens=32)
    sim.as_caller("first")
    sim.generate([1] * 5000, 1)
    run_steps(sim, 3)
    sim.as_caller(tenant)
    assert steps_until_first_token(sim, sim.generate([2] * 30, 1)) <= 2


def test_a_floods_prompts_stay_out_of_the_step_that_answers_another_tenant_but_only_every_other_time():
    sim, prompt = Simulation(blocks=9999, rows=16), unique_prompts()
    sim.as_caller("flood")
    for length in [5] * 10 + [500] * 9:
        sim.generate(prompt(length), 99)
    run_steps(sim, 3)
    for _ in range(4):
        sim.as_caller("other")
        sim.generate(prompt(9), 1)
        run_steps(sim, 1)
    assert [len(step.tokens) for step in sim.steps[3:]] == [19, 64, 19, 64]


def test_a_beam_search_that_fills_the_batch_takes_turns():
    sim = Simulation(blocks=999, rows=4)
    sim.as_caller()
    search = sim.generate([1], 5 * HORIZON_STEPS, beams=4)
    run_steps(sim, 2)
    while not search.finished:
        sim.as_caller()
        assert steps_until_first_token(sim, sim.generate([2], 3)) <= HORIZON_STEPS + 5
    assert len(search.finished.beams) == 4


@pytest.mark.parametrize("tenants", ["aaaaa", "abcde"])
def test_a_few_calls_with_many_answers_each_take_turns_with_a_newcomer(tenants):
    sim = Simulation(blocks=999, rows=16)
    for tenant in tenants[:4]:
        sim.as_caller(tenant)
        sim.generate([1], 5 * HORIZON_STEPS, n=4)
    run_steps(sim, HORIZON_STEPS + 2)
    sim.as_caller(tenants[4])
    assert steps_until_first_token(sim, sim.generate([2], 3)) <= 2


def test_a_prompt_that_takes_most_of_the_kv_and_many_steps_is_finished():
    sim, prompt = Simulation(blocks=100, rows=4, tokens=16), unique_prompts()
    sim.as_caller("large")
    large = sim.generate(prompt(1300), 2)
    while not large.finished:
        assert len(sim.steps) < 500
        while len(sim.open) < 3:
            sim.as_caller("small")
            sim.generate(prompt(400), 2)
        sim.advance()


def test_a_busy_tenant_gets_its_adapter_although_a_lighter_one_keeps_the_only_room_in_use():
    sim = Simulation(blocks=999, rows=16)
    hot, cold, waiting = sim.adapter(6), sim.adapter(6), None
    sim.as_caller("busy")
    for _ in range(6):
        sim.generate([1], 900)
    for turn in range(60):
        sim.as_caller("light")
        sim.generate([2], 10, hot)
        run_steps(sim, 5)
        if turn == 5:
            sim.as_caller("busy")
            waiting = sim.generate([3], 2, cold)
    assert waiting.finished


def test_when_kv_runs_out_the_tenant_with_most_of_it_gives_way():
    sim = Simulation(blocks=48, tokens=600)
    sim.as_caller("large")
    large = sim.generate([1] * 450, 150)
    run_steps(sim, HORIZON_STEPS)
    sim.as_caller("small")
    small = [sim.generate([token] * 60, 80) for token in (2, 3)]
    sim.drain()
    assert (sim.finished, sim.core.stats().preemptions) == ([*small, large], 1)


def test_time_alone_is_not_held_against_a_tenant():
    sim, prompt = Simulation(blocks=999), unique_prompts()
    sim.as_caller("late")
    sim.generate([1], 1)
    sim.as_caller("early")
    early = [sim.generate(prompt(1), 20) for _ in range(400)]
    run_steps(sim, 500)
    before = sum(bool(request.finished) for request in early)
    sim.as_caller("late")
    late = [sim.generate(prompt(1), 20) for _ in range(400)]
    run_steps(sim, 200)
    counts = [sum(bool(request.finished) for request in requests) for requests in (early, late)]
    assert counts[0] - before == pytest.approx(counts[1], abs=8)


def test_prefixes_are_shared_only_under_one_salt():
    sim, cached = Simulation(), []
    for salt in (b"a" * 16, b"b" * 16, b"", b"a" * 16):
        sim.as_caller(salt=salt)
        request = sim.generate([1] * 40, 1)
        sim.drain()
        cached.append(request.finished.num_cached_tokens)
    assert cached == [0, 0, 0, 32]


def test_a_pinned_adapter_stays_through_churn_and_restarts_until_it_is_retired():
    sim = Simulation(budget=10)
    sim.core.from_front_end(messages.PinAdapter(pinned := sim.adapter(6)))
    sim.preload(pinned)
    for turn in range(5):
        sim.generate([1], 2, sim.adapter(4))
        sim.drain()
        if turn == 2:
            sim.restart()
    assert pinned in sim.rank.slots.values()
    refused, served = sim.generate([1], 2, large := sim.adapter(5)), sim.generate([1], 2, sim.adapter(4))
    sim.drain()
    assert "pinned adapters leave no room" in refused.finished.error
    assert served.finished.error is None
    sim.core.from_front_end(messages.RetireAdapter(pinned))
    again = sim.generate([1], 2, large)
    sim.drain()
    assert again.finished.error is None
