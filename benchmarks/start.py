"""From starting Python to an adapter's first token, with files and kernels cached: python benchmarks/start.py"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from workloads import download

PROGRAM = """
import sys
from manylora import LLM, SamplingParams
with LLM(sys.argv[1], sys.argv[2]) as llm:
    print(repr(llm.generate("What is a dog?", SamplingParams(max_tokens=1), "pirate")[0].outputs[0].text), flush=True)
"""


def seconds_to_first_token(model):
    command = [sys.executable, "-c", PROGRAM, model, Path(__file__).parent.parent / "examples/adapters"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - started


if __name__ == "__main__":
    model = download()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # a warm start has Python's bytecode too
    _, *runs = (seconds_to_first_token(model) for _ in range(6))
    print(f"{statistics.median(runs):.1f} s {[round(each, 1) for each in runs]}")
