"""Models and adapters in the one form that every format's reader produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from manylora.formats.tokenizer_files import TokenizerFiles, read_model_tokenizer
from manylora.model.spec import EVERY_EXPERT, ModelSpec, Module, TensorKey
from manylora.params import SamplingParams
from manylora.protocol.wire import record
from manylora.storage import packed, random_codes, rounding, scaled  # noqa: F401 (a rank unpacks only known records)
from manylora.storage.stacks import Stack
from manylora.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Rescaling:
    """Why a model is thought to have rescaled channels, as AWQ and SmoothQuant leave them."""

    evidence: str
    is_certain: bool = True


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A whole model: its spec, and lazy tensors under our own names."""

    folder: Path | None = None
    names: tuple[str, ...] = ("the model",)  # paths and ids by which an adapter may record this model as its base
    spec: ModelSpec
    tensors: dict[TensorKey, LazyTensor]
    dtype: str
    eos_token_ids: tuple[int, ...] = ()
    defaults: SamplingParams = field(default_factory=SamplingParams)
    config: Mapping[str, Any] | None = None  # transformers' config.json for this model, if one can describe it
    generation: Mapping[str, Any] = field(default_factory=dict)  # the fields that `defaults` was read from
    tokenizer: TokenizerFiles | None = None  # set where `folder` does not hold transformers' tokenizer files
    tokenizer_name: str | None = None  # the hub id that the files give in place of a tokenizer
    languages: Mapping[str, "Adapter"] = field(default_factory=dict)  # built-in adapters, in the order of their ids
    kv_scales: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # by layer, as in its LayerSpec
    quantisation: str | None = None  # the name of the method, if the checkpoint is quantised
    rescaling: Rescaling | None = None
    format: str = "hf"
    notes: tuple[str, ...] = ()  # what was assumed where the files are silent
    unserved: Mapping[str, list[LazyTensor]] = field(default_factory=dict)  # parts such as a vision tower, by name

    def tokenizer_files(self) -> TokenizerFiles | None:
        return self.tokenizer or read_model_tokenizer(self.folder)


@record()
class Term:
    """The update scale * B @ A, with A as [rank, in] and B as [out, rank]. The embedding's `in` is the vocabulary."""

    a: LazyTensor
    b: LazyTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@record()
class Lora:
    """A module's weight becomes W + the sum of the terms. With DoRA, its rows are then scaled to `magnitude`."""

    module: Module
    terms: tuple[Term, ...]
    magnitude: LazyTensor | None = None


@record()
class StackedLora:
    """A term for one module, such as "up.*", of every expert in a layer. Each stack has a matrix per expert."""

    module: Module
    a: Stack
    b: Stack
    scale: float

    @property
    def rank(self) -> int:
        return self.a.first.shape[0]

    def module_of(self, expert: int) -> Module:
        return self.module[0], f"{self.module[1].removesuffix(EVERY_EXPERT)}.{expert}"


@record()
class Offset:
    """A change of bias: each (values, scale) pair adds scale * values to a linear's output."""

    module: Module
    terms: tuple[tuple[LazyTensor, float], ...]


@record()
class Replacement:
    """New values for a norm's gain or bias."""

    key: TensorKey
    values: LazyTensor


@record()
class Rows:
    """Rows that replace or extend the embedding or the head. If that module has a LoRA, they are the whole table."""

    module: str
    tokens: tuple[int, ...] | None  # ascending; None for all
    values: LazyTensor


@record(kw_only=True)
class Bottleneck:
    """scale * (up @ activation(down @ x + down_bias) + up_bias), at a module that has no weights in the base."""

    module: Module
    down: LazyTensor
    down_bias: LazyTensor
    activation: str
    up: LazyTensor
    up_bias: LazyTensor
    scale: float = 1


@record(kw_only=True)
class Changes:
    """All that an adapter does to the model."""

    vocab_size: int
    loras: tuple[Lora, ...] = ()  # those that are not in `stacks`; `all_loras` gives both
    stacks: tuple[StackedLora, ...] = ()
    offsets: tuple[Offset, ...] = ()
    replacements: tuple[Replacement, ...] = ()
    rows: tuple[Rows, ...] = ()  # where two give the same token, the later one wins
    bottlenecks: tuple[Bottleneck, ...] = ()

    def all_loras(self) -> tuple[Lora, ...]:
        """Returns one LoRA for each adapted module, with the stacks taken apart by expert."""
        loras = {lora.module: lora for lora in self.loras}
        for stack in self.stacks:
            for expert in range(len(stack.a.offsets)):
                own = loras.get(module := stack.module_of(expert)) or Lora(module, ())
                term = Term(stack.a.item(expert), stack.b.item(expert), stack.scale)
                loras[module] = Lora(module, (*own.terms, term), own.magnitude)
        return tuple(loras.values())


@dataclass(frozen=True, kw_only=True)
class Adapter:
    changes: Changes
    base_name: str | None = None
    has_head: bool = False  # AdapterHub saved a head with the adapter, even if it equals the base's
    tokenizer: TokenizerFiles | None = None
    chat_template: str | None = None
    end_tokens: tuple[int, ...] = ()  # those that its folder names, other than the model's and `tokenizer`'s
    parts: tuple[tuple[str, "Adapter"], ...] = ()  # of a mix or a stack, by name; they decide how it handles text


# A file is "unneeded" if it cannot change the answers, and "unchecked" if only a comparison with the base would tell.
# One that could, but is "ignored" or whose use is "partial", is named in a warning.
FileAction = Literal["applied", "partial", "ignored", "unneeded", "unchecked"]


@dataclass(frozen=True)
class FileUse:
    """What is done with one file of an adapter's folder."""

    folder: Path
    name: str  # inside the folder; a subfolder's ends in a slash
    action: FileAction
    description: str
