"""Facts that a file does not record, as the user states them."""

import os
from dataclasses import KW_ONLY, dataclass

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import choice, flag, integer, number
from manylora.storage.urls import without_credentials


@dataclass(frozen=True)
class Described:
    """A path, URL or hub id with stated facts, accepted wherever a path is. A format uses only those that it lacks."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    alpha: float | None = None  # of a LoRA saved with no config, such as params.p
    qkv_order: str | None = None  # of TensorRT-LLM's attn_qkv: "blocks" or "interleaved"
    gate_up_order: str | None = None  # of TensorRT-LLM's fused MLP input: "up-first" or "gate-first"
    dora_values: str | None = None  # of TensorRT-LLM's DoRA: "normalized" or "raw"
    rope_factor: float | None = None  # of a model in Meta's format whose params.json has use_scaled_rope
    context_length: int | None = None  # of a model in Meta's format
    renormalize_router: bool = False  # NeMo's moe_router_pre_softmax was set by its importer, on Mixtral's weights
    tokenizer: str | os.PathLike[str] | None = None  # of a model that has none

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or isinstance(self.path, Described):
            raise ManyLoraError(f"the source is {show(self.path)}; expected a path or a hub id")
        for name, choices in (
            ("qkv_order", ("blocks", "interleaved")),
            ("gate_up_order", ("up-first", "gate-first")),
            ("dora_values", ("normalized", "raw")),
        ):
            if getattr(self, name) is not None:
                choice(name, getattr(self, name), choices)
        for name in ("alpha", "rope_factor"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name), 0, above=True)
        if self.context_length is not None:
            integer("context_length", self.context_length, high=2**24)
        flag("renormalize_router", self.renormalize_router)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return without_credentials(os.fspath(self.path))

    def __repr__(self) -> str:
        stated = [f"{name}={value!r}" for name, value in vars(self).items() if value and name != "path"]
        return f"Described({', '.join([repr(str(self)), *stated])})"


def described(source: str | os.PathLike[str]) -> Described:
    return source if isinstance(source, Described) else Described(source)


class UnrecordedError(ManyLoraError):
    """The file lacks a fact that only its user can supply."""

    def __init__(self, message: str, flags: str = "") -> None:
        super().__init__(message)
        self.flags = flags  # the command-line flags that state the fact, with the likeliest value or a placeholder
