"""`manylora plan`: its byte counts against real ranks, and its advice."""

import json
from dataclasses import is_dataclass

import pytest
import seq2seq
import tiny
import torch
from families import build

from manylora import LLM
from manylora.kernels.dense import DenseWeight
from manylora.model.budgets import LOADING_BYTES
from manylora.protocol.commands import BLOCK_TOKENS
from manylora.worker.rank import Rank

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_70B |= {"max_position_embeddings": 8192, "torch_dtype": "bfloat16"}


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


def model_and_adapter(root, kind):
    if kind in seq2seq.CONFIGS:
        model = seq2seq.make_model(root / "model", kind)
        return model, seq2seq.make_adapter(root / "lora", model, r=5, target_modules="all-linear")
    model = tiny.make_model(root / "model") if kind == "llama" else build(root, kind)[0]
    targets = {"target_modules": ["q_proj", "v_proj"]} if kind == "mixtral" else {"target_modules": "all-linear"}
    return model, tiny.make_adapter(root / "lora", model, r=5, **targets)


@pytest.mark.parametrize(
    ("kind", "tp", "pp"),
    [("llama", 1, 1), ("llama", 2, 3), ("llama", 4, 1), ("falcon 7b", 2, 2), ("mixtral", 2, 1), ("bart", 2, 3)],
)
def test_byte_counts_are_those_of_real_ranks(run, monkeypatch, tmp_path, kind, tp, pp):
    model, adapter = model_and_adapter(tmp_path, kind)
    modules = ["--modules", "q,v_proj"] * (kind == "mixtral")
    status, output, _ = run("plan", model, "--gpus", tp * pp, "--rank", 5, "--dtype", "float16", "--json", *modules)
    (planned,) = [choice["ranks"] for choice in json.loads(output)["choices"] if choice["tp"] == tp]

    ranks, load = [], Rank._load
    monkeypatch.setattr(Rank, "_load", lambda self, command: (ranks.append(self), load(self, command)))
    with LLM(model, {"lora": adapter}, tp, pp, "float16", "triton", launcher="threads", kv_cache_bytes=2**20) as llm:
        llm._engine.trace(is_on=False)  # it returns once the ranks have carried out all earlier commands
        real = [
            {
                "rank": rank._layout.rank,
                "stage": rank._layout.stage,
                "tp_rank": rank._layout.tp_rank,
                "first_layer": rank._weights.layers[0].number,
                "last_layer": rank._weights.layers[-1].number,
                "weight_bytes": sum({each.data_ptr(): each.nbytes for each in tensors_in(rank._weights)}.values()),
                "kv_bytes_per_token": rank._runner._caches[:, 0].nbytes // BLOCK_TOKENS,
                "bytes_per_adapter": rank._runner.tables.current.memory[0].nbytes,
            }
            for rank in sorted(ranks, key=lambda rank: rank._layout.rank)
        ]
    assert (status, planned) == (0, real)


def test_the_advice_follows_the_need(run, config):
    def plan(*flags):
        status, output, _ = run("plan", config, "--json", *flags)
        sizing = json.loads(output)
        assert status == (sizing["best"] is None)
        return sizing

    sizing = plan("--gpus", 8, "--gpu-memory", "80GiB")
    by_tp = {choice["tp"]: choice for choice in sizing["choices"]}
    assert (list(by_tp), sizing["best"]) == ([8, 4, 2, 1], {"tp": 8, "pp": 1})
    assert sum(rank["weight_bytes"] for rank in by_tp[1]["ranks"]) == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert round(by_tp[8]["ranks"][0]["bytes_per_adapter"] / 1e6) == 180
    assert round(sum(rank["bytes_per_adapter"] for rank in by_tp[1]["ranks"]) / 1e6) == 414
    fullest = by_tp[8]["ranks"][0]
    used = fullest["weight_bytes"] + by_tp[8]["kv_tokens"] * fullest["kv_bytes_per_token"]
    room = by_tp[8]["adapter_cache_bytes"]
    tables = room // 100
    assert used + room + tables + LOADING_BYTES == pytest.approx((0.9 * 80 - 3) * 2**30, rel=1e-4)

    assert plan("--gpus", 8, "--num-adapters", by_tp[8]["adapters"] + 1)["best"] == {"tp": 4, "pp": 2}
    assert plan("--gpus", 4, "--gpus-per-node", 2)["best"] == {"tp": 2, "pp": 2}
    assert plan("--gpus", 12, "--gpus-per-node", 4)["best"] == {"tp": 4, "pp": 3}
    assert plan("--gpus", 8, "--gpus-per-node", 6)["best"] == {"tp": 2, "pp": 4}
    assert plan("--gpus", 2, "--gpu-memory", "24GB")["best"] is None


def test_the_table(run, config):
    status, output, _ = run("plan", config.parent, "--gpus", 4, "--gpu-memory", 80)
    assert (status, "Choose --tp 4 --pp 1" in output) == (0, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpus", 0], "--gpus is 0"),
        (["--gpus", 2, "--gpu-memory", "lots"], "expected a size"),
        (["--gpus", 2, "--gpu-memory", 81559], "81559MiB"),
        (["--gpus", 2, "--modules", "query"], "no linear module 'query'"),
        (["--gpus", 2, "--max-model-len", 9000], "8192 positions"),
    ],
)
def test_bad_flags(run, config, flags, cause):
    status, _, messages = run("plan", config, *flags)
    assert (status, cause in messages) == (1, True)
