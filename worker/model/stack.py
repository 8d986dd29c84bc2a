"""What every forward pass shares: the residual stream, and a rank's layers with their caches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from manylora.kernels.interface import Kernels, Norm, Routing
from manylora.model.layout import Layout
from manylora.worker.comm.groups import TPGroup
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.positions import attention_by_layer
from manylora.worker.model.sublayers import Layer, Sublayers
from manylora.worker.model.weights import Weights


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


class LayerStack(ABC):
    """A rank's layers. `forward` takes the first rows of `residual` through them, in place.

    A step may be recorded once and then replayed on other tokens. So `forward` may do nothing to tensors but call
    kernels and collectives, on buffers that are allocated once.
    """

    def __init__(
        self, weights: Weights, numbers: range, layout: Layout, kernels: Kernels, group: TPGroup, max_tokens: int
    ) -> None:
        self._weights = weights
        self._numbers = numbers
        self._layout = layout
        self._kernels = kernels
        self.residual = kernels.buffer(max_tokens, layout.spec.hidden_size, torch.float32)
        self._rows = max_tokens if numbers else 0  # a stage with none of these layers only passes the residual on
        self._sublayers = Sublayers(layout, kernels, group, self._rows)
        self._x = kernels.buffer(self._rows, layout.spec.hidden_size)
        self._mlp_x = kernels.buffer(self._rows, layout.spec.hidden_size)  # the MLP's own input in a parallel layer

    def attach(self, caches: Sequence[tuple[Tensor, int]], max_model_len: int) -> None:
        """Gives each layer its cache, with the number of its block table, and position tables for that many tokens."""
        weights = [layer for layer in self._weights.layers if layer.number in self._numbers]
        attentions = attention_by_layer(self._layout, self._numbers, self._weights, max_model_len, self._kernels.device)
        self.layers = [
            Layer(own, attention, *cache) for own, attention, cache in zip(weights, attentions, caches, strict=True)
        ]

    @abstractmethod
    def forward(self, inputs: Inputs) -> None: ...

    def _begin(self, inputs: Inputs) -> tuple[Residual, Tensor]:
        """Returns this step's residual, and its buffer for a sublayer's input."""
        count = len(inputs.tokens)
        return Residual(self.residual[:count], self._kernels, inputs.routing), self._x[:count]
