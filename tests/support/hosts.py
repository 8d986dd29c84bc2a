"""Two hosts on this machine, each with its own network, mounts, name and processes. One cable joins them, and no
route leads anywhere else. All that runs on a host ends with it."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
_NAMESPACES = ("--net", "--mount", "--uts", "--pid")
_UNSHARE = ("unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc")


def require(is_met, reason):
    if not is_met:
        (pytest.fail if os.environ.get("MANYLORA_TEST_CLUSTERS") else pytest.skip)(reason)


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    require(not missing, f"not installed: {', '.join(missing)}")


def wait_for(condition, explain=lambda: "", seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.3)
    return found


class Host:
    def __init__(self, name, stack, environment):
        self.name, self.address, self.environment = name, ADDRESSES[name], environment
        first = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )  # it ends when its input closes, even if the tests are killed
        stack.enter_context(first).stdout.readline()
        self.pid = psutil.Process(first.pid).children()[0].pid

    def _enter(self, command, cwd, namespaces=_NAMESPACES):
        return ["nsenter", f"--target={self.pid}", *namespaces, "env", f"--chdir={cwd}", *map(str, command)]

    def run(self, *command, cwd="/", check=True, network_only=False):
        entered = self._enter(command, cwd, ("--net",) if network_only else _NAMESPACES)
        done = subprocess.run(entered, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def talk_to(self, *command, cwd="/"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(self._enter(command, cwd), env=self.environment, **pipes)

    def start(self, *command, log):
        self.run("bash", "-c", '"$@" &>"$0" &', log, *command)

    def processes(self):
        namespace = Path(f"/proc/{self.pid}/ns/pid").readlink()
        for process in psutil.process_iter(["cmdline"]):
            try:
                if Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace and process.info["cmdline"]:
                    yield " ".join(process.info["cmdline"])
            except OSError:
                continue

    @contextmanager
    def hiding(self, *folders):
        for folder in folders:
            self.run("mount", "-t", "tmpfs", "none", folder)
        yield
        self.run("umount", "--lazy", *folders)


@contextmanager
def two_hosts(folder, **variables):
    require_programs("unshare", "nsenter", "ip")
    tried = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    require(tried.returncode == 0, f"namespaces cannot be made here: {tried.stderr.strip()}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "SLURM_", "SBATCH_")) and not name.lower().endswith("_proxy")
    }
    environment = inherited | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables
    names = folder / "hosts"
    names.write_text("127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in ADDRESSES.items()))
    with ExitStack() as stack:
        hosts = [Host(name, stack, environment) for name in ADDRESSES]
        ends = [("name", "cable", "netns", str(host.pid)) for host in hosts]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in hosts:
            host.run("hostname", host.name)
            host.run("mount", "--bind", names, "/etc/hosts")
            host.run("ip", "address", "add", f"{host.address}/30", "dev", "cable")
            for device in ("lo", "cable"):
                host.run("ip", "link", "set", device, "up")
            assert [line.split()[0] for line in host.run("ip", "route").stdout.splitlines()] == ["10.77.0.0/30"]
        yield hosts
