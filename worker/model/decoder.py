"""The forward pass of a decoder-only model's layers on one rank. h is the residual stream."""

from manylora.worker.model.inputs import Inputs
from manylora.worker.model.stack import LayerStack


class Decoder(LayerStack):
    def forward(self, inputs: Inputs) -> None:
        """h += mixer(norm(h)); h += mlp(norm(h))"""
        h, x = self._begin(inputs)
        for layer in self.layers:
            h.norm_into(x, layer.weights.norms["attention_norm"])
            h.add(self._sublayers.mixer(x, layer, inputs))
            h.norm_into(x, layer.weights.norms["mlp_norm"])
            h.add(self._sublayers.mlp(x, layer, inputs))
        h.flush()


class ParallelDecoder(LayerStack):
    """Layers whose attention and MLP both read the layer's input, as in Falcon."""

    def forward(self, inputs: Inputs) -> None:
        """h += attention(norm(h)) + mlp(norm(h))"""
        h, x = self._begin(inputs)
        shared_norm = self._layout.spec.shared_norm
        mlp_x = x if shared_norm else self._mlp_x[: len(x)]
        for layer in self.layers:
            h.norm_into(x, layer.weights.norms["attention_norm"])
            if not shared_norm:
                h.norm_into(mlp_x, layer.weights.norms["mlp_norm"])
            h.add(self._sublayers.mixer(x, layer, inputs))
            h.flush()  # the MLP is about to overwrite attention's output
            h.add(self._sublayers.mlp(mlp_x, layer, inputs))
        h.flush()
