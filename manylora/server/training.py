"""The routes for a trainer in another process: uploading an adapter, and borrowing the engine's memory."""

import asyncio
import re
from typing import BinaryIO

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from manylora.errors import ManyLoraError, show, some
from manylora.formats.peft.in_memory import memory_file, open_upload
from manylora.frontend.engine import load_off_loop
from manylora.frontend.openai.errors import Refusal
from manylora.protocol.fields import choice
from manylora.protocol.uploads import UPLOAD_PATH
from manylora.server.calls import Service
from manylora.server.gate import json_response

UPLOADS_AT_ONCE = 4
SILENCE_SECONDS = 60  # in the middle of an upload
_MEMORY_PATH = re.compile(r"/proc/\d+/fd/\d+")


def _query(request: Request, *known: str) -> dict[str, str]:
    if unknown := [name for name in request.query_params if name not in known]:
        raise ManyLoraError(f"the query has {some(unknown)}, which is not supported; leave it out")
    return dict(request.query_params)


async def _receive(request: Request, file: BinaryIO, limit: int) -> None:
    """Writes the body to the file as it arrives."""
    announced, size, parts = int(request.headers.get("content-length", 0)), 0, request.stream()
    try:
        while max(announced, size) <= limit:
            async with asyncio.timeout(SILENCE_SECONDS):
                if (part := await anext(parts, None)) is None:
                    return
            size += file.write(part)
    except (TimeoutError, ClientDisconnect) as error:
        status = 408 if isinstance(error, TimeoutError) else 400
        raise Refusal(f"the upload is truncated: nothing came after its first {size} bytes", status) from None
    raise Refusal(f"the upload is over {limit} bytes; raise --max-upload-bytes", 413)


def training_routes(service: Service) -> APIRouter:
    router, engine, settings = APIRouter(), service.engine, service.settings
    places = asyncio.Semaphore(UPLOADS_AT_ONCE)

    def add(name: str, file: BinaryIO) -> str:
        try:
            return engine.add_adapter(name, *open_upload(file))
        except ManyLoraError as error:
            raise type(error)(_MEMORY_PATH.sub("the upload", str(error))) from None

    @router.put(UPLOAD_PATH)
    async def upload_adapter(request: Request) -> Response:
        if not settings.allows_uploads:
            raise Refusal("adapters cannot be uploaded here; start the server with --allow-adapter-uploads", 403)
        if (name := _query(request, "name").get("name", "")) in ("", settings.model_name):
            raise ManyLoraError(f"name is {show(name)}; expected a name for the adapter, other than the base model's")
        if places.locked():
            raise Refusal(f"{UPLOADS_AT_ONCE} uploads are under way; try again shortly", 429)
        fields = request.state.visit.fields
        fields["adapter"] = name[:255]
        async with places:
            with memory_file() as file:
                await _receive(request, file, settings.max_upload_bytes)
                version = fields["adapter_version"] = await load_off_loop(lambda: add(name, file))
        return json_response({"id": name, "object": "model", "adapter_version": version})

    def require_sleep_mode(request: Request) -> None:
        if not settings.allows_sleep:
            raise Refusal("this server cannot sleep; start it with --enable-sleep-mode", 403)
        if "origin" in request.headers:  # a POST with no body is one that any site's page can send
            raise Refusal("a web page may not put the engine to sleep or wake it", 403)

    # These two run on Starlette's threads, since sleep waits for requests that need asyncio's.
    @router.post("/sleep")
    def sleep(request: Request) -> Response:
        require_sleep_mode(request)
        engine.sleep(int(choice("level", _query(request, "level").get("level", "1"), ("1", "2"))))
        return is_sleeping()

    @router.post("/wake_up")
    def wake_up(request: Request) -> Response:
        require_sleep_mode(request)
        _query(request)
        engine.wake_up()
        return is_sleeping()

    @router.get("/is_sleeping")
    def is_sleeping() -> Response:
        return json_response({"is_sleeping": engine.is_sleeping})

    return router
