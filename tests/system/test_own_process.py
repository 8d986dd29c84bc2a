"""A single rank in a child process, as on a GPU. Here its device is the CPU."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from pids import assert_gone
from processes import Inspector, use_processes
from safetensors.torch import load_file
from tiny import prompts, sampled

from manylora import ManyLoraError
from manylora.cluster.deploy import process_launcher, startup
from manylora.protocol.options import Options

PROGRAM = """
import signal, sys, pytest, processes
from manylora import LLM, SamplingParams

processes.use_processes(pytest.MonkeyPatch(), "cpu")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)  # as in a server, which finishes its requests first
llm = LLM(sys.argv[1], max_restarts=0)
print(llm.ranks[0].pid, flush=True)
for _ in sys.stdin:
    print(len(llm.generate([1, 2], SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids), flush=True)
"""


@pytest.fixture
def a_gpu(monkeypatch):
    """torch claims a GPU, and fails the test if it is asked for something that initialises CUDA."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))


@pytest.mark.usefixtures("a_gpu")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ProcessLauncher"),
        ({"backend": "reference"}, "ProcessLauncher"),
        ({"backend": "cpu"}, "ThreadLauncher"),
        ({"launcher": "threads"}, "ThreadLauncher"),
        ({"address": "local"}, "RayLauncher"),
        ({"pp": 2}, "RayLauncher"),
    ],
    ids=str,
)
def test_only_a_single_gpu_rank_gets_a_child_process(options, expected):
    assert type(startup._choose_launcher(Options(**options))).__name__ == expected


def test_a_single_cpu_rank_is_a_thread(zoo):
    with zoo.engine(launcher="auto") as llm:
        assert llm.ranks[0].pid == os.getpid()


@pytest.mark.usefixtures("a_gpu")
@pytest.mark.parametrize("launcher", ["auto", "threads"])
def test_the_rank_takes_the_current_gpu_and_keeps_it_over_restarts(monkeypatch, launcher):
    assert startup._choose_launcher(Options(launcher=launcher)).devices == ("cuda:0",)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    first = startup._choose_launcher(Options(launcher=launcher))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)  # as on the supervisor's thread
    assert first.devices == first.successor().devices == ("cuda:3",)


def test_the_engine_works_through_a_child_that_imports_no_ray(zoo, llm, monkeypatch, tmp_path):
    use_processes(monkeypatch, "cpu")
    inspector, request = Inspector(monkeypatch, tmp_path), (prompts(9), sampled(5, top_p=0.9))
    expected, wide = llm.generate(*request, "wide")[0].outputs, zoo.adapters["wide"]
    with zoo.engine() as engine:
        (rank,) = engine.ranks
        assert psutil.Process(rank.pid).ppid() == os.getpid()
        config = json.loads((wide / "adapter_config.json").read_text())
        engine.add_adapter("memory", load_file(wide / "adapter_model.safetensors"), config=config)
        engine._engine.trace(is_on=True)
        assert engine.generate(*request, "memory")[0].outputs == expected
        assert {"prefill", "decode"} <= {span.name for span in engine._engine.trace(is_on=False)[0]}
        for level in (1, 2):
            engine.sleep(level)
            engine.wake_up()
            assert engine.generate(*request, "memory")[0].outputs == expected
        assert not inspector.evaluate(rank, "'ray' in sys.modules")
    assert not psutil.pid_exists(rank.pid)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "died: signal 9, Killed"), (signal.SIGSTOP, "does not answer")], ids=str
)
def test_a_lost_child_is_named_and_replaced(zoo, llm, monkeypatch, caplog, tmp_path, number, cause):
    use_processes(monkeypatch, "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "first")
    inspector, request = Inspector(monkeypatch, tmp_path), (prompts(9), sampled(200), "wide")
    with zoo.engine(step_timeout=2) as engine:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "later")
        pid, pieces = engine.ranks[0].pid, engine.stream(*request)
        tokens = next(pieces).token_ids
        os.kill(pid, number)
        tokens += [token for piece in pieces for token in piece.token_ids]
        assert tokens == llm.generate(*request)[0].outputs[0].token_ids
        engine.generate(prompts(3), sampled(1))  # in case the stream had ended before the signal
        assert not psutil.pid_exists(pid)
        assert inspector.evaluate(engine.ranks[0], "os.environ['CUDA_VISIBLE_DEVICES']") == "first"
    assert f"pid {pid} {cause}" in caplog.text


def test_a_child_that_cannot_start_is_named_with_its_status(zoo, monkeypatch, capfd):
    use_processes(monkeypatch, "cpu")
    monkeypatch.setattr(process_launcher, "_RANK_MODULE", "no_such_module")
    threads = threading.active_count()
    with pytest.raises(ManyLoraError, match=r"rank 0 .* died before it joined: exit status 1"):
        zoo.engine()
    assert "No module named no_such_module" in capfd.readouterr().err
    assert threading.active_count() <= threads


@pytest.mark.thorough
def test_several_children_find_each_other(zoo, monkeypatch):
    use_processes(monkeypatch, "cpu")
    with zoo.engine(tp=2, pp=2) as engine:
        zoo.check(engine)


@pytest.mark.thorough
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_child_lets_its_parent_drain_and_goes_with_it(zoo, tmp_path, is_killed):
    support = Path(__file__).parents[1] / "support"
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, zoo.model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": f"{support.parents[1]}:{support}", "MANYLORA_LOG_DIR": str(tmp_path)},
    ) as program:
        try:
            rank = int(program.stdout.readline())
            os.killpg(program.pid, signal.SIGINT)  # a terminal signals the group
            for pid in (program.pid, rank):  # Slurm and systemd signal every process
                os.kill(pid, signal.SIGTERM)
            print(file=program.stdin, flush=True)
            assert program.stdout.readline() == "3\n"
            program.kill() if is_killed else program.stdin.close()
            assert bool(program.wait(60)) == is_killed
        finally:
            program.kill()
    assert_gone({rank})
