"""The peak memory of `manylora merge` on a random Llama of 4 GB. It needs 9 GB of disk in FOLDER.

python benchmarks/merge_memory.py FOLDER
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, FFN, LAYERS, VOCAB, RANK = 4096, 11008, 5, 128256, 64
SHAPES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
SHAPES |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
# A child's ru_maxrss starts at its parent's size, so it reports its own high-water mark.
MERGE = """import sys, pathlib, manylora
print(manylora.merge(*sys.argv[1:]))
print(*(line for line in pathlib.Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line))"""


def random(rows: int, columns: int) -> torch.Tensor:
    return (torch.randn(min(rows, 256), columns) / 50).bfloat16().repeat(max(rows // 256, 1), 1)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        model, adapter, output = (Path(scratch, name) for name in ("model", "adapter", "merged"))
        weights = {f"{name}.weight": random(VOCAB, HIDDEN) for name in ("model.embed_tokens", "lm_head")}
        norms, factors = ["model.norm"], {}
        for layer in (f"model.layers.{number}" for number in range(LAYERS)):
            norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
            for name, (outputs, inputs) in SHAPES.items():
                weights[f"{layer}.{name}.weight"] = random(outputs, inputs)
                factors[f"{layer}.{name}.lora_A.weight"] = random(RANK, inputs)
                factors[f"{layer}.{name}.lora_B.weight"] = random(outputs, RANK)
        weights |= {f"{name}.weight": torch.ones(HIDDEN, dtype=torch.bfloat16) for name in norms}
        config = {"model_type": "llama", "num_hidden_layers": LAYERS, "vocab_size": VOCAB}
        for folder, prefix, tensors, fields in (
            (model, "", weights, config),
            (adapter, "adapter_", factors, {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}),
        ):
            folder.mkdir()
            save_file(tensors, folder / f"{prefix}model.safetensors")
            (folder / f"{prefix}config.json").write_text(json.dumps(fields))
        subprocess.run([sys.executable, "-c", MERGE, model, adapter, output], check=True)


if __name__ == "__main__":
    main()
