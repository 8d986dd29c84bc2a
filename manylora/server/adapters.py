"""Loading and unloading adapters over HTTP: the one place where a client names a path."""

import asyncio
import os
import threading
from pathlib import Path

from fastapi import APIRouter, Request, Response

from manylora.errors import ManyLoraError, show
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.openai.request import given_fields
from manylora.protocol.fields import flag
from manylora.server import schemas
from manylora.server.calls import Service
from manylora.server.gate import json_response

_LONGEST_PATH = 4096  # as in Linux. Resolving one takes time that grows with the square of its length


def confined(path: str, folders: tuple[Path, ...]) -> Path:
    """With links followed. A refusal is the same whether or not the path exists."""
    for start in (*folders, Path()) if len(path) <= _LONGEST_PATH else ():
        try:  # strictness alone would show whether X exists, in X/../allowed
            found = Path(os.path.realpath(os.path.realpath(start / path), strict=True))
        except (OSError, ValueError):
            continue
        if any(found.is_relative_to(folder) for folder in folders):
            return found
    raise Refusal(f"lora_path is {show(path)}, which is not in any folder given by --allow-adapters-from", 403)


def adapter_routes(service: Service) -> APIRouter:
    router, settings = APIRouter(), service.settings
    loading, lock = list[str](), threading.Lock()  # names that are taken, though not yet registered

    def read(request: Request, texts: tuple[str, ...], *others: str) -> dict[str, str]:
        if not settings.adapter_folders:
            raise Refusal("adapters cannot be changed here; start the server with --allow-adapters-from DIR", 403)
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("expected Content-Type: application/json", 415)  # which no other site's page can send
        values = given_fields("the request", request.state.visit.json(), (*texts, *others))
        for name in texts:
            if not isinstance(values.get(name), str) or not values[name]:
                raise ManyLoraError(f"{name} is {show(values.get(name))}; expected a text")
        request.state.visit.fields["adapter"] = values["lora_name"][:255]
        return values

    @router.post("/v1/load_lora_adapter", openapi_extra=schemas.LOAD)
    async def load_lora_adapter(request: Request) -> Response:
        values = read(request, ("lora_name", "lora_path"), "load_inplace")
        name, replaces = values["lora_name"], flag("load_inplace", values.get("load_inplace", False))
        if name == settings.model_name:
            raise ManyLoraError(f"lora_name is {show(name)}, which is the base model's name; choose another")

        def load() -> str:
            with lock:
                if not replaces and (name in loading or name in service.llm.adapters):
                    raise ManyLoraError(f"an adapter is named {show(name)}; set load_inplace to true to replace it")
                loading.append(name)
            try:
                return service.llm.add_adapter(name, confined(values["lora_path"], settings.adapter_folders))
            finally:
                loading.remove(name)

        version = request.state.visit.fields["adapter_version"] = await asyncio.wrap_future(service.loads.submit(load))
        return json_response({"id": name, "object": "model", "adapter_version": version})

    @router.post("/v1/unload_lora_adapter", openapi_extra=schemas.UNLOAD)
    async def unload_lora_adapter(request: Request) -> Response:
        name = read(request, ("lora_name",))["lora_name"]
        await asyncio.to_thread(service.llm.remove_adapter, name)
        return json_response({"id": name, "object": "model", "deleted": True})

    return router
