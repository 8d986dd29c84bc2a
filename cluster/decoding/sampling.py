"""Sampled answers. The prompt is computed once per group, and the group's other answers fork from the first."""

from dataclasses import replace

from manylora.cluster.decoding.request import GeneratingRequest, Sample
from manylora.cluster.scheduling.sequence import Sequence
from manylora.protocol.commands import Sampling


class SampledAnswers(GeneratingRequest):
    def _start(self) -> None:
        self._siblings: dict[Sequence, range] = {}  # the indices of the answers that have yet to fork from each
        indices = range(len(self._request.seeds))
        width = self._batch.most_siblings(self._request.max_length, len(self._source))
        for first in indices[::width]:
            siblings = indices[first + 1 : first + width]
            sequence = self._add_group(1 + len(siblings), first, self._sampling(first))
            sequence.is_watched = bool(siblings) or sequence.group.has_grammar
            self._siblings[sequence] = siblings

    def _sampling(self, index: int) -> Sampling:
        return replace(self._request.sampling, seed=self._request.seeds[index])

    def take(self, sequence: Sequence, sample: Sample) -> None:
        group = sequence.group
        for index in self._siblings.pop(sequence, ()):
            sibling = Sequence(group, index, self._prompt[:], self._sampling(index), self._request.mask)
            sibling.is_watched = group.has_grammar
            self.sequences[index] = sibling
            self._batch.fork(sequence, sibling)
        if sample.is_last:
            self.finish(sequence)
        elif group.has_grammar:
            self._ask_for_masks({sequence: sequence.index})
        else:
            sequence.is_watched = False
            self._batch.rows.update(sequence)
