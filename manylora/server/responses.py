"""How an answer of the Responses API is sent: as one body, or as server-sent events that are named by their type."""

from collections.abc import Iterable, Iterator
from typing import Any

from manylora.frontend.openai import Completion
from manylora.frontend.openai.responses import Responder
from manylora.server.calls import Work
from manylora.server.visit import as_json, event


def responses_work(settings: dict[str, Any], completion: Completion) -> Work:
    responder = Responder(settings, completion)

    def body() -> Iterator[bytes]:
        yield as_json(responder.body())

    return Work(
        completion.requests,
        body,
        event=lambda piece: _encoded(responder.add(piece)),
        ending=lambda: _encoded(responder.end()),
        error_event=lambda error: _encoded(responder.fail(error)),
    )


def _encoded(events: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(b"event: %b\n%b" % (each["type"].encode(), event(each)) for each in events)
