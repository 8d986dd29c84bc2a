"""What ranks print is kept after a failure, and only then."""

import os
import signal

import pytest
from processes import Inspector, use_processes
from tiny import prompts, sampled

from manylora import ManyLoraError
from manylora.cluster.deploy.logs import RankLogs
from manylora.protocol.session import Hello


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_LOG_DIR", str(tmp_path / "logs"))
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    return tmp_path / "logs"


def logs_of(folder, *contents):
    """Ranks on the host "here" that have printed these, and a last one on a node whose disk is its own."""
    folder.mkdir()
    paths = [folder / f"a-rank{rank}.log" for rank in range(len(contents))]
    for path, text in zip(paths, contents, strict=True):
        path.write_text(text)
    places = [*(("here", str(path)) for path in paths), ("there", f"{folder}/unseen/a-rank9.log")]
    return RankLogs({rank: Hello("", "", rank, host, 1, log=log) for rank, (host, log) in enumerate(places)})


def test_logs_are_removed_if_nothing_failed(folder):
    logs_of(folder, "NCCL version", "").tidy()
    assert list(folder.iterdir()) == []


def test_a_failure_keeps_the_logs_that_hold_something(folder):
    logs = logs_of(folder, "x" * 10_000 + "the end", "")
    assert logs.keep().endswith(f"is in {folder}/a-rank*.log on here and {folder}/unseen/a-rank*.log on there")
    assert (logs.tail(0)[-8:], len(logs.tail(0)), logs.tail(1), logs.tail(2)) == ("xthe end", 2000, "", "")
    logs.tidy()
    assert [path.name for path in folder.iterdir()] == ["a-rank0.log"]


def test_output_that_nccl_debug_asks_for_is_kept(folder, monkeypatch, caplog):
    monkeypatch.setenv("NCCL_DEBUG", "info")
    logs_of(folder, "NCCL INFO").tidy()
    assert (folder / "a-rank0.log").exists()
    assert f"{folder}/a-rank*.log on here" in caplog.text


def test_a_killed_child_leaves_what_c_code_printed(zoo, folder, monkeypatch, tmp_path, caplog):
    use_processes(monkeypatch, "cpu")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    inspector = Inspector(monkeypatch, tmp_path)
    with zoo.engine(max_restarts=0) as llm:
        inspector.evaluate(llm.ranks[0], "ctypes.CDLL(None).puts(b'NCCL ' + os.environb[b'NCCL_DEBUG'])")
        os.kill(llm.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(ManyLoraError, match=rf"died: signal 9.*\n.* is in {folder}/manylora-\w+-rank\*\.log on "):
            llm.generate(prompts(5), sampled())
    (log,) = folder.iterdir()
    assert log.read_text() == "NCCL WARN\n"
    assert "NCCL WARN" in caplog.text


@pytest.mark.thorough
@pytest.mark.usefixtures("ray_cluster")
def test_an_actor_that_crashes_leaves_its_stack(zoo, folder):
    with zoo.engine(launcher="ray"):
        assert len(list(folder.iterdir())) == 1
    assert list(folder.iterdir()) == []
    with zoo.engine(launcher="ray", pp=2, max_restarts=0) as llm:
        os.kill(llm.ranks[1].pid, signal.SIGSEGV)
        with pytest.raises(ManyLoraError, match=rf"(?s)^rank 1 .* died.* is in {folder}/"):
            llm.generate(prompts(5), sampled())
    (log,) = folder.glob("*rank1.log")
    assert "Segmentation fault" in log.read_text()
