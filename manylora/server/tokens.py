"""vLLM's routes for a model's tokenizer, and for the server's version."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import SkipValidation

from manylora.errors import ManyLoraError, show
from manylora.frontend import limits
from manylora.frontend.openai.body import Body, ChatFields
from manylora.frontend.openai.request import MessageList
from manylora.frontend.prompts import Conversation
from manylora.frontend.threads import off_loop
from manylora.protocol.fields import integer
from manylora.protocol.version import installed_version
from manylora.server.service import Service
from manylora.server.visit import Visit, json_response


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: MessageList | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: SkipValidation[list[int]]


def token_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def read(visit: Visit, model: type[TokenizeBody | DetokenizeBody]) -> tuple[Any, Any, Any]:
        """The body, its model's tokenizer, and the function that applies its chat template."""
        body = await off_loop(lambda: model.read(visit.json()), is_large=visit.is_large)
        adapter = None if body.model in service.settings.model_names else body.model
        return body, *await service.engine.text_tools(adapter, visit.account)

    @router.post("/tokenize", openapi_extra=TokenizeBody.openapi())
    async def tokenize(request: Request) -> Response:
        body, tokenizer, render = await read(visit := request.state.visit, TokenizeBody)
        if (is_chat := body.prompt is None) == (body.messages is None):
            raise ManyLoraError("the request needs either prompt or messages")

        def work() -> Response:
            chat = body.chat_options(is_chat=is_chat)
            text = render(Conversation(body.messages, chat)) if is_chat else body.prompt
            limits.TOKENIZED_CHARACTERS.check(len(text), "the text")
            adds_special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
            tokens = tokenizer.encode(text, add_special_tokens=adds_special)
            spelled = tokenizer.backend.convert_ids_to_tokens(tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": service.engine.max_model_len}
            return json_response(sizes | {"tokens": tokens, "token_strs": spelled})

        return await off_loop(work, is_large=visit.is_large)

    @router.post("/detokenize", openapi_extra=DetokenizeBody.openapi())
    async def detokenize(request: Request) -> Response:
        body, tokenizer, _ = await read(visit := request.state.visit, DetokenizeBody)
        if not isinstance(body.tokens, list):
            raise ManyLoraError(f"tokens is {show(body.tokens)}; expected a list of token ids")
        limits.DETOKENIZED_TOKENS.check(len(body.tokens))

        def work() -> Response:
            highest, (decode, _) = len(tokenizer.backend) - 1, tokenizer.decoder(tokenizer.special_texts)
            return json_response({"prompt": decode([integer("a token id", each, 0, highest) for each in body.tokens])})

        return await off_loop(work, is_large=visit.is_large)

    @router.get("/version")
    def version() -> Response:
        return json_response({"version": installed_version()})

    return router
