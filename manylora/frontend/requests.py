"""Requests as the front end holds them. Each makes its message for the core, and gathers the tokens that come back."""

import hashlib
import itertools
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from manylora.adapters.registry import Registration
from manylora.errors import EngineError, ManyLoraError
from manylora.frontend.router import Demand
from manylora.frontend.text import CONTEXT_TOKENS, TextStream, Tokenizer
from manylora.params import ModelDefaults, SamplingParams
from manylora.protocol import messages
from manylora.protocol.commands import Sampling
from manylora.results import Output, Piece, Result

if TYPE_CHECKING:
    from manylora.frontend.call import Call
    from manylora.frontend.chat.harmony import ChannelReader
    from manylora.frontend.chat.plans import Plan
    from manylora.frontend.chat.reading import Reader
    from manylora.frontend.grammars.client import Grammar

Event: TypeAlias = "Piece | Request"  # a request itself says that it has ended: done, or with its `error` set
new_id = itertools.count(1).__next__


class Request(ABC):
    """Between its submission and its end, only the engine's threads change it, one at a time."""

    call: "Call"  # that has submitted it
    params: SamplingParams | None = None

    def __init__(self, adapter: Registration | None, replica: int | None = None) -> None:
        self.id = new_id()
        self.adapter = adapter
        self.replica = replica  # the only one that may have it; with None, the router chooses
        self.error: ManyLoraError | None = None
        self._adapter_id = adapter.id if adapter else messages.BASE

    @abstractmethod
    def message(self) -> messages.Work:
        """Asks for the work that is still to be done."""

    def demand(self) -> Demand:
        return Demand(self.call.tenant.name, self._adapter_id, 0, ())

    @property
    def has_begun(self) -> bool:
        """Whether it has had a token."""
        return False

    def restart(self) -> None:
        """Prepares it for another core."""
        self.id = new_id()

    @property
    def num_logprobs(self) -> int:
        """How many it reports for each token, with the alternatives'."""
        return 0 if self.params is None or self.params.logprobs is None else 1 + self.params.logprobs

    def _owner(self) -> messages.Owner:
        tenant, params = self.call.tenant, self.params
        salt = params and params.cache_salt
        digest = hashlib.blake2b(ascii((tenant.name, salt)).encode(), digest_size=16).digest()
        priority = (params and params.priority) or 0
        return messages.Owner(
            tenant=tenant.name, weight=tenant.weight, call=self.call.id, priority=priority, salt=digest
        )

    def take(self, index: int, token: int, logprob: float, top_logprobs: dict[int, float] | None) -> bool:
        """Takes the next token of answer `index`. Returns True if the core must be told to stop that answer."""
        raise NotImplementedError

    def error_for_nan(self, index: int) -> ManyLoraError | None:
        suspect = f"the model or adapter {self.adapter.name!r}" if self.adapter else "the model"
        return ManyLoraError(
            f"no token has a finite score: {suspect} gave NaN or overflowed (try dtype bfloat16 or float32), "
            "or logit_bias, min_tokens and the like ban every token"
        )

    def finish(self, finished: messages.Finished) -> None:
        self.error = ManyLoraError(finished.error) if finished.error else None


class Loading(Request):
    """Ends once a replica's ranks hold its adapter. It goes ahead of its tenant's other requests."""

    def message(self) -> messages.Preload:
        return messages.Preload(self.id, self._adapter_id, replace(self._owner(), call=self.id, priority=-(2**32)))


class Sleeping(Request):
    """Ends once a replica's ranks sleep at this level, or with 0, are awake."""

    def __init__(self, level: int, replica: int) -> None:
        super().__init__(None, replica)
        self.level = level

    def message(self) -> messages.SetSleep:
        return messages.SetSleep(self.id, self.level)

    def finish(self, finished: messages.Finished) -> None:
        if finished.error:
            self.error = EngineError(f"the engine could not wake up, and is still asleep: {finished.error}")


class Scoring(Request):
    """Finds the log-probability of each of `tokens` after the first. `source` is for an encoder."""

    def __init__(
        self, tokens: list[int], adapter: Registration | None, source: list[int], params: SamplingParams | None = None
    ) -> None:
        """Of `params`, only logprobs, priority and cache_salt apply."""
        super().__init__(adapter)
        self.tokens = tokens
        self._source = source
        self.params = params
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []

    def message(self) -> messages.Score:
        return messages.Score(
            id=self.id,
            adapter=self._adapter_id,
            tokens=np.array(self.tokens, np.int32),
            source=np.array(self._source, np.int32),
            top_logprobs=(self.params and self.params.logprobs) or 0,
            owner=self._owner(),
            num_scored=len(self.logprobs),
        )

    def demand(self) -> Demand:
        return Demand(self.call.tenant.name, self._adapter_id, 1, self.tokens, self.params and self.params.cache_salt)

    @property
    def has_begun(self) -> bool:
        return bool(self.logprobs)

    def take(self, index: int, token: int, logprob: float, top_logprobs: dict[int, float] | None) -> bool:
        self.logprobs.append(logprob)
        self.top_logprobs.append(top_logprobs or {})
        return False


@dataclass(slots=True)
class Answer:
    index: int
    stream: TextStream | None  # only where the text is needed before the end
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    score: float | None = None
    first_token_at: float = 0  # by time.monotonic
    last_token_at: float = 0
    reader: "Reader | ChannelReader | None" = None  # of a stream's calls and thinking, from its first token on


def _as_mask(tokens: Sequence[int]) -> bytes:
    bits = np.zeros(max(tokens) + 1, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").tobytes()


def with_scorings(generations: Iterable["Generation"]) -> list[Request]:
    """All the requests that must end before these have their results."""
    return [request for each in generations for request in (each.prompt_scoring, each) if request]


class Generation(Request):
    """The answers to one prompt."""

    params: SamplingParams

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        adapter: Registration | None,
        *,
        tokenizer: Tokenizer | None,
        start_token: int | None,  # the decoder begins from this, and the prompt then goes to the encoder
        stop_token_ids: frozenset[int],
        max_tokens: int,
        grammar: "Grammar | None",
        stream_as: int | None,  # it reports a Piece for each token, under this prompt index
        plan: "Plan | None" = None,  # for an answer that may hold tool calls or thinking
        bad_words: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        super().__init__(adapter)
        self.prompt = prompt
        self.params = params
        self.tokenizer = tokenizer
        self.grammar = grammar
        self.num_cached_tokens = 0
        self._source, self._start = ([], prompt) if start_token is None else (prompt, [start_token])
        self._stop_token_ids = stop_token_ids
        self._max_tokens = max_tokens
        self._stream_as = stream_as
        self._adapter_version = adapter.version if adapter else None
        self._plan = plan
        self._bad_words = bad_words
        self.prompt_scoring = None
        if params.prompt_logprobs is not None:
            self.prompt_scoring = Scoring(prompt, adapter, [], replace(params, logprobs=params.prompt_logprobs))
        if tokenizer:
            special, shows_all = tokenizer.special_texts, params.skip_special_tokens is False
            markers = [token for token, text in special.items() if text in plan.markers] if plan else []
            self._decode, self._skipped = tokenizer.decoder(special.keys() if shows_all else markers)
        needs_text = stream_as is not None or bool(params.stop)
        self.answers = [
            Answer(index, self._new_stream(self._start) if needs_text else None) for index in range(params.n or 1)
        ]

    def message(self) -> messages.Generate:
        params = self.params
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        digests = (hashlib.blake2b(f"{seed} {each.index}".encode(), digest_size=8) for each in self.answers)
        return messages.Generate(
            id=self.id,
            adapter=self._adapter_id,
            tokens=np.array(self._start, np.int32),
            source=np.array(self._source, np.int32),
            max_length=len(self._start) + self._max_tokens,
            sampling=self._sampling(),
            seeds=tuple(int.from_bytes(digest.digest()) for digest in digests),
            forced=self._forced(),
            mask=self.grammar.first_mask.result() if self.grammar else None,
            beams=self._beam_options(),
            owner=self._owner(),
            begun={answer.index: np.array(answer.token_ids, np.int32) for answer in self._going_on()},
            ended=tuple(answer.index for answer in self.answers if answer.finish_reason),
        )

    def demand(self) -> Demand:
        rows = max(len(self.answers), self.params.num_beams or 1)
        return Demand(self.call.tenant.name, self._adapter_id, rows, self.prompt, self.params.cache_salt)

    @property
    def has_begun(self) -> bool:
        return any(answer.token_ids for answer in self.answers)

    def restart(self) -> None:
        super().restart()
        if self.grammar:
            markers = {position - len(self._start) for position in self._forced()}  # these are no part of the text
            self.grammar = self.grammar.for_another_request(
                (answer.index, [token for place, token in enumerate(answer.token_ids) if place not in markers])
                for answer in self._going_on()
            )

    def take(self, index: int, token: int, logprob: float, top_logprobs: dict[int, float] | None) -> bool:
        answer = self.answers[index]
        if answer.finish_reason:  # the core went on until it heard of the stop string
            return False
        text = self._extend(answer, token, logprob, top_logprobs)
        self._send(answer, text, -1)
        return answer.stream is not None and answer.stream.has_stopped

    def error_for_nan(self, index: int) -> ManyLoraError | None:
        has_stopped = index < len(self.answers) and self.answers[index].finish_reason
        return None if has_stopped else super().error_for_nan(index)

    def finish(self, finished: messages.Finished) -> None:
        if not all(answer.finish_reason for answer in self.answers):  # or the fault came after a stop string
            super().finish(finished)
        self.num_cached_tokens = 0 if self._source else min(finished.num_cached_tokens, len(self.prompt))
        if finished.beams:  # the best answers are not known before the end, so each is streamed in one piece
            del self.answers[len(finished.beams) :]
            for answer, beam in zip(self.answers, finished.beams, strict=True):
                answer.score = beam.score
                for step in zip(beam.tokens, beam.logprobs, beam.top_logprobs, strict=True):
                    self._extend(answer, *step)
                answer.last_token_at = answer.first_token_at
                self._send(answer, answer.text, 0)

    def ends_in_stop(self, answer: tuple[int, ...]) -> bool:
        """Whether the last token of this beam completes a stop string."""
        *before, last = answer
        span = longest = max(map(len, self.params.stop or ()))
        while True:  # it reads only the answer's end, but a token may have half a character, or no text at all
            span *= 2
            stream = self._new_stream([*self._start[-CONTEXT_TOKENS:], *before[:-span]])
            assert stream is not None
            if len(stream.add(before[-span:], is_last=False, may_stop=False)) >= longest or span >= len(before):
                stream.add([last], is_last=False)
                return stream.has_stopped

    def result(self) -> Result:
        """Once it has ended. This may decode the answers' texts."""
        return Result(
            prompt_token_ids=self.prompt,
            adapter=(self.adapter.weights or self.adapter.name) if self.adapter else None,
            outputs=[Output(**self._fields(answer, self._whole_text(answer), 0)) for answer in self.answers],
            num_cached_tokens=self.num_cached_tokens,
            adapter_version=self._adapter_version,
            prompt_logprobs=self.prompt_logprobs(),
        )

    def prompt_logprobs(self) -> list[dict[int, float] | None] | None:
        if not (scoring := self.prompt_scoring):
            return None
        each = zip(self.prompt[1:], scoring.logprobs, scoring.top_logprobs, strict=True)
        return [None, *({token: logprob} | top for token, logprob, top in each)]

    def _going_on(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.token_ids and not answer.finish_reason]

    def _forced(self) -> dict[int, int]:
        """The tokens that must come, by position."""
        first, last = len(self._start), len(self._start) + self._max_tokens - 1
        forced = ((first, self.params.forced_bos_token_id), (last, self.params.forced_eos_token_id))
        return {position: token for position, token in forced if token is not None}

    def _sampling(self) -> Sampling:
        params = self.params
        temperature = 1 if params.temperature is None else params.temperature
        return Sampling(
            prompt_length=len(self._start),
            temperature=temperature if temperature > 1e-30 else 0,
            top_k=max(params.top_k or 0, 0),
            top_p=params.top_p or 1,
            min_p=params.min_p or 0,
            top_logprobs=params.logprobs or 0,
            follows_logprobs_mode=params.logprobs is not None and (params.num_beams or 1) == 1,
            logit_bias=dict(params.logit_bias or {}) | {run[0]: -math.inf for run in self._bad_words if len(run) == 1},
            bad_words=tuple(run for run in self._bad_words if len(run) > 1),
            allowed_tokens=_as_mask(params.allowed_token_ids) if params.allowed_token_ids else b"",
            repetition_penalty=params.repetition_penalty or 1,
            presence_penalty=params.presence_penalty or 0,
            frequency_penalty=params.frequency_penalty or 0,
            min_tokens=params.min_tokens or 0,
            stop_token_ids=tuple(self._stop_token_ids),
            no_repeat_ngram_size=params.no_repeat_ngram_size or 0,
            renormalises=isinstance(params, ModelDefaults) and params.renormalize_logits,
        )

    def _beam_options(self) -> messages.BeamOptions | None:
        params = self.params
        if params.num_beams is None or params.num_beams == 1:
            return None
        return messages.BeamOptions(
            width=params.num_beams,
            num_answers=params.n or 1,
            length_penalty=1 if params.length_penalty is None else params.length_penalty,
            early_stopping=params.early_stopping or False,
            has_stop_strings=bool(params.stop),
        )

    def _new_stream(self, before: list[int]) -> TextStream | None:
        if not (tokenizer := self.tokenizer):
            return None
        return TextStream(
            self._decode,
            before,
            self.params.stop or (),
            self._skipped,
            is_byte_level=tokenizer.is_byte_level,
            keeps_stop=bool(self.params.include_stop_str_in_output),
        )

    def _extend(self, answer: Answer, token: int, logprob: float, top_logprobs: dict[int, float] | None) -> str:
        """Adds a token, and decides whether the answer ends with it. Returns the new text."""
        params, stream = self.params, answer.stream
        answer.token_ids.append(token)
        if params.logprobs is not None:
            answer.logprobs.append(logprob)
            answer.top_logprobs.append(top_logprobs or {})
        count = len(answer.token_ids)
        answer.last_token_at = time.monotonic()
        if count == 1:
            answer.first_token_at = answer.last_token_at
        is_stop_token, is_full = token in self._stop_token_ids, count >= self._max_tokens
        text = ""
        if stream:
            may_stop = count >= (params.min_tokens or 0)
            is_hidden = is_stop_token and not params.include_stop_str_in_output
            text = stream.add([] if is_hidden else [token], is_last=is_stop_token or is_full, may_stop=may_stop)
            answer.text += text
        was_cut_off = is_full and params.forced_eos_token_id is not None
        if (is_stop_token and not was_cut_off) or (stream and stream.has_stopped):
            answer.finish_reason = "stop"
        elif is_full:
            answer.finish_reason = "length"
        return text

    def _whole_text(self, answer: Answer) -> str:
        if answer.stream or not (stream := self._new_stream(self._start)):
            return answer.text
        tokens = answer.token_ids  # in one call, which is far quicker than one by one
        hides_last = tokens and tokens[-1] in self._stop_token_ids and not self.params.include_stop_str_in_output
        return stream.add(tokens[:-1] if hides_last else tokens, is_last=True)

    def _fields(self, answer: Answer, text: str, first: int) -> dict[str, Any]:
        """An Output's fields, from the answer's token `first` on."""
        fields = {
            "index": answer.index,
            "text": text,
            "token_ids": answer.token_ids[first:],
            "finish_reason": answer.finish_reason,
            "logprobs": None if self.params.logprobs is None else answer.logprobs[first:],
            "top_logprobs": answer.top_logprobs[first:] if self.params.logprobs else None,
            "score": answer.score,
        }
        if self._plan:
            reader = answer.reader = answer.reader or self._plan.new_reader()
            read = reader.add(text, is_last=answer.finish_reason is not None)
            fields |= {"text": read.content, "reasoning": read.reasoning or None, "tool_calls": read.calls or None}
            if answer.finish_reason:
                answer.reader = None
            if reader.num_calls and answer.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        return fields

    def _send(self, answer: Answer, text: str, first: int) -> None:
        if self._stream_as is not None:
            fields = self._fields(answer, text, first)
            fields["prompt_index"], fields["adapter_version"] = self._stream_as, self._adapter_version
            piece = object.__new__(Piece)  # a frozen class's __init__ would take a tenth of a streamed token's time
            object.__setattr__(piece, "__dict__", fields)
            self.call.events.append(piece)
            if self.params.logprobs is not None:  # the piece has them, and a stream has no result
                answer.logprobs, answer.top_logprobs = [], []
