"""Two replicas on real Ray, whose ranks and cores are killed."""

import os
import signal

import psutil
import pytest
import ray
from pids import assert_gone
from serving import wait_until
from tiny import prompts, sampled

from manylora import ManyLoraError

pytestmark = pytest.mark.usefixtures("ray_cluster")


def core_pid(engine, replica):
    return ray.get(engine._engine._core.replicas[replica]._ray_core._actor.__ray_call__.remote(lambda _: os.getpid()))


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_streams_outlast_killed_ranks_and_cores(zoo, llm, caplog):
    inputs, params, names = prompts(25, 20, 28, 9), sampled(200, top_p=0.9), ["wide", None, "one", "one"]
    expected = [result.outputs[0].token_ids for result in llm.generate(inputs, params, names)]
    with zoo.engine(launcher="ray", dp=2, start_timeout=240) as engine:
        assert not any("torch" in each.path for each in psutil.Process(core_pid(engine, 0)).memory_maps())
        victims = [
            lambda: [engine.ranks[0].pid],
            lambda: [core_pid(engine, 1)],
            lambda: [core_pid(engine, 0), engine.ranks[0].pid],
        ]
        for restarts, find in enumerate(victims, 1):
            pids, tokens = find(), [[] for _ in inputs]
            for count, piece in enumerate(engine.stream(inputs, params, names)):
                tokens[piece.prompt_index] += piece.token_ids
                for pid in pids if count == 10 else ():
                    os.kill(pid, signal.SIGKILL)
            assert tokens == expected
            wait_until(lambda least=restarts: engine._engine.stats().restarts >= least)
            wait_until(lambda: engine._engine.stats().replicas_ready == 2)
        assert [result.outputs[0].token_ids for result in engine.generate(inputs, params, names)] == expected
        pids = {*(rank.pid for rank in engine.ranks), core_pid(engine, 0), core_pid(engine, 1)}
        assert len(pids) == 4
    assert "of replica 0 on" in caplog.text
    assert "the core of replica 1 has ended" in caplog.text
    assert_gone(pids)


def test_more_replicas_than_fit(zoo):
    cpus = int(ray.cluster_resources()["CPU"])
    with pytest.raises(ManyLoraError, match=f"^dp is {cpus + 1}, but the Ray cluster has room for {cpus}: "):
        zoo.engine(launcher="ray", dp=cpus + 1)
