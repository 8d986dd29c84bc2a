"""A random matrix in any quantised form, for measuring and sizing a model of which there is only a config."""

import torch
from torch import Tensor

from manylora.model.weight_format import WeightFormat
from manylora.protocol.wire import record
from manylora.storage.quantised import Parts, Quantised
from manylora.storage.tensors import LazyTensor

_REACH = 3  # the deviations that the codes span on each side of the zero


@record()
class RandomCodes(Quantised):
    """Rounds noise with one scale. A table must be evenly spaced, like an integer's values."""

    path: str
    shape: tuple[int, int]
    format: WeightFormat
    group_size: int
    is_shuffled: bool
    noise: LazyTensor
    deviation: float

    def group_of(self, columns: range) -> Tensor:
        indices = torch.arange(columns.start, columns.stop)
        return indices % -(-self.shape[1] // self.group_size) if self.is_shuffled else indices // self.group_size

    def read_parts(self, rows: range, columns: range, groups: range, device: torch.device) -> Parts:
        middle, shape = self.format.middle, (len(rows), len(groups))
        scale = _REACH * self.deviation / middle
        values = (self.noise.read(rows, columns).float() / scale).round_().clamp_(-middle, middle - 1)
        is_fp8 = self.format.codes == "fp8"
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8) if is_fp8 else (values + middle).to(torch.uint8)
        zeros = torch.full(shape, middle, dtype=torch.uint8) if self.format.has_zeros else None
        return codes, torch.full(shape, scale, dtype=getattr(torch, self.format.scale_type)), zeros
