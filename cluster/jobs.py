"""What callers ask of the controller. A job owns groups in the scheduler, and reports to its caller's queue."""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, Union

from manylora.cluster.registry import Registration
from manylora.cluster.scheduler import Scheduler
from manylora.cluster.sequence import Group, Sequence
from manylora.errors import ManyLoraError
from manylora.params import SamplingParams
from manylora.plan import Sampling
from manylora.results import Output, Piece, Result
from manylora.text import TextStream

Event = Union[Piece, "Job"]  # a job itself says that it has ended: done, cancelled, or with its `error` set


class Events(Protocol):
    def put(self, event: Event, /) -> None:
        """Called on the controller's thread, so it must neither wait nor raise."""


class Job(ABC):
    """Between its submission and its last event, only the controller's thread touches it."""

    def __init__(self, adapter: Registration | None, events: Events) -> None:
        self.adapter, self.events = adapter, events
        self.groups: list[Group] = []
        self.error: ManyLoraError | None = None

    @abstractmethod
    def start(self, scheduler: Scheduler) -> None:
        """Adds its groups."""

    def take(self, scheduler: Scheduler, sequence: Sequence, token: int, logprob: float, top: dict[int, float]) -> None:
        """Handles one output. The controller removes a group once its sequences have all finished."""
        raise NotImplementedError


class Preload(Job):
    """A group with no sequences: it waits its turn for room like any other, and is done once its adapter is ready."""

    def start(self, scheduler: Scheduler) -> None:
        self.groups.append(Group(self.adapter, 0))
        scheduler.add(self.groups[0], first=True)


def _require_sound(logprob: float, job: Job) -> None:
    if math.isnan(logprob):
        suspect = f"the model or adapter {job.adapter.name!r}" if job.adapter else "the model"
        raise ManyLoraError(
            f"no token has a finite score: {suspect} gave NaN or overflowed (try dtype bfloat16 or float32), "
            "or logit_bias and min_tokens ban every token"
        )


class Scoring(Job):
    def __init__(self, prompt: list[int], adapter: Registration | None, events: Events) -> None:
        super().__init__(adapter, events)
        self._prompt = prompt
        self.logprobs: list[float] = []

    def start(self, scheduler: Scheduler) -> None:
        if (length := len(self._prompt)) > 1:
            group = Group(self.adapter, 1)
            group.sequences.append(Sequence(group, list(self._prompt), Sampling(prompt_length=length), 0, length))
            self.groups.append(group)
            scheduler.add(group)

    def take(self, scheduler: Scheduler, sequence: Sequence, token: int, logprob: float, top: dict[int, float]) -> None:
        _require_sound(logprob, self)
        self.logprobs.append(logprob)
        if len(self.logprobs) == len(self._prompt) - 1:
            scheduler.finish(sequence)


@dataclass
class Answer:
    index: int
    stream: TextStream | None
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None


class Generation(Job):
    """`n` answers to one prompt. The prompt is computed once per group, and the other answers fork from it."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: Registration | None,
        events: Events,
        *,
        stop_token_ids: frozenset[int],
        max_tokens: int,
        new_stream: Callable[[], TextStream | None],
        stream_as: int | None,
    ) -> None:
        super().__init__(adapter, events)
        self.prompt, self.params, self.num_cached_tokens = prompt, params, 0
        self._stop_token_ids, self._max_tokens, self._stream_as = stop_token_ids, max_tokens, stream_as
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.answers = [Answer(index, new_stream()) for index in range(params.n or 1)]
        self._answer_of: dict[Sequence, Answer] = {}
        self._unforked: dict[Sequence, list[Answer]] = {}

    def start(self, scheduler: Scheduler) -> None:
        longest = len(self.prompt) + self._max_tokens
        width = scheduler.widest_group(longest)
        for index in range(0, len(self.answers), width):
            first, *others = self.answers[index : index + width]
            group = Group(self.adapter, 1 + len(others))
            sequence = Sequence(group, list(self.prompt), self._sampling(first), len(self.prompt) - 1, longest)
            group.sequences.append(sequence)
            self._answer_of[sequence], self._unforked[sequence] = first, others
            self.groups.append(group)
            scheduler.add(group)

    def _sampling(self, answer: Answer) -> Sampling:
        params, digest = self.params, hashlib.blake2b(f"{self._seed} {answer.index}".encode(), digest_size=8).digest()
        return Sampling(
            prompt_length=len(self.prompt),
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
        )

    def take(self, scheduler: Scheduler, sequence: Sequence, token: int, logprob: float, top: dict[int, float]) -> None:
        _require_sound(logprob, self)
        for sibling in self._unforked.pop(sequence, ()):
            self._answer_of[scheduler.fork(sequence, len(self.prompt), self._sampling(sibling))] = sibling
        answer = self._answer_of[sequence]
        if answer.index == 0:
            self.num_cached_tokens = sequence.cached or 0
        answer.token_ids.append(token)
        answer.logprobs.append(logprob)
        answer.top_logprobs.append(top)
        text = self._extend_text(answer, token)
        answer.text += text
        if answer.finish_reason:
            scheduler.finish(sequence)
        if self._stream_as is not None:
            self.events.put(
                Piece(
                    prompt_index=self._stream_as,
                    index=answer.index,
                    text=text,
                    token_ids=[token],
                    finish_reason=answer.finish_reason,
                    logprobs=None if self.params.logprobs is None else [logprob],
                    top_logprobs=[top] if self.params.logprobs else None,
                )
            )

    def result(self) -> Result:
        outputs = [
            Output(
                index=answer.index,
                text=answer.text,
                token_ids=answer.token_ids,
                finish_reason=answer.finish_reason,
                logprobs=None if self.params.logprobs is None else answer.logprobs,
                top_logprobs=answer.top_logprobs if self.params.logprobs else None,
            )
            for answer in self.answers
        ]
        return Result(
            prompt_token_ids=self.prompt,
            adapter=(self.adapter.weights or self.adapter.name) if self.adapter else None,
            outputs=outputs,
            num_cached_tokens=self.num_cached_tokens,
            adapter_version=self.adapter.version if self.adapter else None,
        )

    def _extend_text(self, answer: Answer, token: int) -> str:
        """Also decides whether the answer ends here."""
        count, stream = len(answer.token_ids), answer.stream
        is_stop_token = token in self._stop_token_ids
        is_last = is_stop_token or count >= self._max_tokens
        may_stop = count >= (self.params.min_tokens or 0)
        text = stream.add([] if is_stop_token else [token], is_last=is_last, may_stop=may_stop) if stream else ""
        if is_stop_token or (stream and stream.has_stopped):
            answer.finish_reason = "stop"
        elif is_last:
            answer.finish_reason = "length"
        return text
