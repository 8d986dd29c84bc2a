"""The option `speculative_config`, which has vLLM's keys."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from manylora.errors import ManyLoraError, show, some
from manylora.protocol.fields import Fields

MAX_DRAFT_TOKENS = 32
MAX_MATCH_TOKENS = 64


class Speculation(NamedTuple):
    method: str = "ngram"
    num_speculative_tokens: int = 5
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 16


def speculative_config(name: str, value: object) -> dict[str, object]:
    """Checks a mapping or its JSON, and returns it with every key filled in."""
    try:
        values = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, Mapping):
        raise ManyLoraError(f'{name} is {show(value)}; expected an object such as {{"method": "ngram"}}')
    config, default = Fields({key: each for key, each in values.items() if each is not None}, name), Speculation()
    method = config.choice("method", "draft_model" if "model" in config.values else None, [default.method])
    if unknown := sorted(map(str, config.values.keys() - Speculation._fields)):
        raise ManyLoraError(
            f"{name} has {some(unknown)}, which is not supported; its keys are {some(Speculation._fields)}"
        )
    least = config.integer("prompt_lookup_min", default.prompt_lookup_min, high=MAX_MATCH_TOKENS)
    return Speculation(
        method=method,
        num_speculative_tokens=config.integer(
            "num_speculative_tokens", default.num_speculative_tokens, high=MAX_DRAFT_TOKENS
        ),
        prompt_lookup_min=least,
        prompt_lookup_max=config.integer(
            "prompt_lookup_max", max(least, default.prompt_lookup_max), least, MAX_MATCH_TOKENS
        ),
    )._asdict()
