"""Beam search: a policy over the scheduler's `fork` and `finish`, with the same results as transformers' search."""

from dataclasses import dataclass, replace
from operator import itemgetter

from manylora.cluster.decoding.jobs import Answer, Constraint, Generation, Sample
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import Sequence
from manylora.errors import ManyLoraError


@dataclass(frozen=True, slots=True)
class _Beam:
    total: float  # of its tokens' log-probabilities, after penalties
    last: Sample | None
    before: "_Beam | None"
    constraint: Constraint | None

    def samples(self) -> list[Sample]:
        found, beam = [], self
        while beam.last and beam.before:
            found.append(beam.last)
            beam = beam.before
        return found[::-1]


class BeamSearch(Generation):
    """The best answers are not known before the end, so a stream gets each in one piece."""

    def start(self, scheduler: Scheduler) -> None:
        self._width = self.params.num_beams or 1
        if self._width > (widest := scheduler.widest_group(self._longest, len(self._source))):
            raise ManyLoraError(
                f"num_beams is {self._width}, but there is room for {widest} answers of this length at once; lower it "
                "or max_tokens, or raise max_batch_size, max_num_batched_tokens or kv_cache_bytes"
            )
        # So many that enough go on, even if every beam's best continuations all end it.
        count = self._width * max(2, 1 + len(self._stop_token_ids))
        self._rules = replace(self._sampling(0), temperature=0, candidates=count)
        self._beams = {self._add_group(scheduler, self._width, self._rules): _Beam(0, None, None, self._constraint)}
        self._heard: dict[Sequence, Sample] = {}
        self._finished: list[tuple[float, _Beam]] = []

    def take(self, scheduler: Scheduler, sequence: Sequence, sample: Sample) -> None:
        self._require_sound(sample)
        if len(sequence.tokens) == len(self._start) and not self._source:
            self.num_cached_tokens = sequence.cached or 0
        self._heard[sequence] = sample
        if len(self._heard) < len(self._beams):
            return
        length = len(sequence.tokens) + 1 - len(self._start)
        going_on = self._choose(length)
        self._heard = {}
        if going_on and self._may_improve(going_on[0][1].total, length):
            self._regroup(scheduler, going_on)
            return
        for each in self._beams:
            scheduler.finish(each)
        self._answer()

    def _choose(self, length: int) -> list[tuple[Sequence, _Beam]]:
        """The next beams with their parents, best first. Those that end here join the finished."""
        is_forced = len(self._start) + length - 1 in self._forced
        options = []
        for parent, beam in self._beams.items():
            heard = self._heard[parent]
            assert heard.candidates is not None
            listed = [(0, heard.logprob, heard.token)] if is_forced else heard.candidates.tolist()
            options += [(beam.total + score, logprob, token, parent) for score, logprob, token in listed]
        options.sort(key=itemgetter(0), reverse=True)
        going_on: list[tuple[Sequence, _Beam]] = []
        for place, (total, logprob, token, parent) in enumerate(options[: self._rules.candidates]):
            before, sample = self._beams[parent], Sample(int(token), logprob, self._heard[parent].top_logprobs, None)
            beam = _Beam(total, sample, before, before.constraint)
            if not self._ends(parent, sample.token, length):
                going_on.append((parent, beam))
                if len(going_on) == self._width:
                    break
            elif place < self._width:
                self._finished.append((self._score(total, length), beam))
        self._finished = sorted(self._finished, key=itemgetter(0), reverse=True)[: self._width]
        return going_on

    def _score(self, total: float, length: int) -> float:
        return float(total / length ** (1 if self.params.length_penalty is None else self.params.length_penalty))

    def _ends(self, parent: Sequence, token: int, length: int) -> bool:
        if token in self._stop_token_ids or length >= self._max_tokens:
            return True
        if not self.params.stop or length < (self.params.min_tokens or 0):
            return False
        longest = max(len(stop.encode(errors="replace")) for stop in self.params.stop)  # a token has a byte or more
        first = max(len(self._start), len(parent.tokens) - longest)
        stream = self._new_stream(parent.tokens[:first])
        assert stream is not None
        stream.add(parent.tokens[first:], is_last=False, may_stop=False)
        stream.add([token], is_last=False)
        return stream.has_stopped

    def _may_improve(self, best_total: float, length: int) -> bool:
        if len(self._finished) < self._width:
            return True
        if self.params.early_stopping is True:
            return False
        best = self._score(best_total, length)
        if self.params.early_stopping == "never":
            best = max(best, self._score(best_total, self._max_tokens))
        return best > self._finished[-1][0]

    def _regroup(self, scheduler: Scheduler, going_on: list[tuple[Sequence, _Beam]]) -> None:
        """A parent becomes its best continuation, and forks for the others. The losers free their rows first."""
        parents = {parent for parent, _ in going_on}
        for loser in [sequence for sequence in self._beams if sequence not in parents]:
            scheduler.finish(loser)
        self._beams = {}
        for sequence, beam in going_on:
            assert beam.last is not None
            token = beam.last.token
            if sequence in self._beams:
                sequence = scheduler.fork(sequence, len(sequence.tokens), self._rules)
                sequence.tokens.pop()
            sequence.tokens.append(token)
            if beam.constraint:
                beam = replace(beam, constraint=beam.constraint.copy())
                sequence.mask = self._mask_after(beam.constraint, token, sequence.wanted)
            self._beams[sequence] = beam

    def _answer(self) -> None:
        for index, (score, beam) in enumerate(self._finished[: self.params.n or 1]):
            answer = Answer(index, self._stream(), score=score)
            for sample in beam.samples():
                self._extend(answer, sample)
            self.answers.append(answer)
            self._send(answer, answer.text, 0)
