"""Weights as plain row-major tensors, for the back ends that multiply with torch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from manylora.kernels.interface import FloatWeight, Kernels, Weight


class DenseWeight(FloatWeight):
    def __init__(self, values: Tensor) -> None:
        self.values, self.shape = values, (values.shape[0], values.shape[1])
        self.tensors = [values]

    def write(self, first_row: int, rows: Tensor) -> None:
        self.values[first_row : first_row + len(rows)] = rows


def dense(weight: Weight) -> Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.values


class DenseKernels(Kernels):
    def new_weights(self, count: int, rows: int, columns: int) -> tuple[FloatWeight, ...]:
        return tuple(map(DenseWeight, torch.empty(count, rows, columns, dtype=self.dtype, device=self.device)))


class HostCopy:
    """Copies of weights in host memory, so that the device's can be freed. Their tensors stay valid, but move."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        every = (tensor.untyped_storage() for weight in weights for tensor in weight.tensors)
        storages = {storage.data_ptr(): storage for storage in every}
        self._pairs = [(own, torch.UntypedStorage(own.nbytes()).copy_(own)) for own in storages.values()]

    def free_device(self) -> None:
        for own, _ in self._pairs:
            own.resize_(0)

    def restore(self) -> None:
        for own, copy in self._pairs:
            own.resize_(copy.nbytes())
            own.copy_(copy)
