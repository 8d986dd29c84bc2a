"""The sources' part of a step. They pass through the encoder's stages, and the result through the decoder's."""

from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER
from manylora.worker.comm.groups import Group, Link
from manylora.worker.model.ends import Ends
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.layers import Layers
from manylora.worker.model.weights import Weights


class Encoder:
    def __init__(
        self, weights: Weights, layout: Layout, kernels: Kernels, group: Group, ends: Ends, max_tokens: int
    ) -> None:
        self._layout, self._kernels, self._ends = layout, kernels, ends
        self._layers = Layers(weights, layout.encoder_layers, layout, kernels, group, max_tokens)
        self._final_norm = weights.norms.get(f"{ENCODER}final_norm")
        rows = max_tokens * bool(layout.decoder_layers)
        self._encoded, self._kv = (
            kernels.buffer(rows, width) for width in (layout.spec.hidden_size, 2 * len(layout.axes["kv"]))
        )

    def attach(self, cache: Tensor, max_model_len: int) -> None:
        """An encoder layer's KV is dead once the layer has run. So they all borrow the source's blocks in one cache,
        which a decoder layer may then fill with its own."""
        self._layers.attach([cache] * len(self._layout.encoder_layers), max_model_len)

    def run(self, inputs: Inputs, decoder: Layers, previous: Link | None, following: Link | None) -> None:
        count = len(inputs.tokens)
        residual = self._layers.residual[:count]
        if self._layout.is_first_stage:
            self._ends.embed(residual, inputs, ENCODER)
        elif previous:
            previous.receive(residual)
        if self._layout.encoder_layers:
            self._layers.forward(inputs.batch, inputs.routing)
        if self._final_norm:
            self._kernels.norm(residual, residual, None, self._final_norm, inputs.routing)
        if following:
            following.send(residual)
        if self._layout.decoder_layers:
            self._kernels.add(self._encoded[:count], residual)
            decoder.store_source(self._kv[:count], self._encoded[:count], inputs.batch, inputs.routing)
