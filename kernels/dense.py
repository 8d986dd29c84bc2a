"""Weights as plain row-major tensors, for the back ends that multiply with torch."""

import torch
from torch import Tensor

from manylora.kernels.interface import Kernels, Weight


class DenseWeight(Weight):
    def __init__(self, values: Tensor) -> None:
        self.values, self.shape = values, (values.shape[0], values.shape[1])

    def write(self, first_row: int, rows: Tensor) -> None:
        self.values[first_row : first_row + len(rows)] = rows


def dense(weight: Weight) -> Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.values


class DenseKernels(Kernels):
    def new_weights(self, count: int, rows: int, columns: int) -> tuple[Weight, ...]:
        return tuple(map(DenseWeight, torch.empty(count, rows, columns, dtype=self.dtype, device=self.device)))
