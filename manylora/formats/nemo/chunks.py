"""Finds where each chunk of each tensor lies in Megatron's distributed checkpoints, zarr and torch_dist."""

import io
import itertools
import math
import pickle
import pickletools
import re
from dataclasses import dataclass, replace
from typing import Any

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import integer
from manylora.storage.archives import Member
from manylora.storage.containers import open_pickle
from manylora.storage.files import parse_json, refuse_pointer
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor

_ZARR_TYPES = {"<f8": "float64", "<f4": "float32", "<f2": "float16", "bfloat16": "bfloat16", "<V2": "bfloat16"}
_ZARR_TYPES["|V2"] = "bfloat16"
_POINTER_BYTES = 256
_RECORDS = re.compile(
    r"(torch\.distributed|megatron\.core|pathlib)\..*|torch\.(serialization\._get_layout|[a-z_0-9]+)"
    r"|builtins\.getattr"  # early releases of Python 3.11 pickle an enum's member with it
)


@dataclass(frozen=True)
class Chunk:
    offsets: tuple[int, ...]
    values: LazyTensor


@dataclass(frozen=True)
class Chunked:
    origin: str
    name: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


def _member(origin: str, members: dict[str, Member], name: str) -> Member:
    if name not in members:
        raise ManyLoraError(f"{origin} lacks {show(name)}; copy the checkpoint again")
    if members[name].size < _POINTER_BYTES:
        refuse_pointer(members[name].read(), members[name].label)
    return members[name]


def open_zarr(origin: str, members: dict[str, Member], skipped: re.Pattern[str]) -> list[Chunked]:
    names = [name.removesuffix("/.zarray") for name in members if name.endswith("/.zarray")]
    return [_open_array(origin, members, name) for name in names if not skipped.match(name)]


def _open_array(origin: str, members: dict[str, Member], name: str) -> Chunked:
    header = members[f"{name}/.zarray"]
    fields = parse_json(header.read(), header.label)
    for key in ("compressor", "filters"):
        if fields.get(key):
            raise fields.refuse(key, "only raw chunks are read, as Megatron writes them")
    fields.choice("order", "C", ["C"])
    dtype = _ZARR_TYPES[fields.choice("dtype", None, _ZARR_TYPES)]
    separator = fields.choice("dimension_separator", ".", (".", "/"))
    shape, sizes = ([integer(fields.label(key), size) for size in fields.listed(key)] for key in ("shape", "chunks"))
    starts = [range(0, whole, size) for whole, size in zip(shape, sizes, strict=False)]
    if len(shape) != len(sizes) or len(shape) > 4 or math.prod(map(len, starts)) > len(members):
        raise fields.refuse("shape", f"the files do not hold that in chunks of {show(sizes)}")
    chunks = []
    for offsets in itertools.product(*starts):
        index = separator.join(str(offset // size) for offset, size in zip(offsets, sizes, strict=True))
        member = _member(origin, members, f"{name}/{index}")
        values = LazyTensor.at(name, member.file, dtype, member.offset, sizes)
        if member.size != math.prod(sizes) * values.itemsize:
            raise ManyLoraError(f"{member.label} is truncated: {member.size:,} bytes are not {dtype} {sizes}")
        own = tuple(min(size, whole - offset) for size, whole, offset in zip(sizes, shape, offsets, strict=True))
        chunks.append(Chunk(offsets, replace(values, shape=own)))  # a chunk at the tensor's edge is padded
    return Chunked(origin, name, tuple(shape), chunks)


class _Record:
    """Stands in for each class and function that the index names, so that unpickling runs none of them."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if not _RECORDS.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it holds {show(f'{module}.{name}')}, and manylora runs no code from a file")
        return type("Record", (_Record,), {})  # a new class each time, since a pickle can also modify a class


def _read_index(data: bytes) -> dict[str, tuple[tuple[int, ...], list[tuple[tuple[int, ...], str, int, int]]]]:
    """Returns each tensor's shape and chunks. A chunk is (offsets in the tensor, file, first byte, size)."""
    for operation, argument, _ in pickletools.genops(data):  # the unpickler would allocate whatever these claim
        if operation.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(data):
            raise ValueError(f"it claims {argument:,} bytes or objects")
    index = _IndexUnpickler(io.BytesIO(data)).load()
    entries = index.state_dict_metadata.items()
    tensors: dict[str, Any] = {name: (_integers(entry.size), []) for name, entry in entries if hasattr(entry, "size")}
    for place, stored in index.storage_data.items():
        if place.fqn in tensors:
            if getattr(stored, "transform_descriptors", None) or {type(place.fqn), type(stored.relative_path)} != {str}:
                raise ValueError("its chunks are compressed, or have no names")
            span = _integers((stored.offset, stored.length))
            tensors[place.fqn][1].append((_integers(place.offset), stored.relative_path, *span))
    return {name: entry for name, entry in tensors.items() if isinstance(name, str)}


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(integer("a size or an offset", value, 0, 2**62) for value in values)


def open_torch_dist(origin: str, members: dict[str, Member], skipped: re.Pattern[str]) -> list[Chunked]:
    member = _member(origin, members, ".metadata")
    data = member.read()
    try:
        index = _read_index(data)
    except Exception as error:  # a damaged pickle may raise anything
        cause = " ".join(str(error).split())[:200]
        raise ManyLoraError(f"{member.label} is truncated or is not a checkpoint's index: {cause}") from None
    tensors = []
    for name, (shape, places) in index.items():
        if not skipped.match(name):
            tensors.append(Chunked(origin, name, shape, []))
            for offsets, file, start, size in places:
                values = open_pickle(_member(origin, members, file).part(start, size)).get("")
                fits = values and len(offsets) == len(values.shape) == len(shape) and values.dtype in FLOAT_TYPES
                if not values or not fits or any(map(int.__gt__, map(int.__add__, offsets, values.shape), shape)):
                    raise ManyLoraError(f"{origin}: a chunk of {show(name)} is not floats within {show(shape)}")
                if all(values.shape):
                    tensors[-1].chunks.append(Chunk(offsets, replace(values, name=name)))
    return tensors
