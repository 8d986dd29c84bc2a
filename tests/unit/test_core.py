"""The core, driven by messages alone."""

import itertools
import random

import pytest
from simulation import STOP, Simulation, mask_after, ranking

from manylora.cluster.core import REPLY_PATIENCE_SECONDS
from manylora.protocol import messages
from manylora.protocol.commands import most_blocks


def expected_answer(request, seed):
    """What the simulated model gives with no scheduler at all."""
    message, answer = request.message, []
    prompt, source = message.tokens.tolist(), message.source.tolist()
    while len(prompt) + len(answer) < message.max_length and not request.is_stopped(answer):
        text = [token for token, _ in answer]
        if text and text[-1] in message.sampling.stop_token_ids:
            break
        answer.append(ranking(message.adapter, source, seed, prompt + text, message.mask and mask_after(text))[0][::-1])
    return answer


def assert_is_right(request):
    message = request.message
    if isinstance(message, messages.Score):
        tokens, source = message.tokens.tolist(), message.source.tolist()
        scores = [{t: p for p, t in ranking(message.adapter, source, 0, tokens[:i], None)} for i in range(len(tokens))]
        assert request.answers.get(0, []) == [(token, scores[i][token]) for i, token in enumerate(tokens)][1:]
    elif isinstance(message, messages.Generate) and message.beams:
        alone = Simulation(blocks=99)
        alone.core.from_front_end(messages.AddAdapter(message.adapter or -1, "", 1, b""))
        again = alone.submit(message, request.has_stop_strings)
        alone.drain()
        assert request.finished.beams == again.finished.beams != ()
    elif isinstance(message, messages.Generate):
        assert request.answers == {seed: expected_answer(request, seed) for seed in message.seeds}


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(40, 200))])
def test_every_row_reads_its_own_kv_every_answer_is_right_and_nothing_leaks(seed):
    rng, has_encoder = random.Random(seed), seed % 3 == 0
    windows = (0,) if has_encoder else rng.choice([(0,), (0,), (7,), (0, 20, 20), (2, 33)])
    tokens = rng.choice([3, 20, 200])
    sim = Simulation(
        most_blocks(92, windows, tokens) + rng.choice([0, 3, 14]) * len(windows) + 2 * has_encoder,
        windows=windows,
        spare_states=0 if has_encoder else rng.choice([0, 0, 1, 5]),
        rows=rng.choice([1, 4, 9]),
        tokens=tokens,
        stages=rng.choice([1, 1, 2, 4]),
        is_asynchronous=seed % 2,
        drafts=rng.choice([0, 0, 2, 20]),
    )
    adapters, stem = [sim.adapter(rng.randint(1, 10)) for _ in range(4)], [rng.randrange(3) for _ in range(50)]
    cancelled = set()
    for _ in range(300):
        action, adapter = rng.random(), rng.choice([0, *adapters])
        prompt = [*stem[: rng.randrange(50)], rng.randrange(3)]
        source = [rng.randrange(2)] * rng.choice([1, 30]) * has_encoder
        if seed % 5 and rng.random() < 0.3:
            tenant = rng.randrange(3)
            sim.as_caller(str(tenant), 1 + tenant, priority=rng.choice([0, 0, 1]))
        if action < 0.05:
            features = {name: rng.random() < 0.3 for name in ("grammar", "stops", "eos")}
            kind = rng.choice([{}, {}, {"n": 3}, {"beams": 2}, {"beams": 3}])
            sim.generate(prompt, rng.randint(1, 43), adapter, source=source, **kind, **features)
        elif action < 0.06:
            sim.score(prompt, adapter, source)
        elif action < 0.07:
            sim.preload(rng.choice(adapters))
        elif action < 0.08 and sim.open:
            cancelled.add(key := rng.choice(list(sim.open)))
            sim.core.from_front_end(messages.Cancel((key,)))
        elif action < 0.1:
            sim.core.from_front_end(messages.RetireAdapter(adapters.pop(rng.randrange(4))))
            adapters.append(sim.adapter(rng.randint(1, 10)))
        elif action < 0.11:
            sim.restart()
        elif action < 0.3 and sim.loading:
            sim.load("unreadable" if rng.random() < 0.1 else None)
        elif action < 0.6 and sim.words:
            sim.speak()
        elif sim.replies:
            sim.reply()
        sim.now += rng.choice([0, REPLY_PATIENCE_SECONDS])
        if rng.random() < 0.8:
            sim.dispatch()
    sim.drain()
    for request in sim.finished:
        if error := request.finished.error:
            assert any(cause in error for cause in ("unreadable", "num_beams is", "failed 3 times"))
        elif request.message.id not in cancelled:
            assert_is_right(request)

    for adapter in adapters:
        sim.core.from_front_end(messages.RetireAdapter(adapter))
    sim.dispatch()
    stats, batch, cache = sim.core.stats(), sim.core._batch, sim.core._adapters
    assert (stats.kv_blocks_used, stats.adapter_bytes_used, stats.waiting, stats.running) == (0, 0, 0, 0)
    assert (sim.rank.prepared, cache.known, sim.stalls, sim.core.timeout()) == (set(), {}, [], None)
    assert len(batch.rows.free) == len(batch._free_source_rows) == sim.config.max_rows
    assert batch.kv.states.free == sim.config.num_states
    assert batch.kv._spare_states == sim.config.num_states - sim.config.max_rows
    policy = sim.core._policy
    assert (policy._calls, policy._held.any(), policy._large) == ({}, False, ({}, {}))
    assert sorted(cache._free_slots) == list(range(cache._num_slots))


@pytest.mark.parametrize("options", [{}, {"is_asynchronous": True}, {"stages": 2}, {"spare_states": 6}], ids=str)
@pytest.mark.parametrize("grammar", [False, True])
def test_good_drafts_save_steps(options, grammar):
    sim = Simulation(drafts=6, **options)
    request = sim.generate([1, 2, 3], 100, grammar=grammar)
    sim.drain()
    assert_is_right(request)
    stats = sim.core.stats()
    assert len(sim.steps) == 100 - stats.accepted_tokens < 50
    assert stats.drafted_tokens > stats.accepted_tokens


@pytest.mark.parametrize("seed", range(30))
def test_sleep_follows_the_requests_before_it_whenever_the_ranks_restart(seed):
    rng = random.Random(seed)
    sim = Simulation(stages=rng.choice([1, 2]), is_asynchronous=seed % 2)
    adapter = sim.adapter(5)

    def wait_for(request):
        restarts_at = rng.randrange(6)
        for turn in itertools.takewhile(lambda _: not request.finished, itertools.count()):
            sim.restart() if turn == restarts_at else sim.advance()

    for _ in range(4):
        requests = [sim.generate([1] * 40, rng.randint(1, 3), rng.choice([0, adapter])) for _ in range(2)]
        for level in rng.choice([[1], [2], [1, 2], [2, 1]]):
            wait_for(sim.set_sleep(level))
        for request in requests:
            assert_is_right(request)
        sim.wake_error = "no room"
        wait_for(waking := sim.set_sleep(0))
        if waking.finished.error:  # or else new ranks, which are awake, came first
            if rng.random() < 0.5:
                sim.restart()
                sim.dispatch()
                sim.drain()
            assert (sim.rank.is_awake, sim.core.stats().state) == (False, "sleeping")
        sim.wake_error = None
        wait_for(sim.set_sleep(0))
        assert (sim.core.stats().state, sim.core.timeout()) == ("ready", None)


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize(("new_tokens", "cached"), [(43, 32), (44, 48)])
def test_the_next_turn_of_a_chat_finds_the_answer_in_the_cache(is_asynchronous, new_tokens, cached):
    sim = Simulation(is_asynchronous=is_asynchronous)
    first = sim.generate([1] * 5, new_tokens)
    sim.drain()
    second = sim.generate([1] * 5 + [token for token, _ in first.answers[0]] + [7, 7], 3)
    sim.drain()
    assert second.finished.num_cached_tokens == cached


@pytest.mark.parametrize("windows", [(32,), (0, 32, 32)])
def test_a_window_frees_its_blocks_and_a_prefix_needs_only_its_last_window(windows):
    sim, prompt = Simulation(blocks=200, tokens=16, windows=windows), [n % 7 for n in range(400)]
    first, most = sim.generate(prompt, 100), 0
    while not first.finished:
        sim.advance()
        most = max(most, sim.core.stats().kv_blocks_used)
    assert most <= sum(4 if window else 32 for window in windows)
    second = sim.generate(prompt + [token for token, _ in first.answers[0]] + [7], 3)
    sim.drain()
    assert second.finished.num_cached_tokens == 496
    assert_is_right(second)


def test_a_recurrent_prefix_is_kept_at_a_prompts_end_and_where_prompts_part():
    sim, shared, cached = Simulation(spare_states=8), [1] * 70, []
    for prompt in (shared + [2] * 40, shared + [2] * 50, shared + [3] * 40, shared + [4] * 40):
        request = sim.generate(prompt, 3, n=2)
        sim.drain()
        assert_is_right(request)
        cached.append(request.finished.num_cached_tokens)
    assert cached == [0, 96, 0, 64]
    assert [step.segments[:, 2].sum() for step in sim.steps[:3]] == [64, 46, 1 + 14]  # the fork starts from token 96


def test_the_stages_get_equal_work():
    sim = Simulation(blocks=999, rows=24, tokens=999, stages=3)
    for request in range(24):
        sim.generate([request] * 20, 30)
    sim.drain()
    assert [len(step.tokens) for step in sim.steps] == [160] * 3 + [8] * 29 * 3


def test_a_long_prompt_fills_the_pipeline_and_decoding_goes_on_beside_it():
    sim = Simulation(stages=2)
    sim.generate([1], 50)
    sim.advance()
    sim.generate([2] * 500, 1)
    sim.dispatch()
    assert [(len(step.tokens), len(step.targets)) for step in sim.steps[1:]] == [(64, 1), (64, 0)]


def test_a_busy_pipeline_on_gpus_has_a_spare_step_and_takes_prompts_in_evenly():
    sim = Simulation(blocks=999, rows=25, tokens=999, stages=2, is_asynchronous=True)
    for request in range(24):
        sim.generate([request] * 4, 60)
    for _ in range(9):
        sim.advance()
    sim.generate([9] * 900, 1)
    before = len(sim.steps)
    for _ in range(6):
        sim.advance()
    sim.dispatch()
    assert len(sim.replies) == 3
    assert [step.segments[:, 2].max() for step in sim.steps[before : before + 4]] == [100, 88, 79, 70]


def test_the_wait_for_room_is_bounded():
    sim = Simulation(rows=4, budget=10)
    hot, cold = sim.adapter(10), sim.adapter(10)
    sim.generate([1], 5, hot)
    waiting = sim.generate([1], 5, cold)
    for _ in range(200):
        sim.generate([1], 5, hot)
        sim.advance()
    assert 1 < sim.finished.index(waiting) <= 5


def test_loads_that_jump_the_queue_do_not_hide_the_request_that_they_wait_for():
    sim = Simulation(rows=1, budget=10)
    sim.generate([1], 3)
    queued = sim.generate([2], 3, sim.adapter(10))
    sim.advance()
    loads = [sim.preload(sim.adapter(10)) for _ in range(5)]
    sim.drain()
    assert [request.finished.error for request in (queued, *loads)] == [None] * 6


def test_requests_do_not_wait_for_loads():
    sim = Simulation(rows=1)
    for _ in range(5):
        sim.preload(sim.adapter(1))
    sim.dispatch()
    sim.generate([1], 3)
    sim.dispatch()
    assert (len(sim.loading), len(sim.steps)) == (5, 1)


def test_idle_prefixes_are_reused_ahead_of_untouched_memory():
    sim = Simulation(blocks=40)
    for request in range(30):
        sim.generate([request] * 40, 1)
        sim.drain()
    assert len({block for block, _ in sim.rank.kv}) <= 20 + 3


def test_a_step_waits_briefly_for_a_mask_and_then_goes_on_without_its_row():
    sim = Simulation()
    sim.generate([1], 9, grammar=True)
    sim.generate([2], 9)
    for _ in range(5):
        sim.advance()
    assert [len(step.segments) for step in sim.steps] == [2, 2, 2]
    sim.dispatch()
    assert (len(sim.steps), sim.core.timeout()) == (3, REPLY_PATIENCE_SECONDS)
    sim.now += REPLY_PATIENCE_SECONDS
    for _ in range(3):  # the mask never comes
        sim.dispatch()
        sim.reply()
    assert [len(step.segments) for step in sim.steps[3:]] == [1, 1, 1]


def test_a_stop_token_ends_a_row_that_has_run_ahead():
    sim = Simulation(is_asynchronous=True)
    requests = [sim.generate([token], 200, eos=True) for token in range(4)]
    sim.drain()
    assert [request.answers[0][-1][0] for request in requests] == [STOP] * 4
    assert sum(len(step.targets) for step in sim.steps) == sum(len(request.answers[0]) + 1 for request in requests)


def test_an_overdue_step_is_reported_once():
    sim = Simulation()
    sim.generate([1], 3)
    sim.dispatch()
    assert sim.core.timeout() == 100
    for sim.now in (99, 100, 300):
        sim.dispatch()
        assert sim.stalls == (["a step took over 100 s"] if sim.now >= 100 else [])
    assert sim.core.stats().state == "recovering"
