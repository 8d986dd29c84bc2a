"""Around every request: its id, the API key, its body, errors, a client that leaves, and the line in the log."""

import asyncio
import json
import logging
import re
import secrets
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import PydanticSerializationError, to_json
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.errors import EngineError, ManyLoraError
from manylora.frontend.openai.errors import Refusal, error_body, status_of
from manylora.protocol.uploads import UPLOAD_PATH
from manylora.server.logs import log, logger
from manylora.server.metrics import Metrics
from manylora.server.settings import Settings

CLIENT_LEFT = 499  # as nginx logs it
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_POLLED = ("/health", "/metrics")


@dataclass
class Visit:
    """One request. Its handler finds this in `request.state.visit`, and adds what it learns."""

    id: str
    arrived: float = field(default_factory=time.monotonic)
    body: bytes = b""
    status: int | None = None  # once the response has begun
    is_answered: bool = False
    labels: set[str] = field(default_factory=set)  # its adapters, for the metrics
    fields: dict[str, object] = field(default_factory=dict)  # for the log

    def json(self) -> Any:
        try:
            return json.loads(self.body)  # from bytes, which takes care of a byte order mark
        except RecursionError:
            raise ManyLoraError("the body is nested too deeply") from None
        except ValueError as error:
            raise ManyLoraError(f"the body is not valid JSON: {error}") from None


def as_json(value: object) -> bytes:
    try:
        return to_json(value, ensure_ascii=True)
    except PydanticSerializationError:  # half a surrogate pair, which only the slower encoder can escape
        return json.dumps(value, separators=(",", ":")).encode()


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(value), status, headers, "application/json")


def event(value: object) -> bytes:
    return b"data: " + as_json(value) + b"\n\n"


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        visit = Visit(given_id if _REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex)
        scope.setdefault("state", {})["visit"] = visit

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            else:
                visit.is_answered = not message.get("more_body")
            await send(message)

        try:
            if scope["path"] == "/health":  # anyone may ask, so no body is kept
                await self._app(scope, receive, send_with_id)
            elif scope["path"] == UPLOAD_PATH:  # its route reads the body, under a limit of its own
                self._check_key(headers)
                await self._app(scope, receive, send_with_id)
            else:
                self._check_key(headers)
                visit.body = await self._read(headers, receive)
                await self._answer_while_wanted(scope, receive, send_with_id)
        except Exception as fault:
            if not isinstance(fault, ManyLoraError):
                logger.exception("internal error", extra={"fields": {"request_id": visit.id}})
            error = fault if isinstance(fault, ManyLoraError) else Refusal(f"internal error in request {visit.id}", 500)
            status = status_of(error)
            if visit.status is None:
                await json_response(error_body(error), status, _HEADERS.get(status))(scope, receive, send_with_id)
            else:  # a stream, whose status has long gone out
                await send({"type": "http.response.body", "body": event(error_body(error))})
            rank = re.search(r"\brank (\d+)", str(error)) if isinstance(error, EngineError) else None
            visit.status, visit.fields = status, visit.fields | {"rank": rank and int(rank[1]), "error": str(error)}
        self._record(scope, visit)

    def _check_key(self, headers: Headers) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode(), self._settings.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal("the API key is missing or wrong; send the header Authorization: Bearer KEY", 401)

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
        announced = int(headers.get("content-length", 0))
        while max(announced, len(body)) <= limit:
            if (message := await receive())["type"] == "http.disconnect":
                raise Refusal("the client left", CLIENT_LEFT)
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise Refusal(f"the body is over {limit} bytes; send less at once, or raise --max-body-bytes", 413)

    async def _answer_while_wanted(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The body has been read, so the next message says that the response is complete or the client has left."""
        answering, leaving = asyncio.ensure_future(self._app(scope, receive, send)), asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: scope["state"]["visit"].is_answered or answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not leaving.done():
                raise
            raise Refusal("the client left", CLIENT_LEFT) from None
        finally:
            leaving.cancel()

    def _record(self, scope: Scope, visit: Visit) -> None:
        status = visit.status or 500
        if scope["path"] in _POLLED and status != 401:
            return
        if status >= 400:
            for label in visit.labels or ("(none)",):
                self._metrics.errors.labels(label, str(status)).inc()
        log(
            "request",
            logging.ERROR if status >= 500 else logging.INFO,
            request_id=visit.id,
            path=scope["path"][:200],
            status=status,
            seconds=round(time.monotonic() - visit.arrived, 4),
            **visit.fields,
        )
