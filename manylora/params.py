"""Sampling parameters, their checks, and how a model's defaults fill them in."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Any, Literal, TypedDict

from manylora.errors import ManyLoraError, show, some
from manylora.protocol.fields import choice, flag, integer, number


def _checked(check: Callable[..., object], **limits: Any) -> Any:
    return field(default=None, metadata={"check": partial(check, **limits)})


def _early_stopping(name: str, value: Any) -> object:
    return choice(name, value, ["never"]) if isinstance(value, str) else flag(name, value)


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ManyLoraError(f"{name} is {show(value)}; expected a string or a list of strings, none of them empty")
    return strings


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Iterable):
        raise ManyLoraError(f"{name} is {show(value)}; expected a list of token ids")
    return tuple(integer(f"a token id in {name}", token, 0) for token in value)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ManyLoraError(f"{name} is {show(value)}; expected a dict from token id to bias")
    return {
        token: float(bias) if isinstance(bias, Real) and bias == float("-inf") else number(f"{name}[{token}]", bias)
        for token, bias in zip(_token_ids(name, value), value.values(), strict=True)
    }


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 1024:
        raise ManyLoraError(f"{name} is {show(value)}; expected a text of 1 to 1024 characters")
    return value


def _response_format(name: str, value: Any) -> dict[str, Any]:
    """Checks a response format in OpenAI's shape. The schema inside is checked when it is compiled."""
    if not isinstance(value, Mapping):
        raise ManyLoraError(f'{name} is {show(value)}; expected a dict such as {{"type": "json_object"}}')
    kind = choice(f"the type in {name}", value.get("type"), ("text", "json_object", "json_schema"))
    if others := [key for key, each in value.items() if key not in ("type", kind) and each is not None]:
        raise ManyLoraError(
            f"{name} has {some(others)}, which its type does not take; a schema goes in "
            '{"type": "json_schema", "json_schema": {"schema": {...}}}'
        )
    if kind == "json_schema":
        inner = value.get("json_schema")
        if not isinstance(inner, Mapping) or not isinstance(inner.get("schema"), Mapping):
            raise ManyLoraError(f'{name} is {show(value)}; expected "json_schema": {{"schema": {{...}}}} in it')
    return dict(value)


_IDLE_SETTINGS = {"disable_fallback": True, "disable_any_whitespace": True, "disable_additional_properties": False}


def _structured_outputs(name: str, value: Any) -> dict[str, Any] | None:
    """Checks a constraint in vLLM's shape, and returns it with one key. Compiling it checks the rest."""
    if not isinstance(value, Mapping):
        raise ManyLoraError(f'{name} is {show(value)}; expected a dict such as {{"choice": ["yes", "no"]}}')
    given = {k: v for k, v in value.items() if v is not None and v is not False and _IDLE_SETTINGS.get(k) is not v}
    if others := [key for key in given if key not in ("json", "regex", "choice", "grammar", "json_object")]:
        raise ManyLoraError(f"{name} has {some(others)}, which is not supported; leave it out")
    if len(given) > 1:
        raise ManyLoraError(f"{name} has {some(given)}; expected one of them")
    for kind, each in given.items():
        if kind == "json" and isinstance(each, str):
            with contextlib.suppress(ValueError, RecursionError):
                each = json.loads(each)
        if kind == "choice":
            each = list(each) if isinstance(each, list | tuple) and all(isinstance(one, str) for one in each) else None
        expected = {"json": Mapping, "choice": list, "json_object": bool}.get(kind, str)
        if not isinstance(each, expected) or each in ([], ""):
            wanted = {"json": "a JSON schema", "choice": "a list of texts", "json_object": "true"}.get(kind, "a text")
            raise ManyLoraError(f"{name}.{kind} is {show(value[kind])}; expected {wanted}")
        return {kind: each}
    return None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A field left as None comes from the model's generation config, or as docs/python.md lists."""

    max_tokens: int | None = _checked(integer)
    min_tokens: int | None = _checked(integer, low=0)
    temperature: float | None = _checked(number, low=0, high=1e6)
    top_p: float | None = _checked(number, low=0, high=1, above=True)
    top_k: int | None = _checked(integer, low=-1)
    min_p: float | None = _checked(number, low=0, high=1)
    seed: int | None = _checked(integer, low=-(2**63), high=2**64 - 1)
    n: int | None = _checked(integer, high=16384)
    stop: str | Sequence[str] | None = _checked(_strings)
    stop_token_ids: Sequence[int] | None = _checked(_token_ids)
    ignore_eos: bool | None = _checked(flag)
    logprobs: int | None = _checked(integer, low=0)
    logit_bias: Mapping[int, float] | None = _checked(_biases)
    repetition_penalty: float | None = _checked(number, low=1e-6, high=1e6)
    presence_penalty: float | None = _checked(number, low=-1e6, high=1e6)
    frequency_penalty: float | None = _checked(number, low=-1e6, high=1e6)
    num_beams: int | None = _checked(integer)
    length_penalty: float | None = _checked(number)
    early_stopping: bool | Literal["never"] | None = _checked(_early_stopping)
    no_repeat_ngram_size: int | None = _checked(integer, low=0)
    forced_bos_token_id: int | None = _checked(integer, low=0)
    forced_eos_token_id: int | None = _checked(integer, low=0)
    response_format: Mapping[str, Any] | None = _checked(_response_format)
    priority: int | None = _checked(integer, low=-(2**31))
    cache_salt: str | None = _checked(_text)
    structured_outputs: Mapping[str, Any] | None = _checked(_structured_outputs)
    allowed_token_ids: Sequence[int] | None = _checked(_token_ids)
    bad_words: Sequence[str] | None = _checked(_strings)
    prompt_logprobs: int | None = _checked(integer, low=0)
    truncate_prompt_tokens: int | None = _checked(integer, low=-1)
    add_special_tokens: bool | None = _checked(flag)
    skip_special_tokens: bool | None = _checked(flag)
    include_stop_str_in_output: bool | None = _checked(flag)
    source_language: str | None = _checked(_text)
    target_language: str | None = _checked(_text)

    def __post_init__(self) -> None:
        for each in fields(SamplingParams):
            if (value := getattr(self, each.name)) is not None:
                object.__setattr__(self, each.name, each.metadata["check"](each.name, value))
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise ManyLoraError(f"min_tokens is {self.min_tokens}; expected at most max_tokens, {self.max_tokens}")
        if self.structured_outputs and self.response_format and self.response_format["type"] != "text":
            raise ManyLoraError("structured_outputs and response_format both constrain the answer; give one of them")
        if self.source_language and self.add_special_tokens is False:
            raise ManyLoraError("source_language is marked by a special token; leave out add_special_tokens")
        if self.allowed_token_ids == () or self.truncate_prompt_tokens == 0:
            name = "allowed_token_ids is empty" if self.allowed_token_ids == () else "truncate_prompt_tokens is 0"
            raise ManyLoraError(f"{name}, which leaves no token; leave it out")


Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | None] | None


class ChatArguments(TypedDict, total=False):
    """The further arguments of a chat, under OpenAI's and vLLM's names."""

    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


Adapters = str | Mapping[str, float] | Sequence[str | Mapping[str, float] | None] | None


DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class ModelDefaults(SamplingParams):
    """A model's generation config. `min_length` and `max_length` count the decoder's prompt as well as the answer."""

    do_sample: bool = False
    min_length: int = 0
    max_length: int | None = None
    decoder_start_token_id: int | None = None
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    renormalize_logits: bool = False


def with_defaults(
    params: SamplingParams, defaults: SamplingParams, prompt_length: int, *, has_encoder: bool
) -> SamplingParams:
    """Returns `params` with unset fields filled from the model's defaults. In a clash, what the user set wins."""
    chosen = {each.name: value for each in fields(SamplingParams) if (value := getattr(params, each.name)) is not None}
    shortest, longest = defaults.min_tokens, defaults.max_tokens
    if isinstance(defaults, ModelDefaults):
        shortest = max(defaults.min_length - prompt_length, 0) if shortest is None else shortest
        if has_encoder and defaults.max_length:  # a decoder-only model's max_length is usually its context size
            longest = longest or max(defaults.max_length - prompt_length, 1)
    chosen["max_tokens"] = params.max_tokens or max(longest or DEFAULT_MAX_TOKENS, params.min_tokens or 0)
    chosen.setdefault("min_tokens", min(shortest or 0, chosen["max_tokens"]))
    if prompt_length > 1:  # as in transformers, the model's forced token applies only after a one-token prompt
        chosen.setdefault("forced_bos_token_id", None)

    filters = {"top_p": (params.top_p or 1) < 1, "top_k": (params.top_k or 0) > 0, "min_p": bool(params.min_p)}
    if params.temperature or any(filters.values()):
        chosen.setdefault("num_beams", 1)
    elif has_encoder and params.seed is None and (params.n or 1) == 1 and not getattr(defaults, "do_sample", False):
        chosen["temperature"] = 0
    merged = replace(defaults, **chosen)
    if (beams := merged.num_beams or 1) > 1:
        clashes = {"temperature": params.temperature not in (None, 0, 1), **filters}
        if names := [name for name, is_set in clashes.items() if is_set]:
            raise ManyLoraError(f"num_beams is {beams}, and beam search does not sample; leave out {some(names)}")
        if (merged.n or 1) > beams:
            raise ManyLoraError(f"n is {merged.n}; expected at most num_beams, {beams}")
        number("length_penalty", merged.length_penalty or 0, -30, 30)
    return merged
