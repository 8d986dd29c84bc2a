"""What GPU ranks need of their hosts: enough CPUs, and the engine's settings."""

import os

import pytest
import torch

from manylora import ManyLoraWarning
from manylora.cluster.deploy import startup
from manylora.cluster.deploy.cpus import cpu_shortages
from manylora.cluster.deploy.launcher import ThreadLauncher, forwarded_environment
from manylora.kernels.select import select_kernels
from manylora.protocol.session import Hello


def test_each_host_needs_two_cpus_a_rank_and_the_engines_one_more():
    def shortages(**cpus):
        return cpu_shortages([Hello("", "", 0, host, 1, cpus=cpus[host]) for host in [*cpus] * 4], "first")

    assert shortages(first=9, second=8) == []
    first, second = shortages(first=8, second=1)
    assert first.startswith("first has 8 of the 9 CPUs needed for 4 GPU ranks and the engine")
    assert "--cpus-per-task=8 " in second


def test_slurms_default_of_one_cpu_is_warned_of_only_on_gpus(zoo, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    zoo.engine().close()

    def claiming_a_gpu(options):
        launcher = ThreadLauncher(options, "cpu")
        launcher.device = "cuda"
        return launcher

    monkeypatch.setattr(startup, "_choose_launcher", claiming_a_gpu)
    with pytest.raises(ManyLoraWarning, match="has 1 of the 3 CPUs needed for a GPU rank and the engine"):
        zoo.engine()  # the tests turn warnings into errors


def test_only_a_triton_cache_that_the_user_chose_is_passed_on(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    assert forwarded_environment()["TRITON_CACHE_DIR"] == str(tmp_path / "mine")
    del os.environ["TRITON_CACHE_DIR"]
    select_kernels("triton", torch.device("cpu"), torch.float32, 1)
    assert "TRITON_CACHE_DIR" not in forwarded_environment()
