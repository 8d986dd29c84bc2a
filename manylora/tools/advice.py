"""Weighs the ways to use some GPUs: replicas, TP, PP, full sharding of adapters, and at last quantisation."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint
from manylora.formats.described import Described
from manylora.formats.quantising import as_served
from manylora.model.layout import Layout
from manylora.protocol.options import Options
from manylora.storage.urls import without_credentials
from manylora.tools.inspection import runnable, stated_flags
from manylora.tools.sizing import ROOMY_TOKENS, Choice, Needs, Sizer, adapter_sizes

_SHORTEST = 4096  # tokens. Unless a length was asked for, the model's own is halved down to this to make it fit
# What to try if nothing fits, as (quantization, kv_cache_dtype). Each saves less than the one before, and loses less.
_SAVINGS = (("w4a16", "fp8"), ("w4a16", None), ("w8a16", None))


@dataclass(frozen=True, kw_only=True)
class Advice:
    options: Options  # with which to start the engine
    choice: Choice
    reason: str

    def command(self, model: Described, adapters: str | None) -> str:
        """Returns the command that serves the model like this."""
        words = ["manylora", "serve", runnable(str(model)), *stated_flags(model)]
        words += ["--adapters", without_credentials(adapters)] if adapters else []
        for option in fields(Options):
            flag, value = f"--{option.name.replace('_', '-')}", getattr(self.options, option.name)
            if value != option.default:
                words += [flag] if value is True else [flag, str(value)]
        return shlex.join(words)


@dataclass(frozen=True, kw_only=True)
class Sizing:
    dtype: str
    quantization: str | None  # the option, or else the checkpoint's own method
    kv_cache_dtype: str
    max_model_len: int
    choices: list[Choice]
    ruled_out: list[str]
    best: Advice | None
    instead: Advice | None  # if nothing fits as it was asked for: what would, with fewer bits
    reason: str


def size_deployment(model: Checkpoint, options: Options, needs: Needs) -> Sizing:
    """Sizes every deployment that uses all the GPUs, and recommends one. The split in `options` is ignored."""
    if (options.max_model_len or 0) > model.spec.max_positions:
        raise ManyLoraError(
            f"max_model_len is {options.max_model_len}, but the model has {model.spec.max_positions} positions"
        )
    if needs.dp and needs.gpus % needs.dp:
        raise ManyLoraError(f"{needs.dp} replicas cannot share {needs.gpus} GPUs evenly; change --dp or --gpus")
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    size = partial(_size, model, adapter_sizes(model, needs, dtype), dtype, needs)
    sizing = size(options)
    if sizing.best or not sizing.choices:
        return sizing
    instead = None
    for weights, kv in [(options.quantization, "fp8")] if sizing.quantization else _SAVINGS:
        if not (
            advice := size(replace(options, quantization=weights, kv_cache_dtype=kv or options.kv_cache_dtype)).best
        ):
            break
        instead = advice
    return replace(sizing, instead=instead)


def _size(
    model: Checkpoint, adapter_bytes: Callable[[Layout], int], dtype: str, needs: Needs, options: Options
) -> Sizing:
    typed = replace(options, dtype=dtype)
    sizer = Sizer(as_served(model, typed), adapter_bytes, typed, needs)
    length = full_length = options.max_model_len or model.spec.max_positions
    choices, ruled_out = _choices(sizer, needs, length)
    shorter = choices
    while shorter and not any(each.fits for each in shorter) and not options.max_model_len and length > _SHORTEST:
        length = max(_SHORTEST, length // 2)
        shorter = _choices(sizer, needs, length)[0]
    best = None
    if fitting := [choice for choice in shorter if choice.fits]:
        choices, choice = shorter, min(fitting, key=lambda choice: _drawbacks(choice, needs))
        chosen = replace(
            options,
            dp=choice.dp,
            tp=choice.tp,
            pp=choice.pp,
            fully_sharded_loras=choice.fully_sharded_loras,
            adapter_cache_bytes=choice.adapter_cache_bytes,
            address="auto" if needs.gpus > needs.gpus_per_node else None,
            max_model_len=options.max_model_len if length == full_length else length,
        )
        shortened = f". Requests are limited to {length:,} tokens, since {full_length:,} do not fit"
        reason = _reason(choice, options, needs) + shortened * (length < full_length)
        best = Advice(options=chosen, choice=choice, reason=reason)
    return Sizing(
        dtype=dtype,
        quantization=options.quantization or model.quantisation,
        kv_cache_dtype=options.kv_cache_dtype,
        max_model_len=length if best else full_length,
        choices=choices,
        ruled_out=ruled_out,
        best=best,
        instead=None,
        reason=best.reason if best else _obstacle(shorter, needs, length),
    )


def _choices(sizer: Sizer, needs: Needs, length: int) -> tuple[list[Choice], list[str]]:
    """Returns the deployments, by their number of replicas and then from the widest TP, and why others are none."""
    divisors = [count for count in range(needs.gpus, 0, -1) if not needs.gpus % count]
    choices, ruled_out = [], []
    for ranks in [needs.gpus // needs.dp] if needs.dp else divisors:
        for tp in (tp for tp in divisors if not ranks % tp):
            try:
                for is_sharded in (False, True) if tp > 1 else (False,):
                    choices.append(sizer.choice(tp, ranks // tp, is_sharded=is_sharded, max_model_len=length))
            except ManyLoraError as error:
                ruled_out.append(str(error))
    return choices, list(dict.fromkeys(ruled_out))


def _spans_nodes(choice: Choice, needs: Needs) -> bool:
    return bool(min(needs.gpus, needs.gpus_per_node) % choice.tp)


def _drawbacks(choice: Choice, needs: Needs) -> tuple[int, ...]:
    """Orders the choices that fit, the best first.

    TP communicates twice a layer, so it should stay within a node. Replicas never communicate, but each repeats the
    weights, which pays only while a full batch still has its KV. TP shortens a step, and PP does not.
    """
    across_nodes = choice.tp if _spans_nodes(choice, needs) else 0
    replicas = -choice.dp if choice.holds_a_batch else choice.dp
    return across_nodes, replicas, choice.pp, choice.fully_sharded_loras


def _reason(choice: Choice, options: Options, needs: Needs) -> str:
    batch = f"KV for {options.max_batch_size} requests of {ROOMY_TOKENS:,} tokens"
    parts = [f"It holds {needs.adapters:,} adapters and a request of full length"]
    if _spans_nodes(choice, needs):
        parts.append("No TP within a node fits, and this is the narrowest that does")
    elif choice.holds_a_batch:
        parts.append(f"It has the most replicas that each keep {batch}, and then the widest TP within a node")
    else:
        parts.append(f"No choice within a node has {batch}, so it has the fewest replicas and the widest TP")
    if choice.fully_sharded_loras:
        parts.append("That takes full sharding, which adds a small all-reduce to each projection")
    return ". ".join(parts)


def _obstacle(choices: list[Choice], needs: Needs, length: int) -> str:
    """Says why none of the choices fits."""
    if not choices:
        return "the model cannot be split over that many GPUs; use another --gpus"
    if not any(choice.kv_tokens for choice in choices):
        return "nothing is left for KV; use more GPUs or larger ones, or lower --reserve and --adapter-cache-bytes"
    if not (starting := [choice for choice in choices if choice.holds_a_request]):
        return f"no choice has the KV for a request of {length:,} tokens; lower --max-model-len, or use more GPUs"
    most = max(choice.adapters for choice in starting)
    return (
        f"no choice holds {needs.adapters:,} adapters, and a replica holds at most {most:,}. Lower --num-adapters, as "
        "the others are loaded on demand; or take room from KV with --adapter-cache-bytes; or use more GPUs"
    )
