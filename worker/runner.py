"""Executes steps on one rank: receive, compute, then send on or sample. On a GPU, all of that is only queued."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import spread
from manylora.kernels.interface import Kernels
from manylora.model.budgets import max_outputs, max_source_tokens
from manylora.model.kv_spec import KVSpec
from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec
from manylora.protocol.commands import Allocate, Outputs, Step
from manylora.protocol.options import Options
from manylora.storage.tensors import dtype_name
from manylora.worker import warmup
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import Communicator
from manylora.worker.comm.handover import for_residuals
from manylora.worker.model.decoder import Decoder, ParallelDecoder
from manylora.worker.model.ends import Ends
from manylora.worker.model.inputs import InputBuilder, Inputs
from manylora.worker.model.seq2seq import Encoder, Seq2SeqLayers
from manylora.worker.model.stack import LayerStack
from manylora.worker.model.weights import Weights
from manylora.worker.sampling.edits import Positions
from manylora.worker.sampling.sampler import Sampler


class _StepKind(NamedTuple):
    """What the steps that share a recording have in common."""

    tokens: int
    has_prompts: bool
    bottlenecks: frozenset[str] | None  # those in use; None for a step without adapters
    exchange_width: int  # of fully sharded adapters, or 0


def _decoder_class(spec: ModelSpec) -> type[LayerStack]:
    """Returns the simplest forward pass that applies every option in the spec."""
    if spec.encoder_layers or spec.post_norms or any(layer.residual_scale != 1 for layer in spec.layers):
        assert not spec.parallel, "no forward pass has parallel layers together with those options"
        return Seq2SeqLayers
    return ParallelDecoder if spec.parallel else Decoder


class Runner:
    """Holds one rank's model, KV cache and sampler, and runs steps on them."""

    def __init__(
        self,
        weights: Weights,
        tables: PointerTables,
        layout: Layout,
        options: Options,
        kernels: Kernels,
        peers: Communicator,
    ) -> None:
        assert options.max_num_batched_tokens is not None
        self._layout = layout
        self._kernels = kernels
        self._peers = for_residuals(peers, layout, kernels.activation_dtype)
        self._max_rows = options.max_batch_size
        self._max_tokens = options.max_num_batched_tokens
        self._max_outputs = max_outputs(options)
        self._can_replay = peers.group.can_be_recorded and not options.enforce_eager
        self._recordings: dict[_StepKind, Callable[[], None]] = {}
        self.tables = tables
        self._recorded_tables = self.tables.current
        decoder_class = _decoder_class(layout.spec)
        self._decoder = decoder_class(weights, layout.decoder_layers, layout, kernels, peers.group, self._max_tokens)
        self._ends = Ends(weights, layout, kernels, peers.group, self.tables, self._max_outputs)
        self._sampler = Sampler(layout, kernels, peers.group, self._max_rows, options.logprobs_mode)
        self._encoder = None
        self._max_source_tokens = max_source_tokens(options, layout.spec)
        if layout.spec.encoder_layers:
            self._encoder = Encoder(weights, layout, kernels, peers.group, self._max_source_tokens)
        self._kv = kv = KVSpec.of(layout, replace(options, dtype=dtype_name(kernels.dtype)))
        block = kernels.block_shape(kv.kv_heads, kv.head_size)
        self._cache_type, self._cache_shape = getattr(torch, kv.dtype), (kv.num_layers, -1, *block)
        self.block_bytes = kv.block_bytes(torch.Size(block).numel())
        self.state_bytes = kv.state_bytes

    def allocate(self, sizes: Allocate) -> None:
        """Allocates the KV cache, and forgets the recordings that used an earlier one."""
        kernels = self._kernels
        self._max_length = sizes.max_model_len
        self._recordings = {}
        self.tables.reserve(sizes.num_slots)
        memory = kernels.allocate(sizes.num_blocks * self.block_bytes)
        self._caches = memory.view(self._cache_type).view(self._cache_shape)
        kv = self._kv
        shape = (len(kv.recurrent_layers), sizes.num_states, kv.state_floats)
        self._states = kernels.allocate(sizes.num_states * kv.state_bytes).view(torch.float32).view(shape)
        caches = {layer: (self._caches[place], table) for layer, (table, place) in kv.places.items()}
        caches |= {layer: (states, 0) for layer, states in zip(kv.recurrent_layers, self._states, strict=True)}
        self._decoder.attach([caches[layer] for layer in self._layout.decoder_layers], self._max_length)
        if self._encoder:
            # An encoder layer's KV is dead once the layer has run. So all borrow the source's blocks in the first
            # cache, which a decoder layer may then fill with its cross-attention KV.
            self._encoder.attach([(self._caches[0], 0)] * len(self._layout.encoder_layers), self._max_length)
        most_tokens = max(self._max_tokens, self._max_source_tokens)
        self._inputs = InputBuilder(
            kernels, self._layout, self.tables, self._peers.group, self._max_rows, most_tokens, self._max_length
        )

    def warm_up(self, report: Callable[[], None], *, record: bool) -> None:
        """Compiles every kernel, and with `record` records every bucket. Nothing is sent between the stages."""
        most = min(self._max_rows, self._max_tokens)
        decodes = {min(self._bucket(rows, has_prompts=False) or most, most) for rows in range(1, most + 1)}
        prompts = {self._bucket(size, has_prompts=True) or self._max_tokens for size in range(2, self._max_tokens + 1)}
        # Steps with bottlenecks are only compiled here. They have too many forms to record before their first use.
        self.tables.install(warmup.SLOT, warmup.empty_adapter(self._layout, with_bottlenecks=not record))
        for step in warmup.dummy_steps(decodes, prompts, self._max_rows, self._max_length, self._max_outputs):
            step = warmup.with_source(step, self._max_rows, self._max_length) if self._encoder else step
            tokens = self._compute(
                step, Communicator(self._peers.group, None, None), replay=record and self._can_replay
            )
            if self._layout.is_last_stage and not record:
                self._sample(step, tokens)()
            self._kernels.stream.mark()()
            report()
        self.tables.clear(warmup.SLOT)

    def step(self, step: Step) -> Callable[[], Outputs] | None:
        """Runs a step. On the last stage, returns a function that waits for the step's outputs."""
        for source, target in step.copies.tolist() if self._kv.places else ():
            self._caches[:, target] = self._caches[:, source]
        for source, target in step.state_copies:
            self._states[:, target] = self._states[:, source]
        tokens = self._compute(step, self._peers, replay=self._can_replay)
        return self._sample(step, tokens) if self._layout.is_last_stage else None

    def _bucket(self, tokens: int, *, has_prompts: bool) -> int | None:
        return self._kernels.bucket(tokens, self._max_tokens, has_prompts=has_prompts)

    def _compute(self, step: Step, peers: Communicator, *, replay: bool) -> Tensor | None:
        """Takes the step's tokens through this stage's layers, and leaves the result in the decoder's residual.

        Returns the tokens on the device, unless this stage has only encoder layers.
        """
        self._inputs.update_rows(step)
        if self._encoder and len(step.sources):
            sources = self._inputs.build(step.sources, step.source_tokens, None, None)
            self._encoder.run(sources, self._ends, self._decoder, peers)
        if not self._layout.decoder_layers:
            return None
        count = len(step.tokens)
        residual = self._decoder.residual
        bucket = self._bucket(count, has_prompts=count > len(step.segments)) if replay else None
        inputs = self._inputs.build(step.segments, step.tokens, bucket, self._sampler.last_samples)
        if self._layout.cell((None, "embedding")):
            self._ends.embed(residual[: len(inputs.tokens)], inputs)
        elif peers.previous:
            peers.previous.receive(residual[:count])
        if bucket:
            self._recording(inputs)()
        else:
            self._decoder.forward(inputs)
        if peers.following:
            peers.following.send(residual[:count])
        return inputs.tokens

    def _recording(self, inputs: Inputs) -> Callable[[], None]:
        """Returns the recorded forward pass for inputs like these, and records it on first use."""
        if self._recorded_tables is not self.tables.current:  # only recordings without adapters are still valid
            self._kernels.stream.mark()()  # waits, since queued steps may still use the others
            self._recorded_tables = self.tables.current
            self._recordings = {key: replay for key, replay in self._recordings.items() if key.bottlenecks is None}
        routing = inputs.routing
        width = routing.exchange.width if routing and routing.exchange else 0
        key = _StepKind(len(inputs.tokens), inputs.has_prompts, routing.bottlenecks if routing else None, width)
        if key not in self._recordings:
            self._recordings[key] = self._kernels.record(lambda: self._decoder.forward(inputs))
        return self._recordings[key]

    def _sample(self, step: Step, tokens: Tensor | None) -> Callable[[], Outputs]:
        """Samples at the last tokens of each segment. Returns a function that waits for the outputs."""
        assert tokens is not None
        self._sampler.update_rows(step)
        rows, starts, lengths, counts = step.segments.T
        places = spread(lengths.cumsum() - counts, counts)
        rows = np.repeat(rows, counts)
        positions = spread(starts + lengths - counts, counts)
        waits = []
        for first in range(0, len(rows), self._max_outputs):
            span = slice(first, first + self._max_outputs)
            where = self._kernels.stream.upload(places[span])
            hidden = self._decoder.residual.index_select(0, where)
            logits, vocab_size = self._ends.logits(hidden, self._inputs.slots[rows[span]])
            masks = {index - first: mask for index, mask in step.masks.items()}
            at = Positions(rows[span], positions[span], tokens.index_select(0, where), step.targets[span], masks)
            waits.append((span, self._sampler.sample(logits, vocab_size, at)))

        def outputs() -> Outputs:
            joined = Outputs(
                tokens=np.empty(len(rows), np.int32), logprobs=np.empty(len(rows), np.float32), top_logprobs={}
            )
            for span, wait in waits:
                some, first = wait(), span.start
                joined.tokens[span], joined.logprobs[span] = some.tokens, some.logprobs
                joined.top_logprobs.update({first + index: top for index, top in some.top_logprobs.items()})
                joined.candidates.update({first + index: best for index, best in some.candidates.items()})
            return joined

        return outputs
