"""The base of every JSON request, for the server and for batch jobs. A field is honoured or refused, never ignored.

A field's type is its check, and also its OpenAPI schema. `SkipValidation` marks a field that is checked later, by the
code that checks the same argument of `LLM`. Pydantic therefore never walks a prompt's token ids.
"""

import difflib
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, SkipValidation, ValidationError, create_model, model_validator

from manylora.errors import ManyLoraError, show, some
from manylora.frontend import limits
from manylora.frontend.grammars.schemas import schema_text
from manylora.params import SamplingParams
from manylora.protocol.fields import integer
from manylora.protocol.messages import candidates_per_beam

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams))
_EXPECTED = {"bool_type": "true or false", "dict_type": "an object", "string_type": "a text"}  # by pydantic's error


class Body(BaseModel):
    """A JSON object with known fields. A null counts as absent, and 12.0 as 12, since JSON has one kind of number.

    A validator refuses a value with a ValueError whose text follows the field's name: "is 3; expected a text".
    """

    model_config = ConfigDict(strict=True)

    @classmethod
    def read(cls, value: object, what: str = "the request") -> Self:
        """Returns the checked object, or raises a ManyLoraError that names the first bad field."""
        try:
            return cls.model_validate(value)
        except ValidationError as failure:
            error = failure.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        name, context = path.removeprefix(".") or what, error.get("ctx", {})
        if "error" in context:
            raise ManyLoraError(f"{name} {context['error']}")
        expected = _EXPECTED.get(error["type"], context.get("expected"))
        raise ManyLoraError(f"{name} is {show(error['input'])}; {f'expected {expected}' if expected else error['msg']}")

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

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"is {show(value)}; expected a JSON object")
        known = cls.model_fields
        given = {name: _int_if_whole(each) for name, each in value.items() if each is not None}
        if unknown := [name for name in given if name not in known]:
            near = difflib.get_close_matches(unknown[0][:100], known, 1, 0.8)
            advice = f"did you mean {near[0]}?" if near else f"leave it out. The known fields are {', '.join(known)}"
            raise ValueError(f"has the unknown field {some(unknown)}, which is not supported; {advice}")
        # A missing field is passed as None, so that its error says what was expected.
        return {name: None for name, field in known.items() if field.is_required()} | given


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
    for name, kind in (("stop", (str, list)), ("stop_token_ids", list)):
        if not isinstance(values.get(name, []), kind):
            raise ManyLoraError(f"{name} is {show(values[name])}; expected a list")
    params = SamplingParams(**values)
    integer("logprobs", params.logprobs or 0, 0, limits.TOP_LOGPROBS)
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
    named = sum((each.n or 1) * (len(each.logit_bias or ()) + len(each.stop_token_ids or ())) for each in params)
    limits.NAMED_TOKENS.check(named)
    return count


def check_schemas(params: Sequence[SamplingParams]) -> None:
    """Refuses a request whose answers would hold too many copies of their schemas."""
    formats = {id(each): each.response_format for each in params}
    sizes = {key: len(schema_text(each)) if each else 0 for key, each in formats.items()}
    limits.SCHEMA_COPIES.check(sum(sizes[id(each)] * max(each.n or 1, each.num_beams or 1) for each in params))


def _int_if_whole(value: Any) -> object:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**64  # no field takes a larger int
    return int(value) if is_whole else value
