"""Executes steps on one rank: receive, compute, then send on or sample."""

from collections.abc import Callable

import numpy as np
import torch

from manylora.kernels.interface import Kernels
from manylora.layout import Layout
from manylora.options import Options
from manylora.plan import Allocate, Outputs, Step
from manylora.worker.groups import Communicator
from manylora.worker.inputs import InputBuilder, Inputs, spread
from manylora.worker.model import Model
from manylora.worker.sampler import Sampler
from manylora.worker.tables import PointerTables
from manylora.worker.weights import Weights

_MAX_RECORDINGS = 128


class Runner:
    def __init__(
        self, weights: Weights, layout: Layout, options: Options, kernels: Kernels, peers: Communicator
    ) -> None:
        assert options.max_num_batched_tokens is not None
        self._layout, self._options, self._kernels, self._peers = layout, options, kernels, peers
        self._max_tokens = options.max_num_batched_tokens
        self._max_outputs = max(options.max_batch_size, 64)  # at once: scoring a long prompt must not fill the memory
        self._replays = peers.group.can_be_recorded and not options.enforce_eager
        self._recordings: dict[tuple[int, bool], Callable[[], None]] = {}
        self.tables = PointerTables(layout.layers, kernels.device)
        self._recorded_tables = self.tables.current
        self.model = Model(weights, layout, kernels, peers.group, self._max_tokens, self._max_outputs)
        self._sampler = Sampler(layout, kernels, peers.group)

    def allocate(self, sizes: Allocate) -> None:
        self.model.allocate(sizes.num_blocks, sizes.max_model_len)
        group_size = len(self._layout.heads) // len(self._layout.kv_heads)
        self._inputs = InputBuilder(
            self._kernels, group_size, self._options.max_batch_size, self._max_tokens, sizes.max_model_len
        )

    def step(self, step: Step) -> Outputs | None:
        for source, target in step.copies.tolist():
            self.model.caches[:, target] = self.model.caches[:, source]
        count = len(step.tokens)
        bucket = self._kernels.bucket(count) if self._replays and count == len(step.segments) else None
        inputs = self._inputs.build(step, self.tables.current, bucket)
        if self._peers.previous:
            self._peers.previous.receive(self.model.residual[:count])
        if bucket:
            self._recording(inputs)()
        else:
            self.model.forward(inputs.tokens, inputs.batch, inputs.routing)
        if self._peers.following:
            self._peers.following.send(self.model.residual[:count])
            return None
        return self._sample(step)

    def _recording(self, inputs: Inputs) -> Callable[[], None]:
        if self._recorded_tables is not self.tables.current or len(self._recordings) > _MAX_RECORDINGS:
            self._recorded_tables, self._recordings = self.tables.current, {}
        key = (len(inputs.tokens), inputs.routing is not None)
        if key not in self._recordings:
            self._recordings[key] = self._kernels.record(
                lambda: self.model.forward(inputs.tokens, inputs.batch, inputs.routing)
            )
        return self._recordings[key]

    def _sample(self, step: Step) -> Outputs:
        self._sampler.follow(step)
        rows, starts, lengths, counts = step.segments.T
        tokens = torch.from_numpy(spread(lengths.cumsum() - counts, counts)).to(self._kernels.device)
        rows, positions = np.repeat(rows, counts), spread(starts + lengths - counts, counts)
        outputs = Outputs(
            tokens=np.empty(len(rows), np.int32), logprobs=np.empty(len(rows), np.float32), top_logprobs={}
        )
        for first in range(0, len(rows), self._max_outputs):
            span = slice(first, first + self._max_outputs)
            some = self._sampler.sample(
                self.model.logits(tokens[span]), rows[span], positions[span], step.targets[span]
            )
            outputs.tokens[span], outputs.logprobs[span] = some.tokens, some.logprobs
            outputs.top_logprobs.update({first + index: top for index, top in some.top_logprobs.items()})
        return outputs
