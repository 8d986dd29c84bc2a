"""Qwen 2 (with 2.5), 3, 3-Next and 3.5, dense and with experts."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MAX_HEAD_SIZE, MLP, Family, Sizes, biases
from manylora.model.families.layers import layers_of_type, with_experts, with_rotary, with_windows
from manylora.model.families.llama import EXPERTS, HEAD_NORMS, LAYER, PATHS, llama_like
from manylora.model.spec import DeltaNetSpec, ModelSpec
from manylora.protocol.fields import Fields

_DENSE = Sizes(vocab=151936, hidden=4096, ffn=22016, layers=32, heads=32, kv_heads=32, positions=32768)
_SPARSE = replace(_DENSE, hidden=2048, ffn=5632, layers=24, heads=16, kv_heads=16)
_HYBRID = replace(_SPARSE, kv_heads=2, head_size=256)
_QKV = ("q", "k", "v")
_MAX_TAPS = 8


def _if_sliding(config: Fields, spec: ModelSpec, sliding: ModelSpec) -> ModelSpec:
    """The caller reads the window's fields even if it is off, since a field that is set and unread is refused."""
    return sliding if config.flag("use_sliding_window", False) else spec


def _qwen2(config: Fields, head_size: int = 0) -> ModelSpec:
    spec = replace(with_rotary(config, llama_like(config, replace(_DENSE, head_size=head_size))), biased=_QKV)
    first_sliding = config.integer("max_window_layers", 28, low=0)
    return _if_sliding(config, spec, with_windows(config, spec, 4096, lambda layer: layer >= first_sliding))


def _with_head_norms(config: Fields, spec: ModelSpec) -> ModelSpec:
    return replace(spec, biased=biases(config, "attention_bias", ATTENTION), head_norms=True)


def _qwen3(config: Fields) -> ModelSpec:
    return _with_head_norms(config, _qwen2(config, 128))


def _with_experts(config: Fields, spec: ModelSpec, count: int, chosen: int, ffn: int, shared: int = 0) -> ModelSpec:
    spec = with_experts(config, spec, count, chosen, config.integer("moe_intermediate_size", ffn))
    return replace(spec, shared_ffn_size=shared and config.integer("shared_expert_intermediate_size", shared))


def _with_dense_layers(config: Fields, spec: ModelSpec, *, renormalises: bool = False) -> ModelSpec:
    """Applies the options of a mixture of experts that Qwen3.5 no longer has."""
    period, dense = config.integer("decoder_sparse_step", 1), config.listed("mlp_only_layers")
    mlps = ["dense" if layer in dense or (layer + 1) % period else "experts" for layer in range(spec.num_layers)]
    return replace(spec.with_layers(mlp=mlps), renormalises_experts=config.flag("norm_topk_prob", renormalises))


def _qwen2_moe(config: Fields) -> ModelSpec:
    spec = replace(with_rotary(config, llama_like(config, _SPARSE)), biased=biases(config, "qkv_bias", _QKV, True))
    end = config.integer("max_window_layers", 28, low=0)
    spec = _if_sliding(config, spec, with_windows(config, spec, 4096, lambda layer: layer % 2 == 0 and layer < end))
    return _with_dense_layers(config, _with_experts(config, spec, 60, 4, 1408, 5632))


def _qwen3_moe(config: Fields) -> ModelSpec:
    spec = llama_like(config, replace(_SPARSE, ffn=6144, heads=32, kv_heads=4))
    spec = _with_head_norms(config, with_rotary(config, spec))
    spec = _if_sliding(config, spec, with_windows(config, spec, 4096))
    return _with_dense_layers(config, _with_experts(config, spec, 128, 8, 768))


def _hybrid(config: Fields, default: Sizes, *, is_interleaved: bool = False) -> ModelSpec:
    """Most layers have a gated delta net in place of attention. Attention's queries come with a gate, head by head."""
    spec = _with_head_norms(config, with_rotary(config, llama_like(config, default), fraction=0.25))
    if spec.activation != "silu":
        raise config.refuse("hidden_act", "a gated delta net's convolution is followed by silu")
    # transformers ignores these two fields of the published configs, but other engines apply them.
    config.choice("output_gate_type", "silu", ["silu", "swish"])
    if not config.flag("attn_output_gate", True):
        raise config.refuse("attn_output_gate", "this family's attention always has its gate")
    net = DeltaNetSpec(
        key_heads=config.integer("linear_num_key_heads", 16),
        value_heads=config.integer("linear_num_value_heads", 32),
        key_size=config.integer("linear_key_head_dim", 128, high=MAX_HEAD_SIZE),
        value_size=config.integer("linear_value_head_dim", 128, high=MAX_HEAD_SIZE),
        taps=config.integer("linear_conv_kernel_dim", 4, low=2, high=_MAX_TAPS),
        is_interleaved=is_interleaved,
    )
    if net.value_heads % net.key_heads:
        raise config.refuse("linear_num_value_heads", f"expected a multiple of the {net.key_heads} key heads")
    period = config.integer("full_attention_interval", 4)
    recurrent = layers_of_type(config, spec, "linear_attention", lambda layer: (layer + 1) % period > 0)
    spec = spec.with_layers(mixer=["delta_net" if each else "causal_attention" for each in recurrent])
    return replace(spec, delta_net=net, gain_offset=1, attention_gate=True, qkv_groups=spec.num_heads)


def _qwen3_next(config: Fields) -> ModelSpec:
    spec = _hybrid(config, replace(_HYBRID, layers=48), is_interleaved=True)
    return _with_dense_layers(config, _with_experts(config, spec, 512, 10, 512, 512), renormalises=True)


def _qwen3_5(config: Fields) -> ModelSpec:
    return _hybrid(config, replace(_HYBRID, vocab=248320, hidden=4096, ffn=12288, layers=32, kv_heads=4))


def _qwen3_5_moe(config: Fields) -> ModelSpec:
    if not config.flag("norm_topk_prob", True):
        raise config.refuse("norm_topk_prob", "Qwen3.5 always renormalises the chosen experts' weights")
    return _with_experts(config, _hybrid(config, replace(_HYBRID, vocab=248320, layers=40)), 256, 8, 512, 512)


_NET = f"{LAYER}.linear_attn"
_PATHS = {
    **PATHS,
    **HEAD_NORMS,
    **EXPERTS,
    "router": f"{LAYER}.mlp.gate",
    **{f"shared_{module}": f"{LAYER}.mlp.shared_expert.{module}_proj" for module in MLP},
    "shared_router": f"{LAYER}.mlp.shared_expert_gate",
    "q_gate": PATHS["q"],
    **{f"delta_{part}": f"{_NET}.in_proj_qkv" for part in "qkv"},
    **{f"delta_{part}": f"{_NET}.in_proj_{part}" for part in "zba"},
    "delta_o": f"{_NET}.out_proj",
    "delta_norm": f"{_NET}.norm",
    **{f"convolution_{part}": f"{_NET}.conv1d.weight" for part in "qkv"},
    "log_decay_rates": f"{_NET}.A_log",
    "decay_biases": f"{_NET}.dt_bias",
}
_FUSED_IN_NEXT = {f"delta_{part}": f"{_NET}.in_proj_{parts}" for parts in ("qkvz", "ba") for part in parts}

QWEN2 = Family(_qwen2, lambda _: _PATHS)
QWEN2_MOE = Family(_qwen2_moe, lambda _: _PATHS)
QWEN3 = Family(_qwen3, lambda _: _PATHS)
QWEN3_MOE = Family(_qwen3_moe, lambda _: _PATHS)
QWEN3_NEXT = Family(_qwen3_next, lambda _: _PATHS | _FUSED_IN_NEXT)
QWEN3_5 = Family(_qwen3_5, lambda _: _PATHS)
QWEN3_5_MOE = Family(_qwen3_5_moe, lambda _: _PATHS)
