"""Ranks that fail, hang or never join. test_recovery.py has what follows, where restarts are allowed."""

import gc
import os
import socket
import threading

import pytest
from tiny import prompts, sampled

from manylora import ManyLoraError, ManyLoraWarning, SamplingParams
from manylora.cluster.deploy.launcher import ThreadLauncher
from manylora.kernels.cpu import build
from manylora.worker import session
from manylora.worker.runner import Runner


def on_rank(monkeypatch, rank, action):
    step = Runner.step
    monkeypatch.setattr(
        Runner, "step", lambda self, *args: action() if self._layout.rank == rank else step(self, *args)
    )


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank_that_raises_is_named_with_its_traceback(zoo, monkeypatch, rank):
    threads = set(threading.enumerate())
    with zoo.engine(tp=2, pp=2, max_restarts=0) as llm:
        on_rank(monkeypatch, rank, lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(
                ManyLoraError, match=rf"(?s)^rank {rank} \(stage .* failed: Traceback.*ZeroDivisionError"
            ):
                llm.generate(prompts(5), sampled())
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_rank_that_hangs_is_named_with_its_stack(zoo, monkeypatch):
    released = threading.Event()

    def stuck_here():
        released.wait(60)
        raise TimeoutError

    with zoo.engine(pp=3, step_timeout=0.5, max_restarts=0) as llm:
        on_rank(monkeypatch, 1, stuck_here)
        with pytest.raises(
            ManyLoraError, match=r"(?s)a step took over 0.5 s.*\nrank 1 \(stage 1.*stuck_here"
        ) as caught:
            llm.generate(prompts(5), sampled())
        released.set()
    assert "rank 0 (" not in str(caught.value)


def test_a_rank_with_another_version_is_refused(zoo, monkeypatch):
    monkeypatch.setattr(session, "code_version", lambda: "older")
    with pytest.raises(ManyLoraError, match=r"rank 0 .* runs manylora source older"):
        zoo.engine()


def test_a_stray_connection_does_not_count_as_a_rank(zoo, monkeypatch):
    start = ThreadLauncher.start
    ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)

    def start_after_a_stranger(self, token):
        session.Session(*theirs, "another launch's token", 0)
        self._connections += ours
        start(self, token)

    monkeypatch.setattr(ThreadLauncher, "start", start_after_a_stranger)
    with theirs[0], theirs[1], zoo.engine() as llm:
        assert [each.recv(1) for each in theirs] == [b"", b""]
        zoo.check(llm)


def test_without_a_compiler_the_reference_runs_after_one_warning(zoo, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("manylora.kernels.select.load_library", build.load_library.__wrapped__)
    with pytest.warns(ManyLoraWarning, match="reference kernels.*no-such-compiler") as caught, zoo.engine(pp=2) as llm:
        assert [rank.backend for rank in llm.ranks] == ["reference"] * 2
    assert [each.category for each in caught].count(ManyLoraWarning) == 1  # the collector may warn of other things
    with pytest.raises(ManyLoraError, match="install gcc"):
        zoo.engine(backend="cpu")


def test_a_forked_child_gets_an_error_and_leaves_the_engine_running(llm):
    if not (child := os.fork()):
        try:
            llm.generate(prompts(5), sampled())
        except ManyLoraError as error:
            llm.close()
            os._exit(7 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(llm.generate(prompts(5), sampled())[0].outputs[0].token_ids) == 12


def test_an_engine_that_is_dropped_ends_its_threads(zoo):
    threads, llm = set(threading.enumerate()), zoo.engine()
    llm.generate("a", SamplingParams(max_tokens=3, response_format={"type": "json_object"}), "one")
    next(llm.stream(prompts(5), sampled(200)))
    del llm
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
