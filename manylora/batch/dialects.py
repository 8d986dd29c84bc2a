"""The two shapes of a request line and its result: our own, and that of OpenAI's Batch API."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from manylora.batch.inputs import Entry
from manylora.cluster.decoding.jobs import Events, Job
from manylora.errors import ManyLoraError, show, some
from manylora.frontend.engine import Engine
from manylora.frontend.openai import Completion, error_body, parse_request, status_of
from manylora.frontend.requests import Conversation
from manylora.params import SamplingParams
from manylora.protocol.fields import choice
from manylora.results import Output

_SAMPLING = tuple(field.name for field in fields(SamplingParams))
_CHAT_URL = "/v1/chat/completions"

Record = dict[str, Any]
Work = tuple[Sequence[Job], Callable[[], Record]]  # the jobs, and the result once they have all succeeded


@dataclass(frozen=True)
class Dialect(ABC):
    defaults: Mapping[str, Any]  # sampling fields
    base_name: str
    id_field: ClassVar[str]  # in a request and in its result

    def id(self, entry: Entry) -> str | int | None:
        """None if it cannot be known."""
        found = entry.values.get(self.id_field)
        if found is None and not entry.fault:
            return entry.position
        if isinstance(found, float) and abs(found) < 2**53:
            found = _whole(found)
        return found if isinstance(found, str | int) and not isinstance(found, bool) else None

    def _check(self, entry: Entry, *known: str) -> None:
        if entry.fault:
            raise ManyLoraError(entry.fault)
        if self.id(entry) is None:
            found = entry.values[self.id_field]
            raise ManyLoraError(f"{self.id_field} is {show(found)}; expected a string or a whole number")
        if unknown := [name for name in entry.values if name not in known]:
            raise ManyLoraError(f"it has the unknown field {some(unknown)}; expected some of {some(known, 40)}")

    @abstractmethod
    def adapter(self, entry: Entry) -> Any:
        """The name or the mix that it gives, unchecked."""

    @abstractmethod
    def work(self, entry: Entry, default_adapter: str | None, engine: Engine, events: Events) -> Work: ...

    @abstractmethod
    def failure(self, entry: Entry, error: ManyLoraError) -> Record:
        """Has an "error" that is not None."""


class Plain(Dialect):
    id_field = "id"

    def adapter(self, entry: Entry) -> Any:
        return entry.values.get("adapter")

    def work(self, entry: Entry, default_adapter: str | None, engine: Engine, events: Events) -> Work:
        self._check(entry, "id", "prompt", "messages", "adapter", *_SAMPLING)
        values = {name: value for name, value in entry.values.items() if value is not None}
        if ("prompt" in values) == ("messages" in values):
            raise ManyLoraError('expected either "prompt" or "messages"')
        sampling = {**self.defaults, **{name: _whole(values[name]) for name in _SAMPLING if name in values}}
        if isinstance(biases := sampling.get("logit_bias"), dict):  # JSON's keys are strings
            sampling["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: v for k, v in biases.items()}
        prompt = values["prompt"] if "prompt" in values else Conversation(values["messages"])
        adapter = entry.values.get("adapter", default_adapter)
        jobs = engine.jobs.generations([prompt], SamplingParams(**sampling), [adapter], events, streamed=False)

        def result() -> Record:
            outputs = [_answer(output) for output in jobs[0].result().outputs]
            version = {"adapter_version": own.version} if (own := jobs[0].adapter) else {}
            return {"id": self.id(entry), **outputs[0], **version} | ({"outputs": outputs} if len(outputs) > 1 else {})

        return jobs, result

    def failure(self, entry: Entry, error: ManyLoraError) -> Record:
        where = {"line": entry.line} if entry.line else {}
        return {"id": self.id(entry), "error": f"{entry.place}: {error}", **where}


class OpenAi(Dialect):
    id_field = "custom_id"

    def adapter(self, entry: Entry) -> Any:
        if not isinstance(body := entry.values.get("body"), dict):
            return None
        return body.get("adapter_mix") if body.get("model") == self.base_name else body.get("model")

    def work(self, entry: Entry, default_adapter: str | None, engine: Engine, events: Events) -> Work:
        self._check(entry, "custom_id", "method", "url", "body")
        choice("method", entry.values.get("method", "POST"), ("POST",))
        url, body = choice("url", entry.values.get("url"), (_CHAT_URL, "/v1/completions")), entry.values.get("body", {})
        request = parse_request(body, chat=url == _CHAT_URL, base_names=(self.base_name,))
        if request.stream:
            raise ManyLoraError("stream is true, but a batch writes whole answers; leave it out")
        given = {name.replace("_completion", "") for name, value in body.items() if value is not None}
        params = replace(request.params, **{name: value for name, value in self.defaults.items() if name not in given})
        adapter = default_adapter if request.adapter is None else request.adapter  # one of the model's languages
        completion = Completion(replace(request, params=params, adapter=adapter), engine, events)
        return completion.jobs, lambda: self._record(entry, 200, completion.body(), None)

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


def _whole(value: Any) -> Any:
    """Data frames write 12 as 12.0, in a column that some rows lack."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _answer(output: Output) -> Record:
    names = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "score")
    return {name: value for name in names if (value := getattr(output, name)) is not None}
