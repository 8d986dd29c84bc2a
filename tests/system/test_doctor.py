from types import SimpleNamespace

import pytest

from manylora.doctor import examine, limits
from manylora.kernels.checks import CASES
from manylora.kernels.checks.quantised import ROUNDED_INPUTS
from manylora.kernels.cpu.backend import CpuKernels
from manylora.protocol.options import Options
from manylora.worker.comm import groups, measure


def failures(**options):
    return {finding.subject: finding.detail for finding in examine(Options(**options)) if not finding.is_fine}


def healthy_report(**options):
    findings = list(examine(Options(network_interface="lo", **options)))
    assert [finding for finding in findings if not finding.is_fine] == []
    assert {"locked memory", "/dev/shm"} <= {finding.subject for finding in findings}
    report = "\n".join(finding.detail for finding in findings)
    for expected in (
        "torch 2.",
        f"cpu: {len(CASES | ROUNDED_INPUTS)} of {len(CASES | ROUNDED_INPUTS)} checks",
        "from the stage before",
        "lo is 127.0.0.1",
    ):
        assert expected in report
    return report


def test_a_healthy_machine():
    assert "all-reduce" in healthy_report(tp=2, pp=2, launcher="threads")


@pytest.mark.thorough
@pytest.mark.usefixtures("ray_cluster")
def test_a_healthy_cluster():
    assert "all-reduce (shared memory)" in healthy_report(tp=2, pp=2)


@pytest.mark.thorough
def test_a_wrong_kernel_is_found(monkeypatch):
    monkeypatch.setattr(CpuKernels, "activate", lambda self, out, x, kind: out.zero_())
    found = failures()
    assert found.keys() == {"kernels", "TP 1 x PP 1"}
    assert "activation silu" in found["kernels"]


def test_a_wrong_sum_is_found(monkeypatch):
    for cases in ("CASES", "ROUNDED_INPUTS"):  # the kernel checks take most of the time
        monkeypatch.setattr(f"manylora.doctor.node.{cases}", {})
    monkeypatch.setattr(groups.TPGroup, "all_reduce", lambda self, x: None)
    assert sum("WRONG" in detail for detail in failures(tp=2, launcher="threads").values()) == 2


def test_an_unknown_interface_is_named():
    assert "are 'lo'" in failures(network_interface="ib9", backend="reference")["network"]


@pytest.mark.parametrize("has_gpus", [False, True])
def test_limits_that_are_too_small_for_nccl_come_with_advice(monkeypatch, has_gpus):
    def reports(locked, shared):
        monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (locked, locked))
        monkeypatch.setattr(limits.shutil, "disk_usage", lambda _: SimpleNamespace(total=shared, free=shared // 2))
        return limits.locked_memory(has_gpus=has_gpus), limits.shared_memory(has_gpus=has_gpus)

    assert reports(limits.resource.RLIM_INFINITY, 16 << 30) == ("unlimited", "8 GiB free of 16 GiB")
    locked, shared = reports(64 << 10, 64 << 20)
    assert (locked.partition(";")[0], shared.partition(";")[0]) == ("64 KiB", "32 MiB free of 64 MiB")
    assert ("memlock=-1" in locked, "--shm-size" in shared) == (has_gpus, has_gpus)


def test_nccls_network_comes_from_its_log(tmp_path, monkeypatch):
    log = tmp_path / "manylora-doctor-1.log"
    log.write_text("node:7:7 [0] NCCL INFO NET/IB : No device found.\nnode:7:7 [0] NCCL INFO Using network Socket\n")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(log))
    assert measure._nccl_network() == "TCP"
    assert not log.exists()
