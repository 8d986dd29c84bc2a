"""Bad requests, options and model files get an error that names the cause."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from json_values import JSON_VALUES
from tiny import VOCAB, edit_json, edit_tensors, make_model, prompts, sampled

from manylora import LLM, ManyLoraError, ManyLoraWarning
from manylora.model.families import FAMILIES, parse_config
from manylora.protocol.fields import Fields


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ""}, "empty"),
        ({"prompts": [[1], []]}, "prompt 1: the prompt is empty"),
        ({"prompts": [[1] * 257]}, "257 tokens, but max_model_len is 256"),
        ({"prompts": "x" * 10**6}, "1000000 characters"),
        ({"prompts": [[1, VOCAB]]}, "position 1 is 301; expected a whole number from 0 to 300"),
        ({"prompts": [[-1]]}, "position 0 is -1"),
        ({"prompts": [[1.0]]}, "position 0 is 1.0"),
        ({"prompts": [None]}, "the prompt is None"),
        ({"prompts": b"bytes"}, "expected strings"),
        ({"prompts": "a\ud800"}, "not valid Unicode"),
        ({"adapter": "sql"}, "no adapter named 'sql'; the adapters are 'early', 'five'"),
        ({"adapter": "../adapters/one"}, "no adapter named"),
        ({"adapter": ".."}, "no adapter named"),
        ({"adapter": ["one", "five"]}, "1 prompts and 2 adapters"),
        ({"adapter": 3}, "expected its name"),
        ({"adapter": {"one": float("nan")}}, "the weight of 'one' is nan"),
        ({"adapter": {"one": 1, "sql": 1}}, "no adapter named 'sql'"),
        ({"adapter": {}}, "the mix has 0 adapters"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_fails_alone(llm, arguments, message):
    running = llm.stream(prompts(5), sampled(30))
    tokens = list(next(running).token_ids)
    for method in (llm.generate, llm.stream, llm.score):
        with pytest.raises(ManyLoraError, match=message):
            method(**{"prompts": [[1, 2]]} | arguments)
    tokens += [piece.token_ids[0] for piece in running]
    assert tokens == llm.generate(prompts(5), sampled(30))[0].outputs[0].token_ids


def test_prompts_in_other_containers(llm):
    expected = llm.score([[4, 5, 6]])
    for same in ([4, 5, 6], ((4, 5, 6),), np.array([[4, 5, 6]]), [torch.tensor([4, 5, 6])], iter([[4, 5, 6]])):
        assert llm.score(same) == expected
    assert llm.generate([]) == []
    assert llm.score([[4]]) == [[]]
    assert len(llm.score([[4] * 256])[0]) == 255


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 10}, "tp is 10, but the model has 9 query heads"),
        ({"tp": 0}, "tp is 0"),
        ({"pp": 6}, "pp is 6, but the model has 5 layers"),
        ({"pp": 2, "layer_split": [1, 1]}, "2 counts that add up to 5"),
        ({"dtype": "int8"}, "dtype is 'int8'.*'bfloat16'"),
        ({"backend": "tpu"}, "backend is 'tpu'"),
        ({"max_model_len": 300}, "the model has 256 positions"),
        ({"max_model_len": 200, "kv_cache_bytes": 100_000}, "holds 48 tokens, and a request of 200"),
        ({"kv_cache_bytes": 10}, "holds 0 tokens"),
        ({"step_timeout": 0}, "step_timeout is 0"),
        ({"adapters": "/no/such/folder"}, "does not exist"),
        ({"adapters": ["a"]}, "expected a folder, or a dict"),
        ({"adapters": {"a": "/no/such/adapter"}}, "adapter 'a': .* does not exist"),
        ({"chat_template": "/no/such/template"}, "is missing"),
    ],
    ids=str,
)
def test_bad_options(zoo, options, message):
    with pytest.raises(ManyLoraError, match=message):
        zoo.engine(**options)


def test_an_unset_max_model_len_is_lowered_to_what_fits(zoo):
    with pytest.warns(ManyLoraWarning, match="lowered to 48"), zoo.engine(kv_cache_bytes=100_000) as llm:
        assert (llm.max_model_len, llm.kv_cache_tokens) == (48, 48)
        assert [len(output.token_ids) for output in llm.generate(prompts(8), sampled(99, n=2))[0].outputs] == [40, 40]


def test_a_closed_engine_says_so(zoo):
    with zoo.engine() as llm:
        running = llm.stream(prompts(3), sampled(250, n=999))
        next(running)
    llm.close()
    for call in (lambda: llm.generate(prompts(3)), lambda: list(running)):
        with pytest.raises(ManyLoraError, match="closed"):
            call()


WEIGHTS, NORM = "model.safetensors", "model.norm.weight"


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_tensors(**changes):
    return lambda folder: edit_tensors(folder / WEIGHTS, lambda tensors: tensors.update(changes))


def with_index(file):
    def damage(folder):
        (folder / WEIGHTS).unlink()
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {NORM: file}}))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (lambda folder: (folder / "config.json").write_text("{,}"), "not valid JSON.*line 1"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), "not valid JSON"),
        (lambda folder: (folder / WEIGHTS).unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "truncated"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"\xff" * 7 + b"\x0f{}"), "not a safetensors file"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (with_index("shard-2.safetensors"), "shard-2.safetensors is missing"),
        (with_index("../other.safetensors"), "a file in the model's folder"),
        (lambda folder: edit_tensors(folder / WEIGHTS, lambda tensors: tensors.pop(NORM)), f"lack: '{NORM}'"),
        (with_tensors(**{"score.weight": torch.ones(2)}), "no use for: 'score.weight'"),
        (with_tensors(**{NORM: torch.ones(54, dtype=torch.int8)}), f"'{NORM}' has type I8"),
        (configured(model_type="mamba"), "'mamba'.*'gemma2'.*'starcoder2'"),
        (configured(intermediate_size=90), r"shape \[91, 54\], but config.json calls for \[90, 54\]"),
        (configured(num_key_value_heads=2), "cannot share"),
        (configured(attention_bias=False), "no use for.*bias"),
        (configured(tie_word_embeddings=False), "lack: 'lm_head.weight'"),
        (configured(hidden_act="mish"), "hidden_act' is 'mish'"),
        (configured(quantization_config={"bits": 4}), "quantization_config"),
        (configured(sliding_window=8), "sliding_window.*to llama models"),
        (configured(rope_interleaved=True), "rope_interleaved"),
        (configured(rope_scaling={"type": "mrope"}), "mrope"),
        (configured(rope_scaling={"type": "linear", "factor": 2, "alpha": 3}), "'alpha' is 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_model_folders(tmp_path, damage, message):
    damage(make_model(tmp_path, num_hidden_layers=1))
    with pytest.raises(ManyLoraError, match=message):
        LLM(tmp_path)


def test_paths_that_are_no_model(zoo):
    for source, message in (
        ("/no/such/model", "does not exist"),
        (zoo.model / "config.json", "is a file"),
        (zoo.adapters["one"], "holds an adapter, not a model"),
        (None, "expected a path or a hub id"),
    ):
        with pytest.raises(ManyLoraError, match=message):
            LLM(source)


def test_an_adapter_in_the_models_own_folder_is_pointed_out(zoo, tmp_path):
    model = shutil.copytree(zoo.adapters["one"], zoo.copy("tiny", tmp_path), dirs_exist_ok=True)
    with pytest.warns(ManyLoraWarning, match="also holds an adapter"):
        LLM(model).close()


def test_a_model_that_overflows_gives_an_error_not_tokens(tmp_path):
    with_tensors(**{NORM: torch.full((54,), 3e38)})(make_model(tmp_path, num_hidden_layers=1))
    with LLM(tmp_path) as llm, pytest.raises(ManyLoraError, match="NaN or overflowed"):
        llm.generate(prompts(5))


KEYS = ["hidden_size", "num_attention_heads", "head_dim", "rope_theta", "rope_scaling", "hidden_act", "rms_norm_eps"]


KEYS += ["sliding_window", "layer_types", "num_key_value_heads", "partial_rotary_factor", "num_experts", "n_embd"]


@pytest.mark.parametrize("family", FAMILIES)
@given(st.dictionaries(st.sampled_from(KEYS), JSON_VALUES, max_size=2))
def test_any_config_gives_a_spec_or_a_clear_error(family, values):
    try:
        outcome = parse_config(Fields({"model_type": family} | values, "config.json")).family
    except ManyLoraError as error:
        outcome = str(error)
    assert outcome.startswith((family, "config.json"))


def test_parameters_results_and_errors_import_no_torch():
    code = "import sys, manylora.cli; from manylora import SamplingParams, Result; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
