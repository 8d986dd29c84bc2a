"""Python's time for one GPU step with Llama-3-8B's layers and heads, with no GPU: python benchmarks/step_python.py

The real runner and back end run on the tests' stand-in for a GPU. A launch does what Triton does before it calls the
driver, and a replay does nothing. The model is narrow, since its torch ops run on this CPU and would otherwise count.
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import torch
from stub_gpu import StubKernels, make_runner, make_step, pretend_gpu

from manylora.worker import warmup

CONFIG = {"model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIG |= {"hidden_size": 64, "head_dim": 128, "intermediate_size": 64, "vocab_size": 256}
STEPS = {
    "64 decodes": [1] * 64,
    "63 decodes and a prompt of 128": [1] * 63 + [128],
    "63 decodes and a prompt of 961": [1] * 63 + [961],
    "248 decodes and 8 prompts of 225": [1] * 248 + [225] * 8,
}


class Launching(StubKernels):
    def launch(self, kernel, grid, *arguments, **constants):
        kernel.warmup(*arguments, grid=grid, **constants)
        if kernel.__name__ == "pick":
            arguments[0].zero_()


def milliseconds(lengths, **options):
    runner, layout, _ = make_runner(Launching(), CONFIG, max_length=4096, max_num_batched_tokens=2048, **options)
    for slot in range(len(lengths)):
        runner.tables.install(slot, warmup.empty_adapter(layout))
    runner.tables.changing_the_ends.clear()
    starts, times = [1024 if length == 1 else 0 for length in lengths], []
    runner.step(make_step(lengths, range(len(lengths)), starts))
    step = make_step(lengths, range(len(lengths)), starts, opens=False)
    for _ in range(50):
        started = time.perf_counter()
        runner.step(step)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    pretend_gpu(90)
    torch.set_num_threads(1)
    with torch.inference_mode():
        for name, lengths in STEPS.items():
            replayed, eager = milliseconds(lengths), milliseconds(lengths, enforce_eager=True)
            print(f"{name}, each with its own adapter: {replayed:.2f} ms replayed, {eager:.1f} ms eager", flush=True)
