"""The Ray heads that manylora starts."""

import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from hosts import ROOT, wait_for

pytestmark = pytest.mark.xdist_group("ray")
PROGRAM = """
import sys
from manylora.cluster.deploy.ray_session import ray_session

with ray_session():
    print("started", flush=True)
    sys.stdin.read()
"""
NODE = """
source <(sed -n '/^node_address()/,/^start_ray()/p' "$1" | head -n -1)
node_address() { echo 127.0.0.1; }
RAY_AUTH_TOKEN=0123 SLURMD_NODENAME=n1 SLURM_CPUS_ON_NODE=1 run_node "$2" n1
"""


@pytest.fixture
def proxy():
    """A stand-in HTTP proxy on loopback. It records each request's first line, and forwards nothing."""

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            server.requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(proxy, tmp_path):
    """Of a user whose home folder is empty, and whose HTTP requests all go to the proxy."""
    url = f"http://127.0.0.1:{proxy.server_address[1]}"
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    inherited = {name: value for name, value in inherited.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(tmp_path),
        "http_proxy": url,
        "https_proxy": url,
        "no_proxy": "127.0.0.1,localhost",
        "RAY_ADDRESS": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback alone
    }


def log_folder(pid):
    lines = [child.cmdline() for child in psutil.Process(pid).children(recursive=True) if child.status() != "zombie"]
    return next(Path(word.partition("=")[2]) for line in lines for word in line if word.startswith("--log_dir="))


@pytest.mark.parametrize("starter", ["engine", pytest.param("sbatch", marks=pytest.mark.thorough)])
def test_a_head_asks_nothing_of_the_outside(starter, proxy, environment, tmp_path):
    script, ray = ROOT / "launch" / "manylora.sbatch", Path(sys.executable).with_name("ray")
    command = [sys.executable, "-c", PROGRAM] if starter == "engine" else ["bash", "-c", NODE, "bash", script, ray]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        assert head.stdout.readline()
        log = log_folder(head.pid) / "dashboard.log"
        wait_for(lambda: log.exists() and "Usage reporting is" in log.read_text(), seconds=60)
        time.sleep(1)  # the metadata queries come before that line, and the report to Ray's makers right after it
    assert proxy.requests == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.thorough
def test_a_dead_clusters_address_file_is_passed_over(environment):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        Path(folder, "ray").mkdir()
        Path(folder, "ray", "ray_current_cluster").write_text(address := f"127.0.0.1:{deaf.getsockname()[1]}")

        def run(**variables):
            settings = environment | {"RAY_TMPDIR": folder} | variables
            return subprocess.run([sys.executable, "-c", PROGRAM], env=settings, input=b"", capture_output=True)

        assert run().stdout.endswith(b"started\n")
        assert b"cannot reach the Ray cluster" in run(RAY_ADDRESS=address).stderr
