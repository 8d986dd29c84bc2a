"""Opens files of named tensors: safetensors, and torch.save's two formats."""

import argparse
import io
import json
import struct
import threading
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open

from manylora.errors import ManyLoraError, show
from manylora.protocol.uploads import SAFETENSORS_TYPES
from manylora.storage.archives import MAX_MEMBERS, MAX_SMALL_FILE_BYTES, Member
from manylora.storage.files import reading, refuse_pointer
from manylora.storage.tensors import LazyTensor, dtype_name

MAX_UNZIPPED_PICKLE_BYTES = 1 << 30  # such a file has no index, so its tensors are read whole and sent to the ranks
ZIP_MAGIC = b"PK\x03\x04"
_MAX_NESTING = 8
_NOT_WEIGHTS = ("_extra_state", "weight_format")  # Transformer Engine's and bitsandbytes' bookkeeping
_loading = threading.Lock()  # torch has one list of allowed classes for the whole process


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and not head.startswith(ZIP_MAGIC)


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    member = Member.whole(path)
    head = member.head(9)
    is_pickle = head.startswith((ZIP_MAGIC, b"\x80\x02"))
    if is_safetensors(head) or (path.suffix == ".safetensors" and not is_pickle):
        return open_safetensors(member)[0]
    return open_pickle(member)


def open_safetensors(member: Member) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Returns the tensors and the metadata of a whole file."""
    path = member.file.path
    try:
        with reading(path), safe_open(path, "numpy"):  # checks the header, but does not reveal the offsets
            length = int.from_bytes(member.head(8), "little")
            header = json.loads(member.part(8, length).read())
    except (SafetensorError, ValueError) as error:
        raise ManyLoraError(f"{path} is truncated or is not a safetensors file ({error}); copy it again") from None
    tensors, metadata = {}, header.pop("__metadata__", None) or {}
    for name, entry in header.items():
        dtype = SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = LazyTensor.at(name, member.file, dtype, 8 + length + entry["data_offsets"][0], entry["shape"])
    return tensors, metadata


def open_pickle(member: Member) -> dict[str, LazyTensor]:
    """Opens a file from torch.save. The keys of nested dicts are joined with dots, and a lone tensor's key is empty."""
    refuse_pointer(head := member.head(32), member.label)
    with member.open() as handle:
        try:
            storages = _storages(handle) if head.startswith(ZIP_MAGIC) else None
            if storages is None and member.size > MAX_UNZIPPED_PICKLE_BYTES:
                raise ValueError("it is over 1 GiB, and has no index; save it again as safetensors")
            handle.seek(0)
            with _loading, torch.serialization.safe_globals([io.BytesIO, argparse.Namespace]):
                state = torch.load(handle, "cpu" if storages is None else "meta", weights_only=True)
        except Exception as error:  # torch raises many kinds, and its advice is to run the file's code
            cause = " ".join(str(error).split())[:200]
            if "Weights only load failed" in cause:
                raise ManyLoraError(
                    f"{member.label} holds more than tensors, or is damaged; manylora runs no code from a file"
                ) from None
            raise ManyLoraError(
                f"{member.label} is truncated or is not a file of tensors: {cause or repr(error)}"
            ) from None
    return {name: _lazy(name, values, member, storages) for name, values in _flattened(state, member.label).items()}


def _storages(handle: BinaryIO) -> dict[int, int]:
    """Maps each storage's offset in the file to its size. Since 1.6, torch writes a zip with uncompressed members."""
    storages = {}
    with zipfile.ZipFile(handle) as archive:
        for entry in archive.infolist():
            if not entry.filename.partition("/")[2].startswith("data/"):
                is_big_endian = entry.filename.endswith("/byteorder") and entry.file_size == len("big")
                if entry.file_size > MAX_SMALL_FILE_BYTES or is_big_endian:
                    raise ValueError(f"its {show(entry.filename)} is too large, or says big-endian")
            elif entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its tensors were compressed after saving; save it again")
            else:
                handle.seek(entry.header_offset)
                storages[entry.header_offset + 30 + sum(struct.unpack("<26xHH", handle.read(30)))] = entry.file_size
    return storages


def _flattened(state: Any, label: str) -> dict[str, torch.Tensor]:
    for key in ("state_dict", "model"):  # Lightning and fairseq put the weights there, beside settings and counters
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            if beside := [name for name, value in state.items() if isinstance(value, torch.Tensor) and value.ndim > 1]:
                raise ManyLoraError(f"{label} holds weights under {key!r}, and {show(beside[0])} beside them")
            state = state[key]
    tensors, pending = {}, [("", state, 0)]
    for name, value, depth in pending:
        if isinstance(value, dict) and depth < _MAX_NESTING and len(pending) + len(value) < MAX_MEMBERS:
            keys = [key for key in value if isinstance(key, str | int)]
            pending += [(f"{name}.{key}" if name else str(key), value[key], depth + 1) for key in keys]
        elif any(part in name for part in _NOT_WEIGHTS) or value is None:
            continue
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            tensors[name] = value
        else:
            raise ManyLoraError(f"{label} is not a dict of tensors: {show(name)} is of type {type(value).__name__}")
    return tensors


def _lazy(name: str, values: torch.Tensor, member: Member, storages: dict[int, int] | None) -> LazyTensor:
    start, size = getattr(values.untyped_storage(), "_checkpoint_offset", None), values.dtype.itemsize
    if values.is_meta and start is None:
        raise ManyLoraError(f"{member.label} holds no values for {show(name)}; was its model not loaded when saved?")
    span = 1 + sum((length - 1) * stride for length, stride in zip(values.shape, values.stride(), strict=True))
    needed = max(int(values.storage_offset()) + span, values.numel()) * size if values.numel() else 0
    # torch's offsets are right only if torch wrote the zip itself, so check them against the real members.
    if needed > (member.size if storages is None else storages.get(start or 0, 0)):
        raise ManyLoraError(
            f"{member.label} is damaged or was zipped again: it lacks the {needed:,} bytes of {show(name)}"
        )
    if storages is None or start is None:
        return LazyTensor.holding(name, member.label, values)
    offset = member.part(start, needed).offset + int(values.storage_offset()) * size
    return LazyTensor(name, member.file, dtype_name(values.dtype), offset, tuple(values.shape), values.stride())
