"""Quantises a floating-point matrix as it is read. Groups span the whole matrix, so any TP gets the same codes."""

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.model.kv_spec import FP8_LARGEST
from manylora.model.weight_format import WeightFormat
from manylora.protocol.wire import record
from manylora.storage.quantised import Parts, Quantised
from manylora.storage.tensors import LazyTensor

# By bits: the codes that a group's largest weight is tried at, as distances from the zero. The least error wins.
_REACHES = {4: (8, 7.6, 8.4, 8.8, 7.2), 8: (128, 127, 126, 125, 124)}


@record()
class Rounded(Quantised):
    path: str
    shape: tuple[int, int]
    format: WeightFormat  # of integers with no zeros, or of fp8
    group_size: int
    original: LazyTensor

    def read_parts(self, rows: range, columns: range, groups: range, device: torch.device) -> Parts:
        whole = range(groups.start * self.group_size, min(groups.stop * self.group_size, self.shape[1]))
        values = self.original.read(rows, whole).to(device).float()
        values = torch.nn.functional.pad(values, (0, -len(whole) % self.group_size)).reshape(len(rows), len(groups), -1)
        codes, scales = _to_integers(values, self.format) if self.format.is_integer else _to_fp8(values)
        if not scales.isfinite().all():
            raise ManyLoraError(f"{self.original.label} holds NaN, or a value that is too large to quantise")
        return codes.flatten(1)[:, columns.start - whole.start : columns.stop - whole.start], scales[:, :, 0], None


def _to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(2, keepdim=True) / FP8_LARGEST
    values = (groups / scales).nan_to_num_().clamp_(-FP8_LARGEST, FP8_LARGEST)
    return values.to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_integers(groups: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """The lowest code lies further from the zero than the highest, so a scale's sign gives it the largest weight."""
    middle, dtype = format.middle, getattr(torch, format.scale_type)
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    largest = torch.where(high > -low, high, low)

    def levels(scales: Tensor) -> Tensor:
        return (groups * scales.reciprocal().nan_to_num_(0, 0, 0)).round_().clamp_(-middle, middle - 1)

    tried = torch.stack([(largest / -reach).to(dtype).float() for reach in _REACHES[format.bits]])
    errors = [torch.linalg.vector_norm(levels(each).mul_(each).sub_(groups), dim=2, keepdim=True) for each in tried]
    scales = tried.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return levels(scales).add_(middle).to(torch.uint8), scales.to(dtype)


def rounded(original: LazyTensor, format: WeightFormat, group_size: int | None) -> LazyTensor:
    """Returns the quantised form of a matrix. With no `group_size`, a row is one group."""
    rows, columns = original.shape
    return Rounded(original.source.path, (rows, columns), format, group_size or columns, original).view(original.name)
