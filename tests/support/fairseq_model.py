"""The model of TensorRT-LLM's language adapter example, written plainly from its description."""

import math

import torch
from torch.nn import functional

LANGUAGES = ["de_DE", "en_US", "es_ES", "fr_FR"]
HIDDEN, HEADS, FFN, VOCAB, LAYERS, POSITIONS, END = 12, 3, 20, 33, 2, 32, 2
RESIDUAL_SCALES, BOTTLENECKS = {"encoder": 0.8, "decoder": 1.3}, {"encoder": 5, "decoder": 7}


class Model:
    def __init__(self, pre_norm):
        torch.manual_seed(0)
        self.pre_norm, self.weights = pre_norm, {}
        for side in RESIDUAL_SCALES:
            self.weights[f"{side}.embed_tokens.weight"] = torch.randn(VOCAB, HIDDEN) * 0.3
            for stem in (f"{side}.layers.{layer}" for layer in range(LAYERS)):
                for attention in ["self_attn", *["encoder_attn"] * (side == "decoder")]:
                    self._add(f"{stem}.{attention}_layer_norm", HIDDEN)
                    for part in ("q", "k", "v", "out"):
                        self._add(f"{stem}.{attention}.{part}_proj", HIDDEN, HIDDEN)
                for holder, width in [
                    ("mlp", FFN),
                    *((f"adapter.{name}", BOTTLENECKS[side]) for name in LANGUAGES[::-1]),
                ]:
                    self._add(f"{stem}.{holder}.fc1", width, HIDDEN)
                    self._add(f"{stem}.{holder}.fc2", HIDDEN, width)
                self._add(f"{stem}.final_layer_norm", HIDDEN)
                self._add(f"{stem}.adapter_layer_norm", HIDDEN)
        if pre_norm:
            self.weights["decoder.output_projection.weight"] = torch.randn(VOCAB, HIDDEN) * 0.1

    def _add(self, name, *shape):
        weight = torch.randn(shape) / shape[-1] ** 0.5
        self.weights |= {f"{name}.weight": weight + (len(shape) == 1), f"{name}.bias": 0.2 * torch.randn(shape[0])}

    def _apply(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return (
            functional.linear(x, weight, bias)
            if weight.dim() == 2
            else functional.layer_norm(x, [HIDDEN], weight, bias)
        )

    def _mlp(self, name, x):
        return self._apply(f"{name}.fc2", self._apply(f"{name}.fc1", x).relu())

    def _attend(self, name, x, context, causal):
        inputs = {"q": x, "k": context, "v": context}
        q, k, v = (
            self._apply(f"{name}.{p}_proj", y).unflatten(1, (HEADS, -1)).transpose(0, 1) for p, y in inputs.items()
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return self._apply(f"{name}.out_proj", attended.transpose(0, 1).flatten(1))

    def positions(self):
        rates = [10000 ** (-i / (HIDDEN // 2 - 1)) for i in range(HIDDEN // 2)]
        return torch.tensor([[f((p + 2) * r) for f in (math.sin, math.cos) for r in rates] for p in range(POSITIONS)])

    def _stack(self, side, tokens, language, encoded=None):
        h = self.weights[f"{side}.embed_tokens.weight"][tokens] * HIDDEN**0.5 + self.positions()[: len(tokens)]
        for stem in (f"{side}.layers.{layer}" for layer in range(LAYERS)):
            for kind in ["self_attn", *["encoder_attn"] * (side == "decoder"), "final"]:
                x = self._apply(f"{stem}.{kind}_layer_norm", h) if self.pre_norm else h
                if kind == "final":
                    update = self._mlp(f"{stem}.mlp", x)
                else:
                    is_self = kind == "self_attn"
                    update = self._attend(f"{stem}.{kind}", x, x if is_self else encoded, is_self and side == "decoder")
                h = RESIDUAL_SCALES[side] * h + update
                h = h if self.pre_norm else self._apply(f"{stem}.{kind}_layer_norm", h)
            h = h + self._mlp(f"{stem}.adapter.{language}", self._apply(f"{stem}.adapter_layer_norm", h))
        return h

    def head(self):
        return self.weights.get("decoder.output_projection.weight", self.weights["decoder.embed_tokens.weight"])

    def search(self, source, language, width, length):
        """(score, tokens), best first. No beam ends early here, which keeps the search this short."""
        encoded, beams = self._stack("encoder", source, language), [(0, [])]
        for _ in range(length):
            options = []
            for total, tokens in beams:
                logits = self._stack("decoder", [END, *tokens], language, encoded)[-1] @ self.head().T
                options += [(total + p, [*tokens, token]) for token, p in enumerate(logits.log_softmax(0).tolist())]
            beams = sorted(options, reverse=True)[:width]
            assert all(tokens[-1] != END for _, tokens in beams)
        return [(total / length, tokens) for total, tokens in beams]

    def config_ini(self):
        lines = ["[structure]", "position_embedding_type = sinusoid"]
        for side, scale in RESIDUAL_SCALES.items():
            own = {"layers": LAYERS, "attention_heads": HEADS, "embed_dim": HIDDEN, "ffn_embed_dim": FFN}
            own |= {"normalize_before": self.pre_norm, "adapter_embed_dim": BOTTLENECKS[side]}
            fields = {f"{side}_{key}": value for key, value in own.items()}
            fields |= {"vocab_size": VOCAB, "max_source_positions": POSITIONS, "activation_fn": "relu"}
            fields |= {"no_scale_embedding": False, "layernorm_embedding": False, "has_model_final_layernorm": False}
            fields |= {"adapter_langs": len(LANGUAGES), "residual_scaling": scale, "rescale_before_lm_head": False}
            lines += [f"[{side}]", *(f"{key} = {value}" for key, value in fields.items())]
        return "\n".join(lines)

    def converted(self):
        """By side, the config and the tensors as TensorRT-LLM's converter names them."""
        return {side: (self._converted_config(side), self._converted_tensors(side)) for side in RESIDUAL_SCALES}

    def _converted_config(self, side):
        return {
            "architecture": f"{side.title()}Model",
            "model_type": "language_adapter",
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "hidden_size": HIDDEN,
            "intermediate_size": FFN,
            "vocab_size": VOCAB,
            "max_position_embeddings": POSITIONS,
            "hidden_act": "relu",
            "mapping": {"world_size": 1},
            "layernorm_position": int(not self.pre_norm),
            "has_embedding_scale": True,
            "residual_scaling": RESIDUAL_SCALES[side],
            "language_adapter_config": {"ffn_hidden_size": BOTTLENECKS[side], "language_list": LANGUAGES},
        }

    def _converted_tensors(self, side):
        tensors = {
            "transformer.vocab_embedding.weight": self.weights[f"{side}.embed_tokens.weight"],
            "transformer.position_embedding.weight": self.positions(),
            **({"lm_head.weight": self.head().clone()} if side == "decoder" else {}),
        }
        names = {"mlp.fc": ["mlp.fc1"], "mlp.proj": ["mlp.fc2"], "mlp_layernorm": ["final_layer_norm"]}
        names["adapter_layer_norm"] = ["adapter_layer_norm"]
        decoder = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}
        for theirs, own in (decoder if side == "decoder" else {"attention": "self_attn"}).items():
            names[f"{theirs}.qkv"] = [f"{own}.{part}_proj" for part in "qkv"]
            names |= {f"{theirs}.dense": [f"{own}.out_proj"], f"{theirs}_layernorm": [f"{own}_layer_norm"]}
        for theirs, own in (("fc", "fc1"), ("proj", "fc2")):
            names[f"adapter.layers.{theirs}"] = [f"adapter.{language}.{own}" for language in LANGUAGES]
        for layer in range(LAYERS):
            for name, parts in names.items():
                for kind in ("weight", "bias"):
                    join = torch.stack if "adapter.layers" in name else torch.cat
                    joined = join([self.weights[f"{side}.layers.{layer}.{part}.{kind}"] for part in parts])
                    tensors[f"transformer.layers.{layer}.{name}.{kind}"] = joined
        return tensors
