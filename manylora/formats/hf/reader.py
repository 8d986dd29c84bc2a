"""Reads a model from config.json and one or many files of tensors."""

from pathlib import Path

from manylora.errors import ManyLoraError, some, warn
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.hf.generation import parse_generation_config
from manylora.formats.hf.multimodal import split_off
from manylora.formats.hf.tensor_names import name_tensors
from manylora.formats.quantised.assembly import assemble
from manylora.formats.quantised.choice import method_of, without_quantisation
from manylora.formats.rescaled.evidence import rescaling_of
from manylora.model.families import parse_config
from manylora.protocol.fields import Fields, integer
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.quantised import source_of
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor, commonest_type

CONFIG_FILE = "config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SHARDS = "*model-0*-of-0*"


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() or (folder / f"{name}.index.json").exists() for name in _WEIGHT_FILES)


def has_config(candidate: Candidate) -> bool:
    """Whether the folder has config.json, unless that file has only been put beside a model in Meta's format."""
    return candidate.has(CONFIG_FILE) and (has_weights(candidate.path) or not candidate.has("params.json"))


def is_weights_file(candidate: Candidate) -> bool:
    return not holds_lora(candidate) and candidate.lies_beside(CONFIG_FILE)


def holds_lora(candidate: Candidate) -> bool:
    """Whether the weights are a PEFT-wrapped model's, as a Trainer saves them under a plain model's file names."""
    return any(".lora_" in name for name in tensors_of(candidate))


def tensors_of(candidate: Candidate) -> dict[str, LazyTensor]:
    """Opens the weights of a folder, or a file of tensors. One shard stands for all the shards in its folder."""
    if candidate.tensors is None:
        if candidate.is_folder:
            candidate.tensors = {tensor.name: tensor for tensor in _open_weights(candidate.path)}
        elif candidate.path.match(_SHARDS):
            candidate.tensors = _open_weights_with(candidate.path)
        else:
            candidate.tensors = open_tensors(candidate.path)
    return candidate.tensors


def open_hf(candidate: Candidate) -> Checkpoint:
    folder = candidate.folder
    if not candidate.is_folder:
        _open_weights_with(candidate.path)  # refuses another file, in whose place the folder's model would be read
    if (folder / "adapter_config.json").exists():
        warn(f"{folder} also holds an adapter, which is applied only if you add it and ask for it by name")
    config = read_json(folder / CONFIG_FILE)
    method = method_of(folder, config)
    spec = parse_config(config)
    stored, unserved = split_off(config, spec, _open_weights(folder))
    stored, kv_scales = assemble(folder, spec, method, stored) if method else (stored, {})
    tensors = name_tensors(folder, spec, stored)
    floats = [tensor for tensor in tensors.values() if len(tensor.shape) == 2 and not source_of(tensor)]
    is_quantised = any(map(source_of, tensors.values()))  # a config may only describe the cache, or be left over
    generation, ends = read_generation(folder, config)
    return Checkpoint(
        folder=folder,
        names=(str(candidate.facts), str(folder), str(config.get("_name_or_path", ""))),
        spec=spec,
        tensors=tensors,
        dtype=commonest_type(floats) if floats else stated_dtype(config),
        config=without_quantisation(config),
        kv_scales=kv_scales,
        quantisation=method.name if method and is_quantised else None,
        rescaling=rescaling_of(folder, config, method.rescaling if method else None),
        generation=generation.values,
        eos_token_ids=ends,
        defaults=parse_generation_config(generation),
        unserved=unserved,
    )


def _flattened(config: Fields) -> Fields:
    """Returns the config, with a multimodal one's gaps filled from its text model's."""
    stated = {key: value for key, value in config.values.items() if value is not None}
    return Fields({**config.section("text_config").values, **stated}, config.origin)


def stated_dtype(config: Fields) -> str:
    config = _flattened(config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    default = "bfloat16" if config.get("quantization_config") else "float32"  # gpt-oss's config states no type
    return dtype if dtype in FLOAT_TYPES[1:] else default


def read_generation(folder: Path, config: Fields) -> tuple[Fields, tuple[int, ...]]:
    """Returns a model's generation config, for which its config may stand in, and its end tokens."""
    config, file = _flattened(config), folder / "generation_config.json"
    generation = read_json(file) if file.exists() else config
    eos = generation if generation.get("eos_token_id") is not None else config
    return generation, tuple(integer(eos.label("eos_token_id"), token, -1) for token in eos.listed("eos_token_id"))


def _open_weights(folder: Path) -> list[LazyTensor]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return list(open_tensors(folder / name).values())
        if (index := folder / f"{name}.index.json").exists():
            return _open_shards(folder, read_json(index).section("weight_map"))
    others = sorted(path.name for pattern in ("*.bin", "*.pth", "*.safetensors") for path in folder.glob(pattern))
    found = f"; {some(others)} cannot be read in their place" if others else ""
    raise ManyLoraError(f"{folder / _WEIGHT_FILES[0]} is missing, and so are {_WEIGHT_FILES[1]} and an index{found}")


def _open_weights_with(file: Path) -> dict[str, LazyTensor]:
    """Opens the weights of the folder that holds `file`, and refuses if `file` is not one of their files."""
    tensors = _open_weights(file.parent)
    if file not in (files := {Path(tensor.source.path) for tensor in tensors}):
        raise ManyLoraError(
            f"{file} is not among its folder's weights, which are {some(sorted(each.name for each in files), 2)}. "
            f"Give the folder for those, or put this file in another, as {' or '.join(_WEIGHT_FILES)} with its config"
        )
    return {tensor.name: tensor for tensor in tensors}


def _open_shards(folder: Path, weight_map: Fields) -> list[LazyTensor]:
    tensors: list[LazyTensor] = []
    for file, key in {str(file): key for key, file in weight_map.values.items()}.items():
        if Path(file).name != file or not file.isprintable():
            raise weight_map.refuse(key, "expected the name of a file in the model's folder")
        tensors += open_tensors(folder / file).values()
    return tensors
