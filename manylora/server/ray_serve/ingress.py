"""The deployment that Serve's proxy calls. The proxy does not read bodies, and a request names its adapter there."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from manylora.errors import EngineError, ManyLoraError
from manylora.frontend.openai.errors import error_body, status_of
from manylora.protocol.uploads import UPLOAD_PATH
from manylora.server.bodies import body_parts
from manylora.server.gate import HEALTH
from manylora.server.logs import logger
from manylora.server.settings import Settings
from manylora.server.visit import event, json_response

_FORWARDED = ("type", "asgi", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
_MOST_PARSED_BYTES = 1 << 20  # no key has been checked yet, so a larger body is not parsed, and goes by load alone
_REPORT_SECONDS = 5


def routing_key(body: bytes, base_names: Sequence[str]) -> str:
    """The names of a request's adapter or mix. Empty for the base model, and for a body that a copy will refuse."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(body) <= _MOST_PARSED_BYTES and isinstance(fields := json.loads(body), dict):
            named = fields.get("adapter_mix") or fields.get("adapter") or fields.get("model")
            if isinstance(named, dict) or (isinstance(named, str) and named not in base_names):
                return ascii(sorted(named) if isinstance(named, dict) else [named])[:1024]
    return ""


class _Merged(Collector):
    """Every copy's metrics, with the label `copy`."""

    def __init__(self, texts: dict[str, bytes]) -> None:
        self._families: dict[str, Metric] = {}
        for copy, text in texts.items():
            for family in text_string_to_metric_families(text.decode()):
                merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [each._replace(labels=each.labels | {"copy": copy}) for each in family.samples]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


class Ingress:
    """Keeps no state, and checks no key: the copies do that."""

    def __init__(self, copies: DeploymentHandle[Any], settings: Settings) -> None:
        self._copies = copies
        self._settings = settings

    async def __call__(self, request: Request) -> Response:
        scope = {name: request.scope[name] for name in _FORWARDED}
        try:
            if scope["path"] in (*HEALTH, "/metrics") and request.method == "GET":
                return await self._ask_all(scope)
            body = await self._read(request)
            messages = self._relay(scope, body)
            start = await anext(messages)
        except ManyLoraError as error:
            return json_response(error_body(error), status_of(error))
        headers = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
        del headers["x-request-id"]  # the proxy adds the same one
        return StreamingResponse(self._body(messages, headers), start["status"], headers)

    async def _read(self, request: Request) -> bytes:
        settings, what, limit = self._settings, "body", self._settings.max_body_bytes
        if request.scope["path"] == UPLOAD_PATH:
            if not settings.allows_uploads:
                return b""  # a copy says why
            what, limit = "upload", settings.max_upload_bytes
        parts = body_parts(request.headers, request.receive, what, limit, settings.client_timeout)
        return b"".join([part async for part in parts])

    async def _relay(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Yields a copy's ASGI messages. When a client leaves, Serve cancels the call to the copy too."""
        key = routing_key(body, self._settings.model_names)
        copies = self._copies.options(method_name="answer", stream=True, multiplexed_model_id=key)
        answer: Any = copies.remote(scope, body)
        try:
            async for messages in answer:
                if messages[0]["type"] == "http.response.start":
                    yield messages.pop(0)
                yield {"body": b"".join(message["body"] for message in messages)}
        except (RayError, RayServeException) as error:
            logger.error("a copy failed: %s", error)  # which names hosts and paths, so the client is not told
            raise EngineError("the copy of the server that had this request has failed; try again") from None

    async def _body(self, messages: AsyncGenerator[Message, None], headers: dict[str, str]) -> AsyncIterator[bytes]:
        try:
            async for message in messages:
                yield message["body"]
        except EngineError as error:
            if headers.get("content-type") != "text/event-stream":
                raise
            yield event(error_body(error))

    async def _ask_all(self, scope: Scope) -> Response:
        """Health is that of the healthiest copy, and the metrics are those of all."""
        results = []
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            asked = self._copies.broadcast("report", scope)
            results = await asked.results_async(timeout_s=_REPORT_SECONDS, return_exceptions=True)
        reports = sorted((each for each in results if not isinstance(each, BaseException)), key=lambda each: each[1])
        if not reports:
            if scope["path"] in HEALTH:
                return json_response({"status": "loading"}, 503 if scope["path"] == "/health" else 200)
            raise EngineError("no copy of the server has answered")
        _, status, body = reports[0]
        if scope["path"] in HEALTH or status != 200:
            return Response(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else {}, "application/json")
        texts = {copy: body for copy, status, body in reports if status == 200}
        return Response(
            await asyncio.to_thread(lambda: generate_latest(_Merged(texts))), media_type=CONTENT_TYPE_LATEST
        )
