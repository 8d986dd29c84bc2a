"""The flags that say what `manylora bench` runs."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from manylora.bench.settings import request_count
from manylora.bench.workload import MIXES, Length
from manylora.cli.engine import EngineFlags
from manylora.cli.flags import engine_flag, listed
from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import choice, integer, number

MAX_ADAPTERS, MAX_REQUESTS, MAX_TOKENS = 100_000, 1_000_000, 200_000_000
# TensorRT-LLM's reference run for LoRA, but for its model and its TP of 2.
_PRESETS: dict[str, dict[str, Any]] = {
    "trtllm": {"num_requests": 1024, "input_len": "256:16", "output_len": "128:24", "mix": "uniform"}
    | {"num_adapters": "8,16", "ranks": "64", "cached_adapters": 16, "max_batch_size": 32, "dtype": "float16"}
    | {"host_cache_bytes": 8 << 30}
}
OF_RANDOM_ADAPTERS = ("ranks", "modules", "cached_adapters", "save_adapters")


def _flag(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Workload", **settings)


@dataclass(frozen=True, kw_only=True)
class BenchFlags(EngineFlags):
    model: Annotated[str, typer.Argument(help="A hub id or a path; or the URL of a server.", show_default=False)]
    max_batch_size: Annotated[int | None, engine_flag("The most answers computed at once.")] = None  # type: ignore[assignment]
    preset: Annotated[str | None, _flag("trtllm: TensorRT-LLM's reference run. Other flags go before it.")] = None
    num_adapters: Annotated[str | None, _flag("Counts to try, such as 1,8,32. Else all real ones, or 32.")] = None
    mix: Annotated[str | None, _flag(f"Some of {', '.join(MIXES)}. Else distinct.")] = None
    num_requests: Annotated[int | None, _flag("In a run. Else the dataset, or one per adapter and at least 32.")] = None
    input_len: Annotated[str | None, _flag("A prompt's tokens. Else 64.", metavar="MEAN[:DEVIATION]")] = None
    output_len: Annotated[str | None, _flag("An answer's tokens. Else 64.", metavar="MEAN[:DEVIATION]")] = None
    dataset: Annotated[Path | None, _flag("Requests from TensorRT-LLM's prepare_dataset.py.")] = None
    request_rate: Annotated[float | None, _flag("Poisson arrivals a second. Else all come at once.")] = None
    seed: Annotated[int, _flag("Of the lengths, arrivals and mixes.")] = 0
    random_weights: Annotated[bool, _flag("Read only the model's config.", "--random-weights")] = False
    ranks: Annotated[str | None, _flag("Of random adapters, in turn. Else 8,16,32,64.", "--ranks", "--rank")] = None
    modules: Annotated[str | None, _flag("That they adapt, such as q,v. Else all linears.")] = None
    cached_adapters: Annotated[int | None, _flag("Make room on a device for so many of the largest.")] = None
    save_adapters: Annotated[Path | None, _flag("Keep them in this folder, as for a server.", metavar="DIR")] = None

    @property
    def is_remote(self) -> bool:
        return self.model.strip().startswith(("http://", "https://"))

    @property
    def has_real_adapters(self) -> bool:
        return bool(self.is_remote or self.adapters or self.adapter)

    def resolved(self) -> Self:
        """Refuses flags that would have no effect, and fills in the preset's where they would have one."""
        idle = dict.fromkeys(OF_RANDOM_ADAPTERS * self.has_real_adapters, "is for random adapters, but these are real")
        idle |= dict.fromkeys(("input_len", "output_len") * bool(self.dataset), "cannot change the dataset's lengths")
        if self.adapter_cache_bytes:
            idle["cached_adapters"] = "and --adapter-cache-bytes both size the cache"
        if self.is_remote:
            of_engine = {*EngineFlags.__dataclass_fields__, "random_weights"} - {"model", "adapter"}
            idle |= dict.fromkeys(of_engine, "cannot change a server that is running")
        given = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        if clash := sorted(given & idle.keys()):
            raise ManyLoraError(f"--{clash[0].replace('_', '-')} {idle[clash[0]]}; leave it out")
        preset = {} if self.preset is None else _PRESETS[choice("--preset", self.preset, _PRESETS)]
        kept = given | idle.keys() | ({"mix", "num_adapters", "num_requests"} if self.dataset else set())
        return replace(self, **{name: value for name, value in preset.items() if name not in kept})

    @property
    def workload(self) -> dict[str, Any]:
        """Settings' fields."""
        count, rate, lengths = self.num_requests, self.request_rate, {}
        for name in ("input_len", "output_len"):
            lengths[name] = _length(f"--{name.replace('_', '-')}", getattr(self, name) or "64")
        counts = numbers("--num-adapters", self.num_adapters, 0, MAX_ADAPTERS)
        if count is not None:
            integer("--num-requests", count, high=MAX_REQUESTS)
        tokens = request_count(count, counts) * sum(each.mean + each.deviation for each in lengths.values())
        if tokens > MAX_TOKENS:
            raise ManyLoraError(f"a run would have about {tokens:,} tokens; expected at most {MAX_TOKENS:,}")
        return lengths | {
            "num_adapters": counts,
            "mixes": [choice("--mix", mix.lower(), MIXES) for mix in listed(self.mix)],
            "num_requests": count,
            "dataset": self.dataset,
            "request_rate": None if rate is None else number("--request-rate", rate, 1e-3, 1e9),
            "seed": self.seed,
        }


def numbers(flag: str, text: str | None, low: int, high: int) -> list[int]:
    return [integer(flag, int(each) if re.fullmatch(r"[0-9]{1,9}", each) else each, low, high) for each in listed(text)]


def _length(flag: str, text: str) -> Length:
    if not (found := re.fullmatch(r"\s*([1-9][0-9]{0,7})\s*(?:[:±]\s*([0-9]{1,8}))?\s*", text)):
        raise ManyLoraError(f"{flag} is {show(text)}; expected a number of tokens, or MEAN:DEVIATION such as 256:16")
    return Length(int(found[1]), int(found[2] or 0))
