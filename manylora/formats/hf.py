"""Models as transformers saves them: config.json and one or many files of tensors."""

import re
from collections import Counter
from pathlib import Path

from manylora.errors import ManyLoraError, some, warn
from manylora.families import FAMILIES, parse_config
from manylora.fields import Fields, integer
from manylora.formats.canonical import Checkpoint
from manylora.formats.containers import open_tensors
from manylora.formats.files import Source, find_folder, read_json
from manylora.formats.generation import parse_generation_config
from manylora.formats.names import sites_of, unwrapped
from manylora.formats.tensors import LazyTensor
from manylora.spec import ModelSpec, TensorKey

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_BUFFER = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)|bias")  # old files hold what the config implies
_STACKED = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj")
_BY_CONFIG = "config.json calls for {}"


def open_model(source: Source, revision: str | None = None) -> Checkpoint:
    folder = find_folder(source, "model", revision)
    if (folder / "adapter_config.json").exists():
        if not (folder / "config.json").exists():
            raise ManyLoraError(f"{folder} holds an adapter, not a model; give its base as the model")
        warn(f"{folder} also holds an adapter, which is applied only if you add it and ask for it by name")
    config = read_json(folder / "config.json")
    spec = parse_config(config)
    tensors = _name_tensors(folder, spec, _open_weights(folder))
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.exists() else config
    eos = generation if generation.get("eos_token_id") is not None else config
    ((dtype, _),) = Counter(tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2).most_common(1)
    return Checkpoint(
        folder=folder,
        names=(str(source), str(folder), str(config.get("_name_or_path", ""))),
        spec=spec,
        tensors=tensors,
        dtype="float32" if dtype == "float64" else dtype,
        eos_token_ids=tuple(integer(eos.label("eos_token_id"), token, -1) for token in eos.listed("eos_token_id")),
        defaults=parse_generation_config(generation),
    )


def _open_weights(folder: Path) -> list[LazyTensor]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return list(open_tensors(folder / name).values())
        if (index := folder / f"{name}.index.json").exists():
            return _open_shards(folder, read_json(index).section("weight_map"))
    others = sorted(path.name for pattern in ("*.bin", "*.pth", "*.safetensors") for path in folder.glob(pattern))
    found = f"; {some(others)} cannot be read in their place" if others else ""
    raise ManyLoraError(f"{folder / _WEIGHT_FILES[0]} is missing, and so are {_WEIGHT_FILES[1]} and an index{found}")


def _open_shards(folder: Path, weight_map: Fields) -> list[LazyTensor]:
    tensors: list[LazyTensor] = []
    for file, key in {str(file): key for key, file in weight_map.values.items()}.items():
        if Path(file).name != file or not file.isprintable():
            raise weight_map.refuse(key, "expected the name of a file in the model's folder")
        tensors += open_tensors(folder / file).values()
    return tensors


def _unstacked(tensor: LazyTensor, spec: ModelSpec) -> dict[str, LazyTensor]:
    """By unwrapped name. transformers 5 can save a layer's experts as two stacks, which become the older names."""
    name = unwrapped(tensor.name)
    if not spec.num_experts or not (stack := _STACKED.fullmatch(name)):
        return {name.replace(".mlp.gate.", ".block_sparse_moe.gate."): tensor}
    hidden, ffn = spec.hidden_size, spec.ffn_size
    names, shape = (("w2",), (hidden, ffn)) if stack[2] == "down" else (("w1", "w3"), (2 * ffn, hidden))
    tensor.require((spec.num_experts, *shape), _BY_CONFIG)
    return {
        f"{stack[1]}.block_sparse_moe.experts.{expert}.{name}.weight": part
        for expert in range(spec.num_experts)
        for name, part in zip(names, tensor.item(expert).unfuse([shape[0] // len(names)] * len(names), 1), strict=True)
    }


def _name_tensors(folder: Path, spec: ModelSpec, in_files: list[LazyTensor]) -> dict[TensorKey, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for name, tensor in (item for stored in in_files for item in _unstacked(stored, spec).items()):
        if found.setdefault(name, tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} repeats {found[name].label}")
    expected, sites = spec.tensors(), sites_of(spec)
    if spec.tied_head:  # either name may be the one that was saved; a head that was saved as well is used as it is
        ends = [f"{path}.weight" for path, site in sites.items() if site.name in ("embedding", "head")]
        saved = [found[name] for name in ends if name in found]
        found = dict.fromkeys(ends, saved[0]) | found if saved else found

    wanted = {
        f"{path}.{kind}": (site, kind)
        for path, site in sites.items()
        for kind in ("weight", "bias")
        if (site.layer, site.name, kind) in expected
    }
    if missing := [f"{site.path}.{kind}" for name, (site, kind) in wanted.items() if name not in found]:
        raise ManyLoraError(f"{folder}: config.json calls for tensors that the weights lack: {some(missing)}")
    if unused := [tensor.name for name, tensor in found.items() if name not in wanted and not _BUFFER.fullmatch(name)]:
        raise ManyLoraError(f"{folder}: the weights hold tensors that config.json has no use for: {some(unused)}")
    tensors: dict[TensorKey, LazyTensor] = {}
    for name, (site, kind) in wanted.items():
        shape = site.shape if kind == "weight" else site.shape[:1]
        if FAMILIES[spec.family].transposed and site.layer is not None:
            tensor = found[name].require(shape[::-1], _BY_CONFIG).transposed()
        else:
            tensor = found[name].require(shape, _BY_CONFIG)
        tensors |= {(*module, kind): part for module, part in site.unfuse(tensor)}
    return tensors
