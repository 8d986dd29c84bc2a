"""Sampled answers. The prompt is computed once per group, and the group's other answers fork from the first."""

from array import array
from dataclasses import replace

from manylora.cluster.decoding.request import GeneratingRequest, Sample
from manylora.cluster.scheduling.sequence import Sequence
from manylora.protocol.commands import Sampling


class SampledAnswers(GeneratingRequest):
    def _start(self) -> None:
        request = self._request
        self._siblings: dict[Sequence, list[int]] = {}  # the indices of the answers that have yet to fork from each
        for index, tokens in request.begun.items():
            sequence = self._add_group(1, index, self._sampling(index))
            sequence.tokens = self._prompt + array("i", tokens.tobytes())
            if sequence.group.has_grammar:
                sequence.is_watched = True
                self._ask_for_masks({sequence: index}, 0)
        indices = sorted(set(range(len(request.seeds))).difference(request.begun, request.ended))
        width = self._batch.most_siblings(request.max_length, len(self._source))
        for start in range(0, len(indices), width):
            first, *siblings = indices[start : start + width]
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
            self._ask_for_masks({sequence: sequence.index}, sample.num_tokens)
        else:
            sequence.is_watched = False
            self._batch.rows.update(sequence)
