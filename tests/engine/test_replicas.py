"""Several replicas behind one front end, here as threads. test_ray_replicas.py kills real processes."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from batch_files import REQUESTS as LINES
from batch_files import expected_results, read, write
from serving import wait_until
from tiny import prompts, sampled

from manylora import ManyLoraError, SamplingParams
from manylora.cluster.deploy import ranks, supervisor
from manylora.protocol.session import Failed
from manylora.worker.runner import Runner

POISON = 299
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 12}
REQUESTS = (
    [[token % POISON for token in prompt] for prompt in prompts(5, 40, 18, 7, 9, 12)],
    [
        sampled(20, n=3, stop="a"),
        sampled(19, repetition_penalty=1.2, frequency_penalty=0.3, min_tokens=15),
        SamplingParams(num_beams=3, max_tokens=12, logprobs=0),
        sampled(30, no_repeat_ngram_size=1, prompt_logprobs=1),
        sampled(
            25,
            n=2,
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
            ignore_eos=False,
        ),
        sampled(2),
    ],
    ["one", "wide", {"one": 1, "five": 0.5}, None, "three", "one"],
)


class Faults:
    """Makes a replica's next step fail, and keeps its new ranks from starting until `may_restart` is set."""

    def __init__(self, monkeypatch):
        self.is_fatal, self.may_restart = lambda replica, plan: False, threading.Event()
        self.steps = Counter()
        step, deploy = Runner.step, supervisor.deploy

        def maybe_failing(runner, plan):
            self.steps[replica := self._replica()] += 1
            return 1 / 0 if replica is not None and self.is_fatal(replica, plan) else step(runner, plan)

        monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.01)
        monkeypatch.setattr(supervisor.gc, "collect", lambda: None)
        monkeypatch.setattr(Runner, "step", maybe_failing)
        monkeypatch.setattr(supervisor, "deploy", lambda *given: self.may_restart.wait(60) and deploy(*given))

    def _replica(self):
        launchers = [each.supervisor.deployment.ranks.launcher for each in self.llm._engine._core.replicas]
        return next((each.replica for each in launchers if threading.current_thread() in each._ranks), None)

    def fail(self, replica, after):
        last = self.steps[replica] + after
        self.is_fatal = lambda own, _: own == replica and self.steps[own] == last

    def wait_for_replicas(self, count):
        wait_until(lambda: self.llm._engine.stats().replicas_ready == count)


@pytest.fixture
def faults(zoo, monkeypatch, request):
    faults = Faults(monkeypatch)
    with zoo.engine(dp=2, **getattr(request, "param", {})) as faults.llm:
        yield faults
        faults.may_restart.set()


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def test_replicas_share_the_work_and_give_one_replicas_answers(faults, llm):
    assert answers(faults.llm.generate(*REQUESTS)) == answers(llm.generate(*REQUESTS))
    assert [(rank.replica, rank.rank) for rank in faults.llm.ranks] == [(0, 0), (1, 0)]
    assert min(faults.steps[0], faults.steps[1]) > 10
    stats = faults.llm._engine.stats()
    assert (stats.replicas, stats.replicas_ready, stats.kv_blocks * 16) == (2, 2, faults.llm.kv_cache_tokens)


def test_requests_go_to_the_replica_with_their_adapter_and_prefix(faults):
    llm, inputs = faults.llm, prompts(70, 70, 70, 70)
    llm.generate(inputs[:2], sampled(2), ["one", "five"])
    llm.generate(inputs[2:], sampled(2))
    for prompt, name in zip(inputs[::-1], [None, None, "five", "one"], strict=True):
        assert llm.generate([prompt], sampled(2), name)[0].num_cached_tokens == 64
    assert llm._engine.stats().adapter_loads == 2


@pytest.mark.parametrize(
    ("replica", "after"),
    [(0, 8), (1, 8), *(pytest.param(r, n, marks=pytest.mark.thorough) for r in (0, 1) for n in (1, 3))],
)
def test_answers_go_on_elsewhere_while_a_replica_is_down(faults, llm, replica, after):
    faults.fail(replica, after)
    assert answers(faults.llm.generate(*REQUESTS)) == answers(llm.generate(*REQUESTS))
    stats = faults.llm._engine.stats()
    assert (stats.state, stats.replicas_ready) == ("ready", 1)
    faults.may_restart.set()
    faults.wait_for_replicas(2)
    assert faults.llm._engine.stats().kv_blocks_used == 0


@pytest.mark.parametrize("faults", [{"max_num_batched_tokens": 16, "max_batch_size": 4}], indirect=True)
def test_streams_and_scores_lose_and_repeat_no_token(faults, llm):
    inputs, params = prompts(90, 90), sampled(20, n=6)
    faults.fail(0, 3)
    assert faults.llm.score(inputs, "one") == llm.score(inputs, "one")
    faults.may_restart.set()
    faults.wait_for_replicas(2)
    faults.fail(1, 20)
    pieces = list(faults.llm.stream(inputs, params, "one"))
    assert faults.llm._engine.stats().restarts == 2
    for index, result in enumerate(llm.generate(inputs, params, "one")):
        for output in result.outputs:
            own = [piece for piece in pieces if (piece.prompt_index, piece.index) == (index, output.index)]
            assert [token for piece in own for token in piece.token_ids] == output.token_ids
            assert "".join(piece.text for piece in own) == output.text


def test_an_adapter_that_is_replaced_while_a_replica_restarts(faults, zoo, llm):
    engine, inputs = faults.llm, prompts(*[40] * 6)
    engine.add_adapter("tuned", zoo.adapters["one"])
    faults.fail(0, 3)
    engine.generate(inputs, sampled(), "tuned")
    version = engine.add_adapter("tuned", zoo.adapters["five"])
    faults.may_restart.set()
    faults.wait_for_replicas(2)
    before, results = faults.steps[0], engine.generate(inputs, sampled(), "tuned")
    assert faults.steps[0] > before
    assert {result.adapter_version for result in results} == {version}
    assert answers(results) == answers(llm.generate(inputs, sampled(), "five"))


@pytest.mark.thorough
@pytest.mark.parametrize("faults", [{"speculative_config": {"method": "ngram"}}], indirect=True)
def test_answers_with_drafts_go_on_elsewhere(faults, llm):
    expected = answers(llm.generate(*REQUESTS))
    assert answers(faults.llm.generate(*REQUESTS)) == expected  # so that both replicas have answers to draft from
    faults.is_fatal = lambda _, plan: plan.segments[:, 3].max() > 2 and plan.masks and faults.steps.pop("lives", 0)
    faults.steps["lives"] = 1
    assert answers(faults.llm.generate(*REQUESTS)) == expected
    assert faults.llm._engine.stats().replicas_ready == 1


def test_a_request_that_kills_every_replica_fails_alone(faults, llm):
    faults.is_fatal = lambda _, plan: plan.tokens.tolist().count(POISON) > 2
    faults.may_restart.set()
    engine = faults.llm._engine
    requests = engine.generations(REQUESTS[0], sampled(), REQUESTS[2], streamed=False)
    (poison,) = engine.generations([[POISON] * 9], None, "one", streamed=False)
    with engine.call() as call:
        call.submit([*requests, poison])
        while call.unfinished:
            call.wait()
    assert "failed 3 times on this request" in str(poison.error)
    assert answers(each.result() for each in requests) == answers(llm.generate(REQUESTS[0], sampled(), REQUESTS[2]))


@pytest.mark.parametrize("faults", [{"max_restarts": 0}], indirect=True)
def test_the_engine_stops_only_with_its_last_replica(faults, llm):
    faults.fail(0, 2)
    assert answers(faults.llm.generate(prompts(5, 6), sampled())) == answers(llm.generate(prompts(5, 6), sampled()))
    faults.llm.sleep()
    faults.llm.wake_up()
    faults.fail(1, 2)
    with pytest.raises(ManyLoraError, match=r"(?s)of replica \d.*ZeroDivisionError"):
        faults.llm.generate(prompts(5), sampled())


def test_a_replica_that_restarts_while_the_engine_sleeps_goes_to_sleep_too(faults, llm):
    faults.fail(0, 2)
    faults.llm.generate(prompts(5, 6), sampled())
    faults.llm.sleep(2)
    faults.may_restart.set()
    wait_until(lambda: [each.stats().state for each in faults.llm._engine._core.replicas] == ["sleeping"] * 2)
    faults.llm.wake_up()
    assert answers(faults.llm.generate(*REQUESTS)) == answers(llm.generate(*REQUESTS))


@pytest.mark.parametrize("faults", [{"max_restarts": 0}], indirect=True)
def test_waking_does_not_wait_for_a_replica_that_died_asleep(faults, llm):
    faults.llm.sleep()
    replica = faults.llm._engine._core.replicas[0]
    replica.supervisor.deployment.ranks.interrupt(Failed("it died"))
    wait_until(lambda: replica.supervisor.is_resting)
    (waking := threading.Thread(target=faults.llm.wake_up, daemon=True)).start()
    waking.join(20)
    assert not waking.is_alive()
    assert answers(faults.llm.generate(prompts(5, 6), sampled())) == answers(llm.generate(prompts(5, 6), sampled()))


def test_a_request_does_not_move_to_a_replica_that_is_going_to_sleep(faults, llm):
    core, may_go_on = faults.llm._engine._core, threading.Event()

    def fails_once_sleep_is_ordered(replica, _):
        if replica == 1:
            assert may_go_on.wait(60)
        elif faults.steps[0] == 1:
            wait_until(lambda: all(core._placements._sleep_levels))
        return (replica, faults.steps[0]) == (0, 1)

    faults.is_fatal, inputs = fails_once_sleep_is_ordered, prompts(5, 6)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(faults.llm.generate, inputs, sampled())
        wait_until(lambda: faults.steps[0] and faults.steps[1])
        sleeping = pool.submit(faults.llm.sleep)
        wait_until(lambda: core._states[0] == "recovering")
        with core._lock:
            places = [each.replica.number for each in core._placements.by_id.values() if each.demand.rows]
        may_go_on.set()
        faults.may_restart.set()
        sleeping.result()
        assert answers(results.result()) == answers(llm.generate(inputs, sampled()))
    assert places == [0, 1]


@pytest.mark.parametrize("faults", [{"max_batch_size": 2}], indirect=True)
def test_a_replica_that_comes_back_takes_over_part_of_the_queue(faults):
    def fails_first_and_then_holds_up_the_other(replica, _):
        if replica == 1 and faults.steps[1] == 2:
            wait_until(lambda: faults.steps[0] > 1)
        return (replica, faults.steps[0]) == (0, 1)

    faults.is_fatal = fails_first_and_then_holds_up_the_other
    pieces = faults.llm.stream(prompts(*[5] * 20), sampled(3))
    first = next(pieces)
    faults.wait_for_replicas(1)
    faults.may_restart.set()
    assert len([first, *pieces]) == 60
    assert faults.steps[0] > 6


def test_a_batch_resumes_with_another_dp(zoo, llm, run, tmp_path):
    files = ("-i", write(tmp_path / "in.jsonl", LINES), "-o", out := tmp_path / "out.jsonl")
    command = ("batch", zoo.model, "--adapters", zoo.folder, "--launcher=threads", *files)
    assert "replica 2, rank 0" in run(*command, "--dp=3")[2]
    out.write_text("".join(out.read_text().splitlines(keepends=True)[:2]))
    run(*command, "--dp=2")
    assert read(out) == expected_results(llm)
