"""Finds this GPU's launch settings, and writes them into kernels/triton/settings.json: python benchmarks/tune.py

It times recorded steps on two layers of Llama-3-8B's shape, changed where a kernel needs another family, and tries each
setting's neighbours in turn. A value is kept only if it compiles, gives the same result, and is quicker.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gpu_setup import DEVICE, LLAMA_3_8B, TINY, Model, seconds

from manylora.formats.quantising import as_served
from manylora.kernels.select import select_kernels
from manylora.model.budgets import LoraScratch
from manylora.model.layout import Layout
from manylora.protocol.commands import SAMPLE, Allocate, OpenRow, Sampling, Step, blocks_for
from manylora.protocol.options import Options
from manylora.worker.adapters.host_cache import HostCache
from manylora.worker.adapters.loading import read_slice
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import ThreadFabric
from manylora.worker.model.weights import WeightReader
from manylora.worker.runner import Runner

LEAST = {"programs": 1, "splits": 1, "strip": 4, "warps": 1, "stages": 1}  # a block's sides are at least 16
MOST = {"splits": 16, "warps": 16, "stages": 5}  # LoraScratch has room for 16 splits
LEAST_GAIN = 0.005  # a smaller one may be noise


@dataclass(frozen=True)
class Shape:
    """Of a step: each row has this many tokens, after that context, and its own adapter."""

    rows: int
    tokens: int
    context: int


DECODES = [Shape(1, 1, 1024), Shape(16, 1, 4000), Shape(64, 1, 1024), Shape(256, 1, 256)]
PROMPTS = [Shape(8, 128, 0), Shape(1, 2048, 4000)]
TOY = [Shape(2, 1, 20)]
SHAPES = {  # where the rest of a step would hide the kernel's time, or the usual shapes would miss the kernel
    "experts, few tokens": DECODES[:3],
    "quantised experts, few tokens": DECODES[:3],
    "delta net": [DECODES[2], *PROMPTS],
    "quantised, few tokens": [Shape(1, 1, 16), Shape(16, 1, 16)],
    "quantised, some tokens": [Shape(32, 1, 16), Shape(64, 1, 16), Shape(256, 1, 16)],
    "quantised, many tokens": [Shape(4, 128, 0), Shape(16, 128, 0)],
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 256}
HYBRID |= {"num_key_value_heads": 2}


def family_for(kernel):
    """Returns the changes to Llama's config that make a step use this row of the table."""
    return EXPERTS if "experts" in kernel else HYBRID if kernel in ("delta net", "attention, wide prompts") else {}


def quantised_tensors(model):
    """Gives the first layer int4 and the second FP8. All formats share the settings, and FP8 needs the most room."""
    int4, fp8 = (as_served(model.checkpoint, Options(quantization=mode)).tensors for mode in ("w4a16", "fp8"))
    return {key: (int4 if key[0] == 0 else fp8)[key] for key in int4}


class Stand:
    """One rank's runner with resident adapters, whose kernels' settings can be changed."""

    def __init__(self, model, shapes, is_quantised):
        self.rows = max(shape.rows for shape in shapes)
        self.options = Options(max_batch_size=self.rows, max_num_batched_tokens=max(s.rows * s.tokens for s in shapes))
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        self.kernels, _ = select_kernels("triton", torch.device(DEVICE, 0), dtype, 1)
        self.layout, scratch = Layout(model.spec, 1, 1, 0), LoraScratch.of("triton", self.options, model.spec)
        tensors = quantised_tensors(model) if is_quantised else model.checkpoint.tensors
        self.weights = WeightReader(tensors, self.layout, self.kernels).read(lambda _: None)
        self.tables = PointerTables(self.layout, self.kernels.stream, scratch)
        for slot in range(self.rows):
            changes, reading = model.adapter(slot, 16).changes, (self.weights, HostCache(0), scratch, lambda: None)
            self.tables.install(slot, read_slice(slot, changes, self.layout, self.kernels, *reading))

    def run(self, shape):
        """Returns a step's seconds and its log-probabilities, with the kernels' present settings."""
        peers, length = ThreadFabric(1, 1).communicator(0), shape.context + shape.tokens
        runner = Runner(self.weights, self.tables, self.layout, self.options, self.kernels, peers)
        runner.allocate(Allocate(shape.rows * blocks_for(length), length, num_states=shape.rows))
        torch.manual_seed(0)
        runner._caches.normal_()
        runner._states.normal_()
        tokens, rows = np.arange(length, dtype=np.int32) % self.layout.spec.vocab_size, range(shape.rows)
        blocks = np.indices((shape.rows, blocks_for(length))).reshape(2, -1)
        common = {
            "copies": np.zeros((0, 2), np.int32),
            "segments": np.array([(row, shape.context, shape.tokens, 1) for row in rows], np.int32),
            "tokens": np.tile(tokens[shape.context :], shape.rows),
            "targets": np.full(shape.rows, SAMPLE, np.int32),
        }
        opened = tuple(OpenRow(row, row, Sampling(prompt_length=length), tokens, state=row) for row in rows)
        first = Step(
            opened=opened, new_blocks=np.array([0 * blocks[0], *blocks, range(blocks.shape[1])], np.int32).T, **common
        )
        runner._compute(first, peers, replay=False)  # compiles, which a capture cannot
        logprobs = runner.step(first)().logprobs
        # Python could not queue steps of two layers as fast as the GPU runs them, so only the recording is timed.
        action = next(iter(runner._recordings.values()), lambda: runner.step(first))
        repeats = 20 if DEVICE == "cuda" else 1
        return min(seconds(lambda: [action() for _ in range(repeats)]) for _ in range(repeats // 7 + 1)), logprobs


def neighbours(name, value):
    values = (value - 1, value + 1) if name == "stages" else (value // 2, value * 2)
    return [each for each in values if LEAST.get(name, 16) <= each <= MOST.get(name, 1024)]


def tune(stand, kernel, shapes, deadline):
    from triton.errors import TritonError

    settings = stand.kernels.settings[kernel]
    best, expected = zip(*map(stand.run, shapes), strict=True)
    for name in settings:
        kept = settings[name]
        for value in neighbours(name, kept) if time.monotonic() < deadline else ():
            settings[name] = value
            try:
                times, logprobs = zip(*map(stand.run, shapes), strict=True)
            except (TritonError, RuntimeError) as error:  # such as too little shared memory
                if not isinstance(error, TritonError) and "PassManager" not in str(error):  # the compiler's own failure
                    raise
                print(f"{kernel}: {name} {value} fails with {type(error).__name__}")
                continue
            ratio = np.mean(np.divide(times, best))
            is_right = all(np.allclose(*pair, atol=0.1) for pair in zip(logprobs, expected, strict=True))
            print(f"{kernel}: {name} {value} takes {ratio:.3f} of the time{'' if is_right else ', and is WRONG'}")
            if is_right and ratio < 1 - LEAST_GAIN:
                kept, best = value, times
        settings[name] = kept


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help="rows of the table; by default, all")
    parser.add_argument("--minutes", type=float, default=15, help="after which it writes what it has found")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try this script in Triton's interpreter")
    parser.add_argument("--output", type=Path, help="another file than the engine's own")
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.tiny:
        parser.exit(1, "torch sees no GPU\n")
    from manylora.kernels.triton.settings import FILE, settings_for

    deadline, stands, table = time.monotonic() + 60 * arguments.minutes, {}, {}
    config = TINY if arguments.tiny else LLAMA_3_8B | {"num_hidden_layers": 2}
    kernels = arguments.kernels or list(settings_for("default"))
    for done, kernel in enumerate(kernels):
        family, is_quantised = family_for(kernel), kernel.startswith("quantised")
        kind = (family.get("model_type"), is_quantised)
        usual = PROMPTS if kernel.endswith(("many tokens", "prompts")) else DECODES
        if kind not in stands:
            stands.clear()  # frees the last one's memory first
            model = Model(config | family)
            stands[kind] = Stand(model, TOY if arguments.tiny else DECODES + PROMPTS, is_quantised)
        now = time.monotonic()
        share = (deadline - now) / (len(kernels) - done)  # or the last rows might get no time at all
        with torch.no_grad():
            tune(stands[kind], kernel, TOY if arguments.tiny else SHAPES.get(kernel, usual), now + share)
        table[kernel] = stands[kind].kernels.settings[kernel]

    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability()) if DEVICE == "cuda" else "interpreter"
    tables = json.loads(FILE.read_text())
    tables[architecture] = tables.get(architecture, {}) | table
    rows = {name: [f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in each.items()] for name, each in tables.items()}
    blocks = [f'  "{name}": {{\n' + ",\n".join(lines) + "\n  }" for name, lines in rows.items()]
    (arguments.output or FILE).write_text("{\n" + ",\n".join(blocks) + "\n}\n")
    print(f"wrote {architecture} to {arguments.output or FILE}; now run `make test-gpu`")


if __name__ == "__main__":
    main()
