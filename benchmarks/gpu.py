"""Llama-3-8B's shape on one GPU, beside PEFT and beside the machine's limit: python benchmarks/gpu.py

Weights are random and are made on the device, so nothing is downloaded. The limit is the larger of the bytes that a
step must read over the copy bandwidth, and its FLOPs over the matmul speed; both are measured here.
"""

import argparse
import gc
import math
import random
import time

import torch

from manylora import LLM, SamplingParams
from manylora.formats.canonical import Adapter, Changes, Checkpoint, Lora, Term
from manylora.model.families import parse_config
from manylora.model.spec import modules_of
from manylora.protocol.fields import Fields
from manylora.protocol.wire import record
from manylora.storage.tensors import LazyTensor, Memory, Noise

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
MIXED_RANKS = (8, 16, 32, 64)
PEFT_BATCH_LIMIT = 64  # it loops over a batch's adapters in every linear; 256 of them would take minutes
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16
NOISE = Noise("a random adapter", "bfloat16", 0, 0.02)


@record()
class RandomTensor(LazyTensor):
    """A base weight that is drawn on the device, since 16 GB through the host would take long."""

    def read(self, rows=None, columns=None):
        shape = [len(span or range(size)) for span, size in zip((rows, columns), self.shape, strict=False)]
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape, dtype=DTYPE, device=DEVICE) * 0.02


def random_weight(name, shape):
    return RandomTensor(name, Memory("random", b""), "bfloat16", 0, shape, (), None)


def random_factor(name, shape):
    """Adapters take their real way, through the host."""
    return LazyTensor.at(name, NOISE, "bfloat16", DTYPE.itemsize * random.randrange(1 << 19), shape)


def seconds(action):
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - started


def machine_limits(size):
    """Bytes a second (a copy moves each byte twice), and FLOPs a second."""
    x, y, z = torch.randn(3, 2 * size, 2 * size, dtype=DTYPE, device=DEVICE)
    copy = min(seconds(lambda: [z.copy_(x) for _ in range(50)]) for _ in range(3)) / 50
    matmul = min(seconds(lambda: [torch.mm(x, y, out=z) for _ in range(20)]) for _ in range(3)) / 20
    return 2 * x.nbytes / copy, 2 * len(x) ** 3 / matmul


def mixes(batch):
    """Each request's adapter, as (number, rank)."""
    yield "none", [None] * batch
    yield "one, rank 16", [(0, 16)] * batch
    if batch > 1:
        yield "distinct, rank 16", [(number, 16) for number in range(batch)]
        yield "distinct, ranks 8-64", [(number, MIXED_RANKS[number % 4]) for number in range(batch)]


def name_of(adapter):
    return adapter and f"a{adapter[0]}r{adapter[1]}"


class Bench:
    def __init__(self, config, prompt_tokens, new_tokens):
        self.config, self.prompt_tokens, self.new_tokens = config, prompt_tokens, new_tokens
        self.spec = spec = parse_config(Fields({"model_type": "llama", **config}, "config"))
        self.linears = {
            m: spec.shape(axes) for m, axes in modules_of(spec).items() if len(axes) == 2 and m[0] is not None
        }
        self.per_rank = sum(map(sum, self.linears.values()))  # an adapter's parameters

    def prompts(self, batch):
        return [[random.randrange(self.spec.vocab_size) for _ in range(self.prompt_tokens)] for _ in range(batch)]

    def limits(self, adapters, bandwidth, speed):
        """Tokens a second, for decode and for prefill."""
        spec, batch = self.spec, len(adapters)
        layers, head = sum(map(math.prod, self.linears.values())), spec.vocab_size * spec.hidden_size
        ranks, unique = (sum(a[1] for a in some if a) for some in (adapters, set(adapters)))
        context = self.prompt_tokens + self.new_tokens / 2
        kv = batch * context * spec.num_layers * 2 * spec.axis_size("kv")
        reading = DTYPE.itemsize * (layers + head + unique * self.per_rank) / bandwidth
        per_position = 2 * (batch * layers + ranks * self.per_rank) / speed
        decode = max(reading + DTYPE.itemsize * kv / bandwidth, per_position + 2 * batch * head / speed)
        return batch / decode, batch * self.prompt_tokens / max(reading, self.prompt_tokens * per_position)

    def rates(self, generate, batch, new_tokens):
        """Decode is what the further tokens add to the time of the first."""
        generate(self.prompts(batch), 1 + new_tokens)  # all of it: wider tables have their graphs captured again
        first = min(seconds(lambda: generate(self.prompts(batch), 1)) for _ in range(2))
        whole = seconds(lambda: generate(self.prompts(batch), 1 + new_tokens))
        return batch * new_tokens / max(whole - first, 1e-9), batch * self.prompt_tokens / first

    def adapter(self, rank):
        loras = tuple(
            Lora(module, (Term(random_factor(str(module), (rank, i)), random_factor("B", (o, rank)), 2),))
            for module, (o, i) in self.linears.items()
        )
        return Adapter(changes=Changes(vocab_size=self.spec.vocab_size, loras=loras))

    def ours(self, cases):
        spec, widest = self.spec, max(map(len, cases.values()))
        tensors = {key: random_weight(str(key), spec.shape(axes)) for key, axes in spec.tensors().items()}
        model = Checkpoint(spec=spec, tensors=tensors, dtype="bfloat16")
        length, loaded = self.prompt_tokens + self.new_tokens + 1, set()
        largest = max(sum(a[1] for a in set(adapters) if a) for adapters in cases.values())
        kv_bytes = (widest + 1) * (length + 32) * spec.num_layers * 2 * max(spec.axis_size("kv"), 64) * DTYPE.itemsize
        room = {"kv_cache_bytes": kv_bytes, "adapter_cache_bytes": (largest + 64) * self.per_rank * DTYPE.itemsize}
        with LLM(model, max_batch_size=widest, max_model_len=length, gpu_memory_utilization=0.97, **room) as llm:
            for case, adapters in cases.items():
                for adapter in set(adapters) - loaded - {None}:
                    llm.add_adapter(name_of(adapter), self.adapter(adapter[1]))
                    loaded.add(adapter)
                names = list(map(name_of, adapters))

                def generate(prompts, count, names=names):
                    llm.generate(prompts, SamplingParams(max_tokens=count, temperature=0), names)

                yield case, self.rates(generate, len(adapters), self.new_tokens)

    def peft(self, cases):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, LlamaConfig

        def lora(rank):
            return LoraConfig(r=rank, target_modules=r".*_proj", init_lora_weights=False)

        with torch.device(DEVICE):
            base = AutoModelForCausalLM.from_config(LlamaConfig(**self.config), dtype=DTYPE)
            model = get_peft_model(base, lora(16), name_of((0, 16)), autocast_adapter_dtype=False)
            for case, adapters in cases.items():
                for adapter in set(adapters) - {None}:
                    if name_of(adapter) not in model.peft_config:
                        model.base_model.peft_config[name_of(adapter)] = lora(adapter[1])
                        model.base_model.inject_adapter(base, name_of(adapter), autocast_adapter_dtype=False)
                names = [name_of(adapter) or "__base__" for adapter in adapters]

                def generate(prompts, count, names=names):
                    options = {
                        "max_new_tokens": count,
                        "do_sample": False,
                        "eos_token_id": None,
                        "adapter_names": names,
                    }
                    model.eval().generate(input_ids=torch.tensor(prompts), **options)

                yield case, self.rates(generate, len(adapters), min(self.new_tokens, 6))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try this script on any machine")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256])
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.tiny:
        parser.exit(1, "torch sees no GPU\n")
    bench = Bench(TINY, 8, 4) if arguments.tiny else Bench(LLAMA_3_8B, 128, 64)
    bandwidth, speed = machine_limits(bench.spec.hidden_size)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{card}: {bandwidth / 1e9:.0f} GB/s, {speed / 1e12:.0f} TFLOP/s")
    print(f"{bench.prompt_tokens} tokens in, {bench.new_tokens} out")
    cases = {(batch, mix): adapters for batch in arguments.batches for mix, adapters in mixes(batch)}

    print(f"{'tokens/s':28}{'decode':>9}{'of limit':>9}{'prefill':>9}{'of limit':>9}{'of base':>9}")
    ours = {}
    for (batch, mix), (decode, prefill) in bench.ours(cases):
        ours[batch, mix], limits = (decode, prefill), bench.limits(cases[batch, mix], bandwidth, speed)
        shares = (
            f"{decode / limits[0]:9.0%}{prefill:9.0f}{prefill / limits[1]:9.0%}{prefill / ours[batch, 'none'][1]:9.0%}"
        )
        print(f"{batch:4} {mix:23}{decode:9.0f}{shares}", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    print(f"{'PEFT, tokens/s':28}{'decode':>9}{'we are':>9}{'prefill':>9}{'we are':>9}")
    for (batch, mix), (decode, prefill) in bench.peft(
        {c: each for c, each in cases.items() if c[0] <= PEFT_BATCH_LIMIT}
    ):
        ratios = [mine / theirs for mine, theirs in zip(ours[batch, mix], (decode, prefill), strict=True)]
        print(f"{batch:4} {mix:23}{decode:9.0f}{ratios[0]:8.1f}x{prefill:9.0f}{ratios[1]:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
