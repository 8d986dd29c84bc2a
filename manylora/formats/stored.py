"""An adapter whose files are open but that is not bound to a model yet, and helpers that bind LoRA factors."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Changes, Checkpoint, FileUse, Lora, Term
from manylora.formats.sites import sites_of
from manylora.model.spec import ModelSpec, Module, modules_of
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor

FOR_THIS_MODEL = "this model needs {}. Was the adapter trained for another model?"
FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}  # the names of fused modules, and their parts


@dataclass(frozen=True)
class Entry:
    """One pair of factors, as far as the file alone describes it."""

    name: str  # the format's own word for the module
    module: Module  # the name is empty if only the base model can tell which module it is
    rank: int
    scale: float | None  # None if it is not recorded


@dataclass(frozen=True)
class PeftState:
    tensors: dict[str, LazyTensor]
    config: Fields


@dataclass(frozen=True, kw_only=True)
class Stored:
    format: str
    description: str
    dtype: str
    entries: list[Entry]
    bind: Callable[[Checkpoint], Adapter]  # checks the tensors against a base model
    others: tuple[str, ...] = ()  # tensors that are not factors
    base_name: str | None = None
    records_scale: bool = True
    notes: tuple[str, ...] = ()
    # Either allows converting without the base. `as_peft` gives PEFT's keys; `outline` gives a base with no weights.
    as_peft: Callable[[Checkpoint | None], PeftState] | None = None
    outline: Callable[[], Checkpoint] | None = None
    # Says what is done with each file of its folder, given a base and what binding to that base made.
    files: Callable[[Checkpoint | None, Changes | None], list[FileUse]] | None = None


@functools.lru_cache(8)
def fused_names(spec: ModelSpec) -> dict[str, str]:
    """Maps each module that transformers fuses with others to the name of the fused matrix, such as "q" to "qkv"."""
    fused = {tuple(name for _, name in site.modules) for site in sites_of(spec).values() if len(site.modules) > 1}
    return {part: whole for whole, parts in FUSED.items() if parts in fused for part in parts}


def parts_of(module: Module, spec: ModelSpec) -> list[Module]:
    """Returns our modules for a name such as "qkv", "o" or "gate_up.3". Without a gate, "gate_up" is only "up"."""
    kind, dot, expert = module[1].partition(".")
    names = spec.mlp_inputs if kind == "gate_up" else FUSED.get(kind, (kind,))
    return [(module[0], name + dot + expert) for name in names]


def shape_of(module: Module, spec: ModelSpec, label: str) -> tuple[list[int], int]:
    """Returns the output size of each part of the module, and the input size that the parts share."""
    modules, parts = modules_of(spec), parts_of(module, spec)
    if any(len(modules.get(part, ())) != 2 for part in parts):
        raise ManyLoraError(
            f"{label} is not on a module of this {spec.family} model, which has {spec.num_layers} layers. "
            "Was the adapter trained for another model?"
        )
    shapes = [spec.shape(modules[part])[:: -1 if part[1] == "embedding" else 1] for part in parts]
    return [shape[0] for shape in shapes], shapes[0][1]


def bind_loras(loras: Iterable[Lora], spec: ModelSpec, qkv_groups: int = 1) -> Changes:
    """Checks single-term LoRAs against the model, and cuts the fused ones into their parts."""
    bound: dict[Module, Lora] = {}
    for lora in loras:
        (term,) = lora.terms
        sizes, inputs = shape_of(lora.module, spec, term.a.label)
        rank = max(term.a.shape[0], 1) if term.a.shape else 1
        term.a.require((rank, inputs), FOR_THIS_MODEL)
        groups = qkv_groups if lora.module[1] == "qkv" else 1
        factors = term.b.require((sum(sizes), rank), FOR_THIS_MODEL).unfuse(sizes, groups)
        magnitudes = lora.magnitude.unfuse(sizes, groups) if lora.magnitude else None
        for index, module in enumerate(parts_of(lora.module, spec)):
            terms: tuple[Term, ...] = (replace(term, b=factors[index]),)
            if other := bound.get(module):  # as when a fused and an unfused adapter are both on q
                if other.magnitude or magnitudes:
                    raise ManyLoraError(f"{term.a.label} and {show(other.terms[0].a.name)} are two DoRAs on one module")
                terms = other.terms + terms
            bound[module] = Lora(module, terms, magnitudes[index] if magnitudes else None)
    return Changes(vocab_size=spec.vocab_size, loras=tuple(bound.values()))
