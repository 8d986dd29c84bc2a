"""LoRAs that hold random numbers, for benchmarks and for sizing."""

from collections.abc import Sequence
from pathlib import Path

import torch

from manylora.adapters.experts import is_expert
from manylora.adapters.slices import largest_slice
from manylora.errors import ManyLoraError, show, some
from manylora.formats.canonical import Changes, Checkpoint, Lora, StackedLora, Term
from manylora.formats.peft.writer import write_peft
from manylora.formats.sites import Site, sites_of
from manylora.formats.stored import PeftState
from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec, stack_of
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options
from manylora.storage.stacks import Stack
from manylora.storage.tensors import LazyTensor, Noise
from manylora.storage.writing import OnProgress, Progress
from manylora.tools.output import staged

MAX_RANK = 4096
_SPREAD = 0.02
_SHIFT_BYTES = 4 * 104729  # each tensor starts this much further into the noise, so that no two are equal


def _sites(spec: ModelSpec, modules: Sequence[str]) -> list[Site]:
    """Returns the linears that `modules` names, by our names or transformers'. A fused module is adapted whole."""

    def names(site: Site) -> list[str]:
        return [*(name.partition(".")[0] for _, name in site.modules), site.path.rpartition(".")[2]]

    linears = [site for site in sites_of(spec).values() if site.layer is not None and site.columns]
    known = dict.fromkeys(name for site in linears for name in names(site))
    if unknown := [name for name in modules if name not in known]:
        raise ManyLoraError(f"the model has no linear module {show(unknown[0])}; expected some of {some(known, 40)}")
    return [site for site in linears if (set(names(site)) & set(modules) if modules else site.name != "router")]


def _factors(shape: Sequence[int], dtype: str, rank: int, shift: int) -> tuple[LazyTensor, LazyTensor]:
    noise = Noise("a random adapter", dtype, 0, _SPREAD)
    a = LazyTensor.at("lora_A", noise, dtype, shift * _SHIFT_BYTES, (rank, shape[1]))
    return a, LazyTensor.at("lora_B", noise, dtype, (shift + 1) * _SHIFT_BYTES, (shape[0], rank))


def _state(model: Checkpoint, sites: list[Site], rank: int, seed: int, stacks_experts: bool) -> PeftState:
    shapes = {site.path: (site.shape, rank) for site in sites if not (stacks_experts and is_expert(site.modules[0]))}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(shapes)}
    stacks = {(site.layer, site.name == "down.0"): site for site in sites if site.name.endswith(".0")}
    if stacks and stacks_experts:
        for (layer, is_down), site in stacks.items():
            wrapper = ".base_layer" if not is_down and (layer, True) in stacks else ""
            shape = site.shape if is_down else (2 * site.shape[0], site.shape[1])
            shapes[f"model.layers.{layer}.mlp.experts{wrapper}"] = (shape, rank * model.spec.num_experts)
        names = {"down_proj" if is_down else "gate_up_proj" for _, is_down in stacks}
        config["target_parameters"] = [f"mlp.experts.{name}" for name in sorted(names)]
    tensors = {
        f"base_model.model.{path}.{factor.name}.weight": factor
        for index, (path, (shape, width)) in enumerate(shapes.items())
        for factor in _factors(shape, model.dtype, width, 2 * index + seed)
    }
    return PeftState(tensors, Fields(config, "a random adapter"))


def random_changes(model: Checkpoint, rank: int, modules: Sequence[str]) -> Changes:
    """Returns a random LoRA on `modules`, or on every linear of the layers if `modules` is empty."""
    loras, stacks = list[Lora](), []
    for index, site in enumerate(_sites(model.spec, modules)):
        if not is_expert(site.modules[0]):
            a, b = _factors(site.shape, model.dtype, rank, 2 * index)
            loras += [Lora(module, (Term(a, part, 2.0),)) for module, part in site.unfuse(b)]
        elif site.name.endswith(".0"):
            pairs = zip(*(_factors(site.shape, model.dtype, rank, 2 * index + more) for more in (0, 2)), strict=True)
            all_a, all_b = (Stack.spaced(first, second, model.spec.num_experts) for first, second in pairs)
            stacks.append(StackedLora((site.layer, stack_of(site.name)), all_a, all_b, 2.0))
    return Changes(vocab_size=model.spec.vocab_size, loras=tuple(loras), stacks=tuple(stacks))


def bytes_on_a_rank(model: Checkpoint, lora_rank: int, modules: Sequence[str], options: Options) -> int:
    """Returns the bytes of such an adapter on the TP and PP rank that holds the most of it."""
    layouts = [Layout.of(model.spec, options, each) for each in range(options.world_size)]
    return largest_slice(random_changes(model, lora_rank, modules), layouts, getattr(torch, model.dtype)).bytes


def write_random_loras(
    folder: Path,
    model: Checkpoint,
    names: Sequence[str],
    ranks: Sequence[int],
    modules: Sequence[str],
    on_progress: OnProgress = lambda *_: None,
    *,
    stacks_experts: bool = False,
) -> None:
    """Writes a new folder with a random PEFT adapter for each name. The adapters cycle through the LoRA `ranks`.

    With `stacks_experts`, experts have PEFT's stacked layout, in which gate and up are one matrix.
    """
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ManyLoraError(f"{folder} already exists; choose a new folder for the adapters")
    sites, own_ranks = _sites(model.spec, modules), [ranks[index % len(ranks)] for index in range(len(names))]
    per_rank = sum(sum(site.shape) for site in sites) * getattr(torch, model.dtype).itemsize
    with staged(folder, per_rank * sum(own_ranks), force=False) as place:
        for index, (name, rank) in enumerate(zip(names, own_ranks, strict=True)):
            (place / name).mkdir()
            write_peft(place / name, _state(model, sites, rank, index, stacks_experts), None, Progress(1, None))
            on_progress(index + 1, len(names))
