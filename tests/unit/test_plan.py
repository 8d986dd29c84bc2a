"""`manylora plan`: its byte counts against real ranks, and its advice."""

import json
import shlex
import subprocess
import sys
from dataclasses import is_dataclass

import pytest
import seq2seq
import tiny
import torch
from families import COMMON, VARIANTS
from serving import http, metric, wait_until
from transformers import AutoConfig, AutoModelForCausalLM

from manylora import LLM
from manylora.formats.detect import open_model
from manylora.kernels.dense import DenseWeight
from manylora.model.budgets import LOADING_BYTES
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.tools.random_adapters import write_random_loras
from manylora.worker.rank import Rank

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_70B |= {"max_position_embeddings": 8192, "torch_dtype": "bfloat16"}


def shape(kind, vocab, hidden, layers, heads, kv_heads, head_size, **others):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": kind, **sizes, "num_key_value_heads": kv_heads, "head_dim": head_size, **others}


GPT_OSS = shape("gpt_oss", 201088, 2880, 36, 64, 8, 64, intermediate_size=2880, num_local_experts=128)
UNQUANTISED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GEMMA = shape("gemma3_text", 262208, 5376, 62, 32, 16, 128, intermediate_size=21504, sliding_window=1024)
PUBLISHED = {
    "Qwen3-30B-A3B": shape("qwen3_moe", 151936, 2048, 48, 32, 4, 128, num_experts=128, moe_intermediate_size=768),
    "Gemma-3-27B": {
        "model_type": "gemma3",
        "text_config": GEMMA,
        "vision_config": {"hidden_size": 1152, "num_attention_heads": 16},
    },
    "Qwen3.5-9B": {"model_type": "qwen3_5", "text_config": shape("qwen3_5_text", 248320, 4096, 32, 16, 4, 256)},
    "gpt-oss-120b": GPT_OSS,
    "gpt-oss-120b in MXFP4": GPT_OSS
    | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTISED}},
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path / "config.json"


def tensors_in(value):
    if isinstance(value, torch.Tensor | DenseWeight):
        yield value if isinstance(value, torch.Tensor) else value.values
    elif is_dataclass(value) or isinstance(value, dict | list | tuple):
        value = vars(value) if is_dataclass(value) else value
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def make_decoder(folder, kind):
    return tiny.save_model(
        folder, AutoConfig.for_model(kind.split()[0], **tiny.SHAPE if kind == "llama" else COMMON | VARIANTS[kind])
    )


def planned(run, *arguments):
    status, output, messages = run("plan", *arguments, "--json")
    assert output, messages
    sizing = json.loads(output)
    assert status == (sizing["best"] is None)
    return sizing


def choice_of(sizing, dp, tp, pp, fully_sharded_loras=False, **_):
    wanted = {"dp": dp, "tp": tp, "pp": pp, "fully_sharded_loras": fully_sharded_loras}
    (choice,) = [choice for choice in sizing["choices"] if wanted.items() <= choice.items()]
    return choice


def split_of(advice):
    return advice["dp"], advice["tp"], advice["pp"], advice["fully_sharded_loras"]


@pytest.mark.parametrize(
    ("kind", "tp", "pp", "is_sharded"),
    [
        *[("llama", 1, 1, False), ("llama", 2, 3, False), ("llama", 4, 1, False), ("llama", 3, 1, True)],
        *[("falcon 7b", 2, 2, False), ("mixtral", 2, 1, False), ("bart", 2, 3, False), ("gemma3_text", 2, 2, False)],
        *[("qwen3_moe", 3, 1, False), ("qwen3_moe wide", 2, 1, True), ("gpt_oss", 2, 2, False)],
        *[("qwen3_5_text", 2, 1, False), ("qwen3_next", 3, 2, True), ("m2m100", 1, 2, False)],
    ],
)
def test_byte_counts_are_those_of_real_ranks(run, monkeypatch, tmp_path, kind, tp, pp, is_sharded):
    model = seq2seq.make_model(tmp_path, kind) if kind in seq2seq.CONFIGS else make_decoder(tmp_path / "model", kind)
    modules = ["q", "v_proj"] * (kind == "mixtral")
    write_random_loras(tmp_path / "loras", open_model(model), ["lora"], [5], modules)
    flags = ("--gpus", tp * pp, "--rank", 5, "--dtype", "float16", "--modules", ",".join(modules))
    sizing = planned(run, model / "config.json", *flags)

    ranks, load = [], Rank._load
    monkeypatch.setattr(Rank, "_load", lambda self, command: (ranks.append(self), load(self, command)))
    options = {"launcher": "threads", "kv_cache_bytes": 2**23, "fully_sharded_loras": is_sharded}
    with LLM(model, {"lora": tmp_path / "loras/lora"}, tp, pp, "float16", "triton", 4, **options) as llm:
        llm._engine.trace(is_on=False)  # it returns once the ranks have carried out all earlier commands
        real = [
            {
                "rank": rank._layout.rank,
                "stage": rank._layout.stage,
                "tp_rank": rank._layout.tp_rank,
                "first_layer": rank._weights.layers[0].number,
                "last_layer": rank._weights.layers[-1].number,
                "weight_bytes": sum({each.data_ptr(): each.nbytes for each in tensors_in(rank._weights)}.values()),
                "kv_bytes_per_token": rank._runner._kv.num_tables * rank._runner._caches[:, 0].nbytes // BLOCK_TOKENS,
                "state_bytes": rank._runner._states[:, :1].nbytes,
                "bytes_per_adapter": rank._runner.tables.current.memory[0].nbytes,
            }
            for rank in sorted(ranks, key=lambda rank: rank._layout.rank)
        ]
    assert choice_of(sizing, 1, tp, pp, is_sharded)["ranks"] == real


def write_config(folder, name):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name] | {"torch_dtype": "bfloat16"}))
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Gemma-3-27B", "Qwen3.5-9B", "gpt-oss-120b"])
def test_published_models_have_transformers_parameter_counts(run, tmp_path, name):
    """Norms and other small vectors are held in float32, which makes the bytes a little more than two a parameter."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**PUBLISHED[name]).get_text_config())
    sizing = planned(run, write_config(tmp_path, name), "--gpus", 1)
    assert 0 <= choice_of(sizing, 1, 1, 1)["ranks"][0]["weight_bytes"] / (2 * network.num_parameters()) - 1 < 2e-4
    assert round(network.num_parameters() / 1e9) == {"Qwen3-30B-A3B": 31, "Gemma-3-27B": 27, "Qwen3.5-9B": 9}.get(
        name, 117
    )


@pytest.mark.thorough
def test_gpt_oss_120b_fits_one_gpu_in_mxfp4(run, tmp_path):
    sizing = planned(run, write_config(tmp_path, "gpt-oss-120b in MXFP4"), "--gpus", 1, "--modules", "q,k,v,o")
    experts = 36 * 128 * 3 * 2880 * 2880
    # The files have 4.25 bits a weight. In memory, a scale takes two bytes and not one.
    expected = experts * 4.5 / 8 + 2 * (116_829_156_672 - experts)
    assert choice_of(sizing, 1, 1, 1)["ranks"][0]["weight_bytes"] == pytest.approx(expected, rel=1e-4)
    assert sizing["best"]


@pytest.mark.thorough
def test_windows_and_states_decide_how_many_tokens_fit(run, tmp_path):
    def sizes(name, length):
        choice = choice_of(planned(run, write_config(tmp_path, name), "--gpus", 1, "--max-model-len", length), 1, 1, 1)
        (rank,) = choice["ranks"]
        room = (0.9 * 80 - 3) * 2**30 - rank["weight_bytes"] - choice["adapter_cache_bytes"]
        return rank, room / choice["kv_tokens"]

    # Of 62 layers, 10 keep every token, in blocks with room for 13. The others keep their window and a step.
    per_layer = 2 * 16 * 128 * 2
    assert 10 * per_layer < sizes("Gemma-3-27B", 65536)[1] < 18 * per_layer
    assert 62 * per_layer < sizes("Gemma-3-27B", 1024)[1] < 72 * per_layer
    rank, per_token = sizes("Qwen3.5-9B", 8192)
    assert rank["kv_bytes_per_token"] == 8 * 2 * 4 * 256 * 2
    assert rank["state_bytes"] == 24 * 4 * (32 * 128 * 128 + 3 * (2 * 16 + 32) * 128)
    assert per_token > 1.9 * rank["kv_bytes_per_token"]  # the states take half of the room


@pytest.mark.thorough
def test_the_advice_follows_the_need(run, config):
    def best(*flags):
        return split_of(planned(run, config, *flags)["best"])

    sizing = planned(run, config, "--gpus", 8, "--gpu-memory", "80GiB")
    wide, deep = choice_of(sizing, 1, 8, 1), choice_of(sizing, 1, 1, 8)
    assert sum(rank["weight_bytes"] for rank in deep["ranks"]) == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert round(wide["ranks"][0]["bytes_per_adapter"] / 1e6) == 180
    assert round(sum(rank["bytes_per_adapter"] for rank in deep["ranks"]) / 1e6) == 414
    assert all(each["adapter_copies"] <= 1.01 for each in sizing["choices"] if each["fully_sharded_loras"])
    used = wide["ranks"][0]["weight_bytes"] + wide["kv_tokens"] * wide["ranks"][0]["kv_bytes_per_token"]
    room = wide["adapter_cache_bytes"]
    tables = room // 100
    assert used + room + tables + LOADING_BYTES == pytest.approx((0.9 * 80 - 3) * 2**30, rel=1e-4)

    assert split_of(sizing["best"]) == (2, 4, 1, False)
    assert best("--gpus", 8, "--dp", 1) == best("--gpus", 8, "--max-batch-size", 512) == (1, 8, 1, False)
    assert best("--gpus", 4, "--gpus-per-node", 2) == (1, 2, 2, False)
    assert best("--gpus", 12, "--gpus-per-node", 4) == (3, 4, 1, False)
    assert "--address auto" in planned(run, config, "--gpus", 16, "--dp", 2)["best"]["command"]


@pytest.mark.thorough
def test_300_adapters_on_a_70b_model(run, config):
    sizing = planned(run, config, "--gpus", 8, "--num-adapters", 300, "--adapters", "my adapters")
    choice = choice_of(sizing, **sizing["best"])
    assert (split_of(choice), choice["adapters"], choice_of(sizing, 1, 8, 1)["holds_the_adapters"]) == (
        (1, 8, 1, True),
        300,
        False,
    )
    command = f"manylora serve {config.parent} --adapters 'my adapters' --tp 8 --fully-sharded-loras"
    assert sizing["best"]["command"] == f"{command} --adapter-cache-bytes {choice['adapter_cache_bytes']}"
    assert (
        sizing["best"]["command"] in run("plan", config, "--gpus=8", "--num-adapters=300", "--adapters=my adapters")[1]
    )


@pytest.mark.thorough
def test_what_does_not_fit_exits_with_1_and_says_what_would(run, config):
    status, output, _ = run("plan", config, "--gpus", 8, "--dp", 1, "--num-adapters", 3000)
    assert (status, "no choice holds 3,000 adapters" in output, "manylora serve" in output) == (1, True, False)
    sizing = planned(run, config, "--gpus", 2, "--gpu-memory", "70GB")
    assert (sizing["best"], sizing["instead"]["quantization"]) == (None, "w8a16")
    assert (
        planned(run, config, "--gpus", 2, "--gpu-memory", "70GB", "--quantization", "w8a16")["best"]
        == sizing["instead"]
    )
    assert planned(run, config, "--gpus", 2, "--gpu-memory", "16GB")["instead"] is None

    tight = (config, "--gpus", 2, "--gpu-memory", "83.5GB", "--num-adapters", 0)
    assert planned(run, *tight)["best"]["max_model_len"] == 4096
    assert planned(run, *tight, "--max-model-len", 8192)["best"] is None


@pytest.mark.thorough
def test_the_printed_command_starts_and_holds_what_was_promised(run, zoo, tmp_path):
    names = [str(index) for index in range(40)]
    write_random_loras(tmp_path / "loras", open_model(zoo.model), names, [64], [])
    flags = ("--gpus", 3, "--gpu-memory", "98MB", "--reserve", 0, "--gpu-memory-utilization", 1, "--max-batch-size", 40)
    sizing = planned(run, zoo.model, *flags, "--rank", 64, "--num-adapters", 40, "--adapters", tmp_path / "loras")
    choice, command = choice_of(sizing, **sizing["best"]), shlex.split(sizing["best"]["command"])
    assert (split_of(choice), choice["adapters"]) == ((1, 3, 1, True), 40)
    here = ["--port", "0", "--url-file", url_file := tmp_path / "url", "--launcher", "threads"]
    with subprocess.Popen([sys.executable, "-m", *command, *here], stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_until(lambda: server.poll() is not None or (url_file.exists() and url_file.read_text()))
            url = url_file.read_text().strip()
            for name in names:
                body = {"model": name, "prompt": [5], "max_tokens": 1}
                http.post(f"{url}/v1/completions", json=body).raise_for_status()
            assert (metric(url, "adapter_loads_total"), metric(url, "adapter_evictions_total")) == (40, 0)
            assert metric(url, "adapter_cache_used_bytes") == choice["adapter_cache_bytes"]
        finally:
            server.terminate()
        assert "for 40 adapters" in server.stderr.read()


def test_the_table(run, config):
    status, output, _ = run("plan", config.parent, "--gpus", 4, "--gpu-memory", 80)
    assert (status, "Choose --dp 1 --tp 4 --pp 1" in output) == (0, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpus", 0], "--gpus is 0"),
        (["--gpus", 2, "--gpu-memory", "lots"], "expected a size"),
        (["--gpus", 2, "--gpu-memory", 81559], "81559MiB"),
        (["--gpus", 2, "--modules", "query"], "no linear module 'query'"),
        (["--gpus", 2, "--max-model-len", 9000], "8192 positions"),
        (["--gpus", 4, "--dp", 3], "3 replicas cannot share 4 GPUs"),
    ],
)
def test_bad_flags(run, config, flags, cause):
    status, _, messages = run("plan", config, *flags)
    assert (status, cause in messages) == (1, True)
