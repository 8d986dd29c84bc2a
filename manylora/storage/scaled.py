"""A matrix whose rows and columns are multiplied by factors as it is read."""

from torch import Tensor

from manylora.protocol.wire import record
from manylora.storage.tensors import Computed, LazyTensor


@record()
class Scaled(Computed):
    path: str
    shape: tuple[int, int]
    original: LazyTensor
    axis: int
    factors: LazyTensor  # one for each index along the axis

    def compute(self, rows: range, columns: range) -> Tensor:
        factors = self.factors.read((rows, columns)[self.axis])
        return self.original.read(rows, columns).float() * factors.unsqueeze(1 - self.axis)


def scaled(matrix: LazyTensor, axis: int, factors: LazyTensor | None) -> LazyTensor:
    if factors is None:
        return matrix
    rows, columns = matrix.shape
    return Scaled(matrix.source.path, (rows, columns), matrix, axis, factors).view(matrix.name)
