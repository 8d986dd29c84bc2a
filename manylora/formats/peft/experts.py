"""Reads the tensors of experts that are not one to a module.

In PEFT's stacked layout, one pair of tensors has the factors of a whole layer. Unsloth fuses gpt-oss's gate and up.
"""

import re
from dataclasses import dataclass, replace

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import StackedLora
from manylora.formats.peft.config import LoraConfig
from manylora.formats.sites import Site, sites_of
from manylora.formats.stored import FOR_THIS_MODEL
from manylora.model.families import FAMILIES
from manylora.model.spec import EVERY_EXPERT, ModelSpec, Module
from manylora.storage.stacks import Stack
from manylora.storage.tensors import LazyTensor

# Each further parameter of the experts that PEFT adapts puts one more wrapper around them.
STACKED = re.compile(r"layers\.(?P<layer>0|[1-9]\d{0,8})\.mlp\.experts(\.base_layer)*")
_STACKED_BIASES = re.compile(rf"{STACKED.pattern}\.(?P<parameter>(gate_up|down)_proj)_bias")
_UNSLOTHS = re.compile(r"(?P<experts>layers\.\d+\.mlp\.experts)\.(?P<name>gate_up|down)_projs\.(?P<expert>\d+)")


class _AlternatingSite(Site):
    """A matrix whose rows belong to its modules in turn."""

    def unfuse(self, tensor: LazyTensor) -> list[tuple[Module, LazyTensor]]:
        every = len(self.modules)
        return [(module, tensor.rows(part, self.sizes[part], every=every)) for part, module in enumerate(self.modules)]


def unsloths_site(path: str, spec: ModelSpec) -> Site | None:
    """Returns a linear that Unsloth puts in place of gpt-oss's router or stacks, so that it can hold them in 4 bits."""
    sites = sites_of(spec) if FAMILIES[spec.family].interleaves_experts else {}
    if path.endswith(".mlp.router.linear") and (router := sites.get(path.removesuffix(".linear"))):
        return replace(router, path=f"model.{path}")
    if not (found := _UNSLOTHS.fullmatch(path)):
        return None
    keys = [f"{found['experts']}.{found['expert']}.{name}_proj" for name in found["name"].split("_")]
    if not (parts := [sites[key] for key in keys if key in sites]):
        return None
    first, modules = parts[0], [part.modules[0] for part in parts]
    return _AlternatingSite(
        f"model.{path}", modules, first.axes, first.sizes * len(parts), first.columns, first.sizes[0], first.number
    )


def unstacked_biases(name: str, tensor: LazyTensor, spec: ModelSpec) -> dict[str, LazyTensor]:
    """Returns each expert's bias by its module's path, if the tensor is a stack of gpt-oss's; and otherwise nothing."""
    if not FAMILIES[spec.family].interleaves_experts or not (found := _STACKED_BIASES.fullmatch(name)):
        return {}
    names, outputs = found["parameter"].split("_")[:-1], _shape(found["parameter"], spec)[0]
    tensor.require((spec.num_experts, outputs), FOR_THIS_MODEL)
    return {
        f"layers.{found['layer']}.mlp.experts.{expert}.{module}_proj": tensor.item(expert).rows(
            part, outputs // len(names), every=len(names)
        )
        for expert in range(spec.num_experts)
        for part, module in enumerate(names)
    }


@dataclass(frozen=True)
class StackedPair:
    """A is [experts * rank, in], and B is [out, rank * experts]. In a swapped pair, `in` and `out` change places."""

    path: str
    layer: int
    a: LazyTensor
    b: LazyTensor

    def parameter(self, spec: ModelSpec) -> str:
        """Returns the parameter that the pair adapts. PEFT's keys do not say, but the two never have the same sizes."""
        sizes = sorted((*self.a.shape[1:], *self.b.shape[:1]))
        by_shape = (name for name in ("gate_up_proj", "down_proj") if sorted(_shape(name, spec)) == sizes)
        return next(by_shape, "gate_up_proj" if self.path.endswith(".base_layer") else "down_proj")


def _shape(parameter: str, spec: ModelSpec) -> tuple[int, int]:
    """Returns one expert's outputs and inputs."""
    hidden, ffn = spec.hidden_size, spec.expert_ffn_size
    return (hidden, ffn) if parameter == "down_proj" else (2 * ffn, hidden)


def read_stacks(pairs: list[StackedPair], spec: ModelSpec, config: LoraConfig) -> list[StackedLora]:
    seen: dict[tuple[int, str], StackedPair] = {}
    shown = set()  # whether the pairs whose shapes tell are swapped
    for pair in pairs:
        parameter, stem = pair.parameter(spec), f"model.layers.{pair.layer}.mlp.experts"
        if any(config.targets_parameter(f"{stem}.{name}_proj_bias") for name in ("gate_up", "down")):
            raise config.fields.refuse("target_parameters", "manylora cannot apply a LoRA on the experts' biases")
        if (other := seen.setdefault((pair.layer, parameter), pair)) is not pair:
            raise ManyLoraError(f"{pair.a.label} and {show(other.a.name)} both have the shape of {stem}.{parameter}")
        outputs, inputs = _shape(parameter, spec)
        if outputs != inputs:
            shown.add(pair.a.shape[1:] == (outputs,))
    return [stack for pair in pairs for stack in _read(pair, _is_swapped(pair, shown, spec, config), spec, config)]


def _is_swapped(pair: StackedPair, shown: set[bool], spec: ModelSpec, config: LoraConfig) -> bool:
    """Whether PEFT took the experts' matrices for their transposes, and so trained the transposed update.

    PEFT 0.17 and 0.18 take every stack for [expert, in, out]. Later ones do so only if transformers marks it.
    """
    outputs, inputs = _shape(pair.parameter(spec), spec)
    if outputs != inputs:
        return pair.a.shape[1:] == (outputs,)
    if len(shown) == 1:
        return True in shown
    if not FAMILIES[spec.family].interleaves_experts:
        return config.is_before(0, 19)
    if config.is_before(0, 19):
        return False
    raise ManyLoraError(
        f"{pair.a.label} adapts square matrices, which PEFT transposes or not by the version of transformers, and no "
        "other tensor of the file shows which it did; merge the adapter with the libraries that trained it"
    )


def _read(pair: StackedPair, is_swapped: bool, spec: ModelSpec, config: LoraConfig) -> list[StackedLora]:
    a, b, count, parameter = pair.a, pair.b, spec.num_experts, pair.parameter(spec)
    outputs, inputs = _shape(parameter, spec)
    rank = max(a.shape[0] // count, 1) if a.shape else 1
    a.require((count * rank, outputs if is_swapped else inputs), FOR_THIS_MODEL)
    b.require((inputs if is_swapped else outputs, count * rank), FOR_THIS_MODEL)
    scale = config.scale(f"model.layers.{pair.layer}.mlp.experts.{parameter}", rank)
    if config.rebuilt_init:
        raise config.refuse_init(f"its start cannot be rebuilt for {show(a.name)}")
    for is_set, role, option in (
        (config.is_dora, "magnitude", "use_dora"),
        (config.has_lora_bias, "lora bias", "lora_bias"),
    ):
        if is_set:
            raise ManyLoraError(f"{a.label} comes without the {role} that {option} calls for")
    first, every = (rank, 1) if config.groups_b_by_expert(parameter) else (1, count)
    names = ["down"] if parameter == "down_proj" else ["gate", "up"]
    size, alternates = outputs // len(names), FAMILIES[spec.family].interleaves_experts

    def factors(expert: int, part: int) -> tuple[LazyTensor, LazyTensor]:
        own_a, own_b = a.rows(expert * rank, rank), b.transposed().rows(expert * first, rank, every=every).transposed()
        if is_swapped:
            own_a, own_b = own_b.transposed(), own_a.transposed()
        return own_a, own_b.rows(part, size, every=len(names)) if alternates else own_b.rows(part * size, size)

    stacks = []
    for part, name in enumerate(names):
        all_a, all_b = (Stack.spaced(*two, count) for two in zip(factors(0, part), factors(1, part), strict=True))
        stacks.append(StackedLora((pair.layer, name + EVERY_EXPERT), all_a, all_b, scale))
    return stacks
