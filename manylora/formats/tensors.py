"""Tensors that stay in their file until a rank reads its own slice."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from manylora.errors import ManyLoraError, show
from manylora.formats.files import reading
from manylora.wire import record

_FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@record
@dataclass(frozen=True)
class LazyTensor:
    """A row-major vector or matrix at `offset` in a file."""

    name: str
    path: str
    version: tuple[int, int]  # the file's size and modification time when its header was read
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def require_floats(self) -> None:
        if self.dtype not in _FLOAT_TYPES.values():
            raise ManyLoraError(
                f"{self.path}: {show(self.name)} has type {self.dtype}; expected float32, float16 or bfloat16 "
                "(quantised weights are not supported)"
            )

    def read(self, rows: range, columns: range | None = None) -> torch.Tensor:
        """Reads no other bytes. The file is not mapped: one that shrinks must give an error, not a crash."""
        dtype: torch.dtype = getattr(torch, self.dtype)
        row_bytes = (self.shape[1] if columns is not None else 1) * dtype.itemsize
        values = torch.empty((len(rows),) if columns is None else (len(rows), len(columns)), dtype=dtype)
        target = values.view(-1).view(torch.uint8).numpy().data
        start = self.offset + rows.start * row_bytes + (columns.start * dtype.itemsize if columns else 0)
        piece = len(target) if len(target) == len(rows) * row_bytes else len(target) // len(rows)
        with reading(self.path), Path(self.path).open("rb", buffering=0) as file:
            complete = all(
                _read_into(file.fileno(), target[at : at + piece], start + index * row_bytes)
                for index, at in enumerate(range(0, len(target), piece))
            )
            if not complete or _version(file.fileno()) != self.version:
                raise ManyLoraError(f"{self.path} has changed since it was opened; load it again")
        return values


def _read_into(descriptor: int, target: memoryview, offset: int) -> bool:
    while target and (count := os.preadv(descriptor, [target], offset)):
        target, offset = target[count:], offset + count
    return not target


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    with reading(path), path.open("rb") as file:
        version = _version(file.fileno())
        if file.read(23) == b"version https://git-lfs":
            raise ManyLoraError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
        try:
            with safe_open(path, "numpy"):  # checks the header against the file, but does not reveal the offsets
                file.seek(0)
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, version[0])))
        except (SafetensorError, ValueError) as error:
            raise ManyLoraError(f"{path} is truncated or is not a safetensors file ({error}); copy it again") from None
    return {
        name: LazyTensor(
            name,
            str(path),
            version,
            8 + length + entry["data_offsets"][0],
            _FLOAT_TYPES.get(entry["dtype"], entry["dtype"]),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }
