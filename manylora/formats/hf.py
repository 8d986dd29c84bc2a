"""Models as transformers saves them: config.json and one or many safetensors files."""

from collections import Counter
from pathlib import Path

from manylora.errors import ManyLoraError, show, some
from manylora.families import FAMILIES, parse_config
from manylora.fields import Fields, integer
from manylora.formats.canonical import Checkpoint, TensorKey
from manylora.formats.files import Source, find_folder, read_json
from manylora.formats.generation import parse_generation_config
from manylora.formats.tensors import LazyTensor, open_safetensors
from manylora.spec import ModelSpec


def open_model(source: Source, revision: str | None = None) -> Checkpoint:
    folder = find_folder(source, "model", revision)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise ManyLoraError(f"{folder} holds an adapter, not a model; give its base as the model, and it as an adapter")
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


def _open_weights(folder: Path) -> dict[str, LazyTensor]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return open_safetensors(single)
    if index.exists():
        return _open_shards(folder, read_json(index).section("weight_map"))
    others = sorted(path.name for pattern in ("*.bin", "*.pth", "*.safetensors") for path in folder.glob(pattern))
    found = f"; {some(others)} cannot be read in its place" if others else ""
    raise ManyLoraError(f"{single} is missing, and so is {index.name}{found}")


def _open_shards(folder: Path, weight_map: Fields) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for file, key in {str(file): key for key, file in weight_map.values.items()}.items():
        if Path(file).name != file or not file.isprintable():
            raise weight_map.refuse(key, "expected the name of a file in the model's folder")
        shard = open_safetensors(folder / file)
        if twice := sorted(shard.keys() & tensors.keys()):
            raise ManyLoraError(f"{folder / file} repeats tensors of another shard: {some(twice)}")
        tensors |= shard
    return tensors


def _name_tensors(folder: Path, spec: ModelSpec, found: dict[str, LazyTensor]) -> dict[TensorKey, LazyTensor]:
    family = FAMILIES[spec.family]
    if spec.tied_head:  # either name may be the one that was saved; a head that was saved as well is used as it is
        ends = [f"{family.path(None, module)}.weight" for module in ("embedding", "head")]
        saved = [found[name] for name in ends if name in found]
        found = dict.fromkeys(ends, saved[0]) | found if saved else found
    expected = spec.tensors()
    keys = {f"{family.path(layer, module)}.{kind}": (layer, module, kind) for layer, module, kind in expected}
    if missing := [name for name in keys if name not in found]:
        raise ManyLoraError(f"{folder}: config.json calls for tensors that the weights lack: {some(missing)}")
    if unused := [name for name in found if name not in keys and not name.endswith(family.buffers)]:
        raise ManyLoraError(f"{folder}: the weights hold tensors that config.json has no use for: {some(unused)}")
    for name, key in keys.items():
        found[name].require_floats()
        if found[name].shape != (shape := spec.shape(expected[key])):
            raise ManyLoraError(
                f"{folder}: {show(name)} has shape {list(found[name].shape)}, but config.json calls for {list(shape)}"
            )
    return {key: found[name] for name, key in keys.items()}
