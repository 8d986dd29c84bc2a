"""The residual stream of one step."""

from torch import Tensor

from manylora.kernels.interface import Kernels, Norm, Routing


class Residual:
    """The float32 sum of the embedding and every sublayer's output so far.

    `add` is deferred, because the norm kernel can add and normalise in one pass over the memory.
    """

    def __init__(self, values: Tensor, kernels: Kernels, routing: Routing | None) -> None:
        self.values = values  # [tokens, hidden]; lacks a deferred update
        self._kernels = kernels
        self._routing = routing
        self._deferred: Tensor | None = None

    def add(self, update: Tensor) -> None:
        """h += update. The update must stay unchanged until the next `norm_into` or `flush`."""
        assert self._deferred is None
        self._deferred = update

    def norm_into(self, out: Tensor, norm: Norm) -> None:
        """out = norm(h). `out` may be `values`."""
        self._kernels.norm(out, self.values, self._deferred, norm, self._routing)
        self._deferred = None

    def flush(self) -> None:
        """Brings `values` up to date."""
        if self._deferred is not None:
            self._kernels.add(self.values, self.values, self._deferred)
            self._deferred = None
