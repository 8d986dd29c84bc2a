"""The base of every JSON request, for the server and for batch jobs. A field is honoured or refused, never ignored.

A field's type is its check, and also its OpenAPI schema. `SkipValidation` marks a field that is checked later, by the
code that checks the same argument of `LLM`. Pydantic therefore never walks a prompt's token ids.
"""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    SkipValidation,
    ValidationError,
    create_model,
    model_validator,
)

from manylora.errors import ManyLoraError, show, some
from manylora.frontend import limits
from manylora.frontend.chat.options import ChatOptions, chat_options
from manylora.frontend.grammars.schemas import constraint_of
from manylora.params import SamplingParams
from manylora.protocol.fields import integer
from manylora.protocol.messages import candidates_per_beam

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams))
_ERRORS_SHOWN = 40
_EXPECTED = {"bool_type": "true or false", "dict_type": "an object", "string_type": "a text"}  # by pydantic's error


class Body(BaseModel):
    """A JSON object with known fields. A null counts as absent, and 12.0 as 12, since JSON has one kind of number.

    A validator refuses a value with a ValueError whose text follows the field's name: "is 3; expected a text".
    """

    model_config = ConfigDict(strict=True)

    @classmethod
    def read(cls, value: object, what: str = "the request") -> Self:
        """Returns the checked object. A ManyLoraError names the bad fields, so that all can be mended at once."""
        try:
            return cls.model_validate(value)
        except ValidationError as failure:
            errors = failure.errors()
        raise ManyLoraError(". Also, ".join(_described(error, what) for error in errors[:_ERRORS_SHOWN]))

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        """Returns a route's `openapi_extra`. Nested models are written in place, where `$defs` would not be found."""
        schema = cls.model_json_schema(ref_template="{model}")
        models = schema.pop("$defs", {})

        def inlined(node: Any) -> Any:
            if isinstance(node, dict):
                return inlined(models[node["$ref"]]) if "$ref" in node else {k: inlined(v) for k, v in node.items()}
            return [inlined(each) for each in node] if isinstance(node, list) else node

        return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}

    @model_validator(mode="wrap")
    @classmethod
    def _given_fields(cls, value: object, validate: Callable[[object], Self]) -> Self:
        if not isinstance(value, dict):
            raise ValueError(f"is {show(value)}; expected a JSON object")
        known = cls.model_fields
        given = {name: _int_if_whole(each) for name, each in value.items() if each is not None}
        # A missing field is passed as None, so that its error says what was expected.
        values = {name: None for name, field in known.items() if field.is_required()} | given
        if not (unknown := [name for name in given if name not in known]):
            return validate(values)
        near = difflib.get_close_matches(unknown[0][:100], known, 1, 0.8)
        advice = f"did you mean {near[0]}?" if near else f"leave it out. The known fields are {', '.join(known)}"
        cause = ValueError(f"has the unknown field {some(unknown, _ERRORS_SHOWN)}, which is not supported; {advice}")
        errors: list[Any] = [{"type": "value_error", "loc": (), "input": None, "ctx": {"error": cause}}]
        try:
            validate({name: each for name, each in values.items() if name in known and name in given})
        except ValidationError as failure:
            errors += [error for error in failure.errors() if error["type"] != "missing"]
        raise ValidationError.from_exception_data(cls.__name__, errors)


def _described(error: Any, what: str) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    name, context = path.removeprefix(".") or what, error.get("ctx", {})
    if "error" in context:
        return f"{name} {context['error']}"
    expected = _EXPECTED.get(error["type"], context.get("expected"))
    return f"{name} is {show(error['input'])}; {f'expected {expected}' if expected else error['msg']}"


def only(*harmless: object) -> AfterValidator:
    """Returns the check of a field whose feature is not offered. It accepts the values that ask for nothing."""

    def check(value: object) -> object:
        if value not in harmless:
            raise ValueError(f"is {show(value)}, which is not supported; leave it out")
        return value

    return AfterValidator(check)


class ChatFields(Body):
    """The further fields of a chat. `chat_options` checks them."""

    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: SkipValidation[bool | None] = None
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None
    reasoning_effort: SkipValidation[str | None] = None
    add_generation_prompt: SkipValidation[bool | None] = None
    continue_final_message: SkipValidation[bool | None] = None

    def chat_options(self, *, is_chat: bool = True) -> ChatOptions:
        given = {name: value for name in ChatFields.model_fields if (value := getattr(self, name)) is not None}
        if given and not is_chat:
            raise ManyLoraError(f"{some(given)} goes with messages, and not with a prompt")
        return chat_options(**given)


if TYPE_CHECKING:
    _Generated = Body
else:
    _types = {field.name: (SkipValidation[field.type], None) for field in fields(SamplingParams)}
    _Generated = create_model("_Generated", __base__=Body, **_types)


class SamplingFields(_Generated):
    """The fields of SamplingParams, as they arrive in JSON."""

    def sampling(self) -> dict[str, Any]:
        """Returns the sampling fields that were given, as arguments for SamplingParams, which checks them."""
        values = {name: value for name, value in self if value is not None and name in SAMPLING_FIELDS}
        if isinstance(biases := values.get("logit_bias"), dict):  # JSON's keys are always strings
            values["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 12 else k: v for k, v in biases.items()}
        return values


def server_params(values: dict[str, Any]) -> SamplingParams:
    """Returns SamplingParams(**values), if that is within what one client may ask of an engine that others share."""
    for name, kind in (
        ("stop", (str, list)),
        ("stop_token_ids", list),
        ("allowed_token_ids", list),
        ("bad_words", list),
    ):
        if not isinstance(values.get(name, []), kind):
            raise ManyLoraError(f"{name} is {show(values[name])}; expected a list")
    params = SamplingParams(**values)
    for name in ("logprobs", "prompt_logprobs"):
        integer(name, getattr(params, name) or 0, 0, limits.TOP_LOGPROBS)
    if params.stop and (len(params.stop) > limits.STOPS or max(map(len, params.stop)) > limits.STOP_CHARACTERS):
        raise ManyLoraError(
            f"stop is {show(values['stop'])}; expected up to {limits.STOPS} strings of up to {limits.STOP_CHARACTERS} "
            "characters"
        )
    if (width := params.num_beams or 1) > 1:
        listed = candidates_per_beam(width, len(params.stop_token_ids or ()), has_stop_strings=bool(params.stop))
        limits.BEAM_CANDIDATES.check(width * listed, f"num_beams is {width}, so the request")
    return params


def count_answers(params: Sequence[SamplingParams]) -> int:
    """Returns the number of answers, given each prompt's parameters. Refuses a request that needs too much memory."""
    limits.ANSWERS.check(count := sum(each.n or 1 for each in params))
    named = 0
    for each in params:  # a word has at most a token for each character, and is banned in two forms
        lists = (each.logit_bias, each.stop_token_ids, each.allowed_token_ids, "".join(each.bad_words or ()) * 2)
        limits.NAMED_TOKENS.check(named := named + (each.n or 1) * sum(len(one or ()) for one in lists))
    return count


def check_schemas(params: Sequence[SamplingParams], chat: ChatOptions | None = None) -> None:
    """Refuses a request whose answers would hold too many copies of their schemas."""
    constraints = {key: constraint_of(each) for key, each in {id(each): each for each in params}.items()}
    tools = chat.schema_characters if chat else 0
    sizes = {key: tools + (len(each.answer[1]) if each and each.answer else 0) for key, each in constraints.items()}
    limits.SCHEMA_COPIES.check(sum(sizes[id(each)] * max(each.n or 1, each.num_beams or 1) for each in params))


def _int_if_whole(value: Any) -> object:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**64  # no field takes a larger int
    return int(value) if is_whole else value
