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
# Four of Qwen3-30B-A3B's 48 layers, with a small vocabulary, so that the head does not outweigh them.
EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 32}
EXPERTS |= {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
EXPERTS |= {"moe_intermediate_size": 768, "norm_topk_prob": True, "vocab_size": 49152, "tie_word_embeddings": True}
QWEN_3_5 = {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
QWEN_3_5 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "vocab_size": 248320}
QWEN_3_5 |= {"tie_word_embeddings": True}
SHAPES = {"1b": LLAMA_1B, "experts": EXPERTS, "qwen3.5": QWEN_3_5}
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
    shape: str | None = None  # of random weights, in place of SmolLM2
    warmed: int = AT_ONCE  # requests whose adapters are loaded before the clock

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
        return [replace(request, prompt=request.prompt[:4], new_tokens=2) for request in self.draw(-1)[: self.warmed]]

    def model(self, root):
        if not self.shape:
            return open_model(download())
        (config := root / f"{self.shape}.json").write_text(json.dumps({"dtype": "bfloat16"} | SHAPES[self.shape]))
        return random_model(config)

    def adapter_folder(self, root):
        folder = root / f"{self.shape or '135m'}-{self.kind}-{self.adapters}"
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
    "double": Workload(64, 64, warmed=64),
    "dora": Workload(adapters=32, kind="dora"),
    "thousand": Workload(128, 1000, range(8, 129), range(8, 129), "small", "zipf"),
    "long": Workload(2, 2, range(2048, 2049)),
    "long-base": Workload(2, 0, range(2048, 2049)),
    "1b": Workload(8, 8, range(16, 17), range(16, 17), shape="1b"),
    "1b-base": Workload(8, 0, range(16, 17), range(16, 17), shape="1b"),
    "1b-single": Workload(1, 1, range(16, 17), range(32, 33), "16", shape="1b"),
    "experts": Workload(8, 8, answer=range(32, 33), kind="16", shape="experts"),
    "experts-base": Workload(8, 0, answer=range(32, 33), shape="experts"),
    "qwen3.5": Workload(8, 0, answer=range(32, 33), shape="qwen3.5"),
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
