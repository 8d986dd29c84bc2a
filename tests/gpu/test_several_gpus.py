"""Over real NCCL, wherever enough GPUs are found."""

import os
import signal

import pytest
import torch
from gpu_options import SMALL
from processes import use_processes
from tiny import prompts, sampled

from manylora import ManyLoraError
from manylora.doctor import examine
from manylora.protocol.options import Options

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, and `make test-gpu`")


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2), (2, 2), (1, 3)])
def test_sharded(zoo, monkeypatch, tp, pp):
    if torch.cuda.device_count() < tp * pp:
        pytest.skip(f"needs {tp * pp} GPUs")
    use_processes(monkeypatch, "cuda")
    with zoo.engine(tp=tp, pp=pp, **SMALL) as llm:
        zoo.check(llm)


def test_a_stuck_collective_becomes_an_error(zoo, monkeypatch):
    use_processes(monkeypatch, "cuda")
    with zoo.engine(tp=2, step_timeout=3, **SMALL) as llm:
        os.kill(llm.ranks[1].pid, signal.SIGSTOP)
        with pytest.raises(ManyLoraError, match=r"rank 1 .* does not answer"):
            llm.generate(prompts(5), sampled())


def test_doctor_on_ray(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    findings = list(examine(Options(tp=2)))
    assert [finding for finding in findings if not finding.is_fine] == []
    assert any("all-reduce (NCCL)" in finding.detail for finding in findings)
