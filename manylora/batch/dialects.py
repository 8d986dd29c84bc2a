"""The two shapes of a request line and its result: our own, and that of OpenAI's Batch API."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from manylora.batch.inputs import Entry
from manylora.errors import ManyLoraError, show
from manylora.frontend.engine import Engine
from manylora.frontend.openai import Completion, error_body, parse_request, status_of
from manylora.frontend.openai.body import Body, ChatFields, SamplingFields
from manylora.frontend.openai.responses import Responder
from manylora.frontend.openai.responses_request import ResponsesBody
from manylora.frontend.prompts import Conversation
from manylora.frontend.requests import Request, with_scorings
from manylora.params import SamplingParams
from manylora.results import Output

Record = dict[str, Any]
Work = tuple[
    Sequence[Request], Callable[[], Record]
]  # the engine's requests, and the result once they have all succeeded


class PlainLine(ChatFields, SamplingFields):
    """The engine checks the prompt and the adapter, as it does for `LLM`."""

    id: Any = None
    prompt: Any = None
    messages: Any = None
    adapter: Any = None


class OpenAiLine(Body):
    custom_id: Any = None
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
    body: Any  # parse_request checks it


@dataclass(frozen=True)
class Dialect(ABC):
    defaults: Mapping[str, Any]  # sampling fields
    base_name: str
    id_field: ClassVar[str]  # in a request and in its result

    def id(self, entry: Entry) -> str | int | None:
        """The line's id, or None if that cannot be known."""
        found = entry.values.get(self.id_field)
        if found is None and not entry.fault:
            return entry.position
        if isinstance(found, float) and found.is_integer() and abs(found) < 2**53:
            found = int(found)  # data frames write 12 as 12.0, in a column that some rows lack
        return found if isinstance(found, str | int) and not isinstance(found, bool) else None

    def _check(self, entry: Entry) -> None:
        if entry.fault:
            raise ManyLoraError(entry.fault)
        if self.id(entry) is None:
            found = entry.values[self.id_field]
            raise ManyLoraError(f"{self.id_field} is {show(found)}; expected a string or a whole number")

    @abstractmethod
    def adapter(self, entry: Entry) -> Any:
        """The name or the mix that the line gives, unchecked."""

    @abstractmethod
    def work(self, entry: Entry, default_adapter: str | None, engine: Engine) -> Work: ...

    @abstractmethod
    def failure(self, entry: Entry, error: ManyLoraError) -> Record:
        """The result of a line that failed. Its "error" is never None."""


class Plain(Dialect):
    id_field = "id"

    def adapter(self, entry: Entry) -> Any:
        return entry.values.get("adapter")

    def work(self, entry: Entry, default_adapter: str | None, engine: Engine) -> Work:
        self._check(entry)
        line = PlainLine.read(entry.values, "it")
        if (line.prompt is None) == (line.messages is None):
            raise ManyLoraError('expected either "prompt" or "messages"')
        sampling = {**self.defaults, **line.sampling()}
        chat = line.chat_options(is_chat=line.prompt is None)
        prompt = Conversation(line.messages, chat) if line.prompt is None else line.prompt
        adapter = line.adapter if "adapter" in entry.values else default_adapter  # null asks for the base model
        (request,) = engine.generations([prompt], SamplingParams(**sampling), [adapter], streamed=False)

        def result() -> Record:
            outputs = [_answer(output) for output in request.result().outputs]
            more: Record = {"adapter_version": own.version} if (own := request.adapter) else {}
            if scored := request.prompt_logprobs():
                more["prompt_logprobs"] = scored
            return {"id": self.id(entry), **outputs[0], **more} | ({"outputs": outputs} if len(outputs) > 1 else {})

        return with_scorings([request]), result

    def failure(self, entry: Entry, error: ManyLoraError) -> Record:
        where = {"line": entry.line} if entry.line else {}
        return {"id": self.id(entry), "error": f"{entry.place}: {error}", **where}


class OpenAi(Dialect):
    id_field = "custom_id"

    def adapter(self, entry: Entry) -> Any:
        if not isinstance(body := entry.values.get("body"), dict):
            return None
        return body.get("adapter_mix") if body.get("model") == self.base_name else body.get("model")

    def work(self, entry: Entry, default_adapter: str | None, engine: Engine) -> Work:
        self._check(entry)
        line = OpenAiLine.read(entry.values, "it")
        body, settings = line.body, None
        if line.url == "/v1/responses":
            asked = ResponsesBody.read(body)
            body, settings = asked.as_chat(), asked.settings()
        request = parse_request(body, chat=line.url != "/v1/completions", base_names=(self.base_name,), is_batch=True)
        if request.stream:
            raise ManyLoraError("stream is true, but a batch writes whole answers; leave it out")
        given = {name.replace("_completion", "") for name, value in body.items() if value is not None}
        params = replace(request.params, **{name: value for name, value in self.defaults.items() if name not in given})
        adapter = default_adapter if request.adapter is None else request.adapter  # one of the model's languages
        generations = engine.generations(request.prompts, params, adapter, streamed=False)
        completion = Completion(replace(request, params=params), engine, generations)
        answer = completion if settings is None else Responder(settings, completion)
        return completion.requests, lambda: self._record(entry, 200, answer.body(), None)

    def failure(self, entry: Entry, error: ManyLoraError) -> Record:
        body = error_body(error)
        cause = {"code": body["error"]["code"] or body["error"]["type"], "message": f"{entry.place}: {error}"}
        return self._record(entry, status_of(error), body, cause | {"line": entry.line})

    def _record(self, entry: Entry, status: int, body: Record, error: Record | None) -> Record:
        name = f"batch_req_{entry.position}"
        response = {"status_code": status, "request_id": name, "body": body}
        return {"id": name, "custom_id": self.id(entry), "response": response, "error": error}


def dialect_of(first: Entry | None) -> type[Dialect]:
    """The first line that holds an object decides for the whole file."""
    return OpenAi if first and first.values.keys() & {"custom_id", "body"} else Plain


def _answer(output: Output) -> Record:
    names = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "score", "reasoning", "tool_calls")
    return {name: value for name in names if (value := getattr(output, name)) is not None}
