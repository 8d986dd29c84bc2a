"""What a training loop pays, on SmolLM2-135M: python benchmarks/training.py [CASE...]

upload  replacing a rank-16 adapter on all seven projections over HTTP; cache.py's live_update does it from memory
sleep   the resident memory that sleep returns, of all that the weights, 32 adapters and their KV had taken
"""

import argparse
import statistics
import time

import psutil
from cache import adapter, greedy, prompt, timed
from server import server
from workloads import download

import manylora
from manylora.formats.detect import open_model


def upload(model, pp):
    tensors, config = adapter(16, 7)
    with server(model, "--allow-adapter-uploads", "--pp", pp) as (url, _, _), manylora.connect(url) as remote:
        runs = [time.sleep(0.3) or timed(remote.add_adapter, "live", tensors, config=config) for _ in range(15)]
    size = sum(tensor.nbytes for tensor in tensors.values())
    return f"{len(tensors)} tensors, {size / 1e6:.1f} MB: replaced in {1000 * statistics.median(runs):.0f} ms"


def sleep(model, pp):
    """The sizes of the three come from the engine's own accounts, and the memory returned from the system's."""
    tensors, config = adapter(16, 7)
    names, lines = [str(number) for number in range(32)], []
    weights = sum(each.itemsize * each.read().numel() for each in set(open_model(model).tensors.values()))
    with manylora.LLM(model, pp=pp) as llm:

        def resident():
            return sum(psutil.Process(pid).memory_info().rss for pid in {rank.pid for rank in llm.ranks})

        for name in names:
            llm.add_adapter(name, tensors, config=config)
        for level in (1, 2):
            results = llm.generate([prompt(256) for _ in names], greedy(16), names)
            kv = 30 * 2 * 192 * 2 * sum(len(each.prompt_token_ids) + 16 for each in results)
            held = kv if level == 1 else kv + weights + llm._engine.stats().adapter_bytes_used * pp
            before, seconds = resident(), timed(llm.sleep, level)
            freed = before - resident()
            lines.append(
                f"level {level} returns {freed / 1e6:.0f} MB, {freed / held:.0%} of {held / 1e6:.0f} MB, in "
                f"{seconds:.2f} s, and wakes in {timed(llm.wake_up):.2f} s"
            )
    return "; ".join(lines)


if __name__ == "__main__":
    cases = {"upload": upload, "sleep": sleep}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    for case in parser.parse_args().cases:
        for stages in (1, 2):
            print(f"{case} at PP {stages}: {cases[case](download(), stages)}", flush=True)
