"""What quantisation costs SmolLM2-135M, beside llama.cpp: python benchmarks/quality.py [CASE...]

A case is manylora[:OPTION=VALUE...], or llamacpp:TYPE with `llama-quantize` and `llama-perplexity` on the PATH. The
figure is the mean KL divergence from transformers in float32. As in llama.cpp's tool, it is over the second half of
each chunk of 512 tokens, and leaves out tokens whose log-probability is below -16. The text is Python's own manual.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import torch
from engines import gguf_of
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import download

from manylora import LLM
from manylora.formats.detect import open_model
from manylora.worker.host import usable_cores
from manylora.worker.model.ends import Ends

CHUNK, FLOOR = 512, -16
COUNTED = slice(CHUNK // 2, CHUNK - 1)
OURS = ["manylora", "manylora:kv_cache_dtype=fp8"]
OURS += [f"manylora:quantization={mode}" for mode in ("w8a16", "w8a8", "fp8", "w4a16", "w4a8")]


def expected_logprobs(chunks):
    model = AutoModelForCausalLM.from_pretrained(download(), dtype=torch.float32)
    with torch.no_grad():
        return [model(chunk[None]).logits[0, COUNTED].log_softmax(1) for chunk in chunks]


def manylora(chunks, expected, settings):
    """No public call returns whole rows of logits, so they are copied as the rank makes them."""
    rows, logits, total = [], Ends.logits, 0

    def copying(*arguments):
        result = logits(*arguments)
        rows.append(result[0].clone())
        return result

    with LLM(download(), backend="cpu", **dict(each.split("=") for each in settings)) as llm:
        for chunk, truth in zip(chunks, expected, strict=True):
            with patch.object(Ends, "logits", copying):
                llm.score([chunk.tolist()])
            ours = torch.cat(rows)[COUNTED].log_softmax(1)
            total += float((truth.exp() * (truth - ours) * (truth > FLOOR)).sum(1).mean())
            rows.clear()
    return total / len(chunks)


def llamacpp(chunks, expected, kind, root):
    """Gives llama.cpp's tool the tokens and the truth in its own file, where a row is a step, a floor and uint16s."""
    with (truth := root / "truth").open("wb") as file:
        file.write(b"_logits_" + np.array([CHUNK, expected[0].shape[1], *chunks.shape[:1]], np.int32).tobytes())
        file.write(chunks.int().numpy().tobytes())
        scale = np.array([-FLOOR / 65535, FLOOR], np.float32)
        for logprobs in expected:
            steps = ((logprobs.numpy() - FLOOR) / scale[0]).clip(0, 65535).round().astype(np.uint16)
            file.write(np.hstack([np.tile(scale.view(np.uint16), (len(steps), 1)), steps]).tobytes())
    model = gguf_of(open_model(download()), root, kind)
    flags = ["-m", model, "-c", CHUNK, "-t", usable_cores(), "--kl-divergence-base", truth, "--kl-divergence"]
    output = subprocess.run(["llama-perplexity", *map(str, flags)], check=True, capture_output=True, text=True)
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", output.stdout + output.stderr)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    theirs = [f"llamacpp:{kind}" for kind in ("F16", "Q8_0", "Q4_0") if shutil.which("llama-perplexity")]
    parser.add_argument("cases", nargs="*", default=OURS + theirs)
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(download())("\n".join(topics.values()), verbose=False).input_ids
    every = torch.tensor(tokens[: len(tokens) // CHUNK * CHUNK]).view(-1, CHUNK)
    chunks = every[:: len(every) // arguments.chunks][: arguments.chunks]
    expected = expected_logprobs(chunks)
    print(f"mean KL divergence over {sum(map(len, expected))} tokens")
    with tempfile.TemporaryDirectory() as root:
        for case in arguments.cases:
            engine, *rest = case.split(":")
            is_ours = engine == "manylora"
            kl = manylora(chunks, expected, rest) if is_ours else llamacpp(chunks, expected, *rest, Path(root))
            print(f"{case:40} {kl:.5f}", flush=True)


if __name__ == "__main__":
    main()
