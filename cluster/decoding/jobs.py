"""What callers ask of the controller. A job owns groups in the scheduler, and reports to its caller's queue."""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, Union

import numpy as np
from numpy.typing import NDArray

from manylora.adapters.registry import Registration
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import Group, Sequence
from manylora.errors import ManyLoraError
from manylora.frontend.text import TextStream
from manylora.params import SamplingParams
from manylora.protocol.commands import Sampling
from manylora.results import Output, Piece, Result

Event = Union[Piece, "Job"]  # a job itself says that it has ended: done, cancelled, or with its `error` set


class Events(Protocol):
    def put(self, event: Event, /) -> None:
        """Called on the controller's thread, so it must neither wait nor raise."""


class Sample(NamedTuple):
    """One output of a step."""

    token: int
    logprob: float
    top_logprobs: dict[int, float]
    candidates: NDArray[np.float32] | None


class Constraint(Protocol):
    """Which tokens an answer may have next. Its methods may raise ManyLoraError."""

    def copy(self) -> Self: ...

    def allowed(self) -> bytes: ...

    def accept(self, token: int, /) -> None: ...


class Job(ABC):
    """Between its submission and its last event, only the controller's thread touches it."""

    def __init__(self, adapter: Registration | None, events: Events) -> None:
        self.adapter, self.events = adapter, events
        self.groups: list[Group] = []
        self.error: ManyLoraError | None = None

    @abstractmethod
    def start(self, scheduler: Scheduler) -> None:
        """Adds its groups."""

    def take(self, scheduler: Scheduler, sequence: Sequence, sample: Sample) -> None:
        """Handles one output. The controller removes a group once its sequences have all finished."""
        raise NotImplementedError

    def _require_sound(self, sample: Sample) -> None:
        if math.isnan(sample.logprob):
            suspect = f"the model or adapter {self.adapter.name!r}" if self.adapter else "the model"
            raise ManyLoraError(
                f"no token has a finite score: {suspect} gave NaN or overflowed (try dtype bfloat16 or float32), "
                "or logit_bias, min_tokens and the like ban every token"
            )


class Preload(Job):
    """A group with no sequences: it waits its turn for room like any other, and is done once its adapter is ready."""

    def start(self, scheduler: Scheduler) -> None:
        self.groups.append(Group(self.adapter, 0))
        scheduler.add(self.groups[0], first=True)


class Scoring(Job):
    def __init__(
        self, tokens: list[int], adapter: Registration | None, events: Events, source: list[int], top_logprobs: int = 0
    ) -> None:
        super().__init__(adapter, events)
        self._tokens, self._source = tokens, source
        self._sampling = Sampling(prompt_length=len(tokens), top_logprobs=top_logprobs)
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []

    def start(self, scheduler: Scheduler) -> None:
        if (length := len(self._tokens)) > 1:
            group = Group(self.adapter, 1, source=self._source)
            group.sequences.append(Sequence(group, list(self._tokens), self._sampling, 0, length))
            self.groups.append(group)
            scheduler.add(group)

    def take(self, scheduler: Scheduler, sequence: Sequence, sample: Sample) -> None:
        self._require_sound(sample)
        self.logprobs.append(sample.logprob)
        self.top_logprobs.append(sample.top_logprobs)
        if len(self.logprobs) == len(self._tokens) - 1:
            scheduler.finish(sequence)


@dataclass
class Answer:
    index: int
    stream: TextStream | None
    constraint: Constraint | None = None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    score: float | None = None


class Generation(Job):
    """`n` answers to one prompt. The prompt is computed once per group, and the other answers fork from it."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: Registration | None,
        events: Events,
        *,
        start_token: int | None,
        stop_token_ids: frozenset[int],
        max_tokens: int,
        new_stream: Callable[[list[int]], TextStream | None],
        constraint: Constraint | None,
        stream_as: int | None,
    ) -> None:
        """With a `start_token`, the decoder begins from that, and the prompt goes to the encoder."""
        super().__init__(adapter, events)
        self.prompt, self.params, self.num_cached_tokens = prompt, params, 0
        self._source, self._start = ([], prompt) if start_token is None else (prompt, [start_token])
        self._stop_token_ids, self._max_tokens, self._stream_as = stop_token_ids, max_tokens, stream_as
        self._adapter_version = adapter.version if adapter else None
        self._new_stream, self._constraint = new_stream, constraint
        self._first_mask = constraint.allowed() if constraint else None
        self._is_quiet = stream_as is None and params.logprobs is None and not (constraint or params.stop)
        self._longest = len(self._start) + max_tokens
        ends = {len(self._start): params.forced_bos_token_id}, {self._longest - 1: params.forced_eos_token_id}
        self._forced = {position: token for end in ends for position, token in end.items() if token is not None}
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.answers: list[Answer] = []
        self._answer_of: dict[Sequence, Answer] = {}
        self._unforked: dict[Sequence, list[Answer]] = {}

    def start(self, scheduler: Scheduler) -> None:
        self.answers = [
            Answer(index, self._stream(), self._constraint and self._constraint.copy())
            for index in range(self.params.n or 1)
        ]
        width = scheduler.widest_group(self._longest, len(self._source))
        for index in range(0, len(self.answers), width):
            first, *others = self.answers[index : index + width]
            sequence = self._add_group(scheduler, 1 + len(others), self._sampling(first.index))
            self._answer_of[sequence], self._unforked[sequence] = first, others

    def _stream(self) -> TextStream | None:
        """Where nothing waits for the text, `result` decodes it whole, which is far quicker."""
        return None if self._is_quiet else self._new_stream(self._start)

    def _text(self, answer: Answer) -> str:
        if not self._is_quiet or not (stream := self._new_stream(self._start)):
            return answer.text
        tokens = answer.token_ids
        return stream.add(tokens[:-1] if tokens and tokens[-1] in self._stop_token_ids else tokens, is_last=True)

    def _add_group(self, scheduler: Scheduler, width: int, sampling: Sampling) -> Sequence:
        group = Group(self.adapter, width, source=self._source, forced=self._forced)
        sequence = Sequence(group, list(self._start), sampling, len(self._start) - 1, self._longest, self._first_mask)
        group.sequences.append(sequence)
        self.groups.append(group)
        scheduler.add(group)
        return sequence

    def _sampling(self, index: int) -> Sampling:
        params, digest = self.params, hashlib.blake2b(f"{self._seed} {index}".encode(), digest_size=8).digest()
        return Sampling(
            prompt_length=len(self._start),
            seed=int.from_bytes(digest),
            temperature=1 if params.temperature is None else params.temperature * (params.temperature > 1e-30),
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p or 1,
            min_p=params.min_p or 0,
            top_logprobs=params.logprobs or 0,
            logit_bias=dict(params.logit_bias or {}),
            repetition_penalty=params.repetition_penalty or 1,
            presence_penalty=params.presence_penalty or 0,
            frequency_penalty=params.frequency_penalty or 0,
            min_tokens=params.min_tokens or 0,
            stop_token_ids=tuple(self._stop_token_ids) if params.min_tokens else (),
            no_repeat_ngram_size=params.no_repeat_ngram_size or 0,
        )

    def take(self, scheduler: Scheduler, sequence: Sequence, sample: Sample) -> None:
        self._require_sound(sample)
        for sibling in self._unforked.pop(sequence, ()):
            forked = scheduler.fork(sequence, len(self._start), self._sampling(sibling.index))
            self._answer_of[forked], forked.mask = sibling, self._first_mask
        answer = self._answer_of[sequence]
        if answer.index == 0 and not self._source:
            self.num_cached_tokens = sequence.cached or 0
        if sequence.quiet_until:
            answer.token_ids = sequence.tokens[len(self._start) : sequence.wanted]
        text = self._extend(answer, sample)
        if answer.finish_reason:
            scheduler.finish(sequence)
        elif self._is_quiet:  # so the next that it hears of is the last
            sequence.quiet_until, sequence.stop_tokens = self._longest - 1, self._stop_token_ids
        else:
            sequence.mask = self._mask_after(answer.constraint, sample.token, sequence.wanted)
        self._send(answer, text, len(answer.token_ids) - 1)

    def _mask_after(self, constraint: Constraint | None, token: int, position: int) -> bytes | None:
        if constraint is None:
            return None
        if position not in self._forced:  # a forced first token is a marker, and no part of the text
            constraint.accept(token)
        return constraint.allowed()

    def _extend(self, answer: Answer, sample: Sample) -> str:
        """Returns the new text. Also decides whether the answer ends here."""
        answer.token_ids.append(sample.token)
        answer.logprobs.append(sample.logprob)
        answer.top_logprobs.append(sample.top_logprobs)
        count, stream = len(answer.token_ids), answer.stream
        is_stop_token = sample.token in self._stop_token_ids
        is_last = is_stop_token or count >= self._max_tokens
        may_stop = count >= (self.params.min_tokens or 0)
        text = stream.add([] if is_stop_token else [sample.token], is_last=is_last, may_stop=may_stop) if stream else ""
        was_cut_off = count >= self._max_tokens and self.params.forced_eos_token_id is not None
        if (is_stop_token and not was_cut_off) or (stream and stream.has_stopped):
            answer.finish_reason = "stop"
        elif is_last:
            answer.finish_reason = "length"
        answer.text += text
        return text

    def _output(self, answer: Answer, text: str, first: int) -> dict[str, Any]:
        """An Output's fields, from the answer's token `first` on."""
        return {
            "index": answer.index,
            "text": text,
            "token_ids": answer.token_ids[first:],
            "finish_reason": answer.finish_reason,
            "logprobs": None if self.params.logprobs is None else answer.logprobs[first:],
            "top_logprobs": answer.top_logprobs[first:] if self.params.logprobs else None,
            "score": answer.score,
        }

    def _send(self, answer: Answer, text: str, first: int) -> None:
        if self._stream_as is not None:
            own = self._output(answer, text, first)
            self.events.put(Piece(prompt_index=self._stream_as, adapter_version=self._adapter_version, **own))

    def result(self) -> Result:
        return Result(
            prompt_token_ids=self.prompt,
            adapter=(self.adapter.weights or self.adapter.name) if self.adapter else None,
            outputs=[Output(**self._output(answer, self._text(answer), 0)) for answer in self.answers],
            num_cached_tokens=self.num_cached_tokens,
            adapter_version=self._adapter_version,
        )
