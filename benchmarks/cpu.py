"""Throughput and peak memory on SmolLM2-135M, beside PEFT: python benchmarks/cpu.py [--runs N] [CASE...]

A case is ENGINE:WORKLOAD[:OPTION=VALUE...], such as manylora:distinct:pp=2. Each has a process of its own, and the
cases take turns, so that a machine whose speed drifts treats them alike. The adapters hold random weights.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = (8, 16, 32, 64)
PROMPT_TOKENS = 64
WORKLOADS = {  # each request's adapter, and the tokens that it generates
    "single": (["1"], 128),
    "base": ([None] * 32, 64),
    "distinct": ([str(number) for number in range(32)], 64),
    "dora": ([f"dora{number}" for number in range(32)], 64),  # the same adapters, with magnitudes
}
CASES = ["manylora:distinct", "peft:distinct", "manylora:dora", "manylora:base", "manylora:single"]


def write_adapters(model, folder):
    with safe_open(model / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys() if "_proj" in name}  # noqa: SIM118
        norms = {name: file.get_tensor(name).float().norm(dim=1) for name in shapes}
    torch.manual_seed(0)
    for number in range(32):
        rank, tensors = RANKS[number % len(RANKS)], {}
        for name, (rows, columns) in shapes.items():
            for factor, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                key = "base_model.model." + name.replace(".weight", f".lora_{factor}.weight")
                tensors[key] = (0.02 * torch.randn(shape)).bfloat16()
        magnitudes = {
            "base_model.model." + name.replace(".weight", ".lora_magnitude_vector"): norm
            for name, norm in norms.items()
        }
        for name, more in ((str(number), {}), (f"dora{number}", magnitudes)):
            (folder / name).mkdir()
            save_file(tensors | more, folder / name / "adapter_model.safetensors")
            config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
            (folder / name / "adapter_config.json").write_text(json.dumps(config | {"use_dora": bool(more)}))


def start_manylora(model, folder, names, options):
    from manylora import LLM, SamplingParams

    llm = LLM(model, folder, max_batch_size=len(names), **options)
    return lambda prompts, count: llm.generate(
        prompts, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True), names
    )


def start_peft(model, folder, names, options):
    """In float32, its fastest type on a CPU without bfloat16 instructions."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if names[0]:
        peer = PeftModel.from_pretrained(peer, folder / names[0], names[0])
        for name in names[1:]:
            peer.load_adapter(folder / name, name)
    routing = {"adapter_names": names} if len(set(names)) > 1 else {}
    return lambda prompts, count: peer.eval().generate(
        input_ids=torch.tensor(prompts), max_new_tokens=count, do_sample=False, eos_token_id=None, **routing
    )


def serve_case(case, model, folder, pipe):
    warnings.simplefilter("ignore")
    engine, workload, *settings = case.split(":")
    names, count = WORKLOADS[workload]
    options = {name: json.loads(value) for name, value in (setting.split("=") for setting in settings)}
    generate = {"manylora": start_manylora, "peft": start_peft}[engine](model, folder, names, options)
    generate([[100] * 4] * len(names), 2)
    pipe.send(None)
    for seed in iter(pipe.recv, None):
        rng = random.Random(seed)  # new prompts, so that no prefix cache helps
        prompts = [[rng.randrange(100, 49000) for _ in range(PROMPT_TOKENS)] for _ in names]
        started = time.perf_counter()
        generate(prompts, count)
        pipe.send((len(names) * count / (time.perf_counter() - started), resource.getrusage(resource.RUSAGE_SELF)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(model, Path(folder))
        for case in arguments.cases:
            pipes[case], theirs = context.Pipe()
            context.Process(target=serve_case, args=(case, model, Path(folder), theirs)).start()
            theirs.close()
            pipes[case].recv()
        runs = {case: [] for case in pipes}
        for seed in range(arguments.runs):
            for case, pipe in pipes.items():
                pipe.send(seed)
                runs[case].append(pipe.recv())
        for case, pipe in pipes.items():
            pipe.send(None)
            rates, peak = [round(rate, 1) for rate, _ in runs[case]], runs[case][-1][1].ru_maxrss * 1024 / 1e6
            print(f"{case:32} {statistics.median(rates):7.1f} tokens/s {rates}, peak {peak:.0f} MB in this process")


if __name__ == "__main__":
    main()
