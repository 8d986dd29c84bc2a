"""Starts the asked ranks on a tiny model that travels to them in memory, so no node needs a file."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from manylora.cluster.deploy.startup import deploy
from manylora.doctor.node import Finding
from manylora.formats.canonical import Adapter, Changes, Checkpoint, Lora, Term
from manylora.llm import LLM
from manylora.model.families import parse_config
from manylora.model.layout import Layout
from manylora.model.spec import modules_of
from manylora.params import SamplingParams
from manylora.protocol.commands import Measure, Measured
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options
from manylora.protocol.processes import environment
from manylora.storage.tensors import LazyTensor

_FLOATS = 1 << 18
_TOLERANCE = 1e-3


def tiny_model(tp: int, pp: int) -> tuple[Checkpoint, Adapter]:
    """Its heads, layers and vocabulary do not divide evenly among the ranks."""
    sizes = {"hidden_size": 16 * (tp + 1), "num_attention_heads": tp + 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": pp + 1, "intermediate_size": 64 * tp + 16, "vocab_size": 100 * tp + 1}
    spec = parse_config(Fields({"model_type": "llama", "attention_bias": True, **sizes}, "the tiny model"))
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> LazyTensor:
        values = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        return LazyTensor.holding(secrets.token_hex(8), "the tiny model", values + (len(shape) == 1))

    tensors = {key: random(*spec.shape(axes)) for key, axes in spec.tensors().items()}
    linears = {key: spec.shape(axes) for key, axes in modules_of(spec).items() if len(axes) == 2 and key[0] is not None}
    loras = tuple(
        Lora(module, (Term(random(5, inputs), random(outputs, 5), 0.5),))
        for module, (outputs, inputs) in linears.items()
    )
    model = Checkpoint(spec=spec, tensors=tensors, dtype="float32")
    return model, Adapter(changes=Changes(vocab_size=spec.vocab_size, loras=loras))


def examine_ranks(options: Options) -> Iterator[Finding]:
    options = replace(
        options, dtype="float32", max_batch_size=2, max_model_len=64, max_num_batched_tokens=32, kv_cache_bytes=1 << 24
    )
    model, adapter = tiny_model(options.tp, options.pp)
    if options.world_size > 1:
        yield from _paths(model, options)

    def answers(**changes: Any) -> torch.Tensor:
        with LLM(model, {"tiny": adapter}, **vars(options) | changes) as llm:
            params = SamplingParams(max_tokens=6, temperature=0, logprobs=0)
            results = llm.generate([list(range(3, 40)), [7, 8]], params, ["tiny", None])
        return torch.tensor([result.outputs[0].logprobs for result in results])

    difference = float((answers() - answers(tp=1, pp=1, launcher="threads", backend="reference")).abs().max())
    detail = f"log-probabilities are within {difference:.0e} of one reference rank's (allowed: {_TOLERANCE:.0e})"
    yield Finding("ranks", f"TP {options.tp} x PP {options.pp}", detail, difference <= _TOLERANCE)


def _paths(model: Checkpoint, options: Options) -> Iterator[Finding]:
    layouts = [Layout(model.spec, options.tp, options.pp, rank) for rank in range(options.world_size)]
    log = f"/tmp/manylora-doctor-{secrets.token_hex(8)}-%p.log"  # worker/comm/measure.py reads and removes each rank's
    with environment({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": log}):
        deployment = deploy(model, options, layouts, None)
    try:
        measured = deployment.ranks.ask(Measure(_FLOATS), Measured, options.step_timeout)
    finally:
        deployment.ranks.close()
    for info, result in zip(deployment.infos, measured, strict=True):
        timings = {
            f"all-reduce ({result.group})": result.all_reduce_seconds,
            "from the stage before": result.transfer_seconds,
        }
        parts = [f"1 MiB {what} in {seconds * 1e3:.2f} ms" for what, seconds in timings.items() if seconds]
        parts += [f"NCCL uses {result.nccl_network} between nodes"] * bool(result.nccl_network)
        parts += ["the values that arrived are WRONG"] * (not result.is_exact)
        yield Finding(
            "ranks", f"rank {info.rank} on {info.host}", "; ".join(parts) or "sends to the next stage", result.is_exact
        )
