"""A model's own sampling defaults, from generation_config.json."""

from typing import Any

from manylora.errors import ManyLoraError, some, warn
from manylora.fields import Fields
from manylora.params import SamplingParams

_OURS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "num_beams")},
}
# Options that would change transformers' output, with the value at which each does nothing.
_NOT_APPLIED = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def parse_generation_config(config: Fields) -> SamplingParams:
    if ignored := [key for key, neutral in _NOT_APPLIED.items() if config.get(key, neutral) != neutral]:
        warn(f"{config.origin} sets {some(ignored)}, which manylora does not apply")
    values: dict[str, Any] = {ours: config.get(theirs) for theirs, ours in _OURS.items()}
    if not config.flag("do_sample", True):
        values["temperature"] = 0
    try:
        return SamplingParams(**values)
    except ManyLoraError as error:
        raise ManyLoraError(f"{config.origin}: {error}") from None
