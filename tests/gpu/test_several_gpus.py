"""Over real NCCL, wherever enough GPUs are found."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import build
from gpu_options import SMALL
from processes import Inspector, use_processes
from tiny import assert_serves, prompts, sampled

from manylora import LLM, ManyLoraError
from manylora.doctor import examine
from manylora.protocol.options import Options

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, and `make test-gpu`")


@pytest.mark.parametrize("variant", ["gemma3_text", "gpt_oss", "qwen3_5_moe_text"])
def test_windows_experts_and_states_over_two_ranks(tmp_path, monkeypatch, variant):
    model, adapter = build(tmp_path, variant)
    use_processes(monkeypatch, "cuda")
    with LLM(model, {"a": adapter}, tp=2, **SMALL) as llm:
        assert_serves(llm, model, {None: None, "a": adapter})


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2), (2, 2), (1, 3)])
def test_sharded(zoo, monkeypatch, tp, pp):
    if torch.cuda.device_count() < tp * pp:
        pytest.skip(f"needs {tp * pp} GPUs")
    use_processes(monkeypatch, "cuda")
    with zoo.engine(tp=tp, pp=pp, **SMALL) as llm:
        zoo.check(llm)


def test_a_stuck_collective_becomes_an_error(zoo, monkeypatch):
    use_processes(monkeypatch, "cuda")
    with zoo.engine(tp=2, step_timeout=3, max_restarts=0, **SMALL) as llm:
        os.kill(llm.ranks[1].pid, signal.SIGSTOP)
        with pytest.raises(ManyLoraError, match=r"rank 1 .* does not answer"):
            llm.generate(prompts(5), sampled())


def test_a_stage_whose_gpu_is_stuck_is_named(zoo, monkeypatch, tmp_path):
    use_processes(monkeypatch, "cuda")
    inspector = Inspector(monkeypatch, tmp_path)
    with zoo.engine(pp=2, step_timeout=3, max_restarts=0, **SMALL) as llm:
        llm.generate(prompts(5), sampled())
        assert inspector.evaluate(llm.ranks[0], "torch.cuda._sleep(40 * 10**9)") is None  # cycles: about 20 s
        with pytest.raises(ManyLoraError, match=r"Behind is rank 0 |The GPU driver of rank 0 "):
            llm.generate(prompts(5), sampled())


def test_a_graph_that_holds_an_all_reduce(tmp_path):
    program = Path(__file__).parents[1] / "support" / "captured_all_reduce.py"
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "=lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, program, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert [rank.communicate(timeout=120)[0].splitlines()[-2:] for rank in ranks] == [["[7.0]", "[31.0]"]] * 2
    finally:
        for rank in ranks:
            rank.kill()


def test_doctor_on_ray(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    findings = list(examine(Options(tp=2)))
    assert [finding for finding in findings if not finding.is_fine] == []
    assert any("all-reduce (NCCL)" in finding.detail for finding in findings)
