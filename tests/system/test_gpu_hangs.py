"""Naming the rank that is behind, where Python only queues the work and so every stack looks idle."""

import threading

import fake_cuda
import pytest
import torch
from tiny import make_model, prompts, sampled

from manylora import LLM, ManyLoraError
from manylora.cluster.deploy.ranks import Ranks
from manylora.cluster.deploy.stalls import find_blame
from manylora.kernels.stream import CudaStream
from manylora.protocol.session import Status
from manylora.worker.comm import marks
from manylora.worker.comm.groups import Communicator, Link, SingleRank
from manylora.worker.comm.watch import Watch
from manylora.worker.rank import Rank
from manylora.worker.runner import Runner
from manylora.worker.timeline import Timeline


class QueuedLink(Link):
    def send(self, x):
        pass

    receive = send


@pytest.fixture
def status(monkeypatch):
    """Returns the Status of a rank that has queued some steps, and whose GPU has passed only some of their marks."""
    fake_cuda.FakeCuda(monkeypatch)

    def status(stage, stages, passed=None, steps=2, received=2, is_computing=False, query=None):
        watch, events = Watch(CudaStream(torch.device("cpu")), Timeline()), []
        links = [QueuedLink() if exists else None for exists in (stage > 0, stage < stages - 1)]
        peers = watch.around(Communicator(SingleRank(), *links))
        monkeypatch.setattr(fake_cuda.Event, "query", lambda event: event in events[:passed])
        monkeypatch.setattr(fake_cuda.Stream, "query", query or (lambda _: passed is None))
        monkeypatch.setattr(fake_cuda.Event, "record", lambda event: events.append(event))
        monkeypatch.setattr(CudaStream, "stopwatch", lambda _: None)
        for _ in range(steps):
            watch.begin_step()
            if peers.previous:
                peers.previous.receive(torch.zeros(1))
            if peers.following:
                peers.following.send(torch.zeros(1))
            watch.end_step()
        assert len(events) == steps * (1 + 2 * sum(map(bool, links)))
        return Status(is_computing, "", "", received, watch.gpu_progress())

    return status


def blame(*statuses, tp=1):
    found = find_blame(dict(enumerate(statuses)), tp, lambda *ranks: " and ".join(f"rank {rank}" for rank in ranks))
    return found.ranks, found.reason


# The first stage's marks follow: compute, send, compute. The last's: compute, receive, compute.
# A middle stage's: compute, receive, compute, send, compute.


def test_a_stuck_stage_is_named_and_not_its_neighbours_whose_queues_are_full(status):
    sending, receiving = status(0, 3, passed=4, is_computing=True), status(2, 3, passed=1, is_computing=True)
    assert blame(sending, status(1, 3, passed=2), receiving) == (
        [1],
        "Behind is rank 1, whose GPU is computing step 1.",
    )


def test_a_tp_peer_that_has_queued_less_is_named(status):
    waiting = status(0, 1, passed=1, is_computing=True)
    for late in (status(0, 1, steps=1, is_computing=True), status(0, 1, steps=1, received=1)):
        ranks, reason = blame(waiting, late, tp=2)
        assert (ranks, "GPU is idle" in reason) == ([1], True)


def test_a_tp_peer_in_an_earlier_step_is_named(status):
    assert blame(status(0, 1, passed=1), status(0, 1, passed=0), tp=2)[0] == [1]


def test_tp_peers_in_the_same_step_are_not_told_apart(status):
    ranks, reason = blame(*[status(0, 2, passed=3)] * 2, *[status(1, 2, passed=4)] * 2, tp=2)
    assert ranks == [0, 1]
    assert "computing step 2" in reason
    assert "cannot tell which" in reason


def test_a_stuck_transfer_is_named_and_not_the_tp_peer_that_waits_for_it(status):
    ranks, reason = blame(*[status(0, 2)] * 2, status(1, 2, passed=5), status(1, 2, passed=4), tp=2)
    assert (ranks, "from rank 1 to rank 3" in reason) == ([1, 3], True)


def test_a_fault_or_a_driver_that_does_not_answer_is_named(status, monkeypatch):
    def fault(_):
        raise RuntimeError("CUDA error: an illegal memory access\nadvice")

    waiting, released = status(0, 1, passed=0), threading.Event()
    reason = "The GPU of rank 1 reports: CUDA error: an illegal memory access"
    assert blame(waiting, status(0, 1, query=fault), tp=2) == ([1], reason)
    monkeypatch.setattr(marks, "_QUERY_SECONDS", 0.01)
    mute = status(0, 1, query=lambda _: released.wait(60))
    released.set()
    assert blame(waiting, mute, tp=2) == ([1], "The GPU driver of rank 1 does not answer.")


def test_the_engines_error_names_the_stage_whose_gpu_is_behind(tmp_path, monkeypatch, caplog):
    model = make_model(tmp_path, num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1)
    fake_cuda.FakeCuda(monkeypatch)
    monkeypatch.setattr(Runner, "warm_up", lambda *_, **__: None)
    monkeypatch.setattr(Ranks, "_replies", lambda self, _: [self._inbox.get(timeout=60) for _ in range(2)])
    step, flag, is_stuck, queued = Runner.step, CudaStream.flag, threading.local(), threading.Barrier(2)
    handle = Rank._step

    def report_a_stall_once_queued(self, plan):
        handle(self, plan)
        if queued.wait(60) == 0:
            llm._engine._core.replicas[0].supervisor.deployment.ranks.interrupt("a step is late")

    def step_that_never_ends(self, plan):
        outputs = step(self, plan)
        is_stuck.now = self._layout.is_last_stage
        return outputs

    monkeypatch.setattr(Runner, "step", step_that_never_ends)
    monkeypatch.setattr(CudaStream, "flag", lambda self: (lambda: False) if vars(is_stuck).get("now") else flag(self))
    monkeypatch.setattr(Rank, "_step", report_a_stall_once_queued)
    monkeypatch.setattr(Rank, "_reply", lambda *_: None)
    options = {"max_batch_size": 1, "max_num_batched_tokens": 2, "max_model_len": 8, "enforce_eager": True}
    with (
        LLM(model, pp=2, backend="triton", launcher="threads", max_restarts=0, **options) as llm,
        pytest.raises(ManyLoraError, match=r"Behind is rank 1 .*, whose GPU is computing step 1\. If") as caught,
    ):
        llm.generate(prompts(1), sampled(1))
    assert "rank 0 (" not in str(caught.value)
    assert "steps: 1 received, 1 queued, 1 finished; its GPU is idle" in caplog.text
    assert "steps: 1 received, 1 queued, 0 finished; its GPU is computing step 1" in caplog.text
