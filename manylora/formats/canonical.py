"""The one form that every reader produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manylora.formats.tokenizer_files import TokenizerFiles
from manylora.model.spec import ModelSpec, Module, TensorKey
from manylora.params import SamplingParams
from manylora.protocol.wire import record
from manylora.storage.tensors import LazyTensor


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path | None = None
    names: tuple[str, ...] = ("the model",)  # what the model is known as: an adapter records one of these as its base
    spec: ModelSpec
    tensors: dict[TensorKey, LazyTensor]
    dtype: str
    eos_token_ids: tuple[int, ...] = ()
    defaults: SamplingParams = field(default_factory=SamplingParams)
    config: Mapping[str, Any] | None = None  # as transformers would describe the model, if it can
    tokenizer: TokenizerFiles | None = None  # of a format that does not keep transformers' files in `folder`
    tokenizer_name: str | None = None  # the hub id that the files give in place of a tokenizer
    languages: Mapping[str, "Adapter"] = field(default_factory=dict)  # its own adapters, in the order of their ids
    format: str = "hf"
    notes: tuple[str, ...] = ()  # what was assumed where the files are silent


@record
@dataclass(frozen=True)
class Term:
    """scale * B @ A, with A as [rank, in] and B as [out, rank]. The embedding's `in` is the vocabulary."""

    a: LazyTensor
    b: LazyTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@record
@dataclass(frozen=True)
class Lora:
    """A module's weight becomes W + the sum of the terms, and then has its rows scaled to DoRA's magnitudes."""

    module: Module
    terms: tuple[Term, ...]
    magnitude: LazyTensor | None = None


@record
@dataclass(frozen=True)
class Offset:
    """A linear's output gains scale * values, for each pair."""

    module: Module
    terms: tuple[tuple[LazyTensor, float], ...]


@record
@dataclass(frozen=True)
class Replacement:
    """Of a norm's gain or bias."""

    key: TensorKey
    values: LazyTensor


@record
@dataclass(frozen=True)
class Rows:
    """Rows that replace or extend the embedding's or the head's. With a LoRA there, they are always the whole table."""

    module: str
    tokens: tuple[int, ...] | None  # ascending; None for all
    values: LazyTensor


@record
@dataclass(frozen=True, kw_only=True)
class Bottleneck:
    """scale * (up @ activation(down @ x + down_bias) + up_bias), at a module that has no weights in the base."""

    module: Module
    down: LazyTensor
    down_bias: LazyTensor
    activation: str
    up: LazyTensor
    up_bias: LazyTensor
    scale: float = 1


@record
@dataclass(frozen=True, kw_only=True)
class Changes:
    """All that an adapter does to the model."""

    vocab_size: int
    loras: tuple[Lora, ...] = ()
    offsets: tuple[Offset, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    rows: tuple[Rows, ...] = ()  # later ones win
    bottlenecks: tuple[Bottleneck, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Adapter:
    changes: Changes
    base_name: str | None = None
    has_head: bool = False  # AdapterHub saved one with it, even if that equals the base's
    tokenizer: TokenizerFiles | None = None
    chat_template: str | None = None
