"""Executes steps on one rank: receive, compute, then send on or sample. On a GPU, all of that is only queued."""

from collections.abc import Callable

import numpy as np

from manylora.kernels.batching import spread
from manylora.kernels.interface import Kernels
from manylora.layout import Layout
from manylora.options import Options
from manylora.plan import Allocate, Outputs, Step
from manylora.worker import warmup
from manylora.worker.ends import Ends
from manylora.worker.groups import Communicator, Link
from manylora.worker.inputs import InputBuilder, Inputs
from manylora.worker.model import Layers
from manylora.worker.sampler import Sampler
from manylora.worker.tables import PointerTables
from manylora.worker.weights import Weights


class Runner:
    def __init__(
        self, weights: Weights, layout: Layout, options: Options, kernels: Kernels, peers: Communicator
    ) -> None:
        assert options.max_num_batched_tokens is not None
        self._layout, self._kernels, self._peers = layout, kernels, peers
        self._max_rows, self._max_tokens = options.max_batch_size, options.max_num_batched_tokens
        self._max_outputs = max(self._max_rows, 64)  # at once: scoring a long prompt must not fill the memory
        self._can_replay = peers.group.can_be_recorded and not options.enforce_eager
        self._recordings: dict[tuple[int, bool], Callable[[], None]] = {}
        self.tables = PointerTables(layout, kernels.stream)
        self._recorded_tables = self.tables.current
        self.layers = Layers(weights.blocks, layout, kernels, peers.group, self._max_tokens)
        self._ends = Ends(weights, layout, kernels, peers.group, self.tables, self._max_outputs)
        self._sampler = Sampler(layout, kernels, peers.group, self._max_rows)

    def allocate(self, sizes: Allocate) -> None:
        self.layers.allocate(sizes.num_blocks, sizes.max_model_len)
        self._max_length, self._recordings = sizes.max_model_len, {}
        group_size = len(self._layout.heads) // len(self._layout.kv_heads)
        self._inputs = InputBuilder(self._kernels, group_size, self._max_rows, self._max_tokens, sizes.max_model_len)

    def warm_up(self, report: Callable[[], None], *, record: bool) -> None:
        """Compiles every kernel, and with `record` captures every bucket. Stages do this apart, TP ranks together."""
        most = min(self._max_rows, self._max_tokens)
        decodes = list({min(self._bucket(rows) or most, most) for rows in range(1, most + 1)})
        self.tables.install(warmup.SLOT, warmup.empty_adapter(self._layout))
        for step in warmup.made_up_steps(
            decodes, self._max_tokens, self._max_rows, self._max_length, self._max_outputs
        ):
            self._compute(step, None, replay=record and self._can_replay)
            if self._layout.is_last_stage:
                self._sample(step)()
            self._kernels.stream.mark()()
            report()
        self.tables.clear(warmup.SLOT)

    def step(self, step: Step) -> Callable[[], Outputs] | None:
        """On the last stage, the result waits for the step's outputs."""
        for source, target in step.copies.tolist():
            self.layers.caches[:, target] = self.layers.caches[:, source]
        self._compute(step, self._peers.previous, replay=self._can_replay)
        if self._peers.following:
            self._peers.following.send(self.layers.residual[: len(step.tokens)])
            return None
        return self._sample(step)

    def _bucket(self, tokens: int) -> int | None:
        bucket = self._kernels.bucket(tokens)
        return bucket and min(bucket, self._max_tokens)

    def _compute(self, step: Step, previous: Link | None, *, replay: bool) -> None:
        count = len(step.tokens)
        bucket = self._bucket(count) if replay and count == len(step.segments) else None
        inputs = self._inputs.build(step, self.tables.current, bucket, self._sampler.last_samples)
        if self._layout.is_first_stage:
            self._ends.embed(self.layers.residual[: len(inputs.tokens)], inputs)
        elif previous:
            previous.receive(self.layers.residual[:count])
        if bucket:
            self._recording(inputs)()
        else:
            self.layers.forward(inputs.batch, inputs.routing)

    def _recording(self, inputs: Inputs) -> Callable[[], None]:
        if self._recorded_tables is not self.tables.current:  # which steps without adapters never read
            self._kernels.stream.mark()()  # the old ones may still be queued
            self._recorded_tables = self.tables.current
            self._recordings = {key: replay for key, replay in self._recordings.items() if not key[1]}
        key = (len(inputs.tokens), inputs.routing is not None)
        if key not in self._recordings:
            self._recordings[key] = self._kernels.record(lambda: self.layers.forward(inputs.batch, inputs.routing))
        return self._recordings[key]

    def _sample(self, step: Step) -> Callable[[], Outputs]:
        self._sampler.follow(step)
        rows, starts, lengths, counts = step.segments.T
        tokens = self._kernels.stream.upload(spread(lengths.cumsum() - counts, counts))
        rows, positions = np.repeat(rows, counts), spread(starts + lengths - counts, counts)
        waits = {}
        for first in range(0, len(rows), self._max_outputs):
            span = slice(first, first + self._max_outputs)
            hidden = self.layers.residual.index_select(0, tokens[span])
            logits, vocab_size = self._ends.logits(hidden, self._inputs.slots[rows[span]])
            waits[span.start, span.stop] = self._sampler.sample(
                logits, vocab_size, rows[span], positions[span], step.targets[span]
            )

        def outputs() -> Outputs:
            joined = Outputs(
                tokens=np.empty(len(rows), np.int32), logprobs=np.empty(len(rows), np.float32), top_logprobs={}
            )
            for (first, end), wait in waits.items():
                some = wait()
                joined.tokens[first:end], joined.logprobs[first:end] = some.tokens, some.logprobs
                joined.top_logprobs.update({first + index: top for index, top in some.top_logprobs.items()})
            return joined

        return outputs
