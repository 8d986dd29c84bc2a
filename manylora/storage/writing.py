"""Writes tensors to files a band of rows at a time, so that a model never has to fit in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show
from manylora.protocol.uploads import SAFETENSORS_TYPES
from manylora.storage.tensors import LazyTensor, bands, raw_bytes

OnProgress = Callable[[int, int], None]  # called with the work done so far, and the total


class Progress:
    def __init__(self, total: int, report: OnProgress | None) -> None:
        self._done, self._total, self._report = 0, total, report

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._report:
            self._report(min(self._done, self._total), self._total)

    def finish(self) -> None:
        self.advance(self._total)


@dataclass(frozen=True)
class Streamed:
    """A tensor to write. Calling `bands` yields its rows in order, a few at a time."""

    shape: tuple[int, ...]
    dtype: str
    bands: Callable[[], Iterable[Tensor]]

    @classmethod
    def copying(cls, tensor: LazyTensor, dtype: str | None) -> "Streamed":
        if len(tensor.require(tensor.shape, "").shape) not in (1, 2) or not all(tensor.shape):
            raise ManyLoraError(f"{tensor.label} has shape {list(tensor.shape)}; expected a vector or a matrix")
        rows = bands(range(tensor.shape[0]), math.prod(tensor.shape[1:]))
        return cls(tensor.shape, dtype or tensor.dtype, lambda: map(tensor.read, rows))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(getattr(torch, self.dtype).itemsize)


def in_units(size: int) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} bytes"


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())


def rounded(values: Tensor, dtype: str, name: str) -> Tensor:
    stored = values.to(getattr(torch, dtype))
    if not all(extreme.isfinite() for extreme in stored.aminmax()):
        if values.isfinite().all():
            raise ManyLoraError(
                f"{show(name)} has values too large for {dtype}; use --storage-type bfloat16 or float32"
            )
        raise ManyLoraError(f"{show(name)} holds NaN or infinite values; did its training diverge?")
    return stored


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def write_safetensors(path: Path, tensors: Mapping[str, Streamed], progress: Progress) -> None:
    """Writes a safetensors file by hand, because the library needs all the tensors in memory at once."""
    # The widest types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -getattr(torch, item[1].dtype).itemsize)
    codes, end = {name: code for code, name in SAFETENSORS_TYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, tensor in ordered:
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in ordered:
            for band in tensor.bands():
                file.write(raw_bytes(rounded(band, tensor.dtype, name)))
                progress.advance(band.numel())
