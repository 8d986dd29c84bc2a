"""The adapter cache, on SmolLM2-135M: python benchmarks/cache.py [CASE...]"""

import argparse
import itertools
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import torch
from safetensors.torch import save_file
from workloads import MODEL

from manylora import LLM, SamplingParams
from manylora.storage.identity import File

SHAPES = {"self_attn.q": (576, 576), "self_attn.v": (192, 576), "self_attn.k": (192, 576), "self_attn.o": (576, 576)}
SHAPES |= {"mlp.gate": (1536, 576), "mlp.up": (1536, 576), "mlp.down": (576, 1536)}
SLOW_BYTES_PER_SECOND = 100e6
rng = random.Random(0)


def adapter(rank=8, modules=2):
    """Tensors and their config. The default is the `thousand` workload's: rank 8 on q and v."""
    tensors, shapes = {}, dict(itertools.islice(SHAPES.items(), modules))
    for layer, (name, (rows, columns)) in itertools.product(range(30), shapes.items()):
        for factor, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            tensors[f"model.layers.{layer}.{name}_proj.lora_{factor}.weight"] = (0.01 * torch.randn(shape)).bfloat16()
    targets = [f"{name}_proj" for name in shapes]
    return tensors, {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": targets}


def write(folder, tensors, config):
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def fill(folder, count):
    """With links to the files of one adapter, which the engine has no way to profit from."""
    first = write(folder / "0", *adapter())
    for number in range(1, count):
        (folder / str(number)).mkdir()
        for file in first.iterdir():
            (folder / str(number) / file.name).hardlink_to(file)
    time.sleep(1)


def prompt(length=64):
    return [rng.randrange(100, 49000) for _ in range(length)]


def greedy(count):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def gaps_during(llm, action):
    """Between the tokens of 8 running requests: before the action, and while it goes on."""
    stream, times = llm.stream([prompt() for _ in range(8)], greedy(4000)), []
    thread = threading.Thread(target=action)
    for piece in stream:
        times += [time.perf_counter()] * (piece.prompt_index == 7)
        if len(times) == 40 and not thread.ident:
            thread.start()
        if len(times) > 41 and not thread.is_alive():
            break
    stream.close()
    gaps = [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)]
    return (
        f"gaps between tokens, median and longest: {statistics.median(gaps[5:39]):.0f} and {max(gaps[5:39]):.0f} ms "
        f"before, {statistics.median(gaps[39:]):.0f} and {max(gaps[39:]):.0f} ms meanwhile"
    )


START = """
import resource, sys, time
from manylora import LLM
started = time.perf_counter()
with LLM(sys.argv[1], sys.argv[2] or None) as llm:
    llm.adapters
    print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def start_up(folder):
    fill(folder, 10_000)
    runs = {"": [], str(folder): []}
    for _, (adapters, own) in itertools.product(range(3), runs.items()):
        own.append(list(map(float, subprocess.check_output([sys.executable, "-c", START, MODEL, adapters]).split())))
    for adapters, own in runs.items():
        seconds, megabytes = map(statistics.median, zip(*own, strict=True))
        print(f"{10_000 * bool(adapters)} adapters: started and listed in {seconds:.2f} s, peak {megabytes:.0f} MiB")


def thousand(folder):
    """128 requests, 32 at a time, over 1,000 adapters by Zipf's law; 8 to 128 tokens in and out."""
    fill(folder, 1000)
    names = [str(pick) for pick in rng.choices(range(1000), [1 / (place + 1) for place in range(1000)], k=128)]
    sizes = [(rng.randint(8, 128), rng.randint(8, 128)) for _ in names]
    size = sum(tensor.nbytes for tensor in adapter()[0].values())
    engines = {room: LLM(MODEL, folder, max_batch_size=32, adapter_cache_bytes=room * size) for room in (1000, 40)}
    rates = {room: [] for room in engines}
    for llm in engines.values():
        llm.generate([[5]] * len(names), greedy(1), names)
    for _, (room, llm) in itertools.product(range(2), engines.items()):
        seconds = timed(llm.generate, [prompt(n) for n, _ in sizes], [greedy(n) for _, n in sizes], names)
        rates[room].append(round(sum(n for _, n in sizes) / seconds, 1))
    for room, llm in engines.items():
        print(f"room for {room}: {rates[room]} tokens/s, {llm._engine.stats().adapter_evictions} evictions")
        llm.close()


def cold(folder):
    """On an idle engine, where a load has no queue to hide behind."""
    fill(folder, 21)
    with LLM(MODEL, folder) as llm:
        runs = [[timed(llm.generate, prompt(), greedy(1), name) for _ in range(2)] for name in llm.adapters][1:]
    first, again = (1000 * statistics.median(each) for each in zip(*runs, strict=True))
    print(f"first token of 64: {first:.0f} ms never used before, {again:.0f} ms resident")


def slow_storage(folder):
    write(folder / "large", *adapter(655, 7))
    read_into = File.read_into

    def slowly(file, pieces):
        pieces = list(pieces)
        time.sleep(sum(len(target) for target, _ in pieces) / SLOW_BYTES_PER_SECOND)
        read_into(file, pieces)

    with LLM(MODEL) as llm:
        File.read_into = slowly
        print(gaps_during(llm, lambda: print(f"400 MB in {timed(llm.add_adapter, 'large', folder / 'large'):.1f} s")))
        File.read_into = read_into


def live_update(_):
    with LLM(MODEL, pp=2) as llm:
        for rank, modules in ((8, 2), (16, 7)):
            tensors, config = adapter(rank, modules)

            def replace_often(state, tensors=tensors, config=config):
                runs = [time.sleep(0.3) or timed(llm.add_adapter, "live", tensors, config=config) for _ in range(15)]
                print(f"{len(tensors)} tensors, {state}: replaced in {1000 * statistics.median(runs):.0f} ms")

            replace_often("idle")
            print(gaps_during(llm, lambda: replace_often("while decoding")))


def resident_s3(folder):
    """One-token requests, in turns, on a resident adapter from a folder and from S3: moto's server on loopback."""
    from moto.server import ThreadedMotoServer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "MANYLORA_DOWNLOAD_DIR": str(folder / ".downloads"),
    }
    fill(folder, 1)
    store = fsspec.filesystem("s3")
    store.mkdir("adapters")
    store.put(str(folder / "0"), "adapters/0", recursive=True)
    with LLM(MODEL, folder) as local, LLM(MODEL, "s3://adapters") as remote:
        engines = {"a folder": local, "S3": remote}
        runs = {source: [] for source in engines}
        for _, (source, llm) in itertools.product(range(205), engines.items()):
            runs[source].append(1000 * timed(llm.generate, prompt(1), greedy(1), "0"))
    server.stop()
    for source, own in runs.items():
        low, median, high = statistics.quantiles(own[5:])
        print(f"from {source}: {median:.2f} ms a request, with quartiles of {low:.2f} and {high:.2f} ms")


CASES = {case.__name__: case for case in (start_up, thousand, cold, slow_storage, live_update, resident_s3)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    for name in parser.parse_args().cases:
        print(f"# {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))
