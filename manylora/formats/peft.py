"""Adapters as PEFT saves them."""

import re
from pathlib import Path

from manylora.errors import ManyLoraError, show, some, warn
from manylora.families import FAMILIES
from manylora.formats.canonical import Adapter, Lora
from manylora.formats.files import Source, find_folder, read_json
from manylora.formats.peft_config import LoraConfig
from manylora.formats.tensors import LazyTensor, open_safetensors
from manylora.spec import MODULE_AXES, ModelSpec

# Trainers wrap models to different depths, so any run of these prefixes means the same.
_WRAPPERS = re.compile(r"((base_model|model|module|_orig_mod)\.)*")
_FACTOR = re.compile(r"(?P<path>.+)\.lora_(?P<factor>[AB])(\.default)?\.weight")


def _unwrapped(path: str) -> str:
    return _WRAPPERS.sub("", path, count=1)


def open_adapter(source: Source, spec: ModelSpec) -> Adapter:
    folder = find_folder(source, "adapter")
    config = LoraConfig(read_json(folder / "adapter_config.json"))
    file = folder / "adapter_model.safetensors"
    if not file.exists() and file.with_suffix(".bin").exists():
        raise ManyLoraError(f"{file} is missing, and adapter_model.bin cannot be read; save it as safetensors")
    family = FAMILIES[spec.family]
    modules = {
        family.path(layer, module): (layer, module) for layer in range(spec.num_layers) for module in MODULE_AXES
    }
    pairs = _pair_up(file, {_unwrapped(path): path for path in modules}, spec)

    loras = []
    for path, (layer, module) in modules.items():
        if path not in pairs:
            continue
        a, b = _check_pair(file, pairs[path], spec.shape(MODULE_AXES[module]))
        if config.lists_targets and not config.targets(path, layer):
            raise ManyLoraError(
                f"{file} holds {show(a.name)}, but adapter_config.json does not target that module, so PEFT would "
                "ignore it; correct target_modules, or remove the tensor"
            )
        loras.append(Lora(layer, module, a, b, config.scale(path, a.shape[0])))
    if absent := [path for path, (layer, _) in modules.items() if path not in pairs and config.targets(path, layer)]:
        layers = sorted({modules[path][0] for path in absent})
        warn(
            f"{file} has no tensors for targeted modules in layers {some(layers, 200)} (such as {absent[0]}), which "
            "stay as in the base. Is it one pipeline stage's file, or for a smaller model?"
        )
    return Adapter(folder=folder, base_name=config.base_name, loras=tuple(loras))


def _pair_up(file: Path, paths: dict[str, str], spec: ModelSpec) -> dict[str, dict[str, LazyTensor]]:
    pairs: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in open_safetensors(file).items():
        match = _FACTOR.fullmatch(name)
        if not match:
            raise ManyLoraError(f"{file} holds {show(name)}; manylora applies only lora_A and lora_B weights")
        if (path := paths.get(_unwrapped(match["path"]))) is None:
            raise ManyLoraError(
                f"{file} holds {show(name)}, which is not on a projection in one of this {spec.family} model's "
                f"{spec.num_layers} layers. Was the adapter trained for another model?"
            )
        if (first := pairs.setdefault(path, {}).setdefault(match["factor"], tensor)) is not tensor:
            raise ManyLoraError(f"{file} holds both {show(first.name)} and {show(name)}, which name the same factor")
    if not pairs:
        raise ManyLoraError(f"{file} holds no tensors, so the adapter would do nothing; save it again")
    return pairs


def _check_pair(file: Path, pair: dict[str, LazyTensor], shape: tuple[int, ...]) -> tuple[LazyTensor, LazyTensor]:
    for factor, other in ("AB", "BA"):
        if other not in pair:
            raise ManyLoraError(f"{file} holds {show(pair[factor].name)} without its lora_{other}")
    a, b = pair["A"], pair["B"]
    rank = max(a.shape[0], 1) if a.shape else 1
    for tensor, expected in ((a, (rank, shape[1])), (b, (shape[0], rank))):
        tensor.require_floats()
        if tensor.shape != expected:
            raise ManyLoraError(
                f"{file}: {show(tensor.name)} has shape {list(tensor.shape)}, but this model needs {list(expected)}. "
                "Was the adapter trained for another model?"
            )
    return a, b
