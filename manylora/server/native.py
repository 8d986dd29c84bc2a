"""LLM's own calls, for `manylora.connect`. Unlike OpenAI's, they take parameters and an adapter per prompt."""

import asyncio
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import SkipValidation

from manylora.errors import ManyLoraError
from manylora.frontend.engine import Engine
from manylora.frontend.openai.body import Body, SamplingFields, check_answers, count_answers, server_params
from manylora.frontend.prompts import as_conversations, as_prompts
from manylora.params import Adapters, Messages, Prompts, SamplingParams
from manylora.server.calls import Answering, Service, Work
from manylora.server.gate import Visit, json_response


class GenerateBody(Body):
    prompts: SkipValidation[Prompts | None] = None
    messages: SkipValidation[Messages | list[Messages] | None] = None
    sampling_params: SkipValidation[SamplingFields | list[SamplingFields | None] | None] = None
    adapter: SkipValidation[Adapters] = None
    language_task_uids: SkipValidation[int | list[int] | None] = None
    stream: bool = False


class ScoreBody(Body):
    prompts: SkipValidation[Prompts]
    adapter: SkipValidation[Adapters] = None
    targets: SkipValidation[Prompts | None] = None


def _params(value: object) -> SamplingParams:
    return server_params({} if value is None else SamplingFields.read(value, "sampling_params").sampling())


def _read(engine: Engine, visit: Visit) -> tuple[list[Any], list[SamplingParams], Any, bool]:
    body = GenerateBody.read(visit.json())
    if (body.prompts is None) == (body.messages is None):
        raise ManyLoraError("the request needs either prompts or messages")
    prompts = as_conversations(body.messages) if body.prompts is None else as_prompts(body.prompts)
    check_answers(len(prompts))
    if not isinstance(given := body.sampling_params, list):
        params = [_params(given)] * len(prompts)
    elif len(given) == len(prompts):  # counted first, since a body can hold millions
        params = [_params(each) for each in given]
    else:
        raise ManyLoraError(
            f"there are {len(prompts)} prompts and {len(given)} SamplingParams; give one, or one per prompt"
        )
    return prompts, params, engine.choose_adapters(body.adapter, body.language_task_uids), body.stream


def native_routes(service: Service) -> APIRouter:
    router, engine = APIRouter(prefix="/manylora/v1"), service.engine

    @router.get("/info")
    def info() -> Response:
        ranks = [asdict(rank) | {"layers": [rank.layers.start, rank.layers.stop]} for rank in engine.ranks]
        names = ("adapters", "max_model_len", "kv_cache_tokens", "has_chat_template", "vocab_size", "has_encoder")
        return json_response({name: getattr(engine, name) for name in names} | {"ranks": ranks})

    @router.post("/generate", openapi_extra=GenerateBody.openapi())
    async def generate(request: Request) -> Response:
        prompts, params, adapter, is_streamed = await asyncio.to_thread(_read, engine, request.state.visit)
        answers = count_answers(params)

        async def prepare() -> Work:
            made = await engine.generations_async(prompts, params, adapter, streamed=is_streamed)

            def body() -> object:
                results = [each.result() for each in made]
                return {"results": [vars(each) | {"outputs": list(map(vars, each.outputs))} for each in results]}

            return Work(made, body)

        return Answering(service, answers, prepare, is_streamed=is_streamed)

    @router.post("/score", openapi_extra=ScoreBody.openapi())
    async def score(request: Request) -> Response:
        body = await asyncio.to_thread(lambda: ScoreBody.read(request.state.visit.json()))
        check_answers(len(prompts := as_prompts(body.prompts)))

        async def prepare() -> Work:
            made = await engine.scorings_async(prompts, body.adapter, body.targets)
            return Work(made, lambda: {"logprobs": [each.logprobs for each in made]})

        return Answering(service, len(prompts), prepare, is_streamed=False)

    return router
