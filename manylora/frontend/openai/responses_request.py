"""The body of a request to OpenAI's Responses API, and the body of the chat completion that answers it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, FailFast, Field, SkipValidation, WrapValidator, field_validator
from pydantic_core import PydanticSerializationError, to_json

from manylora.errors import ManyLoraError, show, some
from manylora.frontend import limits
from manylora.frontend.chat.options import EFFORTS
from manylora.frontend.openai.body import SAMPLING_FIELDS, Body, SamplingFields, only
from manylora.protocol.fields import choice, integer

Json = dict[str, Any]

_AS_IN_CHAT = SAMPLING_FIELDS - {"logprobs"} | {"model", "adapter_mix", "stream", "chat_template_kwargs"}


def _typed(value: object, **models: type[Body]) -> Body:
    """Checks an object whose `type` picks its model. An object without a type has the first model."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind is not None and not (isinstance(kind, str) and kind in models):
        raise ValueError(f"has the type {show(kind)}, which is not supported; expected {some(models)}")
    return models[kind or next(iter(models))].model_validate(value)


def _by_type(**models: type[Body]) -> WrapValidator:
    return WrapValidator(lambda value, _: _typed(value, **models))


def _text_or_list(field: str, **others: str) -> BeforeValidator:
    """Returns the check of a list that may be given as a text, which then becomes `field` of its only object."""

    def check(value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError(f"is {show(value)}; expected a text or a list")
        return [{field: value, **others}] if isinstance(value, str) else value

    return BeforeValidator(check, json_schema_input_type=str | list[Json])


class _Part(Body):
    type: str | None = None
    text: str
    # These come back with an earlier answer, and a model never reads them:
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


_ANY_TEXT = _by_type(**dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), _Part))
# Without FailFast, millions of bad parts or items would each make an error.
_Parts = Annotated[list[Annotated[_Part, _ANY_TEXT]], FailFast(), _text_or_list("text")]


def _joined(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)


class _Item(Body):
    type: str | None = None
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    phase: str | None = None


class _Thinking(_Item):
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)
    encrypted_content: Annotated[Any, only("")] = None


class _Call(_Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai package adds this
    caller: Annotated[Any, only({"type": "direct"})] = None


class _CallOutput(_Item):
    call_id: str
    output: _Parts
    name: str | None = None
    caller: Annotated[Any, only({"type": "direct"})] = None


_ANY_ITEM = _by_type(message=_Message, reasoning=_Thinking, function_call=_Call, function_call_output=_CallOutput)


class _Named(Body):
    type: str | None = None
    name: str

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class _Tool(_Named):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Annotated[Any, only(False)] = None
    allowed_callers: Annotated[Any, only(["direct"])] = None

    def function(self) -> Json:
        return _given({name: getattr(self, name) for name in ("name", "description", "parameters", "strict")})


class _Allowed(Body):
    type: str
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[_Named, _by_type(function=_Named)]], FailFast()]


class _FormatLabels(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


def _checked_format(sent: Json) -> Json:
    """`schema` is checked apart, because pydantic keeps that name for itself."""
    labels, schema = _FormatLabels.model_validate(sent | {"schema": None}), sent.get("schema")
    if labels.type != "json_schema" and schema is None:
        return {"type": labels.type}
    if labels.type != "json_schema" or not isinstance(schema, dict):
        raise ValueError(f'is {show(sent)}; expected {{"type": "json_schema", "schema": {{...}}}}')
    return _given(dict(labels)) | {"schema": schema}


class _Text(Body):
    format: Annotated[Json, AfterValidator(_checked_format)] = Field(default={"type": "text"})
    verbosity: Annotated[Any, only("medium")] = None


class _Reasoning(Body):
    effort: Annotated[str | None, AfterValidator(lambda value: choice("reasoning.effort", value, EFFORTS))] = None
    summary: Annotated[Any, only("auto")] = None
    generate_summary: Annotated[Any, only("auto")] = None
    context: Annotated[Any, only("auto")] = None
    mode: Annotated[Any, only("standard")] = None


class _StreamOptions(Body):
    include_usage: bool = True  # the last event always has it
    include_obfuscation: Annotated[Any, only(False)] = None


class ResponsesBody(SamplingFields):
    model: SkipValidation[str]
    input: Annotated[list[Annotated[_Item, _ANY_ITEM]], FailFast(), _text_or_list("content", role="user")]
    instructions: str | None = None
    tools: list[Annotated[_Tool, _by_type(function=_Tool)]] = Field(default_factory=list)
    tool_choice: str | _Named | _Allowed = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Annotated[int | None, BeforeValidator(lambda value: integer("max_output_tokens", value))] = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    adapter_mix: SkipValidation[dict[str, float] | None] = None
    chat_template_kwargs: SkipValidation[Json | None] = None
    # These ask for nothing:
    metadata: Json = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    max_tool_calls: int | None = None  # it counts only built-in tools
    # Features that are not offered:
    store: Annotated[Any, only(False)] = None
    background: Annotated[Any, only(False)] = None
    previous_response_id: Annotated[Any, only()] = None
    conversation: Annotated[Any, only()] = None
    prompt: Annotated[Any, only()] = None
    context_management: Annotated[Any, only([])] = None
    include: Annotated[Any, only([], ["reasoning.encrypted_content"])] = None  # thinking comes back as plain text
    truncation: Annotated[Any, only("disabled")] = None
    top_logprobs: Annotated[Any, only(0)] = None
    service_tier: Annotated[Any, only("auto", "default")] = None
    prompt_cache_retention: Annotated[Any, only("in-memory", "in_memory")] = None
    # Sampling fields that have another name here, or no place in a response:
    max_tokens: Annotated[Any, only()] = None
    response_format: Annotated[Any, only()] = None
    n: Annotated[Any, only(1)] = None
    logprobs: Annotated[Any, only(False)] = None
    prompt_logprobs: Annotated[Any, only()] = None

    @field_validator("tools", mode="before")
    @classmethod
    def _not_too_many(cls, tools: object) -> object:
        limits.TOOLS.check(len(tools) if isinstance(tools, list) else 0)
        return tools

    @field_validator("tool_choice", mode="plain", json_schema_input_type=str | Json)
    @classmethod
    def _mode_or_object(cls, value: object) -> object:
        return value if isinstance(value, str) else _typed(value, function=_Named, allowed_tools=_Allowed)

    @field_validator("metadata")
    @classmethod
    def _only_texts(cls, metadata: Json) -> Json:
        if not all(isinstance(each, str) for each in metadata.values()):
            raise ValueError(f"is {show(metadata)}; expected texts by name")
        return metadata

    def as_chat(self) -> Json:
        """Returns a body for `parse_request`, which checks the rest."""
        chosen, form = self.tool_choice, self.text.format
        if isinstance(chosen, _Allowed):
            allowed = {"mode": chosen.mode, "tools": [each.for_chat() for each in chosen.tools]}
            tool_choice: object = {"type": "allowed_tools", "allowed_tools": allowed}
        else:
            tool_choice = chosen if isinstance(chosen, str) else chosen.for_chat()
        if "schema" in form:
            form = {"type": "json_schema", "json_schema": {"schema": form["schema"]}}
        return {name: value for name, value in self if name in _AS_IN_CHAT} | {
            "messages": self._messages(),
            "tools": [{"type": "function", "function": tool.function()} for tool in self.tools],
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form if "format" in self.text.model_fields_set else None,
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
        }

    def _messages(self) -> list[Json]:
        """The thinking, text and calls of one answer are items of their own here, but one message in a chat."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            if isinstance(item, _Thinking):
                if thought := _joined(item.content or item.summary):
                    messages.append({"role": "assistant", "content": "", "reasoning": thought})
            elif isinstance(item, _Call):
                if not last:
                    messages.append(last := {"role": "assistant", "content": ""})
                function = {"name": item.name, "arguments": item.arguments}
                last.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
            elif isinstance(item, _CallOutput):
                result = {"role": "tool", "content": _joined(item.output), "tool_call_id": item.call_id}
                messages.append(result | _given({"name": item.name}))
            elif isinstance(item, _Message):
                if item.role == "assistant" and last and not last["content"]:
                    last["content"] = _joined(item.content)
                else:
                    messages.append({"role": item.role, "content": _joined(item.content)})
        if not messages:
            raise ManyLoraError("input holds no message; expected a text, or a list of at least one message")
        return messages

    def settings(self) -> Json:
        """Returns the fields that a response repeats."""
        chosen = self.tool_choice
        if isinstance(chosen, _Allowed):
            names = [{"type": "function", "name": each.name} for each in chosen.tools]
            tool_choice: object = {"type": "allowed_tools", "mode": chosen.mode, "tools": names}
        else:
            tool_choice = chosen if isinstance(chosen, str) else {"type": "function", "name": chosen.name}
        same = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "user")
        settings = {name: getattr(self, name) for name in same} | {
            "tools": [{"type": "function", "parameters": None, "strict": False} | t.function() for t in self.tools],
            "tool_choice": tool_choice,
            "text": {"format": self.text.format},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }
        for name, value in settings.items():
            try:
                to_json(value)
            except PydanticSerializationError:
                raise ManyLoraError(f"{name} is nested too deeply, or holds half a character") from None
        return settings


def _given(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}
