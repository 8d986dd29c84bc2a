"""LLM's own calls, for `manylora.connect`. Unlike OpenAI's, they take parameters and an adapter per prompt."""

import asyncio
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from manylora.async_llm import Call
from manylora.errors import ManyLoraError
from manylora.frontend.engine import Engine
from manylora.frontend.openai.request import check_answers, count_answers, given_fields, sampling_params
from manylora.frontend.requests import as_conversations, as_prompts
from manylora.params import SamplingParams
from manylora.protocol.fields import flag
from manylora.server import schemas
from manylora.server.calls import Answering, Service, Work
from manylora.server.gate import Visit, json_response

_FIELDS = ("prompts", "messages", "sampling_params", "adapter", "language_task_uids", "stream")


def _read(engine: Engine, visit: Visit) -> tuple[list[Any], list[SamplingParams], Any, bool]:
    values = given_fields("the request", visit.json(), _FIELDS)
    if ("prompts" in values) == ("messages" in values):
        raise ManyLoraError("the request needs either prompts or messages")
    prompts = as_prompts(values["prompts"]) if "prompts" in values else as_conversations(values["messages"])
    check_answers(len(prompts))
    if not isinstance(given := values.get("sampling_params", {}), list):
        params = [sampling_params(given)] * len(prompts)
    elif len(given) == len(prompts):
        params = [sampling_params({} if each is None else each) for each in given]
    else:
        raise ManyLoraError(
            f"there are {len(prompts)} prompts and {len(given)} SamplingParams; give one, or one per prompt"
        )
    adapter = engine.jobs.choose(values.get("adapter"), values.get("language_task_uids"))
    return prompts, params, adapter, flag("stream", values.get("stream", False))


def native_routes(service: Service) -> APIRouter:
    router, llm, jobs = APIRouter(prefix="/manylora/v1"), service.llm, service.engine.jobs

    @router.get("/info")
    def info() -> Response:
        ranks = [asdict(rank) | {"layers": [rank.layers.start, rank.layers.stop]} for rank in llm.ranks]
        names = ("adapters", "max_model_len", "kv_cache_tokens", "has_chat_template")
        spec = service.engine.model.spec
        facts = {"ranks": ranks, "vocab_size": spec.vocab_size, "has_encoder": bool(spec.encoder_layers)}
        return json_response({name: getattr(llm, name) for name in names} | facts)

    @router.post("/generate", openapi_extra=schemas.GENERATE)
    async def generate(request: Request) -> Response:
        prompts, params, adapter, is_streamed = await asyncio.to_thread(_read, service.engine, request.state.visit)
        answers = count_answers(params)

        def prepare(call: Call) -> Work:
            made = jobs.generations(prompts, params, adapter, call, streamed=True)

            def body() -> object:
                results = [job.result() for job in made]
                return {"results": [vars(each) | {"outputs": list(map(vars, each.outputs))} for each in results]}

            return Work(made, body, vars)

        return Answering(service, answers, prepare, is_streamed=is_streamed)

    @router.post("/score", openapi_extra=schemas.SCORE)
    async def score(request: Request) -> Response:
        body = await asyncio.to_thread(request.state.visit.json)
        values = given_fields("the request", body, ("prompts", "adapter", "targets"))
        check_answers(len(prompts := as_prompts(values.get("prompts"))))

        def prepare(call: Call) -> Work:
            made = jobs.scorings(prompts, values.get("adapter"), call, values.get("targets"))
            return Work(made, lambda: {"logprobs": [job.logprobs for job in made]}, vars)

        return Answering(service, len(prompts), prepare, is_streamed=False)

    return router
