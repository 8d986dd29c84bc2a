"""Loading and unloading adapters over HTTP: the one place where a client names a path or a URL."""

import asyncio
import os
import threading
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator

from manylora.errors import ManyLoraError, show
from manylora.frontend.engine import load_off_loop
from manylora.frontend.openai.body import Body
from manylora.frontend.openai.errors import Refusal
from manylora.server.calls import Service
from manylora.server.gate import json_response
from manylora.storage.stores import in_background
from manylora.storage.urls import is_url, lies_under, without_credentials

_LONGEST_PATH = 4096  # as in Linux. Resolving one takes time that grows with the square of its length


def _not_empty(text: str) -> str:
    if not text:  # pydantic's min_length would also refuse a file name that is not UTF-8
        raise ValueError("is ''; expected a text")
    return text


class UnloadBody(Body):
    lora_name: Annotated[str, AfterValidator(_not_empty)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, AfterValidator(_not_empty)]
    load_inplace: bool = False


def confined(path: str, folders: tuple[Path, ...]) -> Path:
    """Resolves a path, which must lie in one of the folders. A refusal is the same whether or not the path exists."""
    for start in (*folders, Path()) if len(path) <= _LONGEST_PATH else ():
        try:  # strictness alone would show whether X exists, in X/../allowed
            found = Path(os.path.realpath(os.path.realpath(start / path), strict=True))
        except (OSError, ValueError):
            continue
        if any(found.is_relative_to(folder) for folder in folders):
            return found
    raise Refusal(f"lora_path is {show(path)}, which is not in any folder given by --allow-adapters-from", 403)


def confined_url(url: str, prefixes: tuple[str, ...]) -> str:
    if len(url) > _LONGEST_PATH or not any(lies_under(url, prefix) for prefix in prefixes):
        raise Refusal(
            f"lora_path is {show(without_credentials(url[:_LONGEST_PATH]))}, which is not a URL given by "
            "--allow-adapters-from, followed only by plain names",
            403,
        )
    return url


def adapter_routes(service: Service) -> APIRouter:
    router, settings = APIRouter(), service.settings
    loading, lock = list[str](), threading.Lock()  # names that are taken, though not yet registered

    may_load = bool(settings.adapter_folders or settings.adapter_urls)

    def read(request: Request, model: type[UnloadBody], *, is_allowed: bool) -> Any:
        if not is_allowed:
            raise Refusal("adapters cannot be changed here; start the server with --allow-adapters-from DIR", 403)
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("expected Content-Type: application/json", 415)  # which no other site's page can send
        body = model.read(request.state.visit.json())
        request.state.visit.fields["adapter"] = body.lora_name[:255]
        return body

    @router.post("/v1/load_lora_adapter", openapi_extra=LoadBody.openapi())
    async def load_lora_adapter(request: Request) -> Response:
        body: LoadBody = read(request, LoadBody, is_allowed=may_load)
        name = body.lora_name
        if name == settings.model_name:
            raise ManyLoraError(f"lora_name is {show(name)}, which is the base model's name; choose another")

        url = confined_url(body.lora_path, settings.adapter_urls) if is_url(body.lora_path) else None

        def load() -> str:
            with lock:
                if not body.load_inplace and (name in loading or name in service.engine.adapters):
                    raise ManyLoraError(f"an adapter is named {show(name)}; set load_inplace to true to replace it")
                loading.append(name)
            try:
                return service.engine.add_adapter(name, url or confined(body.lora_path, settings.adapter_folders))
            finally:
                loading.remove(name)

        # A stalled store must not fill the pool of threads that load from folders.
        loaded = asyncio.wrap_future(in_background(load)) if url else load_off_loop(load)
        version = request.state.visit.fields["adapter_version"] = await loaded
        return json_response({"id": name, "object": "model", "adapter_version": version})

    @router.post("/v1/unload_lora_adapter", openapi_extra=UnloadBody.openapi())
    async def unload_lora_adapter(request: Request) -> Response:
        name = read(request, UnloadBody, is_allowed=may_load or settings.allows_uploads).lora_name
        await asyncio.to_thread(service.engine.remove_adapter, name)
        return json_response({"id": name, "object": "model", "deleted": True})

    return router
