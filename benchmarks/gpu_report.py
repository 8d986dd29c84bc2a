"""Runs the GPU's tests and benchmarks, and writes all their output into one file: python benchmarks/gpu_report.py

It needs no network. Each part has a time limit, so the whole takes under 10 minutes, and a part that fails or hangs
does not stop the others. The file names this machine's GPUs, versions and paths: read it before you send it.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 590
PYTHON = shlex.quote(sys.executable)
PARTS = [  # each command, and the most seconds that it may take
    ("git describe --always --dirty; nvidia-smi && nvidia-smi topo -m", 15),
    (f"{PYTHON} -m manylora doctor", 90),
    (f"MANYLORA_TEST_GPU=1 {PYTHON} -m pytest -q -rs --tb=short -n 4 -m 'not thorough' tests/gpu", 240),
    (f"{PYTHON} benchmarks/gpu.py traffic batches --batches 1 64", SECONDS),
]


def run(command, file, limit):
    """Runs a command with its output in the file, and returns how it ended."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    output = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
    process = subprocess.Popen(command, shell=True, cwd=ROOT, env=environment, start_new_session=True, **output)
    try:
        return "passed" if process.wait(limit) == 0 else f"failed with status {process.returncode}"
    except subprocess.TimeoutExpired:
        return "was stopped at its time limit"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def write_report(path, parts):
    """Returns whether every part passed."""
    deadline, endings = time.monotonic() + SECONDS, []
    with path.open("w", buffering=1) as file:
        for command, limit in parts:
            print(f"$ {command}", flush=True)
            print(f"$ {command}", file=file)
            started = time.monotonic()
            endings.append(run(command, file, min(limit, deadline - started)))
            for each in (sys.stdout, file):
                print(f"\n[{endings[-1]}, after {time.monotonic() - started:.0f} s]\n", file=each, flush=True)
    return set(endings) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, nargs="?", default=Path("gpu-report.txt"))
    output = parser.parse_args().output
    has_passed = write_report(output, PARTS)
    print(f"wrote {output}")
    sys.exit(not has_passed)
