"""Two layers of Llama-3-8B's shape in bfloat16, against PEFT. Tiny models never reach the kernels that these sizes do.

The truth is PEFT in float32. The engine may be twice as far from that as PEFT is in bfloat16.
Quantised modes are held to the reference back end. The toy shapes run the same tests without a GPU.
"""

import copy
import random
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from packed import assert_multiplies, every_form, product, random_matrix, rounded_to_fp8
from peft import LoraConfig, get_peft_model
from tiny import PROJECTIONS, sampled
from transformers import AutoConfig, AutoModelForCausalLM

from manylora import LLM
from manylora.kernels.select import select_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ADAPTERS = {f"rank{rank}": rank for rank in (8, 16, 32, 64)}
TOP = 20  # log-probabilities compared at each position, beside the sampled token's
NUCLEUS_SLACK = 0.1  # rounding moves some mass across the edge of top-p


@dataclass(frozen=True)
class Shape:
    hidden: int
    ffn: int
    heads: int
    vocab: int
    long_context: int
    step_tokens: int


LLAMA_3_8B = Shape(hidden=4096, ffn=14336, heads=32, vocab=128256, long_context=4500, step_tokens=1024)
TOY = Shape(hidden=128, ffn=160, heads=4, vocab=1000, long_context=280, step_tokens=64)
NEEDS_GPU = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU, and `make test-gpu`")


class Models:
    """A random model and its adapters: as files for the engine, and in PEFT in both types, with the same values."""

    def __init__(self, shape, root):
        self.shape, self.model, self.adapters = shape, root / "model", {name: root / name for name in ADAPTERS}
        config = AutoConfig.for_model(
            "llama",
            hidden_size=shape.hidden,
            intermediate_size=shape.ffn,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.heads // 4,
            num_hidden_layers=2,
            vocab_size=shape.vocab,
            max_position_embeddings=8192,
            rope_theta=500_000.0,
            rms_norm_eps=1e-5,
        )
        torch.manual_seed(0)
        with torch.device(DEVICE), torch.no_grad():
            base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            for weight in base.parameters():  # gains of 1 would hide their misuse
                weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5) if weight.dim() > 1 else weight.normal_(1, 0.2)
        base.save_pretrained(self.model)
        configs = {name: LoraConfig(r=r, lora_alpha=2 * r, target_modules=PROJECTIONS) for name, r in ADAPTERS.items()}
        first, *others = configs
        self.rounded = get_peft_model(base, configs[first], first).eval()
        for name in others:
            self.rounded.add_adapter(name, configs[name])
        for name, weight in self.rounded.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.3 / weight.shape[-1] ** 0.5)
            weight.data = weight.data.bfloat16()  # parameters only: the rotary frequencies must stay float32
        self.rounded.save_pretrained(root, save_embedding_layers=False)
        self.exact = copy.deepcopy(self.rounded).float()

    def logits(self, adapter, tokens, count):
        """Returns PEFT's logits for the last `count` of the tokens, as computed in float32 and in bfloat16."""
        inputs, both = torch.tensor([tokens[:-1]], device=DEVICE), []
        for model in (self.exact, self.rounded):
            if adapter:
                model.set_adapter(adapter)
            with torch.no_grad(), nullcontext() if adapter else model.disable_adapter():
                both.append(model(input_ids=inputs, logits_to_keep=count, use_cache=False).logits[0].float().cpu())
        return both


@pytest.fixture(
    scope="module", params=[pytest.param(LLAMA_3_8B, id="8B", marks=NEEDS_GPU), pytest.param(TOY, id="toy")]
)
def models(request, tmp_path_factory):
    models = Models(request.param, tmp_path_factory.mktemp("shapes"))
    yield models
    del models.exact, models.rounded
    torch.cuda.empty_cache()  # other tests share the GPU
    for file in models.model.glob("*.safetensors"):  # 3 GB, which pytest would keep for three runs
        file.unlink()


def requests(shape):
    """Returns (prompt length, parameters, adapter) for more requests than a batch holds.

    The long prompt takes several steps beside the first ones' decodes, and the last prompts join as others end.
    A negative penalty makes tokens repeat, which in a large random vocabulary they would otherwise never do.
    """
    step = shape.step_tokens
    return [
        (1, sampled(40, temperature=0, logprobs=TOP), "rank8"),
        (17, sampled(24, temperature=1, top_p=0.5, logprobs=TOP), None),
        (33, sampled(40, temperature=0.3, top_p=0.7, logprobs=TOP), "rank64"),
        (9, sampled(16, temperature=0, presence_penalty=-6, frequency_penalty=1.5, logprobs=TOP), "rank16"),
        (shape.long_context, sampled(32, temperature=1, logprobs=TOP), "rank32"),
        (step // 8, sampled(20, temperature=0.8, top_p=0.6, repetition_penalty=0.4, logprobs=TOP), "rank8"),
        (step // 2 + 3, sampled(16, temperature=0, logprobs=TOP), None),
        (step + 1, sampled(24, temperature=0.7, top_p=0.9, frequency_penalty=0.5, logprobs=TOP), "rank64"),
        (step // 8, sampled(16, temperature=0, repetition_penalty=1.3, logprobs=TOP), "rank16"),
        (5, sampled(16, temperature=1, logprobs=TOP), "rank32"),
    ]


def assert_as_close_as_peft(ours, tokens, exact, rounded, label):
    """`ours` has the log-probabilities of `tokens`, and both are [positions, any number]."""
    truth, theirs = (logits.log_softmax(-1).gather(1, torch.tensor(tokens)) for logits in (exact, rounded))
    error, allowed = (torch.tensor(ours) - truth).abs(), (theirs - truth).abs()
    assert error.mean() <= 2 * allowed.mean(), label
    assert error.max() <= 3 * allowed.max(), label  # a largest value varies more than a mean


def penalised(logits, params, prompt, answer):
    logits, penalty = logits.clone(), params.repetition_penalty or 1
    seen = torch.tensor(prompt + answer).unique()
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = torch.tensor(answer, dtype=torch.long).bincount(minlength=len(logits))
    return logits - (params.frequency_penalty or 0) * counts - (params.presence_penalty or 0) * (counts > 0)


def assert_could_be_sampled(prompt, answer, params, exact, rounded, label):
    """Each token must lie in the nucleus of the penalised truth, or be its best, unless rounding could explain that."""
    slack = 2 * (rounded - exact).abs().max() / min(1, params.repetition_penalty or 1)
    for position, token in enumerate(answer):
        logits = penalised(exact[position], params, prompt, answer[:position])
        clearly_better = logits > logits[token] + slack
        if params.temperature:
            mass = (logits / params.temperature).softmax(-1)[clearly_better].sum()
            assert mass < (params.top_p or 1) + NUCLEUS_SLACK, (label, position)
        else:
            assert not clearly_better.any(), (label, position)


@pytest.mark.parametrize("enforce_eager", [False, True], ids=["graphs", "eager"])
def test_mixed_traffic_is_as_close_as_peft(models, enforce_eager):
    shape, rng = models.shape, random.Random(0)
    lengths, params, adapters = map(list, zip(*requests(shape), strict=True))
    prompts = [[rng.randrange(shape.vocab) for _ in range(length)] for length in lengths]
    scored = [rng.randrange(shape.vocab) for _ in range(150)]
    with LLM(
        models.model,
        models.adapters,
        dtype="bfloat16",
        enforce_eager=enforce_eager,
        max_batch_size=8,
        max_num_batched_tokens=shape.step_tokens,
        max_model_len=shape.long_context + 64,
        kv_cache_bytes=shape.hidden << 16,
        adapter_cache_bytes=shape.hidden << 16,
        max_restarts=0,
    ) as llm:
        assert llm.ranks[0].backend == ("triton" if DEVICE == "cuda" else "cpu")
        results = llm.generate(prompts, params, adapters)
        (scores,) = llm.score([scored], "rank64")

    for index, (prompt, own, result) in enumerate(zip(prompts, params, results, strict=True)):
        (output,), label = result.outputs, f"request {index}"
        answer = output.token_ids
        assert len(answer) == own.max_tokens
        exact, rounded = models.logits(result.adapter, prompt + answer, len(answer))
        tokens = [[token, *list(top)[:TOP]] for token, top in zip(answer, output.top_logprobs, strict=True)]
        ours = [[one, *list(top.values())[:TOP]] for one, top in zip(output.logprobs, output.top_logprobs, strict=True)]
        assert_as_close_as_peft(ours, tokens, exact, rounded, label)
        assert_could_be_sampled(prompt, answer, own, exact, rounded, label)

    ours, tokens = [[score] for score in scores], [[token] for token in scored[1:]]
    assert_as_close_as_peft(ours, tokens, *models.logits("rank64", scored, len(scores)), "scoring")
    with pytest.raises(AssertionError):  # the allowance is too small to hide a missing adapter
        assert_as_close_as_peft(ours, tokens, *models.logits(None, scored, len(scores)), "scoring")


def triton_kernels():
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    return select_kernels("triton", torch.device(DEVICE, 0), dtype, 1)[0]


@pytest.mark.parametrize("form", every_form(128))
@pytest.mark.parametrize(
    ("rows", "depth", "tokens"),
    [
        pytest.param(4096, 14336, (1, 16, 64, 1000), id="8B", marks=NEEDS_GPU),
        pytest.param(40, 1024, (1, 17), id="toy", marks=pytest.mark.thorough),
    ],
)
def test_a_quantised_matrix(form, rows, depth, tokens):
    assert_multiplies(triton_kernels(), *every_form(depth)[form], rows, tokens)


@NEEDS_GPU
@pytest.mark.parametrize("tokens", [17, 1000])
def test_fp8_tensor_cores_in_a_graph(tokens):
    """test_gpu_quantised.py has the twin of this, with a stand-in for torch._scaled_mm."""
    if not (kernels := triton_kernels()).has_fp8:
        pytest.skip("needs sm_89 or newer")
    weight, values = random_matrix(kernels, *every_form(4096)["fp8"], 6144, rounds_inputs=True)
    x, bias = torch.randn(tokens, 4096, device=DEVICE).bfloat16(), torch.randn(6144, device=DEVICE).bfloat16()
    outs = [product(kernels, weight, x, torch.bfloat16, bias)]
    replay = kernels.record(lambda: outs.append(product(kernels, weight, x, torch.bfloat16, bias)))
    x.normal_()
    replay()
    rounded, exact = (each @ values.T + bias for each in (rounded_to_fp8(x), x.float()))
    assert (outs[1] - rounded).abs().mean() < (exact - rounded).abs().mean() / 3


@pytest.mark.thorough
@pytest.mark.parametrize(
    "mode", [*({"quantization": mode} for mode in ("w4a16", "w8a16", "fp8")), {"kv_cache_dtype": "fp8"}], ids=str
)
def test_a_quantised_mode_is_as_close_to_the_reference(models, mode):
    """Where only weights are rounded, the allowance is PEFT's in bfloat16. Rounding an input or a key to FP8 turns a
    small difference into a whole step, so those modes may also differ by as much as the mode itself changes."""
    shape, rng, on_gpu = models.shape, random.Random(0), DEVICE == "cuda"
    prompt, count = [rng.randrange(shape.vocab) for _ in range(300 if on_gpu else 20)], 40 if on_gpu else 3
    sizes = {"max_batch_size": 2, "max_num_batched_tokens": len(prompt), "max_model_len": len(prompt) + count + 1}
    options = sizes | mode | {"kv_cache_bytes": shape.hidden << 14, "adapter_cache_bytes": shape.hidden << 15}
    adapters, dtype = {"a": models.adapters["rank16"]}, "bfloat16" if on_gpu else "float16"
    with LLM(models.model, adapters, backend="triton", dtype=dtype, max_restarts=0, **options) as llm:
        (output,) = llm.generate([prompt], sampled(count, temperature=1), "a")[0].outputs
        ours = torch.tensor(llm.score([prompt], "a")[0] + output.logprobs)
    tokens = prompt + output.token_ids
    with LLM(models.model, adapters, backend="reference", dtype="float32", **options) as llm:
        truth, without_adapter = torch.tensor(llm.score([tokens] * 2, ["a", None]))
    exact, rounded = (
        logits.log_softmax(-1)[range(len(truth)), tokens[1:]] for logits in models.logits("rank16", tokens, len(truth))
    )
    allowed = 2 * (rounded - exact).abs().mean() + ("fp8" in mode.values()) * 1.5 * (truth - exact).abs().mean()
    assert (ours - truth).abs().mean() <= allowed < (without_adapter - truth).abs().mean()
