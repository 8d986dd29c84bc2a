"""The engine's options, declared once. They are the arguments of `LLM` and the flags of the commands."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, field, fields
from functools import partial
from typing import Any

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import choice, flag, integer, number, size
from manylora.protocol.speculation import Speculation, speculative_config
from manylora.protocol.wire import record

DTYPES = ("float32", "float16", "bfloat16")
BACKENDS = ("cpu", "triton", "reference")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
QUANTIZATIONS = ("w8a16", "w8a8", "w4a16", "w4a8", "fp8")
TOOL_CALL_PARSERS = ("hermes", "llama3_json", "mistral", "openai", "qwen3_xml", "qwen3_coder")
REASONING_PARSERS = ("auto", "deepseek_r1", "qwen3", "mistral", "openai_gptoss")
MAX_RANKS, MAX_REPLICAS = 1024, 256
_ADDRESS = re.compile(r"auto|local|([\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\d{1,5})", re.ASCII)

_Check = Callable[[str, Any], object]  # takes a name and a value, and returns the value as plain Python


def _option(default: object, text: str, check: _Check = lambda _, value: value) -> Any:
    return field(default=default, metadata={"help": text, "check": check})


def _size(high: int) -> _Check:
    return partial(size, high=high)


def _positive(high: float) -> _Check:
    return partial(number, low=0, high=high, above=True)


def _auto_or(*choices: str) -> _Check:
    return partial(choice, choices=("auto", *choices))


def _address(name: str, value: object) -> object:
    found = _ADDRESS.fullmatch(value) if isinstance(value, str) else None
    if not found or int(found["port"] or 0) > 65535:
        raise ManyLoraError(
            f'{name} is {show(value)}; expected "auto", "local", or the HOST:PORT that `ray start --head` '
            "printed. The program must run on one of the cluster's nodes: from elsewhere, use `ray job submit`"
        )
    return value


def _interface(name: str, value: object) -> object:
    if not isinstance(value, str):
        raise ManyLoraError(f"{name} is {show(value)}; expected a name such as 'eth0'")
    return value


def _layer_counts(name: str, value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ManyLoraError(f"{name} is {show(value)}; expected a list of layer counts")
    return tuple(integer(f"a count in {name}", count) for count in value)


@record()
class Options:
    """How an engine is split, sized and started. None stands for an option's default."""

    tp: int = _option(1, "Tensor-parallel ranks per stage.", partial(integer, high=MAX_RANKS))
    pp: int = _option(1, "Pipeline stages.", partial(integer, high=MAX_RANKS))
    dtype: str = _option("auto", "auto, float32, float16 or bfloat16.", _auto_or(*DTYPES))
    backend: str = _option("auto", "auto, cpu, triton or reference.", _auto_or(*BACKENDS))
    max_batch_size: int = _option(256, "The most answers computed at once.", partial(integer, high=2**16))
    _: KW_ONLY
    dp: int = _option(1, "Replicas, each of tp x pp ranks.", partial(integer, high=MAX_REPLICAS))
    fully_sharded_loras: bool = _option(False, "Cut both factors of every adapter over the TP ranks.", flag)
    max_model_len: int | None = _option(None, "The most tokens in a prompt and its answer.", _size(2**24))
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step.", _size(2**20))
    gpu_memory_utilization: float = _option(0.9, "The share of a GPU's memory to use.", _positive(1))
    kv_cache_bytes: int | None = _option(None, "Room for KV on each rank, such as 4GiB.", _size(2**50))
    adapter_cache_bytes: int | None = _option(None, "Room for adapters on each rank's device.", _size(2**50))
    host_cache_bytes: int | None = _option(None, "Room for adapters in each rank's host memory.", _size(2**50))
    step_timeout: float = _option(300, "Seconds after which a rank counts as hung.", _positive(10**6))
    start_timeout: float = _option(60, "Seconds that a rank may take to join.", _positive(10**6))
    max_restarts: int = _option(8, "How often in ten minutes failed ranks are started again.", partial(integer, low=0))
    enforce_eager: bool = _option(False, "Do not record and replay steps.", flag)
    quantization: str | None = _option(
        None, "Quantise while loading: w8a16, w8a8, w4a16, w4a8 or fp8.", partial(choice, choices=QUANTIZATIONS)
    )
    kv_cache_dtype: str = _option("auto", "auto, or fp8 for one byte a value.", _auto_or("fp8"))
    original_model: str | os.PathLike[str] | None = _option(
        None, "For a base with rescaled channels: the unquantised model that the adapters were trained on."
    )
    allow_rescaled_base: bool = _option(False, "Serve any adapter on such a base as it is.", flag)
    logprobs_mode: str = _option(
        "raw_logprobs",
        "raw_logprobs, or processed_logprobs for the distribution that was sampled.",
        partial(choice, choices=LOGPROBS_MODES),
    )
    speculative_config: Mapping[str, Any] | str | None = _option(
        None, """Speculative decoding, which changes no answer, as in '{"method": "ngram"}'.""", speculative_config
    )
    layer_split: tuple[int, ...] | None = _option(None, "The layers of each stage, such as 17,13.", _layer_counts)
    launcher: str = _option("auto", "auto, ray or threads.", _auto_or("ray", "threads"))
    address: str | None = _option(None, "The address of a running Ray cluster.", _address)
    network_interface: str | None = _option(None, "The interface that ranks talk over, such as ib0.", _interface)
    revision: str | None = _option(None, "The model's branch, tag or commit on the hub.")
    tokenizer: str | os.PathLike[str] | None = _option(None, "A tokenizer other than the model's.")
    chat_template: str | os.PathLike[str] | None = _option(None, "A Jinja chat template, or its file.")
    tool_call_parser: str | None = _option(
        None,
        "For a tokenizer with no response template: hermes, llama3_json, mistral or qwen3_xml.",
        partial(choice, choices=TOOL_CALL_PARSERS),
    )
    reasoning_parser: str | None = _option(
        None,
        "Return thinking apart from the answer: deepseek_r1, qwen3, mistral, or auto for the tokenizer's own.",
        partial(choice, choices=REASONING_PARSERS),
    )

    def __post_init__(self) -> None:
        for option in fields(Options):
            value = getattr(self, option.name)
            checked = option.default if value is None else option.metadata["check"](option.name, value)
            object.__setattr__(self, option.name, checked)
        if self.address is not None and self.launcher == "threads":
            raise ManyLoraError('address names a Ray cluster, but launcher is "threads"; leave one of them out')

    @property
    def world_size(self) -> int:
        return self.tp * self.pp

    @property
    def speculation(self) -> Speculation:
        config = self.speculative_config
        return Speculation(**config) if isinstance(config, Mapping) else Speculation(num_speculative_tokens=0)

    @property
    def codes_with_rounded_inputs(self) -> tuple[str, ...]:
        """The kinds of quantised weights whose inputs may be rounded to 8 bits. A checkpoint may mix kinds."""
        return {"w8a8": ("int8", "int4"), "w4a8": ("int8", "int4"), "fp8": ("fp8",)}.get(self.quantization or "", ())
