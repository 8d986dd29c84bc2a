"""What the GPU benchmarks share: a model and adapters that hold random numbers, and an engine with room for them."""

import contextlib
import json
import random
import tempfile
import time
from pathlib import Path

import torch

from manylora import LLM
from manylora.formats.canonical import Adapter, Changes, Lora, Term
from manylora.formats.random_weights import random_model
from manylora.model.spec import modules_of
from manylora.storage.tensors import LazyTensor, Noise

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16


def seconds(action):
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - started


def name_of(adapter):
    """An adapter is (number, rank), or None for the base model."""
    return adapter and f"a{adapter[0]}r{adapter[1]}"


class Model:
    def __init__(self, config):
        self.config = config
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "config.json")
            file.write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16", **config}))
            self.checkpoint = random_model(file)
        self.spec = spec = self.checkpoint.spec
        modules = modules_of(spec).items()
        self.linears = {each: spec.shape(axes) for each, axes in modules if len(axes) == 2 and each[0] is not None}
        self.per_rank = sum(map(sum, self.linears.values()))  # an adapter's parameters

    def prompt(self, length):
        return random.choices(range(self.spec.vocab_size), k=length)

    def adapter(self, number, rank):
        """Returns a LoRA on every linear that changes the weights by about a fifth at rank 16."""
        noise = Noise("a random adapter", "bfloat16", 0, 0.16 * self.spec.hidden_size**-0.25)
        rng = random.Random(f"{number} {rank}")  # so that every engine gets the same adapter

        def factor(*shape):
            return LazyTensor.at("a factor", noise, "bfloat16", DTYPE.itemsize * rng.randrange(1 << 19), shape)

        loras = (Lora(each, (Term(factor(rank, i), factor(o, rank), 2),)) for each, (o, i) in self.linears.items())
        return Adapter(changes=Changes(vocab_size=self.spec.vocab_size, loras=tuple(loras)))

    @contextlib.contextmanager
    def engine(self, batches, rows, length, **options):
        """Yields an engine that has the adapters of all these batches, and room for those of any one."""
        batches = [set(adapters) - {None} for adapters in batches]
        ranks = max(sum(rank for _, rank in adapters) for adapters in batches)
        room = (ranks + 64) * self.per_rank * DTYPE.itemsize
        sizes = {"max_batch_size": rows, "max_model_len": length, "adapter_cache_bytes": room}
        with LLM(self.checkpoint, gpu_memory_utilization=0.92, **sizes, **options) as llm:
            for adapter in set().union(*batches):
                llm.add_adapter(name_of(adapter), self.adapter(*adapter))
            yield llm
