"""A chat completion's answer in the shape of OpenAI's Responses API: one response, or the events that build it."""

import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from manylora.frontend.openai.completion import Completion
from manylora.frontend.requests import Generation
from manylora.results import Output

Json = dict[str, Any]

_TEXT_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}  # by the type of the item


class Responder:
    """Makes either `body`, or the events of `add` and then of `end` or `fail`. One item is open at a time.

    `settings` are the request's fields that a response repeats.
    """

    def __init__(self, settings: Json, completion: Completion) -> None:
        self._completion = completion
        self._generation = next(each for each in completion.requests if isinstance(each, Generation))
        chat, params = completion.envelope(), completion.request.params
        self._head = settings | {
            "id": "resp_" + chat["id"].removeprefix("chatcmpl-"),
            "object": "response",
            "created_at": chat["created"],
            "model": chat["model"],
            "adapter_version": chat["adapter_version"],
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
        self._numbers = itertools.count()
        self._has_begun = self._is_cut_off = False
        self._items: list[Json] = []  # that are done
        self._open: Json | None = None  # an item with text, as it was announced
        self._texts: list[str] = []  # of the open item

    def body(self) -> Json:
        """The whole response, once the completion's requests have ended without an error."""
        *_, last = *self.add(self._generation.result().outputs[0]), *self.end()
        return dict(last["response"])

    def add(self, piece: Output) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress"))
        self._is_cut_off = piece.finish_reason == "length"
        for kind, text in (("reasoning", piece.reasoning), ("message", piece.text)):
            if text:
                if not self._open or self._open["type"] != kind:
                    yield from self._begin_text(kind)
                self._texts.append(text)
                yield self._text_event("delta", delta=text)
        for call in piece.tool_calls or ():
            yield from self._end_text("completed")
            yield from self._call(call)

    def end(self) -> Iterator[Json]:
        status = "incomplete" if self._is_cut_off else "completed"
        if not self._items and not self._open:
            yield from self._begin_text("message")  # an empty answer is still a message
        yield from self._end_text(status)
        details = {"reason": "max_output_tokens"} if self._is_cut_off else None
        yield self._event(status, response=self._response(status, usage=self._usage(), incomplete_details=details))

    def fail(self, body: Json) -> Iterator[Json]:
        """Takes an error's body. The event holds that too, because the openai package raises only if it finds it."""
        error = body["error"]
        code = {"rate_limit_error": "rate_limit_exceeded", "invalid_request_error": "invalid_prompt"}.get(error["type"])
        cause = {"code": code or "server_error", "message": error["message"]}
        yield {"type": "error", "sequence_number": next(self._numbers), "param": None, **cause, **body}
        if self._open:
            self._items.append(self._open | {"status": "incomplete", "content": [self._part()]})
        yield self._event("failed", response=self._response("failed", error=cause))

    def _response(self, status: str, **fields: object) -> Json:
        empty = {"error": None, "incomplete_details": None, "usage": None}
        return self._head | empty | {"status": status, "output": list(self._items)} | fields

    def _usage(self) -> Json:
        """The parser of thinking sees only text, so the thinking is tokenised again to be counted."""
        usage, tokenizer = self._completion.usage(), self._generation.tokenizer
        thought = "".join(item["content"][0]["text"] for item in self._items if item["type"] == "reasoning")
        thinking = len(tokenizer.encode(thought, add_special_tokens=False)) if thought and tokenizer else 0
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cache_write_tokens": 0} | usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(thinking, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._items), **fields)

    def _part_event(self, kind: str, **fields: object) -> Json:
        assert self._open
        return self._item_event(kind, item_id=self._open["id"], content_index=0, **fields)

    def _text_event(self, stage: str, **fields: object) -> Json:
        assert self._open
        more: Json = {"logprobs": []} if self._open["type"] == "message" else {}
        return self._part_event(f"{_TEXT_TYPES[self._open['type']]}.{stage}", **fields, **more)

    def _part(self) -> Json:
        assert self._open
        more: Json = {"annotations": [], "logprobs": []} if self._open["type"] == "message" else {}
        return {"type": _TEXT_TYPES[self._open["type"]], "text": "".join(self._texts)} | more

    def _begin_text(self, kind: str) -> Iterator[Json]:
        yield from self._end_text("completed")
        prefix = "msg" if kind == "message" else "rs"
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open = {"type": kind, "id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", "content": [], **own}
        yield self._item_event("output_item.added", item=self._open)
        yield self._part_event("content_part.added", part=self._part())

    def _end_text(self, status: str) -> Iterator[Json]:
        if self._open:
            part = self._part()
            yield self._text_event("done", text=part["text"])
            yield self._part_event("content_part.done", part=part)
            item, self._open, self._texts = self._open | {"status": status, "content": [part]}, None, []
            yield self._done(item)

    def _call(self, call: Json) -> Iterator[Json]:
        item_id, name, arguments = f"fc_{uuid.uuid4().hex}", call["function"]["name"], call["function"]["arguments"]
        item = {"type": "function_call", "id": item_id, "call_id": call["id"], "name": name}
        yield self._item_event("output_item.added", item=item | {"status": "in_progress", "arguments": ""})
        yield self._item_event("function_call_arguments.delta", item_id=item_id, delta=arguments)
        yield self._item_event("function_call_arguments.done", item_id=item_id, name=name, arguments=arguments)
        yield self._done(item | {"status": "completed", "arguments": arguments})

    def _done(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._items.append(item)
        return event
