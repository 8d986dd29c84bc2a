"""Tiny random models and adapters, written by transformers and PEFT, which also give the expected results."""

import functools
import json
import random
import shutil

import pytest
import torch
from caches import copy_or_make
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from manylora import LLM, SamplingParams

TOLERANCE = 1e-3
VOCAB, EOS = 301, 256
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Nothing here divides by 2, 3 and 4 alike, or fills whole vectors.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 54,
    "intermediate_size": 91,
    "num_hidden_layers": 5,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
ADAPTERS = {
    "one": {"r": 1},
    "three": {"r": 3, "target_modules": ["q_proj", "v_proj"]},
    "five": {"r": 5, "target_modules": ["k_proj", "o_proj", "down_proj"], "lora_alpha": 7.5},
    "wide": {"r": 131},
    "early": {"r": 8, "layers_to_transform": [0]},
    "late": {"r": 16, "layers_to_transform": [3, 4], "use_rslora": True, "lora_alpha": 4},
    "patterns": {
        "r": 4,
        "rank_pattern": {"q_proj": 2, r"layers\.[12]\.self_attn\.k_proj": 7},
        "alpha_pattern": {"v_proj": 3, ".*2.self_attn.[qk]_proj": 20},
    },
}
CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[answer]"


def make_model(folder, dtype=torch.float32, shard_size="1GB", **changes):
    return save_model(folder, AutoConfig.for_model("llama", **SHAPE | changes), dtype, max_shard_size=shard_size)


def _auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def save_model(folder, config, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            else:  # transformers starts gains and biases at values that would hide their misuse
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def make_tokenizer(folder, template=CHAT_TEMPLATE, shift=0):
    """A token per byte, so that most characters span several; then end-of-text and some two-letter tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [first + second for first in "abcdefg" for second in "abcdefg"][: VOCAB - 257]
    tokens = [*alphabet[shift:], *alphabet[:shift], "<end>", *pairs]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)
    wrapped.save_pretrained(folder)
    return wrapped


def load_base(model, vocab_size=None, dtype=torch.float32):
    base = _auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=dtype)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return base


def make_adapter(folder, model, strength=0.4, vocab_size=None, **options):
    """As after training: everything that PEFT lets train has moved."""
    torch.manual_seed(sum(folder.name.encode()))
    options = {"r": 4, "target_modules": PROJECTIONS, "lora_alpha": 2 * options.get("r", 4)} | options
    adapted = get_peft_model(load_base(model, vocab_size), LoraConfig(**options))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B.default.weight" in name:
                parameter.add_(torch.randn_like(parameter) * strength / parameter.shape[-1] ** 0.5)
            elif parameter.requires_grad and "lora_A" not in name:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    adapted.save_pretrained(folder)
    if vocab_size:
        (folder / "vocab_size").write_text(str(vocab_size))  # PEFT leaves it to its user to resize the base
    return folder


@functools.lru_cache(64)
def reference(model, adapter=None, dtype=torch.float32):
    """An adapter is a folder, or a tuple of (folder, weight) that PEFT then applies together."""
    if isinstance(adapter, tuple):
        mixed = PeftModel.from_pretrained(load_base(model), adapter[0][0], "0")
        for index, (folder, _) in enumerate(adapter[1:], 1):
            mixed.load_adapter(folder, str(index))
        mixed.base_model.set_adapter([str(index) for index in range(len(adapter))])
        for layer in (module for module in mixed.modules() if isinstance(module, LoraLayer)):
            layer.scaling = {name: scale * adapter[int(name)][1] for name, scale in layer.scaling.items()}
        return mixed.eval()
    vocab_size = int((adapter / "vocab_size").read_text()) if adapter and (adapter / "vocab_size").exists() else None
    base = load_base(model, vocab_size, dtype)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


def expected_distributions(model, adapter, tokens, dtype=torch.float32):
    with torch.no_grad():
        return reference(model, adapter, dtype)(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def expected_scores(model, adapter, tokens, dtype=torch.float32):
    return expected_distributions(model, adapter, tokens, dtype)[range(len(tokens) - 1), tokens[1:]].tolist()


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(VOCAB) for _ in range(length)] for length in lengths]


def sampled(max_tokens=12, **changes):
    return SamplingParams(**{"max_tokens": max_tokens, "seed": 1, "logprobs": 0, "ignore_eos": True} | changes)


def assert_matches(result, model, adapter):
    for output in result.outputs:
        expected = expected_scores(model, adapter, result.prompt_token_ids + output.token_ids)
        assert output.logprobs == pytest.approx(expected[-len(output.token_ids) :], abs=TOLERANCE)


def assert_serves(llm, model, adapters):
    """One batch with a request for each of {name: folder or None}, generated and then scored."""
    inputs, names = prompts(*(5 + 17 * i % 60 for i in range(len(adapters)))), list(adapters)
    for result in llm.generate(inputs, sampled(), names):
        assert_matches(result, model, adapters[result.adapter])
    for prompt, name, scores in zip(inputs, names, llm.score(inputs, names), strict=True):
        assert scores == pytest.approx(expected_scores(model, adapters[name], prompt), abs=TOLERANCE)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, change):
    """`change` edits the dict in place, or returns another."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, file)


class Zoo:
    """A model with a tokenizer, and a folder of unlike adapters for it."""

    def __init__(self, root, cache):
        copy_or_make(cache, "zoo", self._make, root)
        self.model = root / "tiny"
        self.folder = root / "adapters"
        self.tokenizer = make_tokenizer(self.model)
        self.adapters = {None: None} | {name: self.folder / name for name in ADAPTERS}

    @staticmethod
    def _make(root):
        model = make_model(root / "tiny", shard_size="200KB")
        for name, options in ADAPTERS.items():
            make_adapter(root / "adapters" / name, model, **options)

    def engine(self, **options):
        return LLM(self.model, **{"adapters": self.folder, "launcher": "threads"} | options)

    def copy(self, name, parent):
        return shutil.copytree(self.model if name == "tiny" else self.adapters[name], parent / name)

    def check(self, llm):
        assert_serves(llm, self.model, self.adapters)
