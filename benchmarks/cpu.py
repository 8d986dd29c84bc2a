"""Throughput on a CPU, beside llama.cpp, vLLM and PEFT: python benchmarks/cpu.py [--runs N] [--plot FILE] [CASE...]

A case is ENGINE:WORKLOAD[:OPTION=VALUE...], such as manylora:distinct:pp=2 or llamacpp:single:quantization=Q4_0;
engines.py and workloads.py list them. Each run has a new process, and the machine to itself. The cases take turns, so
that a machine whose speed drifts treats them alike. The option cores=N confines a case to so many.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from engines import ENGINES
from workloads import WORKLOADS

from manylora.bench.reports import plot

PLOTTED = ("base", "one", "four", "distinct")
TITLES = {"manylora": "manylora", "llamacpp": "llama.cpp", "vllm": "vLLM", "peft": "PEFT"}


def _prepare(names, root):
    for workload in map(WORKLOADS.get, names):
        workload.model(root), workload.adapter_folder(root)


def _measure(case, root, seed):
    warnings.simplefilter("ignore")
    engine, name, *settings = case.split(":")
    pairs = (setting.split("=") for setting in settings)
    options = {key: int(value) if value.isdecimal() else value for key, value in pairs}
    if cores := options.pop("cores", None):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with ENGINES[engine](workload := WORKLOADS[name], root, options) as answer:
        answer(workload.warm_up())
        requests, started = workload.draw(seed), time.perf_counter()
        answers = answer(requests)
        seconds = time.perf_counter() - started
    assert list(map(len, answers)) == [request.new_tokens for request in requests]
    return sum(map(len, answers)) / seconds, [tokens[0] for tokens in answers]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run(case, root, seed):
    """Returns the tokens a second, and each answer's first token."""
    rate, firsts = in_new_process(_measure, case, root, seed)
    print(f"run {seed + 1} of {case}: {rate:.2f}", file=sys.stderr, flush=True)
    return rate, firsts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    peer = "llamacpp" if shutil.which("llama-server") else "peft"
    usual = [f"{engine}:{name}" for name in ("single", "base", "distinct") for engine in ("manylora", peer)]
    parser.add_argument("cases", nargs="*", default=usual)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--plot", type=Path, help=f"of the engines and options that ran all of {', '.join(PLOTTED)}")
    options = parser.parse_args()
    for case in options.cases:
        engine, name, *_ = f"{case}:".split(":")
        if engine not in ENGINES or name not in WORKLOADS:
            parser.error(f"{case} is not one of {', '.join(ENGINES)} on one of {', '.join(WORKLOADS)}")
    with tempfile.TemporaryDirectory() as root:
        in_new_process(_prepare, {case.split(":")[1] for case in options.cases}, Path(root))
        rounds = [{case: run(case, Path(root), seed) for case in options.cases} for seed in range(options.runs)]
    firsts, lines = {}, {}
    for case in options.cases:
        (engine, name, *settings), rates = case.split(":"), [each[case][0] for each in rounds]
        own = [token for each in rounds for token in each[case][1]]
        same = sum(ours == theirs for ours, theirs in zip(own, firsts.setdefault(name, own), strict=True))
        agreement = "" if firsts[name] is own else f"; {same} of {len(own)} first tokens agree"
        print(f"{case:40} {statistics.median(rates):7.1f} tokens/s {[round(rate, 1) for rate in rates]}{agreement}")
        if name in PLOTTED:
            title = ", ".join([TITLES[engine], *(each.removeprefix("quantization=") for each in settings)])
            lines.setdefault(title, {})[WORKLOADS[name].adapters] = statistics.median(rates)
    if options.plot:
        lines = {title: line for title, line in lines.items() if len(line) == len(PLOTTED)}
        plot(options.plot, options.plot.suffix[1:], "SmolLM2-135M on a CPU, 32 requests at once", lines)


if __name__ == "__main__":
    main()
