"""One adapter of each kind that PEFT can train, and a check of them all in one batch."""

import itertools

import pytest
from caches import copy_or_make
from tiny import (
    PROJECTIONS,
    TOLERANCE,
    VOCAB,
    assert_matches,
    expected_scores,
    make_adapter,
    make_model,
    prompts,
    sampled,
)

ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": {},
    "rslora": {
        "r": 16,
        "use_rslora": True,
        "lora_alpha": 6,
        "rank_pattern": {"up_proj": 3},
        "alpha_pattern": {"o_proj": 2},
    },
    "lora bias": {"lora_bias": True},
    "all biases": {"bias": "all", "target_modules": ["q_proj", "down_proj"]},
    "dora": {"use_dora": True, "bias": "lora_only"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head", "v_proj"]},
    "dora at the ends": {"target_modules": ENDS, "use_dora": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head and norms": {"modules_to_save": ["lm_head", "norm", "input_layernorm"]},
    "trainable tokens": {"trainable_token_indices": [300, 5, 170]},
    "chinese llama": {"r": 64, "modules_to_save": ENDS, "vocab_size": 520},
    "new tokens": {"trainable_token_indices": [301, 302, 7], "vocab_size": 304},
    "new tokens with lora": {"target_modules": [*ENDS, "k_proj"], "vocab_size": 310},
    "raw parameter": {
        "target_modules": ["v_proj"],
        "target_parameters": ["q_proj.weight"],
        "alpha_pattern": {"q_proj.weight": 30},
    },
    "fewer tokens": {"vocab_size": 290},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora", "target_modules": PROJECTIONS[2:]},
    "pissa with dora": {"init_lora_weights": "pissa", "use_dora": True},
}
TIED_KINDS = {
    "new tokens with lora bias": {"target_modules": ["lm_head"], "lora_bias": True, "vocab_size": 303},
    "tied lora": {
        "target_modules": ["embed_tokens"],
        "ensure_weight_tying": True,
        "alpha_pattern": {"embed_tokens": 20},
    },
    "tied tokens": {"trainable_token_indices": {"embed_tokens": [5, 170], "lm_head": [5, 170]}},
    "tied saved": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}
MIXES = [{"plain": 0.7, "rslora": -0.3}, {"head": 1.5, "embedding": 0.4, "plain": 0}]


class Kinds:
    def __init__(self, root, cache, tied):
        self.model = root / "model"
        self.folder = root / "adapters"
        self.kinds = KINDS | (TIED_KINDS if tied else {})

        def make(folder):
            model = make_model(folder / "model", num_hidden_layers=2, tie_word_embeddings=tied)
            for name, options in self.kinds.items():
                make_adapter(folder / "adapters" / name, model, **options)

        copy_or_make(cache, "kinds-tied" if tied else "kinds-untied", make, root)

    def expected_from(self, adapter):
        if isinstance(adapter, dict):
            return tuple((self.folder / name, weight) for name, weight in adapter.items())
        return adapter and self.folder / adapter

    def vocab_size(self, adapter):
        return self.kinds[adapter].get("vocab_size", VOCAB) if isinstance(adapter, str) else VOCAB

    def check(self, llm, lengths, max_tokens, *, score=True):
        """Every prompt holds the tokens that adapters change, and the last of its own vocabulary."""
        adapters = [None, *self.kinds, *MIXES]
        sizes = [self.vocab_size(adapter) for adapter in adapters]
        drawn = prompts(*itertools.islice(itertools.cycle(lengths), len(adapters)))
        inputs = [
            [token % size for token in (*own, 5, 170, size - 3, size - 1)]
            for own, size in zip(drawn, sizes, strict=True)
        ]
        results = llm.generate(inputs, sampled(max_tokens, top_p=0.99), adapters)
        for adapter, result in zip(adapters, results, strict=True):
            assert result.adapter == adapter
            assert_matches(result, self.model, self.expected_from(adapter))
        for adapter, prompt, scores in zip(adapters, inputs, llm.score(inputs, adapters), strict=True) if score else ():
            expected = expected_scores(self.model, self.expected_from(adapter), prompt)
            assert scores == pytest.approx(expected, abs=TOLERANCE), adapter
        return [result.outputs for result in results]
