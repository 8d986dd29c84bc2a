"""Tenants that share a server: python benchmarks/tenants.py [--batch N] [CASE...]

flood       one tenant sends 1,000 requests; another's time to the first token, in steps of a full batch
weights     two tenants of weights 3 and 1 keep their queues full; the ratio of their tokens
neighbours  the longest pause in a stream beside each costly request, from a worker that only sleeps for its step time
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from server import server, simulated_server
from workloads import download

TENANTS = {"tenants": {"light": {"api_keys": ["light"]}, "heavy": {"api_keys": ["heavy"], "weight": 3}}}
DEEP = {f"d{i}": {"properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)}
COSTLY = {
    "nothing": {"max_tokens": 1},
    "1,000 nested $defs": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/d0", "$defs": DEEP}}},
        "ignore_eos": False,
    },
    "n=16384": {"n": 16384},
    "16,384 prompts": {"prompt": ["a lighthouse"] * 16384},
    "a text of 15 MB": {"prompt": "the light house " * 940_000},
    "2 million token ids": {"prompt": [12345] * 2_000_000},
    "2,000 tokens echoed 1,000 times": {"prompt": [999] * 2000, "echo": True, "n": 1000, "return_token_ids": True},
}


def encoded(body):
    return json.dumps({"model": "base", "prompt": "a", "temperature": 0, "ignore_eos": True} | body).encode()


async def send(url, key, data, on_token=lambda: None):
    """Calls `on_token` for each token of a stream. A bare socket, since this client shares the server's cores."""
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port, limit=1 << 30)
    with contextlib.closing(writer):
        head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nConnection: close\r\nAuthorization: Bearer {key}\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        status = int((await reader.readline()).split()[1])
        async for line in reader:
            if line.startswith(b'data: {"id"'):
                on_token()
    return status


async def token_times(url, key, rng, count, times=None, prompt_tokens=64):
    """Streams an answer to a random prompt. Returns the times at which its tokens came."""
    times, prompt = [] if times is None else times, [rng.randrange(100, 49000) for _ in range(prompt_tokens)]
    body = encoded({"prompt": prompt, "max_tokens": count, "stream": True})
    assert await send(url, key, body, lambda: times.append(time.perf_counter())) == 200
    return times


async def first_token_seconds(url, rng):
    begun = time.perf_counter()
    return (await token_times(url, "light", rng, 4))[0] - begun


async def flood(url, options):
    rng = random.Random(0)
    own = statistics.median([await first_token_seconds(url, rng) for _ in range(7)])
    full = await asyncio.gather(*(token_times(url, "heavy", rng, 32, prompt_tokens=1) for _ in range(options.batch)))
    all_decode = max(times[0] for times in full), min(times[-1] for times in full)
    step = statistics.median(np.diff([each for each in full[0] if all_decode[0] <= each <= all_decode[1]]))
    load = [asyncio.ensure_future(token_times(url, "heavy", rng, rng.randint(32, 224))) for _ in range(1000)]
    waits = []
    for _ in range(options.probes):
        await asyncio.sleep(rng.uniform(0.5, 1.5))
        waits.append(await first_token_seconds(url, rng))
    assert sum(not task.done() for task in load) > options.batch, "the flood ended first"
    median, high = np.percentile(waits, [50, 95])
    return (
        f"95th percentile {high:.2f} s, which is its own prefill of {own:.2f} s and {(high - own) / step:.1f} steps "
        f"of {step:.2f} s; median {median:.2f} s"
    )


async def weights(url, options):
    times = {key: [] for key in TENANTS["tenants"]}

    async def keep_asking(key, rng):
        while True:
            await token_times(url, key, rng, rng.randint(16, 112), times[key])

    seeds = itertools.count()
    clients = [keep_asking(key, random.Random(next(seeds))) for key in times for _ in range(2 * options.batch)]
    counted_from = time.perf_counter() + options.seconds / 4
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*clients), options.seconds)
    light, heavy = (sum(each > counted_from for each in own) for own in times.values())
    return f"{heavy / light:.2f} to 1: {heavy} and {light} tokens"


async def neighbours(url, options):
    lines = []
    for name, data in {name: encoded(body) for name, body in COSTLY.items()}.items():
        stream = asyncio.ensure_future(token_times(url, "light", random.Random(0), 10**5, times := []))
        await asyncio.sleep(1)
        begun, before, status = time.perf_counter(), len(times), "left"
        with contextlib.suppress(TimeoutError):
            status = await asyncio.wait_for(send(url, "heavy", data), 5)
        seconds = time.perf_counter() - begun
        await asyncio.sleep(1)
        stream.cancel()
        lines.append(f"\n  {name:34}{status} after {seconds:.1f} s; {1000 * np.diff(times[before - 1 :]).max():.0f} ms")
    return "".join(lines)


def main():
    cases = {case.__name__: case for case in (flood, weights, neighbours)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--batch", type=int, default=256, help="the server's --max-batch-size")
    parser.add_argument("--probes", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=240, help="of `weights`; the first quarter is not counted")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case named {', '.join(unknown)}")
    model = download()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "tenants.yaml")).write_text(json.dumps(TENANTS))
            flags = ["--tenants", path, "--max-pending", 4096]
            if case == "neighbours":
                running = simulated_server(model, Path(folder), 0.015, *flags)
            else:
                running = server(model, *flags, "--max-batch-size", options.batch)
            with running as (url, _, _):
                print(f"{case:12}{asyncio.run(cases[case](url, options))}", flush=True)


if __name__ == "__main__":
    main()
