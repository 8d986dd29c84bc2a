"""The routes for a trainer in another process: uploading an adapter, and borrowing the engine's memory."""

import asyncio

from fastapi import APIRouter, Request, Response

from manylora.errors import ManyLoraError, show, some
from manylora.formats.peft.in_memory import memory_file
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.threads import load_off_loop
from manylora.protocol.fields import choice
from manylora.protocol.uploads import UPLOAD_PATH
from manylora.server.adapters import require_manager
from manylora.server.bodies import body_parts
from manylora.server.service import Service
from manylora.server.visit import json_response

UPLOADS_AT_ONCE = 4


def _query(request: Request, *known: str) -> dict[str, str]:
    if unknown := [name for name in request.query_params if name not in known]:
        raise ManyLoraError(f"the query has {some(unknown)}, which is not supported; leave it out")
    return dict(request.query_params)


def training_routes(service: Service) -> APIRouter:
    router, settings = APIRouter(), service.settings
    places = asyncio.Semaphore(UPLOADS_AT_ONCE)

    @router.put(UPLOAD_PATH)
    async def upload_adapter(request: Request) -> Response:
        if not settings.allows_uploads:
            raise Refusal(f"adapters cannot be uploaded here; {settings.how_to_allow('--allow-adapter-uploads')}", 403)
        if (name := _query(request, "name").get("name", "")) in ("", *settings.model_names):
            raise ManyLoraError(f"name is {show(name)}; expected a name for the adapter, other than the base model's")
        visit = request.state.visit
        visit.fields["adapter"] = name[:255]
        require_manager(visit.account, name)
        parts = body_parts(
            request.headers, request.receive, "upload", settings.max_upload_bytes, settings.client_timeout
        )
        async with service.turn_to_load(visit.account):
            if places.locked():
                raise Refusal(f"{UPLOADS_AT_ONCE} uploads are under way; try again shortly", 429)
            async with places:
                with memory_file() as file:
                    async for part in parts:
                        file.write(part)
                    version = await load_off_loop(lambda: service.catalogue.upload(visit.account, name, file))
        visit.fields["adapter_version"] = version
        return json_response({"id": name, "object": "model", "adapter_version": version})

    def require_sleep_mode(request: Request) -> None:
        if not settings.allows_sleep:
            raise Refusal(f"this server cannot sleep; {settings.how_to_allow('--enable-sleep-mode')}", 403)
        if "origin" in request.headers:  # a POST with no body is one that any site's page can send
            raise Refusal("a web page may not put the engine to sleep or wake it", 403)

    # These two run on Starlette's threads, since sleep waits for requests that need asyncio's.
    @router.post("/sleep")
    def sleep(request: Request) -> Response:
        require_sleep_mode(request)
        service.engine.sleep(int(choice("level", _query(request, "level").get("level", "1"), ("1", "2"))))
        return is_sleeping()

    @router.post("/wake_up")
    def wake_up(request: Request) -> Response:
        require_sleep_mode(request)
        _query(request)
        service.engine.wake_up()
        return is_sleeping()

    @router.get("/is_sleeping")
    def is_sleeping() -> Response:
        return json_response({"is_sleeping": service.engine.is_sleeping})

    return router
