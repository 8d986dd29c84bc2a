"""LLM's own calls, for `manylora.connect`. Unlike OpenAI's, they take parameters and an adapter per prompt."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import SkipValidation

from manylora.errors import ManyLoraError
from manylora.frontend import limits
from manylora.frontend.engine import Engine
from manylora.frontend.openai.body import Body, ChatFields, SamplingFields, check_schemas, count_answers, server_params
from manylora.frontend.prompts import as_conversations, as_prompts
from manylora.frontend.requests import Generation, with_scorings
from manylora.frontend.threads import off_loop
from manylora.params import Adapters, Messages, Prompts, SamplingParams
from manylora.server.calls import Answering, Work
from manylora.server.service import Service
from manylora.server.tenants import ADMINISTRATOR
from manylora.server.visit import Visit, json_parts, json_response


class GenerateBody(ChatFields):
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
    chat = body.chat_options(is_chat=body.prompts is None)
    prompts = as_conversations(body.messages, chat) if body.prompts is None else as_prompts(body.prompts)
    limits.ANSWERS.check(len(prompts))
    if not isinstance(given := body.sampling_params, list):
        params = [_params(given)] * len(prompts)
    elif len(given) == len(prompts):  # counted first, since a body can hold millions
        params = [_params(each) for each in given]
    else:
        raise ManyLoraError(
            f"there are {len(prompts)} prompts and {len(given)} SamplingParams; give one, or one per prompt"
        )
    check_schemas(params, chat)
    _check_mixes(body.adapter)
    return prompts, params, engine.choose_adapters(body.adapter, body.language_task_uids), body.stream


def _check_mixes(adapters: object) -> None:
    """Each different mix is an adapter of its own, which takes time and memory to make."""
    mixes = [each for each in adapters if isinstance(each, dict)] if isinstance(adapters, list) else []
    limits.MIXED_ADAPTERS.check(sum({repr(mix): len(mix) for mix in mixes}.values()))


def _read_scoring(visit: Visit) -> tuple[list[Any], Any, Any]:
    body = ScoreBody.read(visit.json())
    limits.ANSWERS.check(len(prompts := as_prompts(body.prompts)))
    _check_mixes(body.adapter)
    return prompts, body.adapter, body.targets


def _result_fields(generation: Generation) -> dict[str, Any]:
    result = generation.result()
    return vars(result) | {"outputs": list(map(vars, result.outputs))}


def native_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/manylora/v1")

    @router.get("/info")
    def info(request: Request) -> Response:
        engine, account = service.engine, request.state.visit.account
        shown = engine.ranks if account is ADMINISTRATOR else []  # they name hosts and processes
        ranks = [asdict(rank) | {"layers": [rank.layers.start, rank.layers.stop]} for rank in shown]
        names = ("max_model_len", "kv_cache_tokens", "has_chat_template", "vocab_size", "has_encoder")
        facts = {name: getattr(engine, name) for name in names}
        return json_response({"adapters": service.catalogue.names(account), **facts, "ranks": ranks})

    @router.post("/generate", openapi_extra=GenerateBody.openapi())
    async def generate(request: Request) -> Response:
        engine, visit = service.engine, request.state.visit
        prompts, params, adapter, is_streamed = await off_loop(lambda: _read(engine, visit), is_large=visit.is_large)

        async def prepare() -> Work:
            made = await engine.generations_async(
                prompts, params, adapter, streamed=is_streamed, tenant=visit.account, is_large=visit.is_large
            )
            return Work(with_scorings(made), lambda: json_parts({}, "results", map(_result_fields, made)))

        return Answering(service, count_answers(params), prepare, is_streamed=is_streamed)

    @router.post("/score", openapi_extra=ScoreBody.openapi())
    async def score(request: Request) -> Response:
        visit = request.state.visit
        prompts, adapter, targets = await off_loop(lambda: _read_scoring(visit), is_large=visit.is_large)

        async def prepare() -> Work:
            made = await service.engine.scorings_async(
                prompts, adapter, targets, tenant=visit.account, is_large=visit.is_large
            )
            return Work(made, lambda: json_parts({}, "logprobs", (each.logprobs for each in made)))

        return Answering(service, len(prompts), prepare, is_streamed=False)

    return router
