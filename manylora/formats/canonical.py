"""The one form that every reader produces."""

from dataclasses import dataclass
from pathlib import Path

from manylora.formats.tensors import LazyTensor
from manylora.params import SamplingParams
from manylora.spec import ModelSpec
from manylora.wire import record

TensorKey = tuple[int | None, str, str]  # as in ModelSpec.tensors


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path
    names: tuple[str, ...]  # what the model is known as: an adapter records one of these as its base
    spec: ModelSpec
    tensors: dict[TensorKey, LazyTensor]
    dtype: str
    eos_token_ids: tuple[int, ...]
    defaults: SamplingParams


@record
@dataclass(frozen=True)
class Lora:
    """One module's update: scale * B @ A, with A as [rank, in] and B as [out, rank]."""

    layer: int
    module: str
    a: LazyTensor
    b: LazyTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    folder: Path
    base_name: str | None
    loras: tuple[Lora, ...]
