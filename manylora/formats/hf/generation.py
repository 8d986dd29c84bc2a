"""Reads a model's sampling defaults from generation_config.json."""

from collections.abc import Mapping
from typing import Any

from manylora.errors import ManyLoraError, some, warn
from manylora.params import ModelDefaults
from manylora.protocol.fields import Fields, integer

_OURS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "num_beams")},
    **{name: name for name in ("length_penalty", "early_stopping", "no_repeat_ngram_size", "forced_bos_token_id")},
}
# Options that would change transformers' output, with the value at which each does nothing.
_NOT_APPLIED: dict[str, object] = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "exponential_decay_length_penalty": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}
# Every option that bears on an answer, with transformers' default.
_DEFAULTS: dict[str, object] = {
    **dict.fromkeys((*_OURS, "forced_eos_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "length_penalty", "num_beams"), 1),
    **dict.fromkeys(("do_sample", "early_stopping", "min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    "top_k": 50,
    "max_length": 20,
    "renormalize_logits": False,
    "bad_words_ids": [],
    **_NOT_APPLIED,
}


def generation_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the generation options that are set among a config's fields."""
    return {key: values[key] for key in _DEFAULTS if values.get(key) is not None}


def differing_options(own: Mapping[str, Any], base: Mapping[str, Any], *, has_encoder: bool) -> list[str]:
    """Returns the generation options that `own` sets to another value than they have under `base`."""
    known = _DEFAULTS | generation_options(base)
    unused = () if has_encoder else ("max_length", "decoder_start_token_id")
    return [key for key, value in generation_options(own).items() if value != known[key] and key not in unused]


def _bad_words(config: Fields) -> tuple[tuple[int, ...], ...]:
    """Returns the banned runs of tokens. As in transformers, an end token by itself is never banned."""
    runs, ends = config.listed("bad_words_ids"), [[token] for token in config.listed("eos_token_id")]
    if not all(isinstance(run, list) and run for run in runs):
        raise config.refuse("bad_words_ids", "expected lists of token ids")
    label = f"a token id in {config.label('bad_words_ids')}"
    return tuple(tuple(integer(label, token, 0) for token in run) for run in runs if run not in ends)


def parse_generation_config(config: Fields) -> ModelDefaults:
    if ignored := [key for key, neutral in _NOT_APPLIED.items() if config.get(key, neutral) != neutral]:
        warn(f"{config.origin} sets {some(ignored)}, which manylora does not apply")
    values: dict[str, Any] = {ours: config.get(theirs) for theirs, ours in _OURS.items()}
    if not config.flag("do_sample", True):
        values["temperature"] = 0
    values["do_sample"] = config.flag("do_sample", False)
    if values["do_sample"] and values["num_beams"] not in (None, 1):
        warn(f"{config.origin} asks for beams that sample; manylora's beam search does not")
    if len(last := config.listed("forced_eos_token_id")) > 1:
        warn(f"{config.label('forced_eos_token_id')} has several tokens; manylora forces the first")
    values["forced_eos_token_id"] = next(iter(last), None)
    values["renormalize_logits"] = config.flag("renormalize_logits", False)
    values["bad_words_ids"] = _bad_words(config)
    for key in ("min_length", "max_length", "decoder_start_token_id"):
        if config.get(key) is not None:
            values[key] = max(config.integer(key, low=-(2**31)), 0)  # trainers write -1 for no minimum
    try:
        return ModelDefaults(**values)
    except ManyLoraError as error:
        raise ManyLoraError(f"{config.origin}: {error}") from None
