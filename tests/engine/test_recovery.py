"""New ranks take over from failed ones, here as threads. test_ray_recovery.py sends signals to real actors."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import prompts, sampled

from manylora import ManyLoraError, SamplingParams
from manylora.cluster.deploy import ranks, supervisor
from manylora.protocol.commands import Prepare
from manylora.worker import rank
from manylora.worker.adapters.loading import AdapterSlice
from manylora.worker.runner import Runner

POISON = 299
REQUESTS = (
    [[token % POISON for token in prompt] for prompt in prompts(5, 40, 18, 7)],
    [sampled(20, n=2), sampled(9, repetition_penalty=1.2), SamplingParams(num_beams=3, max_tokens=12), sampled(30)],
    ["one", "wide", {"one": 1, "five": 0.5}, None],
)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(supervisor.gc, "collect", lambda: None)


def fail_steps(monkeypatch, is_fatal):
    step = Runner.step

    def maybe_failing(self, plan):
        return 1 / 0 if self._layout.is_last_stage and is_fatal(plan) else step(self, plan)

    monkeypatch.setattr(Runner, "step", maybe_failing)


def answers(results):
    return [[(output.token_ids, output.logprobs) for output in result.outputs] for result in results]


def test_answers_are_those_of_a_run_with_no_fault(zoo, llm, monkeypatch):
    expected, steps = answers(llm.generate(*REQUESTS)), iter(range(10**6))
    fail_steps(monkeypatch, lambda _: next(steps) in (0, 11, 25))
    with zoo.engine(pp=2) as engine:
        assert answers(engine.generate(*REQUESTS)) == expected
        stats = engine._engine.stats()
    assert (stats.restarts, stats.state, stats.kv_blocks_used) == (3, "ready", 0)
    assert min(stats.busy_seconds) > 0


def test_a_request_that_keeps_killing_ranks_fails_alone(zoo, llm, monkeypatch):
    expected = answers(llm.generate(*REQUESTS))
    fail_steps(monkeypatch, lambda plan: plan.tokens.tolist().count(POISON) > 2)
    with zoo.engine(pp=2) as engine:
        requests = engine._engine.generations(*REQUESTS, streamed=False)
        (poison,) = engine._engine.generations([[POISON] * 9], None, "one", streamed=False)
        with engine._engine.call() as call:
            call.submit([*requests[:2], poison, *requests[2:]])
            while call.unfinished:
                call.wait()
        assert answers(request.result() for request in requests) == expected
        assert "failed 3 times on this request" in str(poison.error)
        assert "ZeroDivisionError" in str(poison.error)
        assert answers(engine.generate(*REQUESTS)) == expected


def test_an_adapter_whose_load_keeps_killing_ranks_fails_alone(zoo, llm, monkeypatch):
    expected, handle = answers(llm.generate(prompts(5), sampled(), "one")), rank.Rank._handle

    def maybe_failing(self, command):
        is_fatal = isinstance(command, Prepare) and len(self._session.unpack(command.changes).loras) == 15
        return 1 / 0 if is_fatal else handle(self, command)

    monkeypatch.setattr(rank.Rank, "_handle", maybe_failing)
    with zoo.engine(max_restarts=3) as engine:
        for _ in range(2):
            with pytest.raises(ManyLoraError, match="'five': the ranks failed 3 times while loading it"):
                engine.generate(prompts(5), sampled(), "five")
            assert answers(engine.generate(prompts(5), sampled(), "one")) == expected


def test_an_adapter_whose_commit_keeps_killing_ranks_takes_no_other_request_with_it(zoo, llm, monkeypatch):
    expected, finish = answers(llm.generate(prompts(5), sampled(60))), AdapterSlice.finish
    monkeypatch.setattr(AdapterSlice, "finish", lambda own, group: 1 / 0 if own.entries else finish(own, group))
    with zoo.engine() as engine, engine._engine.call() as call:
        plain, poison = engine._engine.generations(prompts(5) * 2, sampled(60), [None, "five"], streamed=False)
        call.submit([plain, poison])
        while call.unfinished:
            call.wait()
        assert "'five': the ranks failed 3 times while loading it" in str(poison.error)
        assert (plain.error, answers([plain.result()])) == (None, expected)


def test_the_garbage_collector_may_close_an_engine_during_its_recovery(zoo, monkeypatch):
    fail_steps(monkeypatch, lambda _: True)
    with zoo.engine() as engine:
        monkeypatch.setattr(supervisor.gc, "collect", engine.close)
        with pytest.raises(ManyLoraError, match="closed"):
            engine.generate(prompts(5))
        engine._engine._core.replicas[0].supervisor._thread.join(30)
        assert not engine._engine._core.replicas[0].supervisor._thread.is_alive()


def test_a_restart_keeps_the_device_of_the_first_start(zoo, llm, monkeypatch):
    expected, steps = answers(llm.generate(*REQUESTS)), iter(range(10**6))
    fail_steps(monkeypatch, lambda _: next(steps) == 1)
    with zoo.engine(max_restarts=1) as engine:
        monkeypatch.setattr("manylora.cluster.deploy.launcher.may_use_gpus", lambda _: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # ranks that moved there could not start
        assert answers(engine.generate(*REQUESTS)) == expected


def test_restarts_are_capped(zoo, monkeypatch):
    fail_steps(monkeypatch, lambda _: True)
    with zoo.engine(max_restarts=1) as engine:
        for _ in range(2):
            with pytest.raises(ManyLoraError, match=r"(?s)ZeroDivisionError.*restarted 1 times.*max_restarts"):
                engine.generate(prompts(5))
        assert engine._engine.stats().state == "stopped"


def test_while_ranks_start_the_state_shows_and_the_engine_can_close(zoo, monkeypatch):
    fail_steps(monkeypatch, lambda _: True)
    threads, starting = set(threading.enumerate()), threading.Event()

    def no_room(*_):
        starting.set()
        raise ManyLoraError("no room")

    monkeypatch.setattr(supervisor, "deploy", no_room)
    with ThreadPoolExecutor() as pool:
        with zoo.engine() as engine:
            waiting = pool.submit(engine.generate, prompts(5))
            starting.wait(60)
            assert engine._engine.stats().state == "recovering"
        with pytest.raises(ManyLoraError, match="closed"):
            waiting.result()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_slow_load_is_no_hang(zoo, monkeypatch):
    read_slice = rank.read_slice

    def slowly(*arguments):
        return read_slice(*arguments[:-1], lambda: time.sleep(0.04) or arguments[-1]())

    monkeypatch.setattr(rank, "read_slice", slowly)
    with zoo.engine(step_timeout=2, max_restarts=0) as engine:
        assert engine.generate(prompts(5), sampled(1), "one")[0].outputs[0].token_ids
