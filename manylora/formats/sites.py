"""Maps the module paths of transformers' models to our modules."""

import functools
import re
from dataclasses import dataclass

from manylora.model.families import FAMILIES
from manylora.model.spec import ENCODER, Axes, ModelSpec, Module, modules_of
from manylora.storage.tensors import LazyTensor

# These prefixes are ignored, since trainers wrap models to different depths and some checkpoints omit the outermost.
_WRAPPERS = re.compile(r"((base_model|model|transformer|module|language_model|text_model)\.)*")
_TRAINING_WRAPPERS = re.compile(r"(?:module\.|base_model\.model\.)*")
# torch.compile, FSDP and activation checkpointing may wrap any module. A config's patterns may escape the dot.
_INNER_WRAPPERS = re.compile(r"(?<![^.^(|])_(orig_mod|(fsdp|checkpoint)_wrapped_module)\\?\.(?![*+?{])")


def without_inner_wrappers(name: str) -> str:
    return _INNER_WRAPPERS.sub("", name) if "_orig_mod" in name or "_wrapped_module" in name else name


def _without(prefix: re.Pattern[str], name: str) -> str:
    return name[found.end() :] if (found := prefix.match(name)) else name


def unwrapped(name: str) -> str:
    return _without(_WRAPPERS, without_inner_wrappers(name))


def model_path(path: str) -> str:
    """Strips the names of the wrappers that training put around transformers' model and its modules."""
    return _without(_TRAINING_WRAPPERS, without_inner_wrappers(path))


@dataclass(frozen=True)
class Site:
    """One module of transformers' model. It holds several of our modules if it is fused, as a QKV projection is."""

    path: str
    modules: list[Module]
    axes: Axes  # of the first of `modules`
    sizes: list[int]  # the number of rows of each module
    columns: tuple[int, ...]  # (inputs,) for a linear, and () for a norm
    groups: int  # a fused matrix has this many groups of rows, each with a share of every module
    number: int | None  # the layer's number in the path, where a decoder counts from 0 again

    @property
    def layer(self) -> int | None:
        return self.modules[0][0]

    @property
    def name(self) -> str:
        return self.modules[0][1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.sizes), *self.columns)

    def unfuse(self, tensor: LazyTensor) -> list[tuple[Module, LazyTensor]]:
        """Cuts a weight, a bias, LoRA's B or DoRA's magnitude into each module's rows."""
        if len(self.modules) == 1:
            return [(self.modules[0], tensor)]
        return list(zip(self.modules, tensor.unfuse(self.sizes, self.groups), strict=True))


def _number(spec: ModelSpec, layer: int | None) -> int | None:
    return layer if layer is None or layer < spec.encoder_layers else layer - spec.encoder_layers


@functools.lru_cache(8)
def sites_of(spec: ModelSpec) -> dict[str, Site]:
    """Returns all the sites of a model, by unwrapped path."""
    return _sites(spec, modules_of(spec))


def constants_of(spec: ModelSpec) -> dict[str, Site]:
    """Returns the tensors that belong to no linear and no norm, by unwrapped name. Their paths are whole names."""
    layers = range(spec.num_layers)
    return _sites(spec, {(n, name): axes for n in layers for name, axes in spec.layer_constants(n).items()})


def _sites(spec: ModelSpec, modules: dict[Module, Axes]) -> dict[str, Site]:
    templates, sizes = FAMILIES[spec.family].paths(spec), spec.axis_sizes()
    by_path: dict[str, list[Module]] = {}
    for layer, name in modules:
        kind, _, expert = name.partition(".")
        in_encoder = name.startswith(ENCODER) if layer is None else layer < spec.encoder_layers
        kind, side = kind.removeprefix(ENCODER), "encoder" if in_encoder else "decoder"
        template = templates.get(f"{side}_{kind}") or templates[f"expert_{kind}" if expert else kind]
        path = template.format(side=side, layer=_number(spec, layer), expert=expert)
        by_path.setdefault(path, []).append((layer, name))
    return {
        unwrapped(path): Site(
            path=path,
            modules=held,
            axes=modules[held[0]],
            sizes=[sizes[modules[module][0]] for module in held],
            columns=tuple(sizes[axis] for axis in modules[held[0]][1:]),
            groups=spec.fused_groups(held[0][1]),
            number=_number(spec, held[0][0]),
        )
        for path, held in by_path.items()
    }
