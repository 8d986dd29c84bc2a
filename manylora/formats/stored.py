"""An adapter's files, opened but not yet tied to a model; and tying plain LoRA factors to one."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Changes, Checkpoint, Lora, Term
from manylora.formats.sites import sites_of
from manylora.model.spec import ModelSpec, Module, modules_of
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor

FOR_THIS_MODEL = "this model needs {}. Was the adapter trained for another model?"
FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}  # beside our own names, these say what a module holds


@dataclass(frozen=True)
class Entry:
    """One pair of factors, as far as the file alone describes it."""

    name: str  # the format's own word for the module
    module: Module  # its name is empty if only the base can tell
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
    bind: Callable[[Checkpoint], Adapter]
    others: tuple[str, ...] = ()  # tensors that are not factors
    base_name: str | None = None
    records_scale: bool = True
    notes: tuple[str, ...] = ()
    # Some formats can be converted without their base: they hold PEFT's own keys, or they describe the base.
    as_peft: Callable[[Checkpoint | None], PeftState] | None = None
    outline: Callable[[], Checkpoint] | None = None


@functools.lru_cache(8)
def fused_names(spec: ModelSpec) -> dict[str, str]:
    """For each of our modules that transformers' model holds in one matrix with others, the name of the whole."""
    firsts = {site.name for site in sites_of(spec).values() if len(site.modules) > 1}
    return {part: whole for whole, parts in FUSED.items() if parts[0] in firsts for part in parts}


def parts_of(module: Module, spec: ModelSpec) -> list[Module]:
    """Ours, for a name such as "qkv", "o" or "gate_up.3". Without a gate, "gate_up" is only "up"."""
    kind, dot, expert = module[1].partition(".")
    names = spec.mlp_inputs if kind == "gate_up" else FUSED.get(kind, (kind,))
    return [(module[0], name + dot + expert) for name in names]


def shape_of(module: Module, spec: ModelSpec, label: str) -> tuple[list[int], int]:
    """The outputs of each part of a LoRA on it, and their inputs."""
    modules, parts = modules_of(spec), parts_of(module, spec)
    if any(len(modules.get(part, ())) != 2 for part in parts):
        raise ManyLoraError(
            f"{label} is not on a module of this {spec.family} model, which has {spec.num_layers} layers. "
            "Was the adapter trained for another model?"
        )
    shapes = [spec.shape(modules[part])[:: -1 if part[1] == "embedding" else 1] for part in parts]
    return [shape[0] for shape in shapes], shapes[0][1]


def bind_loras(loras: Iterable[Lora], spec: ModelSpec, qkv_groups: int = 1) -> Changes:
    """Checks LoRAs of one term against the model, and cuts the fused ones."""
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
