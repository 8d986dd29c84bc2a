"""Meta's and NeMo's models are served as they are, and give transformers' log-probabilities."""

import base64
import json

import foreign
import pytest
import sentencepiece
import torch
from foreign import (
    FFN,
    GROUPED,
    GROUPS,
    HEADS,
    NEMO_LLAMA,
    NEMO_SIZES,
    assert_scores,
    make_family,
    write_meta,
    write_nemo,
)
from tiny import TOLERANCE, assert_matches, edit_json, expected_scores, make_tokenizer, prompts, sampled
from transformers import AutoTokenizer

from manylora import LLM, Described, ManyLoraError, convert
from manylora.formats.detect import open_model
from manylora.frontend.text import Tokenizers
from manylora.worker.comm import shipping

SHARDED = {"tp": 2, "pp": 2, "launcher": "threads"}
TEXT = "the quick  Grüße, 12 🙂\n"
ROPE, UNTIED = {"position_embedding_type": "rope"}, {"share_embeddings_and_output_weights": False}
FALCON = NEMO_SIZES | ROPE | {"name": "megatron_falcon_gpt", "bias": False}
# These two have the fields of NeMo's training recipes for StarCoder2 3B and Nemotron 22B that bear on inference.
RECIPE = NEMO_SIZES | ROPE | UNTIED | {"apply_query_key_layer_scaling": True, "transformer_block_type": "pre_ln"}
RECIPE |= {"make_vocab_size_divisible_by": 128, "mcore_gpt": True, "fp32_residual_connection": False}
STARCODER2 = RECIPE | {"normalization": "layernorm", "activation": "gelu", "bias": True, "rotary_base": 100000}
STARCODER2 |= {"num_query_groups": 4, "tokenizer": {"library": "huggingface", "type": "bigcode/starcoder2-tokenizer"}}
NEMOTRON = RECIPE | {"normalization": "layernorm1p", "layernorm_zero_centered_gamma": True, "num_query_groups": None}
NEMOTRON |= {
    "activation": "squared-relu",
    "bias": False,
    "rotary_percentage": 0.5,
    "kv_channels": 8,
    "headscale": False,
}
NEMOTRON |= {"openai_gelu": False, "normalize_attention_scores": True, "attention_type": "multihead"}
NEMOTRON |= {"tokenizer": {"library": "sentencepiece", "model": None}, "virtual_pipeline_model_parallel_size": 2}
# Its family in transformers and that one's fields; NeMo's fields; the storage.
NEMO = {
    "llama": ("llama", GROUPED, NEMO_LLAMA, "torch_dist"),
    "mistral": ("mistral", GROUPED | {"sliding_window": 9}, NEMO_LLAMA | {"window_size": [9, 0]}, {"tp": 2, "pp": 2}),
    "mixtral": (
        "mixtral",
        GROUPED | {"num_local_experts": 3, "rms_norm_eps": 1e-6},
        NEMO_LLAMA | {"num_moe_experts": 3, "moe_router_topk": 2, "rotary_base": 1e6},
        "zarr",
    ),
    "gemma": (
        "gemma",
        GROUPED | {"head_dim": 10, "tie_word_embeddings": True},
        NEMO_LLAMA
        | {"activation": "fast-geglu", "openai_gelu": True, "apply_embedding_scaling": True, "kv_channels": 10}
        | {"share_embeddings_and_output_weights": True},
        "zarr",
    ),
    "starcoder1": (
        "gpt_bigcode",
        {"n_inner": FFN, "activation_function": "gelu", "tie_word_embeddings": False},
        NEMO_SIZES | UNTIED | {"num_query_groups": 1},
        {"tp": 1, "pp": 1},
    ),
    "starcoder2": (
        "starcoder2",
        GROUPED | {"num_key_value_heads": 4, "hidden_act": "gelu", "rope_theta": 1e5},
        STARCODER2,
        "torch_dist",
    ),
    "nemotron": (
        "nemotron",
        GROUPED | {"num_key_value_heads": HEADS, "head_dim": 8},
        NEMOTRON,
        {"tp": 2, "pp": 2, "chunks": 2},
    ),
    "falcon 7b": (
        "falcon",
        {"ffn_hidden_size": FFN},
        FALCON | {"num_query_groups": 1, "mcore_customization_config": {"parallel_attention": True}},
        "zarr",
    ),
    "falcon 40b": (
        "falcon",
        {"ffn_hidden_size": FFN, "new_decoder_architecture": True, "num_kv_heads": GROUPS},
        FALCON | {"num_query_groups": GROUPS, "mcore_customization_config": {"new_decoder_architecture": True}},
        {"tp": 2, "pp": 2},
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def pieces():
    return foreign.sentencepiece_model()


@pytest.mark.parametrize("name", NEMO)
def test_a_nemo_model_generates_sharded_and_converts_for_transformers(tmp_path, name):
    family, fields, config, storage = NEMO[name]
    model = make_family(tmp_path / "original", family, **fields)
    state = foreign.megatron_state(model, padding=80)
    if storage == "torch_dist":
        files = foreign.torch_dist_files(state, tmp_path / "chunks")
    else:
        files = foreign.zarr_files(state) if storage == "zarr" else foreign.rank_files(state, **storage)
    file = write_nemo(tmp_path / "model.nemo", config, files, "w:gz" if name == "starcoder1" else "w")
    with LLM(file, **SHARDED) as llm:
        assert_matches(llm.generate(prompts(40), sampled(6))[0], model, None)
    assert convert(file, tmp_path / "hf", "hf").largest_difference == 0
    (prompt,) = prompts(30)
    expected = pytest.approx(expected_scores(model, None, prompt), abs=TOLERANCE)
    assert expected_scores(tmp_path / "hf", None, prompt) == expected


def test_a_nemo_models_own_tokenizer_shows_its_padding_and_its_end(llama, pieces, tmp_path):
    state = foreign.megatron_state(llama, padding=80)
    state["model.output_layer.weight"][304:] = 5  # as after training, when padding is not zero
    member = f"{'0f' * 16}_tokenizer.model"
    config = NEMO_LLAMA | {"tokenizer": {"library": "sentencepiece", "model": f"nemo:{member}"}}
    folder = write_nemo(tmp_path / "unpacked", config, foreign.rank_files(state, 1, 1) | {member: pieces}, None)
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(TEXT, add_bos=True)
    with LLM(folder) as llm:
        assert_scores(llm, None, llama)
        assert llm.generate(TEXT, sampled(1))[0].prompt_token_ids == expected
    assert open_model(folder).eos_token_ids == (2,)
    convert(folder, tmp_path / "hf", "hf")
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(TEXT) == expected


def test_a_legacy_nemo_model_with_a_separate_up_matrix_and_gpt_2s_tokenizer(llama, tmp_path):
    state = foreign.megatron_state(llama)
    for name in [name for name in state if name.endswith("fc1.weight")]:
        state[name], state[name.replace("fc1", "fc1_2")] = state[name]
    words = make_tokenizer(tmp_path / "words")
    files = {"a_vocab.json": json.dumps(words.get_vocab()).encode(), "b_merges.txt": b"#version: 0.2\n"}
    own = {"library": "megatron", "vocab_file": "nemo:a_vocab.json", "merge_file": "nemo:b_merges.txt"}
    config = NEMO_LLAMA | {"activation": "swiglu", "tokenizer": own}
    with LLM(write_nemo(tmp_path / "a.nemo", config, foreign.rank_files(state, 2, 1, legacy=True) | files)) as llm:
        assert_scores(llm, None, llama)
        assert llm.generate(TEXT, sampled(1))[0].prompt_token_ids == words.encode(TEXT)


def test_a_nemo_model_that_only_names_its_tokenizer(llama, tmp_path):
    config = NEMO_LLAMA | {"tokenizer": {"library": "huggingface", "type": "org/words"}}
    file = write_nemo(tmp_path / "a.nemo", config, foreign.rank_files(foreign.megatron_state(llama), 1, 1))
    assert "'org/words'); name one with --tokenizer" in str(Tokenizers(open_model(file), None, None).find(None))
    tokenizer = make_tokenizer(tmp_path / "words")
    model = open_model(file, tokenizer=tmp_path / "words")
    assert model.eos_token_ids == (tokenizer.eos_token_id,)
    assert Tokenizers(model, None, None).find(None).encode(TEXT) == tokenizer.encode(TEXT)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"megatron_legacy": True}, "megatron_legacy"),
        ({"transformer_block_type": "normformer"}, "transformer_block_type"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"num_moe_experts": 2, "moe_router_pre_softmax": True}, "moe_router_pre_softmax.*--renormalize-router"),
        ({"bias": True}, "lack: 'q bias of layer 0'"),
        ({"num_layers": 3}, "no use for"),
        ({"num_query_groups": 4}, r"shape \[72, 48\], but model_config.yaml calls for \[96, 48\]"),
    ],
    ids=str,
)
def test_nemo_options_that_are_not_applied_are_refused(llama, tmp_path, fields, message):
    files = foreign.rank_files(foreign.megatron_state(llama), 1, 1)
    with pytest.raises(ManyLoraError, match=message):
        open_model(write_nemo(tmp_path / "a.nemo", NEMO_LLAMA | fields, files))


def test_a_nemo_model_that_transformers_has_no_family_for_is_served_but_not_converted(llama, tmp_path):
    files = foreign.rank_files(foreign.megatron_state(llama), 1, 1)
    file = write_nemo(tmp_path / "a.nemo", NEMO_LLAMA | {"rotary_percentage": 0.7}, files)
    assert len(open_model(file).spec.layers[0].rotary.frequencies) == 2
    with pytest.raises(ManyLoraError, match="no model of transformers' has exactly"):
        convert(file, tmp_path / "hf", "hf")


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 1), (2, 1), (4, 0)])
def test_metas_shards_are_served_at_any_tp(llama, pieces, tmp_path, shards, embedding_axis, monkeypatch):
    monkeypatch.setattr(shipping, "is_here", lambda _: shards != 2)  # those shards are sent to the ranks
    folder = write_meta(tmp_path / "7B", llama, shards, embedding_axis)
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    with LLM(folder / "consolidated.00.pth" if shards == 1 else folder, tp=3, pp=2, launcher="threads") as llm:
        assert_scores(llm, None, llama)
        expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(TEXT, add_bos=True)
        assert (llm.generate(TEXT, sampled(1))[0].prompt_token_ids, llm.max_model_len) == (expected, 2048)
    if shards == 4:
        (folder / "consolidated.03.pth").unlink()
        with pytest.raises(ManyLoraError, match="Are all the shards there"):
            open_model(folder)


def test_metas_rotary_factor_is_asked_for(tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "rope_theta": 5e5,
    }
    scaling["original_max_position_embeddings"] = 8192
    model = make_family(tmp_path / "hf", "llama", **GROUPED, rope_parameters=scaling, max_position_embeddings=16384)
    folder = write_meta(tmp_path / "meta", model, rope_theta=5e5, use_scaled_rope=True)
    with pytest.raises(ManyLoraError, match=r"--rope-factor 8 .* or 32"):
        LLM(folder)
    with LLM(Described(folder, rope_factor=32, context_length=99)) as llm:
        assert_scores(llm, None, model)
        assert llm.max_model_len == 99
    assert (
        open_model(Described(folder, rope_factor=32)).spec.layers[0].rotary == open_model(model).spec.layers[0].rotary
    )
    assert "Meta's own code" in str(convert(model, tmp_path / "again", "meta"))
    assert open_model(tmp_path / "again").spec.layers[0].rotary == open_model(model).spec.layers[0].rotary
    edit_json(folder / "params.json", moe={"num_experts": 8})
    with pytest.raises(ManyLoraError, match="'moe'"):
        open_model(folder)


def test_llama_3s_tokenizer(llama, tmp_path):
    folder = write_meta(tmp_path / "meta", llama)
    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" q", b"12"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.model").write_text("".join(lines))
    model = open_model(folder)
    tokenizer = Tokenizers(model, None, None).find(None)
    assert tokenizer.encode("the q 12<|eot_id|>") == [260, 257, 258, 32, 259, 269]
    assert (tokenizer.decode(tokenizer.encode(TEXT)), model.eos_token_ids) == (TEXT, (261, 268, 269))


@pytest.mark.parametrize(
    ("params", "ffn"),
    [
        ({"dim": 4096, "n_heads": 32}, 11008),
        ({"dim": 6656, "n_heads": 52}, 17920),
        ({"dim": 8192, "n_heads": 64, "ffn_dim_multiplier": 1.3, "multiple_of": 4096}, 28672),
        ({"dim": 2048, "n_heads": 32, "ffn_dim_multiplier": 1.5}, 8192),
    ],
)
def test_the_mlp_sizes_of_metas_releases(llama, tmp_path, params, ffn):
    folder = write_meta(tmp_path / "meta", llama)
    (folder / "params.json").write_text(json.dumps({"model": params | {"n_layers": 1}}))
    hidden = params["dim"]
    shapes = {f"layers.0.attention.w{name}": (hidden, hidden) for name in "qkvo"}
    shapes |= {f"layers.0.feed_forward.w{n}": (hidden, ffn) if n == 2 else (ffn, hidden) for n in (1, 2, 3)}
    shapes |= dict.fromkeys(("norm", "layers.0.ffn_norm", "layers.0.attention_norm"), (hidden,))
    shapes |= dict.fromkeys(("output", "tok_embeddings"), (9, hidden))
    with torch.serialization.skip_data():  # a sparse file
        state = {f"{name}.weight": torch.empty(shape, dtype=torch.float16) for name, shape in shapes.items()}
        torch.save(state, folder / "consolidated.00.pth")
    assert open_model(folder).spec.ffn_size == ffn
