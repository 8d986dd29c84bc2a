"""Files of named tensors: safetensors, and torch.save's two formats."""

import json
import math
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from manylora.errors import ManyLoraError
from manylora.formats.files import reading
from manylora.formats.tensors import File, LazyTensor, dtype_name

MAX_UNZIPPED_PICKLE_BYTES = 1 << 30  # such a file has no index, so its tensors are read whole and sent to the ranks
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    with reading(path), path.open("rb") as handle:
        file = File.opened_as(path, handle.fileno())
        if handle.read(23) == b"version https://git-lfs":
            raise ManyLoraError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        return _open_safetensors(path, file) if path.suffix == ".safetensors" else _open_pickle(path, file)


def _open_safetensors(path: Path, file: File) -> dict[str, LazyTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as handle:  # checks the header, but does not reveal the offsets
            length = int.from_bytes(handle.read(8), "little")
            header = json.loads(handle.read(min(length, file.version[0])))
    except (SafetensorError, ValueError) as error:
        raise ManyLoraError(f"{path} is truncated or is not a safetensors file ({error}); copy it again") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, offset = tuple(entry["shape"]), 8 + length + entry["data_offsets"][0]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = LazyTensor(name, file, _TYPES.get(entry["dtype"], entry["dtype"]), offset, shape, strides)
    return tensors


def _open_pickle(path: Path, file: File) -> dict[str, LazyTensor]:
    try:
        is_indexed = _is_plain_archive(path)
        if not is_indexed and file.version[0] > MAX_UNZIPPED_PICKLE_BYTES:
            raise ValueError("it is over 1 GiB, and has no index; save it again as safetensors")
        state = torch.load(path, "meta" if is_indexed else "cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds, and its advice is to run the file's code
        cause = "it holds more than tensors" if "Weights only load failed" in str(error) else str(error)[:200]
        raise ManyLoraError(f"{path} is truncated or is not a file of tensors: {cause or repr(error)}") from None
    if not isinstance(state, dict) or not all(isinstance(values, torch.Tensor) for values in state.values()):
        raise ManyLoraError(f"{path} is not a dict of tensors")
    tensors = {}
    for key, values in state.items():
        if not is_indexed:
            tensors[str(key)] = LazyTensor.holding(str(key), str(path), values)
            continue
        start = getattr(values.untyped_storage(), "_checkpoint_offset", None)
        if start is None:
            raise ManyLoraError(f"{path} holds no values for {key!r}; was it saved from a model that was not loaded?")
        offset, shape = start + values.storage_offset() * values.dtype.itemsize, tuple(values.shape)
        tensors[str(key)] = LazyTensor(str(key), file, dtype_name(values.dtype), offset, shape, values.stride())
    return tensors


def _is_plain_archive(path: Path) -> bool:
    """As torch has written since 1.6: a zip whose members lie uncompressed in the file."""
    with path.open("rb") as handle:
        if handle.read(4) != b"PK\x03\x04":
            return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members if "/data/" in member.filename):
        raise ValueError("its tensors were compressed after saving; save it again")
    return True
