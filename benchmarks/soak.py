"""A server at PP 2 under churn, killed ranks and a hostile tenant: python benchmarks/soak.py [--minutes N]

That tenant sends costly requests, and leaves streams unread and connections silent. Every answer to the other tenants
must be the one that an undisturbed engine gave for that prompt, seed and version of the adapter.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
from tenants import COSTLY
from workloads import MODEL

from manylora import LLM, SamplingParams

EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
NAMES = sorted(path.name for path in EXAMPLES.iterdir())
PROMPTS = [
    "A lighthouse is",
    "Once upon a time, in a small village by the sea, " * 4,
    "1, 2, 3,",
    "Why is the sky blue?",
]
SAMPLING = {"max_tokens": 16, "seed": 1, "temperature": 0.8}
BAD = [{"model": "nobody"}, {"max_tokens": -1}, {"prompt": [10**9]}, {"temperature": "hot"}]
KILL_SECONDS, CLIENTS = 120, 6
TENANTS = {name: {"api_keys": [name], "adapters": ["*"]} for name in ("first", "second", "hostile")}
SHOWN = r"manylora_(tenant_(errors|generated_tokens)|preemptions|connections_dropped)_total"
STALLED = {"prompt": ["1, 2,"] * 128, "n": 8, "max_tokens": 2000, "ignore_eos": True, "logprobs": 100, "stream": True}
HEAVY = [
    {"n": 1100, "max_tokens": 500},
    {"prompt": [999] * 2000, "echo": True, "logprobs": 100, "n": 1000},
    {"prompt": [999] * 500, "echo": True, "logprobs": 100, "n": 10},
    {"prompt": "the light house " * 940_000},
    {"num_beams": 16, "stop_token_ids": list(range(1000, 1200)), "max_tokens": 64},
    COSTLY["1,000 nested $defs"],
]


def expected_texts():
    with LLM(MODEL, EXAMPLES) as llm:
        prompts, names = zip(*itertools.product(PROMPTS, [None, *NAMES]), strict=True)
        results = llm.generate(prompts, SamplingParams(**SAMPLING), names)
    return {(prompt, each.adapter_version): each.outputs[0].text for prompt, each in zip(prompts, results, strict=True)}


def ask(client, rng, expected):
    """What became of one request."""
    body, luck = (
        {"model": rng.choice([MODEL, "changing", "loaded", *NAMES]), "prompt": rng.choice(PROMPTS)},
        rng.random(),
    )
    key = {"Authorization": f"Bearer {rng.choice(['first', 'second'])}"}
    if luck < 0.1:
        response = client.post("/v1/completions", json=body | rng.choice(BAD), headers=key)
        return "refused" if response.is_client_error else "WRONG"
    chunks = []
    with client.stream("POST", "/v1/completions", json=body | SAMPLING | {"stream": True}, headers=key) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line.removeprefix("data: ")))
                if luck < 0.25:
                    return "cancelled"
    if not chunks or any("error" in chunk for chunk in chunks):
        return "FAILED"
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    return "right" if text == expected.get((body["prompt"], chunks[0].get("adapter_version"))) else "WRONG"


def harass(client, rng, bodies, seconds):
    """Sends one of the bodies, reads nothing, and leaves after some seconds. Silent connections come with it."""
    address = client.base_url.host, client.base_url.port
    body = json.dumps({"model": rng.choice([MODEL, *NAMES]), "prompt": "a"} | rng.choice(bodies))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer hostile\r\nContent-Length: {len(body)}"
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(20)]
        connections[0].sendall(f"{head}\r\n\r\n{body}".encode())
        time.sleep(seconds)
    return "stalled" if bodies == [STALLED] else "heavy"


def churn(client, rng, folder):
    """Renames other files over those of an entry, or replaces an adapter through the server."""
    if rng.random() < 0.5:
        shutil.copytree(EXAMPLES / rng.choice(NAMES), folder / "changing", dirs_exist_ok=True, copy_function=replace)
        return "overwritten"
    body = {"lora_name": "loaded", "lora_path": str(EXAMPLES / rng.choice(NAMES)), "load_inplace": True}
    return "replaced" if client.post("/v1/load_lora_adapter", json=body).is_success else "FAILED"


def replace(source, target):
    Path(shutil.copy(source, f"{target}.new")).replace(target)


def soak(server, client, folder, seconds):
    expected, counts, end = expected_texts(), Counter(), time.monotonic() + seconds

    def repeat(seed, action, pause):
        rng = random.Random(seed)
        while time.monotonic() < end:
            try:
                counts[action(rng)] += 1
            except httpx.HTTPError:
                counts["FAILED"] += 1
            time.sleep(pause)

    actions = [(lambda rng: ask(client, rng, expected), 0.05)] * CLIENTS + [(lambda rng: churn(client, rng, folder), 2)]
    actions += [(lambda rng: harass(client, rng, [STALLED], 45), 1), (lambda rng: harass(client, rng, HEAVY, 8), 1)]
    threads = [threading.Thread(target=repeat, args=(seed, *each)) for seed, each in enumerate(actions)]
    for thread in threads:
        thread.start()
    for turn in range(int(seconds // KILL_SECONDS)):
        time.sleep(end - seconds + (turn + 1) * KILL_SECONDS - 30 - time.monotonic())
        ranks = [child for child in server.children(recursive=True) if "RankActor" in " ".join(child.cmdline())]
        core = next(child for child in server.children() if "manylora.cluster.loop" in child.cmdline())
        megabytes = [process.memory_info().rss >> 20 for process in (server, core, *ranks)]
        ranks[turn % len(ranks)].kill()
        killed = time.monotonic()
        for wanted in (503, 200):
            while client.get("/health").status_code != wanted:
                assert client.get("/health/live").is_success
                time.sleep(0.1)
        print(
            f"server, core and ranks held {megabytes} MiB; ready {time.monotonic() - killed:.1f} s after a kill",
            flush=True,
        )
    for thread in threads:
        thread.join()
    print(dict(counts))
    print(*(line for line in client.get("/metrics").text.splitlines() if re.match(SHOWN, line)), sep="\n")
    return counts["WRONG"] + counts["FAILED"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=15)
    seconds = 60 * parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as root:
        folder, url = shutil.copytree(EXAMPLES, Path(root, "adapters")), Path(root, "url")
        shutil.copytree(EXAMPLES / NAMES[0], folder / "changing")
        command = [sys.executable, "-m", "manylora", "serve", MODEL, "--pp", "2", "--port", "0", "--url-file", url]
        command += [
            "--adapters",
            folder,
            "--adapter",
            f"loaded={EXAMPLES / NAMES[0]}",
            "--allow-adapters-from",
            EXAMPLES,
        ]
        command += ["--adapter-cache-bytes", str(1 << 20), "--max-batch-size", "32", "--client-timeout", "10"]
        command += ["--tenants", tenants := Path(root, "tenants.yaml"), "--api-key", "admin"]
        tenants.write_text(json.dumps({"tenants": TENANTS}))
        with Path("soak.log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
            try:
                while not url.exists() and server.poll() is None:
                    time.sleep(0.2)
                with httpx.Client(base_url=url.read_text().strip(), timeout=300, trust_env=False) as client:
                    client.headers["Authorization"] = "Bearer admin"
                    return soak(psutil.Process(server.pid), client, folder, seconds)
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(bool(main()))
