import pytest

from manylora.doctor import examine
from manylora.kernels.checks import CASES
from manylora.kernels.cpu.backend import CpuKernels
from manylora.protocol.options import Options
from manylora.worker.comm import groups, measure


def failures(**options):
    return {finding.subject: finding.detail for finding in examine(Options(**options)) if not finding.is_fine}


def healthy_report(**options):
    findings = list(examine(Options(network_interface="lo", **options)))
    assert [finding for finding in findings if not finding.is_fine] == []
    report = "\n".join(finding.detail for finding in findings)
    for expected in (
        "torch 2.",
        f"cpu: {len(CASES)} of {len(CASES)} checks",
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


def test_a_wrong_kernel_is_found(monkeypatch):
    monkeypatch.setattr(CpuKernels, "activate", lambda self, out, x, kind: out.zero_())
    found = failures()
    assert found.keys() == {"kernels", "TP 1 x PP 1"}
    assert "activation silu" in found["kernels"]


def test_a_wrong_sum_is_found(monkeypatch):
    monkeypatch.setattr("manylora.doctor.node.CASES", {})  # the kernel checks take most of the time
    monkeypatch.setattr(groups.TPGroup, "all_reduce", lambda self, x: None)
    assert sum("WRONG" in detail for detail in failures(tp=2, launcher="threads").values()) == 2


def test_an_unknown_interface_is_named():
    assert "are 'lo'" in failures(network_interface="ib9", backend="reference")["network"]


def test_nccls_network_comes_from_its_log(tmp_path, monkeypatch):
    log = tmp_path / "manylora-doctor-1.log"
    log.write_text("node:7:7 [0] NCCL INFO NET/IB : No device found.\nnode:7:7 [0] NCCL INFO Using network Socket\n")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(log))
    assert measure._nccl_network() == "TCP"
    assert not log.exists()
