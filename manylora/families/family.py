"""What a family is: a function from its config to a spec, and a table of tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from manylora.fields import Fields
from manylora.spec import ModelSpec

# Limits far above any real model's, so that a damaged config is refused at once.
MAX_LAYERS, MAX_HEAD_SIZE = 4096, 1024
MAX_VOCAB_SIZE = 2**24  # token ids travel between ranks as float32

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu_squared",
}


@dataclass(frozen=True)
class Family:
    parse: Callable[[Fields], ModelSpec]
    paths: Mapping[str, str]  # our module name -> its path in transformers' model, with {layer}
    buffers: tuple[str, ...] = ()  # endings of tensors that old checkpoints hold but that follow from the config

    def path(self, layer: int | None, module: str) -> str:
        return self.paths[module].format(layer=layer)


def activation(config: Fields, key: str, default: str) -> str:
    return _ACTIVATIONS[config.choice(key, default, _ACTIVATIONS)]
