"""The workloads of cpu.py, and the models and adapters that they run on. The adapters hold random weights."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from manylora.bench.workload import Request, mixed
from manylora.formats.detect import open_model
from manylora.formats.random_weights import random_model
from manylora.tools.random_adapters import write_random_loras

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
LLAMA_1B |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}
KINDS = {"full": ([8, 16, 32, 64], []), "dora": ([8, 16, 32, 64], []), "16": ([16], []), "small": ([8], ["q", "v"])}
AT_ONCE = 32


@dataclass(frozen=True)
class Workload:
    requests: int = 32
    adapters: int = 0
    prompt: range = range(64, 65)
    answer: range = range(64, 65)
    kind: str = "full"
    mix: str = "distinct"
    is_1b: bool = False

    def draw(self, seed):
        """A new seed changes only the prompts' tokens, so that no prefix cache helps."""
        shapes, tokens = random.Random(0), random.Random(seed)
        lengths = [(shapes.choice(self.prompt), shapes.choice(self.answer)) for _ in range(self.requests)]
        requests = [Request(tokens.choices(range(100, 49000), k=prompt), answer) for prompt, answer in lengths]
        return mixed(requests, self.mix, list(map(str, range(self.adapters))), shapes).requests

    @property
    def names(self):
        return sorted({request.adapter for request in self.draw(0)} - {None}, key=int)

    def warm_up(self):
        return [replace(request, prompt=request.prompt[:4], new_tokens=2) for request in self.draw(-1)[:AT_ONCE]]

    def model(self, root):
        if not self.is_1b:
            return open_model(download())
        (root / "1b.json").write_text(json.dumps(LLAMA_1B))
        return random_model(root / "1b.json")

    def adapter_folder(self, root):
        folder = root / f"{'1b' if self.is_1b else '135m'}-{self.kind}-{self.adapters}"
        if not folder.exists():
            write_random_loras(folder, model := self.model(root), self.names, *KINDS[self.kind])
            for name in self.names if self.kind == "dora" else ():
                _add_magnitudes(folder / name, model)
        return folder


WORKLOADS = {
    "single": Workload(1, 1, answer=range(128, 129), kind="16"),
    "base": Workload(),
    "one": Workload(adapters=1, kind="16"),
    "four": Workload(adapters=4),
    "distinct": Workload(adapters=32),
    "dora": Workload(adapters=32, kind="dora"),
    "thousand": Workload(128, 1000, range(8, 129), range(8, 129), "small", "zipf"),
    "long": Workload(2, 2, range(2048, 2049)),
    "long-base": Workload(2, 0, range(2048, 2049)),
    "1b": Workload(8, 8, range(16, 17), range(16, 17), is_1b=True),
    "1b-base": Workload(8, 0, range(16, 17), range(16, 17), is_1b=True),
    "1b-single": Workload(1, 1, range(16, 17), range(32, 33), "16", is_1b=True),
}


def download():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _add_magnitudes(adapter, model):
    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    magnitudes = {
        f"base_model.model.{tensor.name.removesuffix('weight')}lora_magnitude_vector": tensor.read().float().norm(dim=1)
        for tensor in model.tensors.values()
        if "_proj" in tensor.name
    }
    save_file({key: values.clone() for key, values in load_file(weights).items()} | magnitudes, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
