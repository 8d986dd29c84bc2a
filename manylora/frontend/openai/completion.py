"""The engine's requests for one completion, and the response or the chunks that they make."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from manylora.errors import ManyLoraError
from manylora.frontend.engine import Engine
from manylora.frontend.openai.logprobs import Spelling, TextLogprobs, chat_logprobs, prompt_logprobs, rows
from manylora.frontend.openai.request import CompletionRequest
from manylora.frontend.requests import Generation, Request, Scoring
from manylora.results import Output, Piece


class Completion:
    """It is given the generations for the request's prompts. The caller runs `requests`."""

    def __init__(
        self, request: CompletionRequest, engine: Engine, generations: list[Generation], request_id: str | None = None
    ) -> None:
        if request.echo and engine.has_encoder:
            raise ManyLoraError(
                "echo is not supported for an encoder-decoder model, whose answer does not go on from its prompt"
            )
        self.request = request
        self._per_prompt = request.params.n or 1
        self._generations = generations
        self._echoes = [  # made from the generations, so that both have the same version of the adapter
            Scoring(generation.prompt, generation.adapter, [], request.params)
            for generation in generations
            if request.echo and request.params.logprobs is not None
        ]
        self.requests: list[Request] = [*self._echoes, *filter(None, (each.prompt_scoring for each in generations))]
        self.requests += generations if request.generates else ()
        self._prompt_tokens = sum(len(generation.prompt) for generation in generations)
        adapter = generations[0].adapter
        self._spell = Spelling(generations[0].tokenizer)
        self._streams: dict[int, TextLogprobs] = {}  # of the choices that have begun
        self._num_calls = Counter[int]()  # by choice: the tool calls that have been streamed
        self._streamed_tokens = 0
        adds_numbers = request.return_token_ids or request.has_continuous_usage or request.params.logprobs is not None
        self._may_be_plain = not adds_numbers
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if request.is_chat else 'cmpl'}-{request_id or uuid.uuid4().hex}",
            "object": "chat.completion" if request.is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
            "adapter_version": adapter.version if adapter else None,
        }
        self._chunk_head = self._head | ({"object": "chat.completion.chunk"} if request.is_chat else {})

    def body(self) -> dict[str, Any]:
        """The whole response, once every request has ended without an error."""
        return self._head | {"choices": list(self.choices())} | self.envelope()

    def envelope(self) -> dict[str, Any]:
        """The response without its choices."""
        envelope = self._head | {"usage": self.usage()}
        if self.request.is_chat and (scored := self._generations[0].prompt_logprobs()):
            envelope["prompt_logprobs"] = prompt_logprobs(self._spell, scored, self.request.params.prompt_logprobs or 0)
        return envelope

    def choices(self) -> Iterator[dict[str, Any]]:
        for prompt in range(len(self._generations)):
            for output in self._outputs(prompt):
                yield self._choice(prompt, output, TextLogprobs(self._spell), "message", is_first=True)

    @property
    def repeated_tokens(self) -> int:
        """How many prompt tokens the choices repeat."""
        request = self.request
        is_repeated = request.echo or request.return_token_ids or request.params.prompt_logprobs is not None
        return is_repeated * self._per_prompt * self._prompt_tokens

    def chunk(self, piece: Piece) -> dict[str, Any]:
        index = piece.prompt_index * self._per_prompt + piece.index
        if is_first := index not in self._streams:
            self._streams[index] = TextLogprobs(self._spell)
        choice = self._choice(piece.prompt_index, piece, self._streams[index], "delta", is_first=is_first)
        chunk = self._chunk_head | {"choices": [choice]}
        if self.request.has_continuous_usage:
            self._streamed_tokens += len(piece.token_ids)
            chunk["usage"] = _counts(self._prompt_tokens, self._streamed_tokens)
        return chunk

    def is_plain(self, piece: Piece) -> bool:
        """Whether its chunk differs from those of its answer's other plain pieces only in its text."""
        return self._may_be_plain and not (piece.finish_reason or piece.reasoning or piece.tool_calls)

    def last_chunks(self) -> list[object]:
        return [self._chunk_head | {"choices": [], "usage": self.usage()}] if self.request.include_usage else []

    def _outputs(self, prompt: int) -> list[Output]:
        if self.request.generates:
            return self._generations[prompt].result().outputs
        empty = Output(index=0, text="", token_ids=[], finish_reason="length", logprobs=[], top_logprobs=None)
        return [replace(empty, index=index) for index in range(self._per_prompt)]

    def _choice(
        self, prompt: int, output: Output, text_logprobs: TextLogprobs, key: str, *, is_first: bool
    ) -> dict[str, Any]:
        request, prompt_ids = self.request, self._generations[prompt].prompt
        choice: dict[str, Any] = {"index": prompt * self._per_prompt + output.index, "logprobs": None}
        echoed = self._prompt_text(prompt) if request.echo and is_first else ""
        if request.is_chat:
            choice[key] = self._message(output, is_first=is_first)
        else:
            choice["text"] = echoed + output.text
        if request.params.logprobs is not None:
            answer = rows(output.token_ids, output.logprobs or [], output.top_logprobs)
            if request.is_chat:
                choice["logprobs"] = chat_logprobs(self._spell, answer)
            elif self._echoes:
                echo = self._echoes[prompt]
                before = text_logprobs(rows(prompt_ids, [None, *echo.logprobs], [{}, *echo.top_logprobs]))
                text_logprobs.offset = len(echoed)
                choice["logprobs"] = {name: before[name] + after for name, after in text_logprobs(answer).items()}
            else:
                choice["logprobs"] = text_logprobs(answer)
        choice["finish_reason"] = output.finish_reason
        if not request.is_chat and (scored := self._generations[prompt].prompt_logprobs()):
            choice["prompt_logprobs"] = prompt_logprobs(self._spell, scored, request.params.prompt_logprobs or 0)
        if output.score is not None:
            choice["score"] = output.score
        if request.return_token_ids:
            choice |= {"token_ids": output.token_ids} | ({"prompt_token_ids": prompt_ids} if is_first else {})
        return choice

    def _message(self, output: Output, *, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = output.text
        if output.reasoning and self.request.includes_reasoning:  # clients know either name
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if calls := output.tool_calls:
            message["content"] = output.text or None
            if isinstance(output, Piece):
                calls = [{"index": index, **call} for index, call in enumerate(calls, self._num_calls[output.index])]
                self._num_calls[output.index] += len(calls)
            message["tool_calls"] = calls
        return message

    def _prompt_text(self, prompt: int) -> str:
        if isinstance(given := self.request.prompts[prompt], str):
            return given
        return self._spell.tokenizer.decode(self._generations[prompt].prompt) if self._spell.tokenizer else ""

    def usage(self) -> dict[str, Any]:
        written = sum(len(answer.token_ids) for generation in self._generations for answer in generation.answers)
        cached = sum(generation.num_cached_tokens for generation in self._generations)
        return _counts(self._prompt_tokens, written) | {"prompt_tokens_details": {"cached_tokens": cached}}


def _counts(read: int, written: int) -> dict[str, Any]:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
