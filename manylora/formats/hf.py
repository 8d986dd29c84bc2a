"""Models as transformers saves them: config.json and one or many files of tensors."""

from collections import Counter
from pathlib import Path

from manylora.errors import ManyLoraError, some, warn
from manylora.families import parse_config
from manylora.fields import Fields, integer
from manylora.formats.canonical import Checkpoint
from manylora.formats.containers import open_tensors
from manylora.formats.files import Source, find_folder, read_json
from manylora.formats.generation import parse_generation_config
from manylora.formats.hf_names import name_tensors
from manylora.formats.tensors import LazyTensor

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def open_model(source: Source, revision: str | None = None) -> Checkpoint:
    folder = find_folder(source, "model", revision)
    if (folder / "adapter_config.json").exists():
        if not (folder / "config.json").exists():
            raise ManyLoraError(f"{folder} holds an adapter, not a model; give its base as the model")
        warn(f"{folder} also holds an adapter, which is applied only if you add it and ask for it by name")
    config = read_json(folder / "config.json")
    spec = parse_config(config)
    tensors = name_tensors(folder, spec, _open_weights(folder))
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
