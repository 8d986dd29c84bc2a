"""A server at PP 2 under churn, cancellations, bad requests and killed ranks: python benchmarks/soak.py [--minutes N]

Every answer must be the one that an undisturbed engine gave for that prompt, seed and version of the adapter.
"""

import argparse
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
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
    if luck < 0.1:
        return "refused" if client.post("/v1/completions", json=body | rng.choice(BAD)).is_client_error else "WRONG"
    chunks = []
    with client.stream("POST", "/v1/completions", json=body | SAMPLING | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line.removeprefix("data: ")))
                if luck < 0.25:
                    return "cancelled"
    if not chunks or any("error" in chunk for chunk in chunks):
        return "FAILED"
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    return "right" if text == expected.get((body["prompt"], chunks[0].get("adapter_version"))) else "WRONG"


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
    threads = [threading.Thread(target=repeat, args=(seed, *each)) for seed, each in enumerate(actions)]
    for thread in threads:
        thread.start()
    for turn in range(int(seconds // KILL_SECONDS)):
        time.sleep(end - seconds + (turn + 1) * KILL_SECONDS - 30 - time.monotonic())
        ranks = [child for child in server.children(recursive=True) if "RankActor" in " ".join(child.cmdline())]
        megabytes = [process.memory_info().rss >> 20 for process in (server, *ranks)]
        ranks[turn % len(ranks)].kill()
        killed = time.monotonic()
        for wanted in (503, 200):
            while client.get("/health").status_code != wanted:
                time.sleep(0.1)
        print(
            f"server and ranks held {megabytes} MiB; ready {time.monotonic() - killed:.1f} s after a kill", flush=True
        )
    for thread in threads:
        thread.join()
    print(dict(counts))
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
        command += ["--adapter-cache-bytes", str(1 << 20)]
        with Path("soak.log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
            try:
                while not url.exists() and server.poll() is None:
                    time.sleep(0.2)
                with httpx.Client(base_url=url.read_text().strip(), timeout=300, trust_env=False) as client:
                    return soak(psutil.Process(server.pid), client, folder, seconds)
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(bool(main()))
