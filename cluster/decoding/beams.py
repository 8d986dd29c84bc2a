"""Beam search over the batch's `fork` and `finish`, with the same results as transformers' search."""

from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from manylora.cluster.decoding.request import GeneratingRequest, Sample
from manylora.cluster.scheduling.sequence import Sequence
from manylora.errors import ManyLoraError
from manylora.protocol.messages import Beam, CheckStops, candidates_per_beam


@dataclass(frozen=True, slots=True)
class _Path:
    """An answer so far, as a linked list from its last token."""

    total: float  # of its tokens' log-probabilities, after penalties
    before: "_Path | None" = None
    token: int = 0
    logprob: float = 0
    top_logprobs: dict[int, float] | None = None

    def as_beam(self, score: float) -> Beam:
        steps, path = [], self
        while path.before:
            steps.append((path.token, path.logprob, path.top_logprobs or {}))
            path = path.before
        tokens, logprobs, top_logprobs = zip(*reversed(steps), strict=True)
        return Beam(score, tokens, logprobs, top_logprobs)


class BeamSearch(GeneratingRequest):
    """A beam's output lists its best continuations. The beam then rests until all have theirs, and one is chosen."""

    def _start(self) -> None:
        assert self._request.beams is not None
        self._options = self._request.beams
        width = self._options.width
        if width > (widest := self._batch.widest_group(self._request.max_length, len(self._source))):
            raise ManyLoraError(
                f"num_beams is {width}, but there is room for {widest} answers of this length at once; lower it "
                "or max_tokens, or raise max_batch_size, max_num_batched_tokens or kv_cache_bytes"
            )
        # Enough that `width` of them go on, even if every beam's best continuations are all the stop tokens.
        self._num_options = width * max(2, 1 + len(self._stop_token_ids))
        count = candidates_per_beam(width, len(self._stop_token_ids), has_stop_strings=self._options.has_stop_strings)
        self._sampling = replace(self._request.sampling, temperature=0, candidates=count)
        first = self._add_group(width, 0, self._sampling)
        first.is_watched = True
        self._paths = {first: _Path(0)}
        self._samples: dict[Sequence, Sample] = {}  # of this round
        self._finished: list[tuple[float, _Path]] = []  # the best so far, with their scores
        self._length = 1  # of the answers, with the token that this round chooses
        self._max_tokens = self._request.max_length - len(self._prompt)
        self._has_stop: dict[tuple[Sequence, int], bool] = {}  # by beam and token, as the front end has found
        self._unchecked: list[tuple[Sequence, int]] = []  # those that it has been asked about

    def take(self, sequence: Sequence, sample: Sample) -> None:
        if sample.position != len(sequence.tokens) - 1 or sequence in self._samples:
            return  # computed a second time, after a preemption
        self._samples[sequence] = sample
        if len(self._samples) == len(self._paths):
            self._end_round()

    def set_stops(self, found: tuple[bool, ...]) -> None:
        self._has_stop.update(zip(self._unchecked, found, strict=True))
        self._end_round()

    def _end_round(self) -> None:
        self._unchecked = []
        going_on, ended = self._choose()
        if self._unchecked:  # the choice assumed that these go on, so it is made again with the front end's reply
            answers = tuple((*parent.tokens[len(self._prompt) :], token) for parent, token in self._unchecked)
            self._ask(CheckStops(self._request.id, answers))
            return
        self._finished += [(self._score(path.total, self._length), path) for path in ended]
        self._finished = sorted(self._finished, key=itemgetter(0), reverse=True)[: self._options.width]
        self._samples, self._has_stop = {}, {}
        if going_on and self._may_improve(going_on[0][1].total):
            self._regroup(going_on)
            self._length += 1
            return
        for sequence in self._paths:
            self.finish(sequence)
        self.beams = tuple(path.as_beam(score) for score, path in self._finished[: self._options.num_answers])

    def _choose(self) -> tuple[list[tuple[Sequence, _Path]], list[_Path]]:
        """The continuations that go on, best first and with their parents; and the good ones that end here."""
        is_forced = len(self._prompt) + self._length - 1 in self._request.forced
        parents, samples = list(self._paths), [self._samples[parent] for parent in self._paths]
        lists = [np.array([(0, each.logprob, each.token)] if is_forced else each.candidates, float) for each in samples]
        owners = np.repeat(np.arange(len(parents)), list(map(len, lists)))
        options = np.concatenate(lists)
        options[:, 0] += np.array([path.total for path in self._paths.values()])[owners]
        going_on: list[tuple[Sequence, _Path]] = []
        ended: list[_Path] = []
        for place, best in enumerate((-options[:, 0]).argsort(kind="stable")[: self._num_options]):
            parent, (total, logprob, token) = parents[owners[best]], options[best].tolist()
            path = _Path(total, self._paths[parent], int(token), logprob, self._samples[parent].top_logprobs)
            if not self._ends(parent, path.token):
                going_on.append((parent, path))
                if len(going_on) == self._options.width:
                    break
            elif place < self._options.width:
                ended.append(path)
            elif self._length >= self._max_tokens:
                break
        return going_on, ended

    def _ends(self, parent: Sequence, token: int) -> bool:
        """Whether this continuation ends its answer. One that may hold a stop string is noted as unchecked."""
        if token in self._stop_token_ids or self._length >= self._max_tokens:
            return True
        if not self._options.has_stop_strings or self._length < self._sampling.min_tokens:
            return False
        if (parent, token) not in self._has_stop:
            self._unchecked.append((parent, token))
        return self._has_stop.get((parent, token), False)

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self._options.length_penalty)

    def _may_improve(self, best_total: float) -> bool:
        if len(self._finished) < self._options.width:
            return True
        if self._options.early_stopping is True:
            return False
        best = self._score(best_total, self._length)
        if self._options.early_stopping == "never":
            best = max(best, self._score(best_total, self._max_tokens))
        return best > self._finished[-1][0]

    def _regroup(self, going_on: list[tuple[Sequence, _Path]]) -> None:
        """Makes each parent its best continuation, and forks it for the others. The losers free their rows first."""
        former_index = {parent: parent.index for parent, _ in going_on}
        for loser in [sequence for sequence in self._paths if sequence not in former_index]:
            self.finish(loser)
        self._paths, parents = {}, {}
        for index, (parent, path) in enumerate(going_on):
            if parent in self._paths:
                beam = Sequence(parent.group, index, parent.tokens[:], self._sampling, is_watched=True)
                beam.tokens[-1] = path.token
                self._batch.fork(parent, beam)
            else:
                beam = parent
                beam.index = index
                beam.tokens.append(path.token)
                self._batch.rows.update(beam)
            self._paths[beam] = path
            parents[beam] = former_index[parent]
        self.sequences = {beam.index: beam for beam in self._paths}
        if self._request.mask is not None:
            self._ask_for_masks(parents)
