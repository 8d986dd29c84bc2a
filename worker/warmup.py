"""Dummy steps that use every kernel variant, and as much scratch memory as any real step.

Their rows have no blocks of their own, so all of them write to block 0 and state 0, which hold nothing yet.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch

from manylora.adapters.slices import TableEntry
from manylora.model.layout import Layout
from manylora.model.spec import Module
from manylora.protocol.commands import NO_ADAPTER, SAMPLE, OpenRow, Sampling, Step
from manylora.worker.adapters.loading import AdapterSlice

SLOT = 0
_SAMPLING = Sampling(
    prompt_length=1,
    temperature=1,
    top_p=0.5,
    top_logprobs=1,
    follows_logprobs_mode=True,
    logit_bias={0: 1},
    presence_penalty=1,
)
_LARGE_TOP_K = 10_000  # which makes TP ranks gather whole rows of logits


def empty_adapter(layout: Layout, *, with_bottlenecks: bool = False) -> AdapterSlice:
    """Returns an adapter that changes nothing, but makes the kernels of the ends and the bottlenecks run."""
    modules: list[Module] = [(None, "embedding"), (None, "head")]
    for name in layout.spec.bottleneck_modules() if with_bottlenecks else ():
        if name != "language" or layout.spec.language_norm:
            modules.append((None if "coupling" in name else layout.layers.start, name))
    entries = {cell: TableEntry(module) for module in modules if (cell := layout.cell(module))}
    return AdapterSlice(torch.empty(0, dtype=torch.uint8), entries, layout.spec.vocab_size)


def dummy_steps(
    decodes: Collection[int], prompts: Collection[int], max_rows: int, max_length: int, max_outputs: int
) -> Iterator[Step]:
    """Yields steps of these sizes. The largest comes first, so that the rest fit in its scratch memory."""
    for slot in (SLOT, NO_ADAPTER):
        for tokens in sorted(prompts, reverse=True):
            lengths = [min(max_length, tokens - first) for first in range(0, tokens, max_length)][:max_rows]
            yield dummy_step(slot, lengths, max_outputs)
        for rows in sorted(decodes, reverse=True):
            yield dummy_step(slot, [1] * rows, max_outputs)


def dummy_step(slot: int, lengths: list[int], max_outputs: int) -> Step:
    outputs = [min(length, -(-max_outputs // len(lengths))) for length in lengths]
    sampling = replace(_SAMPLING, top_k=_LARGE_TOP_K) if slot == NO_ADAPTER else _SAMPLING
    return Step(
        opened=tuple(OpenRow(row, slot, sampling, np.zeros(length, np.int32)) for row, length in enumerate(lengths)),
        copies=np.zeros((0, 2), np.int32),
        new_blocks=np.zeros((0, 4), np.int32),
        segments=np.array([range(len(lengths)), [0] * len(lengths), lengths, outputs], np.int32).T,
        tokens=np.zeros(sum(lengths), np.int32),
        targets=np.full(sum(outputs), SAMPLE, np.int32),
        masks=dict.fromkeys(range(sum(outputs)), b"\1"),
    )


def with_source(step: Step, row: int, max_length: int) -> Step:
    """Gives all the step's rows one source: the longest possible for a prefill, and a short one for a decode."""
    length = max_length if len(step.tokens) > len(step.segments) else min(2, max_length)
    return replace(
        step,
        opened=(
            *(replace(each, source=(row, length)) for each in step.opened),
            replace(step.opened[0], row=row, sampling=Sampling(prompt_length=length)),
        ),
        sources=np.array([[row, 0, length, 0]], np.int32),
        source_tokens=np.zeros(length, np.int32),
    )
