"""Llama-3-8B's shape on one GPU: python benchmarks/gpu.py [PART...]

batches    steady batches, beside the machine's limit
traffic    staggered arrivals, long and mixed contexts, top-p and a penalty, after a check of the answers
quantised  quantised weights and an FP8 cache beside bfloat16, after checks of the answers
peft       the batches again, in PEFT

Weights are random, so nothing is downloaded. The limit is the larger of the bytes that a step must read over the copy
bandwidth, and its FLOPs over the matmul speed; both are measured here.
"""

import argparse
import math

import gpu_quantised
import gpu_traffic
import torch
from gpu_setup import DEVICE, DTYPE, LLAMA_3_8B, TINY, Model, name_of, seconds

PARTS = ("batches", "traffic", "quantised", "peft")
MIXED_RANKS = (8, 16, 32, 64)
PEFT_BATCH_LIMIT = 64  # it loops over a batch's adapters in every linear; 256 of them would take minutes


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


class Bench:
    def __init__(self, model, prompt_tokens, new_tokens):
        self.model, self.prompt_tokens, self.new_tokens = model, prompt_tokens, new_tokens

    def prompts(self, batch):
        return [self.model.prompt(self.prompt_tokens) for _ in range(batch)]

    def limits(self, adapters, bandwidth, speed):
        """Tokens a second, for decode and for prefill."""
        spec, per_rank, batch = self.model.spec, self.model.per_rank, len(adapters)
        layers, head = sum(map(math.prod, self.model.linears.values())), spec.vocab_size * spec.hidden_size
        ranks, unique = (sum(a[1] for a in some if a) for some in (adapters, set(adapters)))
        context = self.prompt_tokens + self.new_tokens / 2
        kv = batch * context * spec.num_layers * 2 * spec.axis_size("kv")
        reading = DTYPE.itemsize * (layers + head + unique * per_rank) / bandwidth
        per_position = 2 * (batch * layers + ranks * per_rank) / speed
        decode = max(reading + DTYPE.itemsize * kv / bandwidth, per_position + 2 * batch * head / speed)
        return batch / decode, batch * self.prompt_tokens / max(reading, self.prompt_tokens * per_position)

    def rates(self, generate, batch, new_tokens):
        """Decode is what the further tokens add to the time of the first."""
        generate(self.prompts(batch), 2)
        first = min(seconds(lambda: generate(self.prompts(batch), 1)) for _ in range(2))
        whole = seconds(lambda: generate(self.prompts(batch), 1 + new_tokens))
        return batch * new_tokens / max(whole - first, 1e-9), batch * self.prompt_tokens / first

    def ours(self, llm, cases):
        for case, adapters in cases.items():
            names = list(map(name_of, adapters))

            def generate(prompts, count, names=names):
                llm.generate(prompts, gpu_traffic.params(count), names)

            yield case, self.rates(generate, len(adapters), self.new_tokens)

    def peft(self, cases):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, LlamaConfig

        def lora(rank):
            return LoraConfig(r=rank, target_modules=r".*_proj", init_lora_weights=False)

        with torch.device(DEVICE):
            base = AutoModelForCausalLM.from_config(LlamaConfig(**self.model.config), dtype=DTYPE)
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


def print_batches(bench, llm, cases, machine):
    print(f"{bench.prompt_tokens} tokens in, {bench.new_tokens} out")
    print(f"{'tokens/s':28}{'decode':>9}{'of limit':>9}{'prefill':>9}{'of limit':>9}{'of base':>9}")
    ours = {}
    for (batch, mix), (decode, prefill) in bench.ours(llm, cases):
        ours[batch, mix], limits = (decode, prefill), bench.limits(cases[batch, mix], *machine)
        shares = f"{prefill / limits[1]:9.0%}{prefill / ours[batch, 'none'][1]:9.0%}"
        print(f"{batch:4} {mix:23}{decode:9.0f}{decode / limits[0]:9.0%}{prefill:9.0f}{shares}", flush=True)
    return ours


def print_peft(bench, cases, ours):
    print(f"{'PEFT, tokens/s':28}{'decode':>9}{'we are':>9}{'prefill':>9}{'we are':>9}")
    for (batch, mix), (decode, prefill) in bench.peft({c: a for c, a in cases.items() if c[0] <= PEFT_BATCH_LIMIT}):
        ratios = [mine / theirs for mine, theirs in zip(ours[batch, mix], (decode, prefill), strict=True)]
        print(f"{batch:4} {mix:23}{decode:9.0f}{ratios[0]:8.1f}x{prefill:9.0f}{ratios[1]:8.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try this script on any machine")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256])
    arguments = parser.parse_args()
    parts = set(arguments.parts)
    if parts - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if DEVICE == "cpu" and not arguments.tiny:
        parser.exit(1, "torch sees no GPU\n")
    model, sizes = (Model(TINY), gpu_traffic.TINY) if arguments.tiny else (Model(LLAMA_3_8B), gpu_traffic.Sizes())
    bench, machine = Bench(model, sizes.short, sizes.answer // 2), machine_limits(model.spec.hidden_size)
    torch.cuda.empty_cache()
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{card}: {machine[0] / 1e9:.0f} GB/s, {machine[1] / 1e12:.0f} TFLOP/s", flush=True)

    if "traffic" in parts:
        with model.engine([sizes.adapters], sizes.rows, sizes.long[-1] + sizes.answer) as llm:
            for line in gpu_traffic.Traffic(llm, model, sizes).lines():
                print(line, flush=True)
    if "quantised" in parts:
        for line in gpu_quantised.lines(model, sizes):
            print(line, flush=True)
    if parts & {"batches", "peft"}:
        cases = {(batch, mix): adapters for batch in arguments.batches for mix, adapters in mixes(batch)}
        with model.engine(list(cases.values()), max(arguments.batches), sizes.short + sizes.answer) as llm:
            ours = print_batches(bench, llm, cases, machine)
    if "peft" in parts:
        print_peft(bench, cases, ours)


if __name__ == "__main__":
    main()
