"""The bodies, for /openapi.json. They only describe: the checks, with their messages, are in openai_format."""

from typing import Any

from pydantic import TypeAdapter

from manylora.params import SamplingParams


def _array(items: object) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _either(*choices: object) -> dict[str, Any]:
    return {"anyOf": list(choices)}


def _object(*required: str, **properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def _body(*required: str, **properties: object) -> dict[str, Any]:
    content = {"application/json": {"schema": _object(*required, **properties)}}
    return {"requestBody": {"required": True, "content": content}}


_TEXT, _FLAG, _COUNT = {"type": "string"}, {"type": "boolean"}, {"type": "integer", "minimum": 0}
_SAMPLING = TypeAdapter(SamplingParams).json_schema()["properties"]
_MIX = {"type": "object", "additionalProperties": {"type": "number"}}
_PROMPTS = _either(_TEXT, _array(_COUNT), _array(_TEXT), _array(_array(_COUNT)))
_CONTENT = _either(_TEXT, _array(_object("type", "text", type={"const": "text"}, text=_TEXT)))
_ROLE = {"enum": ["system", "developer", "user", "assistant"]}
_MESSAGES = _array(_object("role", "content", role=_ROLE, content=_CONTENT, name=_TEXT))
_ADAPTERS = _either(_TEXT, _MIX, _array(_either(_TEXT, _MIX, {"type": "null"})))
_SHARED = _SAMPLING | {
    "model": _TEXT,
    "adapter_mix": _MIX,
    "stream": _FLAG,
    "stream_options": _object(include_usage=_FLAG),
    "return_token_ids": _FLAG,
}

COMPLETION = _body("model", "prompt", prompt=_PROMPTS, echo=_FLAG, **_SHARED)
CHAT = _body(
    "model",
    "messages",
    messages=_MESSAGES,
    max_completion_tokens=_COUNT,
    top_logprobs=_COUNT,
    **_SHARED | {"logprobs": _FLAG},
)
LOAD = _body("lora_name", "lora_path", lora_name=_TEXT, lora_path=_TEXT, load_inplace=_FLAG)
UNLOAD = _body("lora_name", lora_name=_TEXT)
GENERATE = _body(
    prompts=_PROMPTS,
    messages=_either(_MESSAGES, _array(_MESSAGES)),
    sampling_params=_either(_object(**_SAMPLING), _array(_object(**_SAMPLING))),
    adapter=_ADAPTERS,
    language_task_uids=_either(_COUNT, _array(_COUNT)),
    stream=_FLAG,
)
SCORE = _body("prompts", prompts=_PROMPTS, adapter=_ADAPTERS, targets=_PROMPTS)
