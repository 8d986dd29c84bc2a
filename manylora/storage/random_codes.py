"""A random matrix in any quantised form, for measuring and sizing a model of which there is only a config."""

import functools

import torch
from torch import Tensor

from manylora.model.weight_format import WeightFormat
from manylora.protocol.wire import record
from manylora.storage.quantised import Parts, Quantised
from manylora.storage.tensors import NOISE_PERIOD

_REACH = 3  # the deviations that the codes span on each side of the zero


@functools.lru_cache(4)
def _stretch(format: WeightFormat) -> Tensor:
    """Returns the codes of normally distributed numbers. They are rounded once, and then only copied."""
    values, middle = torch.randn(NOISE_PERIOD, generator=torch.Generator().manual_seed(0)), format.middle
    values = (values * middle / _REACH).round_().clamp_(1 - middle, middle - 1)
    if format.codes == "fp8":
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    return (values + middle).to(torch.uint8)


@record()
class RandomCodes(Quantised):
    """Rounded noise with one scale. A table must be evenly spaced, like an integer's values."""

    path: str
    shape: tuple[int, int]
    format: WeightFormat
    group_size: int
    is_shuffled: bool
    start: int  # the first code's place in the stretch that repeats
    deviation: float

    def shuffled_groups(self, columns: range) -> Tensor | None:
        count = -(-self.shape[1] // self.group_size)
        return torch.arange(columns.start, columns.stop) % count if self.is_shuffled else None

    def read_parts(self, rows: range, columns: range, groups: range, device: torch.device) -> Parts:
        middle, shape, width = self.format.middle, (len(rows), len(groups)), self.shape[1]
        first, count = (self.start + rows.start * width) % NOISE_PERIOD, len(rows) * width
        codes = _stretch(self.format).repeat((first + count) // NOISE_PERIOD + 1)[first : first + count]
        scales = torch.full(shape, _REACH * self.deviation / middle, dtype=getattr(torch, self.format.scale_type))
        zeros = torch.full(shape, middle, dtype=torch.uint8) if self.format.has_zeros else None
        return codes.view(-1, width)[:, columns.start : columns.stop], scales, zeros
