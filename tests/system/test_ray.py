"""Ranks as real Ray actors, on one cluster that these tests share."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ray
from pids import assert_gone
from processes import use_processes
from tiny import assert_matches, prompts, sampled

from manylora import ManyLoraError
from manylora.cluster.deploy import ray_launcher
from manylora.cluster.deploy.ray_session import ray_session
from manylora.protocol.options import Options
from manylora.worker.process import RankActor

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_more_ranks_than_cores_give_the_bits_that_threads_give(zoo):
    options = {"tp": 3, "pp": 2, "kv_cache_bytes": 80_000, "max_model_len": 128}
    request = (prompts(20, 30, 20), sampled(90, top_p=0.9, logprobs=2), ["wide", None, "one"])
    with zoo.engine(launcher="auto", **options) as llm, zoo.engine(**options) as threads:
        pids = {rank.pid for rank in llm.ranks}
        assert len(pids - {os.getpid()}) == 6
        assert [rank.layers for rank in llm.ranks] == [range(3)] * 3 + [range(3, 5)] * 3
        assert all("memfd:manylora" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
        zoo.check(llm)
        results = llm.generate(*request)
        assert llm._engine.stats().preemptions > 0
        assert [result.outputs for result in results] == [result.outputs for result in threads.generate(*request)]
        assert_matches(results[0], zoo.model, zoo.adapters["wide"])
    assert_gone(pids)


@pytest.mark.thorough
def test_all_reduce_over_gloo_and_then_a_death(zoo):
    with zoo.engine(launcher="ray", tp=2, backend="reference", max_restarts=0) as llm:
        zoo.check(llm)
        running = llm.stream(prompts(5), sampled(250, n=999))
        next(running)
        os.kill(llm.ranks[1].pid, signal.SIGKILL)
        with pytest.raises(ManyLoraError, match=rf"^rank 1 \(stage 0, TP rank 1\) on .*, pid {llm.ranks[1].pid} died"):
            list(running)
        assert_gone({llm.ranks[0].pid})


@pytest.mark.parametrize(
    ("fate", "message"),
    [("exits", "died before it joined"), pytest.param("sleeps", "did not join within", marks=pytest.mark.thorough)],
)
def test_a_rank_that_never_joins_is_named(zoo, monkeypatch, fate, message):
    class Unreliable(RankActor):
        def run(self, engine, token, rank, *settings):
            if rank == 1:
                os._exit(1) if fate == "exits" else time.sleep(600)
            super().run(engine, token, rank, *settings)

    monkeypatch.setattr("manylora.cluster.deploy.ray_launcher.RankActor", Unreliable)
    with pytest.raises(ManyLoraError, match=rf"^rank 1 \(stage 1, TP rank 0\) {message}"):
        zoo.engine(launcher="ray", pp=2, start_timeout=10)


def test_ranks_that_lost_their_gpus_do_not_move_to_a_cpu():
    launcher = ray_launcher.RayLauncher(Options(), "cuda")
    with pytest.raises(ManyLoraError, match="needs 1 GPUs, but the Ray cluster has 0"):
        launcher.start("token")
    launcher.stop()


def test_an_address_must_be_that_of_the_cluster_in_use(zoo):
    with ray_session(current := ray.get_runtime_context().gcs_address):
        assert ray.get_runtime_context().gcs_address == current
    with pytest.raises(ManyLoraError, match=r"address is 127\.0\.0\.1:1, but this process is connected to"):
        zoo.engine(launcher="auto", address="127.0.0.1:1")


def test_closing_does_not_wait_for_a_cluster_that_has_died(monkeypatch):
    monkeypatch.setattr(ray_launcher, "_RELEASE_SECONDS", 0.1)
    launcher, answered, released = ray_launcher.RayLauncher(None), threading.Event(), []
    launcher._on_stop(released.append, "next")
    launcher._on_stop(lambda resource: released.append(answered.wait(60) or resource), "stuck")
    launcher.stop()
    assert released == ["next"]
    answered.set()


@pytest.mark.parametrize("address", ["", "head", "head:99999", "ray://head:10001", "http://head:8265", 6379])
def test_other_kinds_of_address_are_refused(zoo, address):
    with pytest.raises(ManyLoraError, match="the HOST:PORT that"):
        zoo.engine(launcher="auto", address=address)
    with pytest.raises(ManyLoraError, match='but launcher is "threads"'):
        zoo.engine(address="auto")


CONNECT = """
import os, sys, ray
from manylora import ManyLoraError
from manylora.cluster.deploy.ray_session import ray_session

try:
    with ray_session(sys.argv[1]):
        pass
except ManyLoraError as error:
    print(error)
with ray_session("local"):
    folder = ray.nodes()[0]["RayletSocketName"]
    print(os.path.exists(folder))
print(os.path.exists(os.path.dirname(folder)))
"""


@pytest.mark.thorough
def test_a_dead_address_fails_at_once_and_a_long_tmpdir_does_no_harm(tmp_path):
    (folder := tmp_path / ("t" * 80)).mkdir()
    environment = os.environ | {"TMPDIR": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", CONNECT, f"127.0.0.1:{deaf.getsockname()[1]}"]
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "cannot reach the Ray cluster at 127.0.0.1" in printed
    assert printed.endswith("Connection refused\nTrue\nFalse\n")


@pytest.mark.thorough
def test_the_launcher_of_the_multi_gpu_tests(zoo, monkeypatch):
    use_processes(monkeypatch, "cpu")
    with zoo.engine(pp=2) as llm:
        zoo.check(llm)
