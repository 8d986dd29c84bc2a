"""t5-small, 32 sentences, 5 beams, beside transformers' `generate`: python benchmarks/translation.py [--runs N]

All in float32, in turns. The 8 languages are copies of one bottleneck adapter of the usual size (a sixteenth of the
width) whose way up is zero. They cost what trained ones do, and leave the answers, and so the work, as they are.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from manylora import LLM, SamplingParams

MODEL, WIDTH, LAYERS = "google-t5/t5-small", 512, 6
OPENINGS = ["Yesterday", "After the long winter", "As far as I know", "When the rain had stopped at last"]
CLAUSES = [
    "the train left early.",
    "my sister bought a red bicycle.",
    "nobody could find the key to the old library.",
    "the council approved a plan for two new schools.",
    "we walked along the river and talked about our childhood.",
    "prices rose again.",
    "the doctor told him to rest for at least three weeks.",
    "a small restaurant opened next to the station.",
]
SENTENCES = [f"translate English to German: {a}, {b}" for a, b in itertools.product(OPENINGS, CLAUSES)]


def write_language(folder):
    tensors, size = {}, WIDTH // 16
    for (side, place), layer in itertools.product((("encoder", 1), ("decoder", 2)), range(LAYERS)):
        stem = f"{side}.block.{layer}.layer.{place}.adapters.x.adapter"
        tensors |= {f"{stem}_down.0.weight": 0.01 * torch.randn(size, WIDTH), f"{stem}_down.0.bias": torch.zeros(size)}
        tensors |= {f"{stem}_up.weight": torch.zeros(WIDTH, size), f"{stem}_up.bias": torch.zeros(WIDTH)}
    folder.mkdir()
    save_file(tensors, folder / "adapter.safetensors")
    config = {"output_adapter": True, "original_ln_before": True, "non_linearity": "relu"}
    (folder / "adapter_config.json").write_text(json.dumps({"name": "x", "config": config}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    tokenizer, peer = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)

    def by_transformers():
        batch = tokenizer(SENTENCES, return_tensors="pt", padding=True)
        return tokenizer.batch_decode(peer.generate(**batch, num_beams=5, max_new_tokens=64), skip_special_tokens=True)

    def by_manylora(names):
        return [r.outputs[0].text for r in llm.generate(SENTENCES, SamplingParams(num_beams=5, max_tokens=64), names)]

    cases = {
        "transformers": by_transformers,
        "manylora": lambda: by_manylora(None),
        "manylora, 8 languages": lambda: by_manylora([str(index % 8) for index in range(len(SENTENCES))]),
    }
    with tempfile.TemporaryDirectory() as folder, LLM(MODEL, folder) as llm:
        for index in range(8):
            write_language(Path(folder, str(index)))
        texts, seconds = {name: case() for name, case in cases.items()}, {name: [] for name in cases}
        for _, (name, case) in itertools.product(range(runs), cases.items()):
            started = time.perf_counter()
            case()
            seconds[name].append(time.perf_counter() - started)
    for name, own in seconds.items():
        rates = [round(len(SENTENCES) / each, 2) for each in own]
        same = sum(a == b for a, b in zip(texts[name], texts["transformers"], strict=True))
        print(f"{name:24} {statistics.median(rates):6.2f} sentences/s {rates}; {same} texts are transformers'")


if __name__ == "__main__":
    main()
