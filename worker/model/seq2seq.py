"""The forward pass of an encoder-decoder model: cross-attention, post-norms, bottleneck adapters and the encoder."""

from dataclasses import replace

import torch
from torch import Tensor

from manylora.kernels.interface import Kernels, Routing
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER, STACK_DEPTH
from manylora.worker.comm.groups import Communicator, TPGroup
from manylora.worker.model.ends import Ends
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.stack import LayerStack, Residual
from manylora.worker.model.sublayers import Layer
from manylora.worker.model.weights import Weights


class Seq2SeqLayers(LayerStack):
    """A rank's layers of the encoder or of the decoder. A sublayer's `site` is "attention", "cross" or "mlp"."""

    def __init__(
        self, weights: Weights, numbers: range, layout: Layout, kernels: Kernels, group: TPGroup, max_tokens: int
    ) -> None:
        super().__init__(weights, numbers, layout, kernels, group, max_tokens)
        self._post_norms = layout.spec.post_norms
        self._sum = kernels.buffer(self._rows, layout.spec.hidden_size, torch.float32)

    def forward(self, inputs: Inputs) -> None:
        """For each sublayer f: h = scale * h + f(norm(h)), or with post-norms h = norm(scale * h + f(h))."""
        h, x = self._begin(inputs)
        routing = inputs.routing
        for layer in self.layers:
            self._read(h, x, layer, "attention")
            self._add(h, self._sublayers.mixer(x, layer, inputs), layer, "attention", routing)
            if layer.weights.cross:
                self._read(h, x, layer, "cross")
                self._add(h, self._sublayers.cross_attention(x, layer, inputs), layer, "cross", routing)
            self._read(h, x, layer, "mlp")
            self._add(h, self._sublayers.mlp(x, layer, inputs), layer, "mlp", routing)
            if routing and "language" in routing.bottlenecks:
                h.norm_into(x, layer.weights.norms["language_norm"])
                self._bottleneck(h.values, x, layer, "language", routing)
        h.flush()

    def _read(self, h: Residual, x: Tensor, layer: Layer, site: str) -> None:
        """Writes a sublayer's input to x, and then scales the residual."""
        if self._post_norms:
            self._kernels.add(x, h.values)
        else:
            h.norm_into(x, layer.weights.norms[f"{site}_norm"])
        if (scale := self._layout.spec.layers[layer.weights.number].residual_scale) != 1:
            self._kernels.add(h.values, h.values, None, scale)

    def _add(self, h: Residual, update: Tensor, layer: Layer, site: str, routing: Routing | None) -> None:
        """Adds a sublayer's output to the residual, with the bottleneck adapters and the post-norm at that site."""
        if routing and routing.bottlenecks:
            self._adapt(h, update, layer, site, routing)
        h.add(update)
        if self._post_norms:
            h.norm_into(h.values, layer.weights.norms[f"{site}_norm"])

    def _adapt(self, h: Residual, update: Tensor, layer: Layer, site: str, routing: Routing) -> None:
        """Adds the output of each bottleneck at this site to `update`, from the bottom of the stack up."""
        x, total = self._x[: len(update)], self._sum[: len(update)]
        for depth in range(STACK_DEPTH):
            if (name := f"{site}_output.{depth}") in routing.bottlenecks:
                self._bottleneck(update, update, layer, name, routing)
            if (name := f"{site}_sum.{depth}") in routing.bottlenecks:
                if self._post_norms:
                    self._kernels.add(total, h.values, update)
                    self._kernels.norm(x, total, None, layer.weights.norms[f"{site}_norm"], routing)
                else:
                    self._kernels.add(x, h.values, update)
                self._bottleneck(update, x, layer, name, routing)

    def _bottleneck(self, out: Tensor, x: Tensor, layer: Layer, name: str, routing: Routing) -> None:
        """out += bottleneck(x). Every TP rank holds the whole bottleneck, so this needs no collective."""
        cell = self._layout.cell((layer.weights.number, name))
        assert cell is not None
        self._kernels.bottleneck(out, x, cell, routing)


class Encoder(Seq2SeqLayers):
    """A rank's encoder layers, which may be none. Every stage has an Encoder, to pass the output on to the decoder."""

    def __init__(self, weights: Weights, layout: Layout, kernels: Kernels, group: TPGroup, max_tokens: int) -> None:
        super().__init__(weights, layout.encoder_layers, layout, kernels, group, max_tokens)
        rows = max_tokens if layout.decoder_layers else 0
        self._encoded = kernels.buffer(rows, layout.spec.hidden_size)
        self._kv = kernels.buffer(rows, 2 * len(layout.axes["kv"]))

    def run(self, inputs: Inputs, ends: Ends, decoder: LayerStack, peers: Communicator) -> None:
        """Encodes a step's new sources, and stores the keys and values that cross-attention will read."""
        kernels, count = self._kernels, len(inputs.tokens)
        residual, encoded, kv = self.residual[:count], self._encoded[:count], self._kv[:count]
        if self._layout.is_first_stage:
            ends.embed(residual, inputs, ENCODER)
        elif peers.previous:
            peers.previous.receive(residual)
        if self.layers:
            self.forward(inputs)
        if final_norm := self._weights.norms.get(f"{ENCODER}final_norm"):
            kernels.norm(residual, residual, None, final_norm, inputs.routing)
        if peers.following:
            peers.following.send(residual)
        if decoder.layers:
            kernels.add(encoded, residual)
        for layer in decoder.layers:
            assert layer.weights.cross is not None
            kernels.linear(kv, encoded, layer.weights.cross.kv, inputs.routing)
            kernels.store_kv(kv, layer.cache, inputs.batch, replace(layer.cross_attention, heads=0))
