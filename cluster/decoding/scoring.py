"""Scoring: a sequence whose every next token is given, and whose every position gives an output."""

from array import array

from manylora.cluster.decoding.request import CoreRequest, Sample
from manylora.cluster.scheduling.adapter_cache import CachedAdapter
from manylora.cluster.scheduling.batch import Batch
from manylora.cluster.scheduling.sequence import Sequence, SequenceGroup
from manylora.protocol.commands import Sampling
from manylora.protocol.messages import Score


class Scorer(CoreRequest):
    def __init__(self, request: Score, adapter: CachedAdapter | None, batch: Batch) -> None:
        super().__init__(batch)
        computed = array("i", request.tokens.tobytes())
        last = computed.pop()  # nothing follows the last token, so it is only a target
        if len(computed) > request.num_scored:
            length = len(request.tokens)
            group = SequenceGroup(
                request=request.id,
                owner=request.owner,
                adapter=adapter,
                width=1,
                max_length=length,
                source=array("i", request.source.tobytes()),
                forced={length - 1: last},
            )
            sampling = Sampling(prompt_length=length, top_logprobs=request.top_logprobs)
            sequence = Sequence(group, 0, computed, sampling, num_scored=request.num_scored, is_watched=True)
            group.sequences.append(sequence)
            self.groups.append(group)

    def take(self, sequence: Sequence, sample: Sample) -> None:
        sequence.num_scored = sample.position + 1
        if sample.is_last:
            self._batch.finish(sequence)
