"""Two costs of the newer families, on random weights: python benchmarks/families.py. cpu.py has their speed."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from workloads import WORKLOADS

from manylora import LLM, SamplingParams
from manylora.formats.random_weights import random_model
from manylora.tools.random_adapters import write_random_loras

WINDOW = 512
GEMMA_3 = {"model_type": "gemma3_text", "num_hidden_layers": 26, "sliding_window": WINDOW, "num_key_value_heads": 1}
GEMMA_3 |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "head_dim": 256, "vocab_size": 1000}


def loading(root):
    """Times `add_adapter` for an adapter on all 128 experts, whose file the system has cached."""
    model = WORKLOADS["experts"].model(root)
    with LLM(model) as llm:
        for layout in ("stacked", "by expert"):
            write_random_loras(root / layout, model, ["a"], [16], [], stacks_experts=layout == "stacked")
            size, rates = (root / layout / "a" / "adapter_model.safetensors").stat().st_size / 1e6, []
            for _ in range(11):
                started = time.perf_counter()
                llm.add_adapter("a", root / layout / "a")
                rates.append(size / (time.perf_counter() - started))
            print(f"{size:.0f} MB, {layout}: {statistics.median(rates):.0f} MB/s {list(map(round, rates))}")


def window(root):
    """Measures the KV that a sequence of 16 windows holds, with Gemma 3 1B's layers and KV heads."""
    held = {}
    for name, changes in {"as published": {}, "full attention": {"layer_types": ["full_attention"] * 26}}.items():
        (root / "gemma.json").write_text(json.dumps(GEMMA_3 | changes))
        with LLM(random_model(root / "gemma.json"), kv_cache_bytes=1 << 30, max_model_len=17 * WINDOW) as llm:
            pieces = llm.stream([[5] * 16 * WINDOW], SamplingParams(max_tokens=WINDOW, ignore_eos=True))
            shares = [(stats := llm._engine.stats()).kv_blocks_used / stats.kv_blocks for _ in pieces]
            held[name] = max(shares) * 1024
        print(f"{name}: at most {held[name]:.1f} MiB of KV while it decodes")
    print(f"a share of {held['as published'] / held['full attention']:.2f}")


if __name__ == "__main__":
    for benchmark in (loading, window):
        with tempfile.TemporaryDirectory() as root:
            benchmark(Path(root))
