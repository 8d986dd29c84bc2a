"""The bodies of OpenAI's completions and chat completions, and the checked request that either one becomes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SkipValidation, WrapValidator, field_validator

from manylora.errors import ManyLoraError, show
from manylora.frontend import limits
from manylora.frontend.openai.body import (
    Body,
    ChatFields,
    SamplingFields,
    check_schemas,
    count_answers,
    only,
    server_params,
)
from manylora.frontend.prompts import Conversation, as_prompts
from manylora.params import Prompts, SamplingParams
from manylora.protocol.fields import LARGEST_COUNT, integer


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    is_chat: bool
    model: str
    adapter: str | dict[str, float] | None
    prompts: list[Any]  # strings and lists of token ids, or one Conversation
    params: SamplingParams
    stream: bool
    include_usage: bool
    has_continuous_usage: bool
    includes_reasoning: bool
    echo: bool
    generates: bool  # false where max_tokens is 0, and the prompt is only echoed
    return_token_ids: bool


def _whole_number(low: int, high: int = LARGEST_COUNT) -> BeforeValidator:
    return BeforeValidator(lambda value, info: integer(info.field_name, value, low, high))


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: SkipValidation[str | list[dict[str, Any]]]
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content")
    @classmethod
    def _as_one_text(cls, content: object) -> str:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError(f"is {show(content)}; expected a text")
        for part in content:
            if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"holds {show(part)}; only parts of type text are supported")
        return "\n".join(part["text"] for part in content)


def _for_template(sent: Any, validate: Callable[[object], Message]) -> dict[str, Any]:
    """Returns a checked message as a chat template takes it, with its fields in the order in which they were sent."""
    if isinstance(sent, dict):  # clients send earlier answers back with empty fields, and with their own parse of them
        sent = {name: value for name, value in sent.items() if value not in (None, []) and name != "parsed"}
        if sent.get("role") == "assistant" and sent.keys() & {"tool_calls", "reasoning", "reasoning_content"}:
            sent.setdefault("content", "")
    message = validate(sent)
    role = "system" if message.role == "developer" else message.role
    return {name: getattr(message, name) for name in sent} | {"role": role}


# Without fail_fast, millions of bad messages would each make an error.
MessageList = Annotated[list[Annotated[Message, WrapValidator(_for_template)]], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[Any, only(False)] = None


class _OpenAiBody(SamplingFields):
    model: SkipValidation[str]  # checked with adapter_mix, in `adapter`
    adapter_mix: SkipValidation[dict[str, float] | None] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # Labels, which ask for nothing:
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None
    request_id: str | None = None
    # vLLM's older names for the fields of structured_outputs:
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: SkipValidation[str | None] = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: SkipValidation[str | None] = None
    guided_decoding_backend: str | None = None  # each gives text that fits
    # Features that are not offered:
    suffix: Annotated[Any, only("")] = None
    functions: Annotated[Any, only([])] = None
    function_call: Annotated[Any, only("none", "auto")] = None
    store: Annotated[Any, only(False)] = None
    service_tier: Annotated[Any, only("auto", "default")] = None
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None
    prompt_cache_retention: Annotated[Any, only("in-memory", "in_memory")] = None
    use_beam_search: Annotated[Any, only(False)] = None
    spaces_between_special_tokens: Annotated[Any, only(True)] = None
    return_tokens_as_token_ids: Annotated[Any, only(False)] = None
    logits_processors: Annotated[Any, only([])] = None
    vllm_xargs: Annotated[Any, only({})] = None

    def sampling(self) -> dict[str, Any]:
        values = super().sampling()
        guided = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        if given := {kind: value for kind, value in guided.items() if value is not None}:
            if len(given) > 1 or "structured_outputs" in values:
                raise ManyLoraError("several of structured_outputs and the guided_ fields are given; give one of them")
            values["structured_outputs"] = given
        return values

    def adapter(self, base_names: Collection[str]) -> str | dict[str, float] | None:
        """Returns the adapter's name, a mix of adapters, or None for the base model."""
        model, mix = self.model, self.adapter_mix
        base = show(next(iter(base_names), None))
        if not isinstance(model, str):
            raise ManyLoraError(f"model is {show(model)}; expected an adapter's name, or {base} for the base model")
        if mix is None:
            return None if model in base_names else model
        if not isinstance(mix, dict):
            raise ManyLoraError(f'adapter_mix is {show(mix)}; expected weights by name, such as {{"a": 0.7, "b": 0.3}}')
        if model not in base_names:
            raise ManyLoraError(f"model is {show(model)}, but with adapter_mix it must be the base model, {base}")
        return mix


class CompletionBody(_OpenAiBody):
    prompt: SkipValidation[Prompts]
    echo: bool = False
    tools: Annotated[Any, only([])] = None
    tool_choice: Annotated[Any, only("none", "auto")] = None
    parallel_tool_calls: Annotated[Any, only(True, False)] = None
    best_of: Annotated[int | None, _whole_number(1)] = None

    def sampling(self) -> dict[str, Any]:
        values = super().sampling()
        shortest = integer("min_tokens", values.get("min_tokens", 0), 0)
        return {"max_tokens": max(16, shortest)} | values  # 16 is OpenAI's default


class ChatBody(ChatFields, _OpenAiBody):
    messages: MessageList
    include_reasoning: bool = True
    echo: Annotated[Any, only(False)] = None
    documents: Annotated[Any, only([])] = None
    max_tokens: Annotated[int | None, _whole_number(1)] = None
    max_completion_tokens: Annotated[int | None, _whole_number(1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, _whole_number(0, limits.TOP_LOGPROBS)] = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _at_least_one(cls, messages: object) -> object:
        if not isinstance(messages, list) or not messages:
            raise ValueError(f"is {show(messages)}; expected a list of at least one message")
        return messages

    def sampling(self) -> dict[str, Any]:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise ManyLoraError("max_tokens and max_completion_tokens differ; give one of them")
        if self.top_logprobs and not self.logprobs:
            raise ManyLoraError(f"top_logprobs is {self.top_logprobs}, which needs logprobs to be true")
        return super().sampling() | {
            "max_tokens": lengths.pop() if lengths else LARGEST_COUNT,  # as at OpenAI, only the context limits a chat
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


def parse_request(
    value: object, *, chat: bool, base_names: Collection[str], is_batch: bool = False
) -> CompletionRequest:
    """Checks a body. A `model` in `base_names` is the base model, and any other is an adapter.

    A batch job has the engine to itself, so `is_batch` lifts the server's limits on sampling fields.
    """
    body = ChatBody.read(value) if chat else CompletionBody.read(value)
    options = None
    if isinstance(body, ChatBody):
        options = body.chat_options()
        prompts, echo, best_of = [Conversation(body.messages, options)], False, None
    elif isinstance(body.prompt, str | list) and body.prompt:
        prompts, echo, best_of = as_prompts(body.prompt), body.echo, body.best_of
    else:
        raise ManyLoraError(f"prompt is {show(body.prompt)}; expected a text, a list of token ids, or a list of either")
    sampling = body.sampling()
    only_echoes = echo and type(sampling["max_tokens"]) is int and sampling["max_tokens"] == 0
    if only_echoes:
        sampling["max_tokens"] = 1  # SamplingParams refuses 0, and nothing will be generated
    params = SamplingParams(**sampling) if is_batch else server_params(sampling)
    limits.ANSWERS.check(len(prompts))
    count_answers([params] * len(prompts))
    if not is_batch:
        check_schemas([params] * len(prompts), options)
    if best_of not in (None, params.n or 1):
        raise ManyLoraError(f"best_of is {best_of}, but only best_of equal to n is supported; see num_beams")
    if body.stream and echo and (params.logprobs is not None or only_echoes):
        raise ManyLoraError("echo with logprobs, or with a max_tokens of 0, cannot be streamed; leave out stream")
    return CompletionRequest(
        is_chat=chat,
        model=body.model,
        adapter=body.adapter(base_names),
        prompts=prompts,
        params=params,
        stream=body.stream,
        include_usage=body.stream_options.include_usage,
        has_continuous_usage=body.stream_options.include_usage and body.stream_options.continuous_usage_stats,
        includes_reasoning=not isinstance(body, ChatBody) or body.include_reasoning,
        echo=echo,
        generates=not only_echoes,
        return_token_ids=body.return_token_ids,
    )
