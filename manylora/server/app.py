"""The routes."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from manylora.errors import ManyLoraError, UnknownAdapterError, show
from manylora.frontend.openai import Completion, CompletionRequest, error_body, parse_request
from manylora.frontend.openai.errors import Refusal
from manylora.frontend.openai.request import ChatBody, CompletionBody
from manylora.frontend.openai.responses_request import ResponsesBody
from manylora.frontend.threads import off_loop
from manylora.results import Piece
from manylora.server.adapters import adapter_routes
from manylora.server.calls import Answering, Work
from manylora.server.gate import Gate
from manylora.server.gateway import GATEWAY_PATH
from manylora.server.metrics import label
from manylora.server.native import native_routes
from manylora.server.responses import responses_work
from manylora.server.service import Service
from manylora.server.tokens import token_routes
from manylora.server.training import training_routes
from manylora.server.visit import Visit, event, json_parts, json_response


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="manylora", docs_url=None, redoc_url=None)  # those pages would need the internet
    app.add_middleware(Gate, service)
    for routes in (_openai_routes, _monitor_routes, adapter_routes, native_routes, token_routes, training_routes):
        app.include_router(routes(service))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {show(request.scope['path'])}"
        refusal = Refusal(f"{asked}: {error.detail.lower()}; /openapi.json lists what is served", error.status_code)
        return json_response(error_body(refusal), error.status_code, error.headers)

    return app


def _event_maker(completion: Completion) -> Callable[[Piece], bytes]:
    """Most of an answer's events differ only in their text, so the bytes around that are made once."""
    frames: dict[tuple[int, int], list[bytes]] = {}

    def make(piece: Piece) -> bytes:
        if (is_plain := completion.is_plain(piece)) and (frame := frames.get((piece.prompt_index, piece.index))):
            return encode_basestring_ascii(piece.text).encode().join(frame)
        made = event(completion.chunk(piece))
        if is_plain:
            frames[piece.prompt_index, piece.index] = event(completion.chunk(replace(piece, text=""))).rsplit(b'""', 1)
        return made

    return make


def _completion_work(made: Completion) -> Work:
    def body() -> Iterator[bytes]:
        yield from json_parts(made.envelope(), "choices", made.choices())

    return Work(made.requests, body, _event_maker(made), made.last_chunks, made.repeated_tokens)


def _openai_routes(service: Service) -> APIRouter:
    router, base = APIRouter(prefix="/v1"), service.settings.model_name
    base_names = service.settings.model_names

    async def complete(visit: Visit, *, chat: bool) -> Response:
        request = await off_loop(
            lambda: parse_request(visit.json(), chat=chat, base_names=base_names),
            is_large=visit.is_large,
        )
        return answer(visit, request, _completion_work)

    def answer(visit: Visit, request: CompletionRequest, work: Callable[[Completion], Work]) -> Response:
        account, is_large = visit.account, visit.is_large

        async def prepare() -> Work:
            try:
                generations = await service.engine.generations_async(
                    request.prompts,
                    request.params,
                    request.adapter,
                    streamed=request.stream,
                    tenant=account,
                    is_large=is_large,
                )
                made = Completion(request, service.engine, generations, visit.id)
            except UnknownAdapterError:
                raise
            except ManyLoraError:
                names = partial(service.catalogue.names, account)  # which lists the folder
                if not isinstance(request.adapter, str) or request.adapter in await asyncio.to_thread(names):
                    visit.labels, visit.fields["adapter"] = {label(request.adapter)}, label(request.adapter)
                raise
            return work(made)

        return Answering(service, len(request.prompts) * (request.params.n or 1), prepare, is_streamed=request.stream)

    def card(name: str) -> dict[str, Any]:
        more = {
            "parent": None if name in base_names else base,
            "max_model_len": service.engine.max_model_len,
        }
        return {"id": name, "object": "model", "created": service.started, "owned_by": "manylora"} | more

    @router.post("/completions", openapi_extra=CompletionBody.openapi())
    async def completions(request: Request) -> Response:
        return await complete(request.state.visit, chat=False)

    @router.post("/chat/completions", openapi_extra=ChatBody.openapi())
    async def chat_completions(request: Request) -> Response:
        return await complete(request.state.visit, chat=True)

    @router.post("/responses", openapi_extra=ResponsesBody.openapi())
    async def responses(request: Request) -> Response:
        visit = request.state.visit

        def parse() -> tuple[CompletionRequest, dict[str, Any]]:
            body = ResponsesBody.read(visit.json())
            return parse_request(body.as_chat(), chat=True, base_names=base_names), body.settings()

        chat, settings = await off_loop(parse, is_large=visit.is_large)
        return answer(visit, chat, partial(responses_work, settings))

    @router.get("/models")
    def models(request: Request) -> Response:
        names = dict.fromkeys((*base_names, *service.catalogue.names(request.state.visit.account)))
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @router.get("/models/{name:path}")
    def model(request: Request, name: str) -> Response:
        account = request.state.visit.account
        if name not in base_names and name not in service.catalogue.names(account):
            raise UnknownAdapterError(f"there is no model named {show(name)}; /v1/models lists them")
        return json_response(card(name))

    return router


def _monitor_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        return json_response({"status": (state := service.state)}, 200 if state in ("ready", "sleeping") else 503)

    @router.get("/health/live")
    async def liveness() -> Response:
        return json_response({"status": (state := service.state)}, 503 if state == "stopped" else 200)

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get(GATEWAY_PATH)
    async def gateway_metrics() -> Response:
        return Response(generate_latest(service.gateway), media_type=CONTENT_TYPE_LATEST)

    return router
