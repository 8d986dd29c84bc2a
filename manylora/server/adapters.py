"""vLLM's routes for loading and unloading adapters."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator

from manylora.adapters.registry import check_name
from manylora.errors import ManyLoraError, show
from manylora.frontend.openai.body import Body
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.tenant import no_such_adapter
from manylora.frontend.threads import load_off_loop, off_loop
from manylora.server.metrics import label
from manylora.server.service import Service
from manylora.server.tenants import Account
from manylora.server.visit import Visit, json_response
from manylora.storage.stores import in_background
from manylora.storage.urls import is_url


def _not_empty(text: str) -> str:
    if not text:  # pydantic's min_length would also refuse a file name that is not UTF-8
        raise ValueError("is ''; expected a text")
    return text


class UnloadBody(Body):
    lora_name: Annotated[str, AfterValidator(_not_empty)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, AfterValidator(_not_empty)]
    load_inplace: bool = False


def require_manager(account: Account, name: str) -> None:
    """The refusal depends on the name alone, so it does not show whether such an adapter exists."""
    if not account.manages(check_name(name)):
        raise Refusal(f"your key may not change an adapter named {show(name)}", 403)


def adapter_routes(service: Service) -> APIRouter:
    router, settings = APIRouter(), service.settings
    may_load = bool(settings.adapter_folders or settings.adapter_urls)

    async def read(request: Request, model: type[UnloadBody], *, is_allowed: bool) -> Any:
        if not is_allowed:
            raise Refusal(f"adapters cannot be changed here; {settings.how_to_allow('--allow-adapters-from DIR')}", 403)
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("expected Content-Type: application/json", 415)  # which no other site's page can send
        visit: Visit = request.state.visit
        body = await off_loop(lambda: model.read(visit.json()), is_large=visit.is_large)
        visit.fields["adapter"] = body.lora_name[:255]
        return body

    @router.post("/v1/load_lora_adapter", openapi_extra=LoadBody.openapi())
    async def load_lora_adapter(request: Request) -> Response:
        body: LoadBody = await read(request, LoadBody, is_allowed=may_load)
        name, visit = body.lora_name, request.state.visit
        require_manager(visit.account, name)
        if name in settings.model_names:
            raise ManyLoraError(f"lora_name is {show(name)}, which is the base model's name; choose another")
        load = partial(service.catalogue.load, visit.account, name, body.lora_path, may_replace=body.load_inplace)
        await (turn := AsyncExitStack()).enter_async_context(service.turn_to_load(visit.account))

        async def load_in_turn() -> str:
            async with turn:
                # A stalled store must not fill the pool of threads that load from folders.
                return await (
                    asyncio.wrap_future(in_background(load)) if is_url(body.lora_path) else load_off_loop(load)
                )

        # A thread cannot be stopped, so the turn lasts until the load ends, even if the client has left.
        loading = asyncio.ensure_future(load_in_turn())
        loading.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log it
        version = visit.fields["adapter_version"] = await asyncio.shield(loading)
        return json_response({"id": name, "object": "model", "adapter_version": version})

    @router.post("/v1/unload_lora_adapter", openapi_extra=UnloadBody.openapi())
    async def unload_lora_adapter(request: Request) -> Response:
        name = (await read(request, UnloadBody, is_allowed=may_load or settings.allows_uploads)).lora_name
        account = request.state.visit.account
        if account.managed and not account.sees(check_name(name)):
            raise no_such_adapter(name)
        require_manager(account, name)
        await asyncio.to_thread(service.catalogue.unload, name)
        service.metrics.adapters.forget(label(name))
        return json_response({"id": name, "object": "model", "deleted": True})

    return router
