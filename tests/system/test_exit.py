"""However a program ends, its ranks, its local Ray cluster and its shared memory go with it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from pids import assert_gone

pytestmark = pytest.mark.xdist_group("ray")
PROGRAM = """
import sys
from manylora import LLM, SamplingParams

llm = LLM(sys.argv[1], tp=2)
print("ready", flush=True)
if sys.stdin.readline() == "work\\n":
    for index, _ in enumerate(llm.stream([[1, 2, 3]] * 99, SamplingParams(max_tokens=250, n=999))):
        if index == 0:
            print("working", flush=True)
"""


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("exit", marks=pytest.mark.thorough),
        signal.SIGINT,
        pytest.param(signal.SIGKILL, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_nothing_is_left(zoo, ending):
    shared_memory = set(Path("/dev/shm").iterdir())
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, zoo.model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"RAY_ADDRESS": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as program:
        try:
            assert "ready\n" in program.stdout
            children = psutil.Process(program.pid).children(recursive=True)
            ranks = {child.pid for child in children if "RankActor" in " ".join(child.cmdline())}
            assert len(ranks) == 2
            listening = {
                connection.laddr.ip.removeprefix("::ffff:")
                for process in (psutil.Process(program.pid), *children)
                for connection in process.net_connections("tcp")
                if connection.status == psutil.CONN_LISTEN
            }
            assert listening == {"127.0.0.1"}
            print("stop" if ending == "exit" else "work", file=program.stdin, flush=True)
            if ending != "exit":
                assert "working\n" in program.stdout
                (os.killpg if ending == signal.SIGINT else os.kill)(program.pid, ending)  # a terminal signals the group
            assert bool(program.wait(60)) == (ending != "exit")
        finally:
            program.kill()
    # After SIGKILL nobody is left to stop Ray's own agents, which take a minute to notice.
    assert_gone(ranks if ending == signal.SIGKILL else {child.pid for child in children})
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
