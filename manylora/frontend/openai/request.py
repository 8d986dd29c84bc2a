"""A request's body, checked. A field is honoured or refused, never ignored."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manylora.errors import ManyLoraError, show
from manylora.frontend.requests import Conversation, as_prompts
from manylora.params import SamplingParams
from manylora.protocol.fields import LARGEST_COUNT, choice, flag, integer

MAX_ANSWERS = 16384  # prompts times n
MAX_NAMED_TOKENS = 1 << 21  # in logit_bias and stop_token_ids, of which every answer has a copy
MAX_TOP_LOGPROBS = 100
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256  # each is looked for at every step, while other requests wait

SAMPLING_FIELDS = tuple(SamplingParams.__dataclass_fields__)
_FIELDS = (*SAMPLING_FIELDS, "model", "adapter_mix", "stream", "stream_options", "return_token_ids")
_TEXT_FIELDS, _CHAT_FIELDS = ("prompt", "echo", "best_of"), ("messages", "max_completion_tokens", "top_logprobs")
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict}  # they ask for nothing
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {  # of features that are not offered: the values that turn them off
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    is_chat: bool
    model: str
    adapter: str | dict[str, float] | None
    prompts: list[Any]  # strings and lists of token ids, or one Conversation
    params: SamplingParams
    stream: bool
    include_usage: bool
    echo: bool
    generates: bool  # false where max_tokens is 0, and the prompt is only echoed
    return_token_ids: bool


def parse_request(body: object, *, chat: bool, base_names: Collection[str]) -> Request:
    """A `model` in `base_names` is the base model, and any other an adapter."""
    values = given_fields(
        "the request", body, (*_FIELDS, *_LABELS, *_IDLE_VALUES, *(_CHAT_FIELDS if chat else _TEXT_FIELDS))
    )
    _check_idle(values)
    model, adapter = _adapter(values, base_names)
    stream, echo = flag("stream", values.get("stream", False)), flag("echo", values.get("echo", False))
    sampling = {name: values[name] for name in SAMPLING_FIELDS if name in values}
    generates = not (echo and type(values.get("max_tokens")) is int and values["max_tokens"] == 0)
    if chat:
        prompts: list[Any] = [Conversation(_messages(values.get("messages")))]
        sampling |= {"max_tokens": _chat_length(values), "logprobs": _chat_logprobs(values)}
    else:
        if not isinstance(prompt := values.get("prompt"), str | list) or not prompt:
            raise ManyLoraError(f"prompt is {show(prompt)}; expected a text, a list of token ids, or a list of either")
        prompts = as_prompts(prompt)
        sampling.setdefault("max_tokens", max(16, integer("min_tokens", values.get("min_tokens", 0), 0)))
    params = sampling_params(sampling if generates else sampling | {"max_tokens": 1})
    count_answers([params] * len(prompts))
    if integer("best_of", values.get("best_of", params.n or 1)) != (params.n or 1):
        raise ManyLoraError(f"best_of is {values['best_of']}, but only best_of equal to n is supported; see num_beams")
    if stream and echo and (params.logprobs is not None or not generates):
        raise ManyLoraError("echo with logprobs, or with a max_tokens of 0, cannot be streamed; leave out stream")
    options = given_fields("stream_options", values.get("stream_options", {}), ("include_usage",))
    return Request(
        is_chat=chat,
        model=model,
        adapter=adapter,
        prompts=prompts,
        params=params,
        stream=stream,
        include_usage=flag("include_usage", options.get("include_usage", False)),
        echo=echo,
        generates=generates,
        return_token_ids=flag("return_token_ids", values.get("return_token_ids", False)),
    )


def given_fields(what: str, value: object, known: Collection[str]) -> dict[str, Any]:
    """An object's fields. A null counts as absent, and 12.0 as 12, since JSON has one kind of number."""
    if not isinstance(value, Mapping):
        raise ManyLoraError(f"{what} is {show(value)}; expected a JSON object")
    given = {name: int(each) if _is_whole(each) else each for name, each in value.items() if each is not None}
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name)[:100], known, 1, 0.8)
            advice = f"did you mean {near[0]}?" if near else "leave it out"
            raise ManyLoraError(f"{what} has the field {show(name)}, which is not supported; {advice}")
    return given


def sampling_params(fields: object) -> SamplingParams:
    """From JSON, and within what one client may ask of an engine that others share."""
    values = given_fields("sampling_params", fields, SAMPLING_FIELDS)
    if isinstance(biases := values.get("logit_bias"), Mapping):
        values["logit_bias"] = {_token_key(key): bias for key, bias in biases.items()}
    for name, kind in (("stop", (str, list)), ("stop_token_ids", list)):
        if not isinstance(values.get(name, []), kind):
            raise ManyLoraError(f"{name} is {show(values[name])}; expected a list")
    params = SamplingParams(**values)
    integer("logprobs", params.logprobs or 0, 0, MAX_TOP_LOGPROBS)
    if params.stop and (len(params.stop) > MAX_STOPS or max(map(len, params.stop)) > MAX_STOP_CHARACTERS):
        raise ManyLoraError(
            f"stop is {show(values['stop'])}; expected up to {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} "
            "characters"
        )
    return params


def check_answers(count: int) -> None:
    if count > MAX_ANSWERS:
        raise ManyLoraError(f"the request asks for {count} answers; expected at most {MAX_ANSWERS}, so split it")


def count_answers(params: Sequence[SamplingParams]) -> int:
    """From each prompt's parameters. Refuses a request that multiplies out to too much."""
    check_answers(count := sum(each.n or 1 for each in params))
    named = sum((each.n or 1) * (len(each.logit_bias or ()) + len(each.stop_token_ids or ())) for each in params)
    if named > MAX_NAMED_TOKENS:
        raise ManyLoraError(
            f"logit_bias and stop_token_ids have {named} token ids over the request's {count} answers; expected at "
            f"most {MAX_NAMED_TOKENS}, so split it"
        )
    return count


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _token_key(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 10 else key


def _check_idle(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in _IDLE_VALUES and value not in _IDLE_VALUES[name]:
            raise ManyLoraError(f"{name} is {show(value)}, which is not supported; leave it out")
        if not isinstance(value, _LABELS.get(name, object)):
            raise ManyLoraError(f"{name} is {show(value)}; expected {'an object' if name == 'metadata' else 'a text'}")


def _adapter(values: dict[str, Any], base_names: Collection[str]) -> tuple[str, str | dict[str, float] | None]:
    model, mix, base = values.get("model"), values.get("adapter_mix"), next(iter(base_names), None)
    if not isinstance(model, str):
        raise ManyLoraError(f"model is {show(model)}; expected an adapter's name, or {show(base)} for the base model")
    if mix is None:
        return model, None if model in base_names else model
    if not isinstance(mix, dict):
        raise ManyLoraError(f'adapter_mix is {show(mix)}; expected weights by name, such as {{"a": 0.7, "b": 0.3}}')
    if model not in base_names:
        raise ManyLoraError(f"model is {show(model)}, but with adapter_mix it must be the base model, {show(base)}")
    return model, mix


def _chat_length(values: dict[str, Any]) -> int:
    """As at OpenAI, a chat's answer has no limit but the context."""
    lengths = {integer(name, values[name]) for name in ("max_tokens", "max_completion_tokens") if name in values}
    if len(lengths) > 1:
        raise ManyLoraError("max_tokens and max_completion_tokens differ; give one of them")
    return lengths.pop() if lengths else LARGEST_COUNT


def _chat_logprobs(values: dict[str, Any]) -> int | None:
    count = integer("top_logprobs", values.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
    if flag("logprobs", values.get("logprobs", False)):
        return count
    if count:
        raise ManyLoraError(f"top_logprobs is {count}, which needs logprobs to be true")
    return None


def _messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise ManyLoraError(f"messages is {show(messages)}; expected a list of at least one message")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(what: str, message: object) -> dict[str, str]:
    if isinstance(message, Mapping):  # clients send earlier answers back with their empty fields
        message = {name: value for name, value in message.items() if value != []}
    values = given_fields(what, message, ("role", "content", "name"))
    role = choice(f"{what}.role", values.get("role"), ("system", "developer", "user", "assistant"))
    if isinstance(content := values.get("content"), list):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ManyLoraError(f"{what}.content holds {show(part)}; only parts of type text are supported")
        content = "\n".join(part["text"] for part in content)
    values |= {"role": "system" if role == "developer" else role, "content": content}
    for name, value in values.items():
        if not isinstance(value, str):
            raise ManyLoraError(f"{what}.{name} is {show(value)}; expected a text")
    return values
