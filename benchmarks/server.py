"""The server under load: python benchmarks/server.py [--runs N] [CASE...]

distinct    cpu.py's workload of that name, streamed over HTTP, taking turns with the same in a process
crowd       500 clients at once on SmolLM2-135M, with room for 256: each must get an answer or 429
front-end   256 streams from a worker that only sleeps for its step time, as if on a GPU
long-prompt the longest pause between such steps while a text of 100,000 tokens is read and tokenised
"""

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
from cpu import run
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import WORKLOADS, download

CASES = ["distinct", "crowd", "front-end", "long-prompt"]
PROCESSES = multiprocessing.get_context("spawn")


def run_server(arguments, log, step_seconds, longest_pause):
    from manylora.cli import app
    from manylora.protocol.commands import Outputs
    from manylora.worker.runner import Runner

    rng, last_end = np.random.default_rng(0), None

    def simulated_step(_, step):
        nonlocal last_end
        longest_pause.value = max(longest_pause.value, time.perf_counter() - last_end if last_end else 0)
        last_end = time.perf_counter() + step_seconds  # so that waiting for the GIL after the sleep counts as a pause
        time.sleep(step_seconds)
        tokens = rng.integers(100, 49000, len(step.targets), np.int32)
        return lambda: Outputs(tokens=tokens, logprobs=np.zeros(len(tokens), np.float32), top_logprobs={})

    if step_seconds:
        Runner.step = simulated_step
    sys.stderr = log.open("w", buffering=1)
    app(["serve", *map(str, arguments)])


@contextlib.contextmanager
def server(model, *flags, step_seconds=0):
    with tempfile.TemporaryDirectory() as folder:
        url_file, log, longest_pause = Path(folder, "url"), Path(folder, "log"), PROCESSES.RawValue("d")
        arguments = [model, "--served-model-name", "base", "--port", 0, "--url-file", url_file, *flags]
        process = PROCESSES.Process(target=run_server, args=(arguments, log, step_seconds, longest_pause))
        process.start()
        try:
            while not url_file.exists():
                assert process.is_alive(), log.read_text()
                time.sleep(0.1)
            yield url_file.read_text().strip(), psutil.Process(process.pid), longest_pause
        finally:
            process.terminate()
            process.join()


def simulated_server(model, folder, step_seconds, *flags):
    """SmolLM2's tokenizer, on a model so small that its KV takes no room."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(model, num_hidden_layers=1, head_dim=16, max_position_embeddings=2**17, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "hollow")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model / name, folder / "hollow")
    flags = [*flags, "--max-num-batched-tokens", 4096, "--kv-cache-bytes", 2**27, "--backend", "reference"]
    return server(folder / "hollow", *flags, step_seconds=step_seconds)


async def stream(url, model, prompt, count):
    """The status, and the tokens received. A bare socket, since this client shares its cores with the server."""
    body = json.dumps(
        {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
    )
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    response = await reader.read()
    writer.close()
    status, tokens = int(response.split(b" ", 2)[1]), response.count(b'data: {"id"')
    assert (status, tokens) in ((200, count), (429, 0)), response[-500:]
    return status, tokens


async def burst(url, models, count, seed, prompt_tokens=64):
    """Tokens a second, and the count of each status."""
    rng = random.Random(seed)
    prompts = [[rng.randrange(100, 49000) for _ in range(prompt_tokens)] for _ in models]
    begun = time.perf_counter()
    answers = await asyncio.gather(*(stream(url, *each, count) for each in zip(models, prompts, strict=True)))
    rate = sum(tokens for _, tokens in answers) / (time.perf_counter() - begun)
    return rate, collections.Counter(status for status, _ in answers)


def summary(values, unit, digits=1):
    return f"{statistics.median(values):.{digits}f} {unit} {[round(value, digits) for value in values]}"


def distinct(model, folder, options):
    workload, local, remote = WORKLOADS["distinct"], [], []
    flags = ["--adapters", workload.adapter_folder(folder), "--max-batch-size", workload.requests]
    with server(model, *flags) as (url, _, _):
        asyncio.run(burst(url, workload.names, 2, -1, 4))
        for seed in range(options.runs):
            local.append(run("manylora:distinct", folder, seed)[0])
            remote.append(asyncio.run(burst(url, workload.names, workload.answer[0], seed, workload.prompt[0]))[0])
    share = statistics.median(remote) / statistics.median(local)
    return f"{share:.0%}: over HTTP {summary(remote, 'tokens/s')}, in a process {summary(local, 'tokens/s')}"


def crowd(model, folder, options):
    with server(model, "--max-pending", 256) as (url, _, _):
        _, statuses = asyncio.run(burst(url, ["base"] * 500, 4, 0, 4))
    return f"{statuses[200]} answered, {statuses[429]} told 429"


def front_end(model, folder, options):
    count, rates, costs, core_costs = 256, [], [], []
    with simulated_server(model, folder, options.step_ms / 1000) as (url, process, _):
        (core,) = process.children()
        for seed in range(options.runs):
            before = [sum(each.cpu_times()[:2]) for each in (process, core)]
            rates.append(asyncio.run(burst(url, ["base"] * 256, count, seed))[0])
            for each, earlier, series in zip((process, core), before, (costs, core_costs), strict=True):
                series.append((sum(each.cpu_times()[:2]) - earlier) / (256 * count) * 1e6)
        memory = [each.memory_info().rss / 1e6 for each in (process, core)]
    return (
        f"{summary(rates, 'tokens/s', 0)}; the front end takes {summary(costs, 'µs a token', 0)} and "
        f"{memory[0]:.0f} MB, and the core {summary(core_costs, 'µs a token', 0)} and {memory[1]:.0f} MB"
    )


def long_prompt(model, folder, options):
    words = ["the", "of", "and", "light", "house", "sea", "ship", "rock", "night", "storm"]  # a token each

    async def pauses(url, longest_pause, seed):
        text = " ".join(random.Random(seed).choices(words, k=100_000))
        others = asyncio.ensure_future(burst(url, ["base"] * 8, round(8000 / options.step_ms), seed))
        await asyncio.sleep(1)
        longest_pause.value = 0
        await asyncio.sleep(1)
        usual, longest_pause.value = longest_pause.value, 0
        await stream(url, "base", text, 1)
        assert not others.done(), "the other requests ended first"
        during = longest_pause.value
        await others
        return 1000 * usual, 1000 * during

    with simulated_server(model, folder, options.step_ms / 1000) as (url, _, longest_pause):
        runs = [asyncio.run(pauses(url, longest_pause, seed)) for seed in range(options.runs)]
    usual, during = zip(*runs, strict=True)
    return f"longest pause {summary(during, 'ms')}; in the second before, {summary(usual, 'ms')}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--step-ms", type=float, default=15, help="of the simulated worker")
    options = parser.parse_args()
    cases = dict(zip(CASES, (distinct, crowd, front_end, long_prompt), strict=True))
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case named {', '.join(unknown)}")
    model = download()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{case:12}{cases[case](model, Path(folder), options)}", flush=True)


if __name__ == "__main__":
    main()
