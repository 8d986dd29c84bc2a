"""Around every request: its id, its key, its body, errors, a client that leaves, and the line in the log."""

import asyncio
import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manylora.errors import EngineError, ManyLoraError
from manylora.frontend.openai.errors import Refusal, error_body, status_of
from manylora.protocol.uploads import UPLOAD_PATH
from manylora.server.bodies import CLIENT_LEFT, body_parts
from manylora.server.gateway import GATEWAY_PATH
from manylora.server.logs import log, logger
from manylora.server.memory import parsed_bytes
from manylora.server.service import Service
from manylora.server.tenants import ADMINISTRATOR, MONITOR
from manylora.server.visit import Visit, event, json_response

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
HEALTH = ("/health", "/health/live")
METRICS = ("/metrics", GATEWAY_PATH)
_ADMINISTRATORS = (*METRICS, "/sleep", "/wake_up")


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        authorization = headers.get("authorization", "")
        # The gateway's scraper sends no headers, so its key is in the path, which must not reach the log.
        if (key := scope["path"].removeprefix(f"{GATEWAY_PATH}/")) != scope["path"]:
            scope["path"], authorization = GATEWAY_PATH, f"Bearer {key}"
        given_id = headers.get("x-request-id", "")
        visit = scope["state"]["visit"] = Visit(given_id if _REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
            await send(message)
            visit.is_answered = message["type"] == "http.response.body" and not message.get("more_body")

        error = None
        try:
            if scope["path"] in HEALTH:  # anyone may ask, so no body is kept
                await self._app(scope, receive, send_with_id)
            else:
                self._check_key(visit, scope["path"], authorization)
                visit.task = asyncio.ensure_future(self._answer(visit, headers, scope, receive, send_with_id))
                await visit.task
        except asyncio.CancelledError:
            if not (error := visit.abortion):
                raise
        except ManyLoraError as refusal:
            error = refusal
        except Exception:
            logger.exception("internal error", extra={"fields": {"request_id": visit.id}})
            error = Refusal(f"internal error in request {visit.id}", 500)
        finally:
            self._service.memory.release(visit)
            visit.task, visit.body = None, b""
        if error:
            await self._refuse(visit, error.with_traceback(None), scope, receive, send_with_id)
        scope["state"].pop("error_event", None)  # it refers to the answer, and an idle connection keeps its scope
        self._record(scope, visit)

    def _check_key(self, visit: Visit, path: str, authorization: str) -> None:
        settings = self._service.settings
        account = visit.account = self._service.tenants.identify(authorization)
        if path.endswith("\n"):  # some releases of Starlette would route it as the path without that
            raise Refusal("the path ends in a line break", 404)
        if account is MONITOR:
            if path not in METRICS:
                raise Refusal("this key is for /metrics alone", 403)
        elif path in _ADMINISTRATORS and account is not ADMINISTRATOR:
            raise Refusal(f"{path} is for the administrator's key", 403)
        elif path in METRICS and settings.metrics_key and not settings.api_key:
            raise Refusal("the metrics key is missing or wrong; send the header Authorization: Bearer KEY", 401)

    async def _answer(self, visit: Visit, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == UPLOAD_PATH:  # its route reads the body, under a limit of its own
            await self._service.has_started.wait()
            await self._app(scope, receive, send)
            return
        await self._read(visit, headers, receive)
        leaving = asyncio.ensure_future(receive())  # which says that the response is complete or the client has left
        left = Refusal("the client left", CLIENT_LEFT)
        leaving.add_done_callback(lambda done: None if done.cancelled() else visit.abort(left))
        try:
            await self._service.has_started.wait()
            await self._app(scope, receive, send)
        finally:
            leaving.cancel()

    async def _read(self, visit: Visit, headers: Headers, receive: Receive) -> None:
        settings, memory, body = self._service.settings, self._service.memory, bytearray()
        async for part in body_parts(headers, receive, "body", settings.max_body_bytes, settings.client_timeout):
            body += part
            memory.hold(visit, len(body))
        visit.body = bytes(body)
        visit.body_bytes = parsed_bytes(visit.body)
        memory.hold(visit, visit.body_bytes)

    async def _refuse(self, visit: Visit, error: ManyLoraError, scope: Scope, receive: Receive, send: Send) -> None:
        status, body = status_of(error), error_body(error)
        body["error"]["message"] = self._service.redact(str(error))
        if visit.status is None:
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            if isinstance(error, Refusal) and status == 429:
                headers["Retry-After"] = str(error.retry_after)
            await json_response(body, status, headers)(scope, receive, send)
        else:  # a stream, whose status has long gone out
            if visit.abortion and (transport := scope["state"].get("transport")) and transport.get_write_buffer_size():
                transport.abort()  # its client is not reading
                await asyncio.sleep(0)  # for uvicorn to hear of that
            await send({"type": "http.response.body", "body": (scope["state"].get("error_event") or event)(body)})
        rank = re.search(r"\brank (\d+)", str(error)) if isinstance(error, EngineError) else None
        visit.status, visit.fields = status, visit.fields | {"rank": rank and int(rank[1]), "error": str(error)}

    def _record(self, scope: Scope, visit: Visit) -> None:
        status = visit.status or 500
        if scope["path"] in (*HEALTH, *METRICS) and status not in (401, 403):
            return
        if status >= 400:
            self._service.metrics.count_error(visit, status)
        log(
            "request",
            logging.ERROR if status >= 500 else logging.INFO,
            request_id=visit.id,
            tenant=visit.account.name if self._service.settings.tenants_file else None,
            path=scope["path"][:200],
            status=status,
            seconds=round(time.monotonic() - visit.arrived, 4),
            **visit.fields,
        )
