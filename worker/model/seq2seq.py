"""The forward pass of an encoder-decoder model: cross-attention, post-norms, bottleneck adapters and the encoder."""

from dataclasses import replace

import torch
from torch import Tensor

from manylora.kernels.interface import Kernels, Routing
from manylora.model.layout import Layout
from manylora.model.spec import ENCODER, STACK_DEPTH
from manylora.worker.comm.groups import Link, TPGroup
from manylora.worker.model.ends import Ends
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.residual import Residual
from manylora.worker.model.stack import LayerStack
from manylora.worker.model.sublayers import Layer
from manylora.worker.model.weights import Weights


class Seq2SeqLayers(LayerStack):
    """A rank's layers of the encoder, or its layers of the decoder.

    A sublayer is named by its site: "attention", "cross" or "mlp".
    """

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
        for layer in self._layers:
            self._read(h, x, layer, "attention")
            self._add(h, self._sublayers.attention(x, layer, inputs), layer, "attention", routing)
            if layer.weights.cross:
                self._read(h, x, layer, "cross")
                self._add(h, self._sublayers.cross_attention(x, layer, inputs), layer, "cross", routing)
            self._read(h, x, layer, "mlp")
            self._add(h, self._sublayers.mlp(x, layer, inputs), layer, "mlp", routing)
            if routing and "language" in routing.bottlenecks:
                h.norm_into(x, layer.weights.norms["language_norm"])
                self._bottleneck(h.values, x, layer, "language", routing)
        h.flush()

    def store_source(self, kv: Tensor, encoded: Tensor, inputs: Inputs) -> None:
        """Projects the encoder's output to the keys and values that cross-attention will read. `kv` is scratch."""
        for layer in self._layers:
            assert layer.weights.cross is not None
            self._kernels.linear(kv, encoded, layer.weights.cross.kv, inputs.routing)
            self._kernels.store_kv(kv, layer.cache, inputs.batch, replace(layer.cross_attention, heads=0))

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


class Encoder:
    """Runs a step's new sources through the encoder's stages, and hands the output to every stage of the decoder."""

    def __init__(
        self,
        weights: Weights,
        layout: Layout,
        kernels: Kernels,
        group: TPGroup,
        ends: Ends,
        decoder: Seq2SeqLayers,
        max_tokens: int,
    ) -> None:
        self._layout = layout
        self._kernels = kernels
        self._ends = ends
        self._decoder = decoder
        self._layers = Seq2SeqLayers(weights, layout.encoder_layers, layout, kernels, group, max_tokens)
        self._final_norm = weights.norms.get(f"{ENCODER}final_norm")
        rows = max_tokens if layout.decoder_layers else 0
        self._encoded = kernels.buffer(rows, layout.spec.hidden_size)
        self._kv = kernels.buffer(rows, 2 * len(layout.axes["kv"]))

    def attach(self, cache: Tensor, max_model_len: int) -> None:
        """Gives all encoder layers the same cache, since a layer's KV is not needed once the layer has run.

        They write to the source's blocks, which a decoder layer may then fill with its cross-attention KV.
        """
        self._layers.attach([cache] * len(self._layout.encoder_layers), max_model_len)

    def run(self, inputs: Inputs, previous: Link | None, following: Link | None) -> None:
        count = len(inputs.tokens)
        residual = self._layers.residual[:count]
        if self._layout.is_first_stage:
            self._ends.embed(residual, inputs, ENCODER)
        elif previous:
            previous.receive(residual)
        if self._layout.encoder_layers:
            self._layers.forward(inputs)
        if self._final_norm:
            self._kernels.norm(residual, residual, None, self._final_norm, inputs.routing)
        if following:
            following.send(residual)
        if self._layout.decoder_layers:
            self._kernels.add(self._encoded[:count], residual)
            self._decoder.store_source(self._kv[:count], self._encoded[:count], inputs)
