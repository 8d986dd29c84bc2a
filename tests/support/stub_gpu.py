"""The real runner and Triton back end at real models' shapes, on a GPU that only notes what it is asked to do.

The weights are never touched, and so take no memory.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from manylora.formats.quantising import as_served
from manylora.formats.random_weights import random_model
from manylora.kernels.stream import Stream
from manylora.kernels.triton.backend import TritonKernels
from manylora.kernels.triton.settings import settings_for
from manylora.model.budgets import LoraScratch
from manylora.model.layout import Layout
from manylora.protocol.commands import SAMPLE, Allocate, OpenRow, Sampling, Step
from manylora.protocol.options import Options
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import Communicator, Link, TPGroup
from manylora.worker.model.weights import WeightReader
from manylora.worker.runner import Runner

LLAMA_3_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_3_70B = LLAMA_3_8B | {"hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
QWEN3_30B_A3B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_30B_A3B |= {"norm_topk_prob": True, "vocab_size": 151936}
_BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3_27B = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32}
GEMMA_3_27B |= {"num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024, "vocab_size": 262208} | _BOTH_KINDS
GPT_OSS_120B = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}} | _BOTH_KINDS  # the defaults
# Qwen3.5-35B-A3B, but with as many experts as the largest Qwen3.5 has.
QWEN3_5 = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "full_attention_interval": 2}
QWEN3_5 |= {"num_experts": 512, "num_experts_per_tok": 10}
H100_PROCESSORS = 132
LARGEST_GRID = (2**31 - 1, 65535, 65535)  # in CUDA


def assert_launchable(kernel, grid):
    assert all(0 < size <= most for size, most in zip(grid, LARGEST_GRID, strict=False)), (kernel.__name__, grid)


def zero_indices(kernel, arguments):
    """Zeroes the outputs that Python goes on to use as indices. The kernel never ran, so they are uninitialised."""
    num_outputs = {"pick": 1, "list_chunks": 3}.get(kernel.__name__, 0)  # they lead the arguments
    for output in arguments[:num_outputs]:
        if output is not None:
            output.zero_()


class StubKernels(TritonKernels):
    """Lists its launches, and counts its recordings and their replays."""

    def __init__(self, dtype=torch.bfloat16, capability=90):
        super().__init__(Stream(), dtype)
        self.stream.is_asynchronous = True
        self.processors, self.settings = H100_PROCESSORS, settings_for(f"sm_{capability}")
        self.has_fp8 = capability >= 89
        self.launches, self.recordings, self.replays = [], 0, 0

    def launch(self, kernel, grid, *arguments, **constants):
        assert_launchable(kernel, grid)
        self.launches.append(SimpleNamespace(kernel=kernel, grid=grid, arguments=arguments, constants=constants))
        zero_indices(kernel, arguments)

    def _multiply_floats(self, *arguments):
        pass

    def _scaled_mm(self, *arguments):
        pass

    def add(self, *arguments):
        pass

    def record(self, step):
        self.recordings += 1
        step()
        return self.replay

    def replay(self):
        self.replays += 1


class StubPeers(TPGroup, Link):
    """Stands for peers that hold what this rank holds, and lists the bytes that this rank offers them."""

    name = "stub"
    can_be_recorded = True

    def __init__(self, tp):
        self.tp, self.gathered, self.sent = tp, [], []

    def all_gather(self, x):
        self.gathered.append(x.nbytes)
        return x.expand(self.tp, *x.shape)

    def all_reduce(self, x):
        pass

    def send(self, x):
        self.sent.append(x.nbytes)

    def receive(self, x):
        pass


def pretend_gpu(capability):
    """Has Triton compile for this GPU with no driver. That needs a process without TRITON_INTERPRET."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def make_runner(kernels, config, *, rank=0, max_length=512, slots=0, kv_scales=None, **options):
    """Returns a runner, with its layout and its peers. The model has one layer a stage, unless `config` says more."""
    options = Options(**options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"num_hidden_layers": options.pp} | config))
        model = as_served(replace(random_model(folder), kv_scales=kv_scales or {}), options)
    spec = model.spec
    layout, peers = Layout.of(spec, options, rank), StubPeers(options.tp)
    with mock.patch("manylora.worker.model.weights.bands", return_value=[]):
        weights = WeightReader(model.tensors, layout, kernels, options.codes_with_rounded_inputs).read(lambda _: None)
    tables = PointerTables(layout, kernels.stream, LoraScratch.of(kernels.name, options, spec))
    links = (None if layout.is_first_stage else peers, None if layout.is_last_stage else peers)
    runner = Runner(weights, tables, layout, options, kernels, Communicator(peers, *links))
    runner.allocate(Allocate(1, max_length, num_slots=slots, num_states=1))
    return runner, layout, peers


def make_step(lengths, slots, starts=0, *, opens=True, **sampling):
    """Returns a step in which row i has lengths[i] tokens from starts[i] on, and the adapter in slots[i]."""
    count = len(lengths)
    slots, starts = np.broadcast_to(slots, count).tolist(), np.broadcast_to(starts, count).tolist()
    opened = (
        OpenRow(row, slot, Sampling(prompt_length=1, **sampling), np.zeros(start + length, np.int32))
        for row, (slot, start, length) in enumerate(zip(slots, starts, lengths, strict=True))
    )
    return Step(
        opened=tuple(opened) if opens else (),
        copies=np.zeros((0, 2), np.int32),
        new_blocks=np.zeros((0, 4), np.int32),
        segments=np.array([range(count), starts, lengths, [1] * count], np.int32).T,
        tokens=np.zeros(sum(lengths), np.int32),
        targets=np.full(count, SAMPLE, np.int32),
    )
