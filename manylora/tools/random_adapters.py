"""LoRAs that hold random numbers, for benchmarks and for sizing."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from manylora.adapters.slices import largest_slice
from manylora.errors import ManyLoraError, show, some
from manylora.formats.canonical import Changes, Checkpoint
from manylora.formats.peft import reader as peft
from manylora.formats.sites import Site, sites_of
from manylora.model.layout import Layout
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields
from manylora.storage.tensors import LazyTensor, Noise
from manylora.storage.writing import OnProgress, write_json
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


def _tensors(sites: list[Site], dtype: str, rank: int, seed: int = 0) -> dict[str, LazyTensor]:
    tensors, noise = dict[str, LazyTensor](), Noise("a random adapter", dtype, 0, _SPREAD)
    for site in sites:
        for factor, shape in (("A", (rank, site.shape[1])), ("B", (site.shape[0], rank))):
            name = f"base_model.model.{site.path}.lora_{factor}.weight"
            tensors[name] = LazyTensor.at(name, noise, dtype, (len(tensors) + seed) * _SHIFT_BYTES, shape)
    return tensors


def _config(sites: list[Site], rank: int) -> dict[str, object]:
    return {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [site.path for site in sites]}


def random_changes(model: Checkpoint, rank: int, modules: Sequence[str]) -> Changes:
    """Returns a random LoRA on `modules`, or on every linear of the layers if `modules` is empty."""
    sites = _sites(model.spec, modules)
    config = Fields(_config(sites, rank), "a random adapter")
    return peft.make_adapter(_tensors(sites, model.dtype, rank), config, model).changes


def bytes_on_a_rank(model: Checkpoint, lora_rank: int, modules: Sequence[str], tp: int, pp: int) -> int:
    """Returns the bytes of such an adapter on the TP and PP rank that holds the most of it."""
    layouts = [Layout(model.spec, tp, pp, each) for each in range(tp * pp)]
    return largest_slice(random_changes(model, lora_rank, modules), layouts, getattr(torch, model.dtype)).bytes


def write_random_loras(
    folder: Path,
    model: Checkpoint,
    names: Sequence[str],
    ranks: Sequence[int],
    modules: Sequence[str],
    on_progress: OnProgress = lambda *_: None,
) -> None:
    """Writes a new folder with a random PEFT adapter for each name. The adapters cycle through the LoRA `ranks`."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ManyLoraError(f"{folder} already exists; choose a new folder for the adapters")
    sites, own_ranks = _sites(model.spec, modules), [ranks[index % len(ranks)] for index in range(len(names))]
    per_rank = sum(math.prod(each.shape) * each.itemsize for each in _tensors(sites, model.dtype, 1).values())
    with staged(folder, per_rank * sum(own_ranks), force=False) as place:
        for index, (name, rank) in enumerate(zip(names, own_ranks, strict=True)):
            (place / name).mkdir()
            tensors = _tensors(sites, model.dtype, rank, index)
            save_file({key: tensor.read() for key, tensor in tensors.items()}, place / name / peft.WEIGHTS_FILE)
            write_json(place / name / peft.CONFIG_FILE, _config(sites, rank))
            on_progress(index + 1, len(names))
