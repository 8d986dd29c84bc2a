"""Adapters from other programs are served as they are, and give PEFT's log-probabilities."""

import enum
import re

import foreign
import gguf
import pytest
import torch
from foreign import GROUPED, NEMO_LLAMA, assert_scores, by_group, make_family, trtllm_rows, weights_of, write_trtllm
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from tiny import TOLERANCE, edit_tensors, expected_scores, load_base, make_adapter, prompts, reference

from manylora import LLM, Described, ManyLoraError, ManyLoraWarning, convert, inspect
from manylora.formats.detect import can_be_adapter, is_one_adapter, open_adapter, open_model

SHARDED = {"tp": 2, "pp": 2, "launcher": "threads"}
NEMO_LORA = NEMO_LLAMA | {"peft": {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": 4, "alpha": 8}}}


def share_a(tensors):
    for name in tensors:
        if "lora_A" in name:
            tensors[name] = tensors[re.sub("[kv]_proj", "q_proj", name).replace("up_proj", "gate_proj")].clone()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    """Its q, k and v share an A, and so do its gate and "up", so that fused formats can hold it."""
    folder = make_adapter(tmp_path_factory.mktemp("lora"), llama)
    edit_tensors(folder / "adapter_model.safetensors", share_a)
    return folder


@pytest.fixture(scope="module")
def engine(llama):
    with LLM(llama, **SHARDED) as llm:
        yield llm


@pytest.fixture
def serves(engine, llama):
    def check(source, original):
        engine.add_adapter("a", source)
        assert_scores(engine, "a", llama, original)

    return check


def assert_same_in_peft(model, adapter, original):
    (prompt,) = prompts(30)
    expected = pytest.approx(expected_scores(model, original, prompt), abs=TOLERANCE)
    assert expected_scores(model, adapter, prompt) == expected


def test_trtllm(serves, llama, lora, tmp_path):
    folder = write_trtllm(tmp_path / "tasks/7", trtllm_rows(lora))
    serves(folder / "model.lora_weights.npy", lora)
    with LLM(llama, tmp_path / "tasks") as llm:
        assert_scores(llm, "7", llama, lora)
    assert (is_one_adapter(folder), is_one_adapter(folder.parent), can_be_adapter(folder)) == (True, False, True)
    assert not can_be_adapter(folder / "model.lora_weights.npy")
    convert(folder, tmp_path / "peft", "peft", base=llama)
    assert_same_in_peft(llama, tmp_path / "peft", lora)


@pytest.mark.parametrize("order", ["blocks", "interleaved"])
def test_the_row_orders_of_trtllms_fused_modules_are_asked_for(serves, engine, lora, tmp_path, order):
    rows = trtllm_rows(lora)
    for layer in range(foreign.LAYERS):
        q, k, v, gate, up = (rows.pop((module, layer)) for module in (1, 2, 3, 5, 7))
        rows[0, layer] = [q[0], torch.cat([q[1], k[1], v[1]]) if order == "blocks" else by_group(q[1], k[1], v[1])]
        rows[18, layer] = [gate[0], torch.cat([up[1], gate[1]] if order == "blocks" else [gate[1], up[1]])]
    folder, halves = write_trtllm(tmp_path / "a", rows), "up-first" if order == "blocks" else "gate-first"
    with pytest.raises(ManyLoraError, match="--qkv-order"):
        engine.add_adapter("a", Described(folder, gate_up_order=halves))
    with pytest.raises(ManyLoraError, match="--gate-up-order"):
        engine.add_adapter("a", Described(folder, qkv_order=order))
    serves(Described(folder, qkv_order=order, gate_up_order=halves), lora)


def test_trtllms_dora_values(serves, engine, llama, tmp_path):
    dora = make_adapter(tmp_path / "dora", llama, use_dora=True)
    raw, normalized = trtllm_rows(dora), trtllm_rows(dora)
    for path, module in reference(llama, dora).named_modules():
        if isinstance(module, LoraLayer):
            key = (foreign.TRTLLM_IDS[path.split(".")[-1]], int(re.search(r"\d+", path)[0]))
            magnitude, (a, b) = module.lora_magnitude_vector["default"].weight.detach(), raw[key]
            normalized[key].append(magnitude / (module.weight + b @ a).norm(dim=1))
            raw[key].append(magnitude)
    serves(write_trtllm(tmp_path / "normalized", normalized), dora)
    with pytest.raises(ManyLoraError, match="--dora-values"):
        engine.add_adapter("a", write_trtllm(tmp_path / "raw", raw))
    serves(Described(tmp_path / "raw", dora_values="raw"), dora)
    convert(dora, tmp_path / "ours", "trtllm", base=llama)
    serves(tmp_path / "ours", dora)
    convert(tmp_path / "normalized", tmp_path / "peft", "peft", base=llama)
    assert_same_in_peft(llama, tmp_path / "peft", dora)


def test_experts_in_every_format(tmp_path):
    model = make_family(tmp_path / "mixtral", "mixtral", **GROUPED, num_local_experts=3, num_hidden_layers=2)
    tensors, rows, nemo = weights_of(model), {}, {}
    for layer in range(2):
        shared = torch.randn(3, 4, foreign.HIDDEN) / 7
        for name, module in (("w1", 13), ("w2", 14), ("w3", 15)):
            keys = [f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight" for expert in range(3)]
            outputs, inputs = tensors[keys[0]].shape
            rows[module, layer] = [
                torch.randn(3, 4, inputs) / 7 if name == "w2" else shared,
                torch.randn(3, outputs, 4) / 5,
            ]
            tensors |= {key: tensors[key] + b @ a for key, a, b in zip(keys, *rows[module, layer], strict=True)}
        for expert in range(3):
            gate, down, up = ([factor[expert] for factor in rows[module, layer]] for module in (13, 14, 15))
            for name, pair in (("hto4h", (gate[0], (gate[1], up[1]))), ("4htoh", down)):
                stem = (
                    f"model.decoder.layers.{layer}.mlp.adapter_layer.lora_moe_{name}_adapter.expert_adapters.{expert}"
                )
                nemo |= {f"{stem}.linear_in.weight": pair[0], f"{stem}.linear_out.weight": pair[1]}
    tuned = make_family(tmp_path / "tuned", "mixtral", **GROUPED, num_local_experts=3, num_hidden_layers=2)
    save_file(tensors, tuned / "model.safetensors")
    sources = {"trtllm": write_trtllm(tmp_path / "trtllm", rows)}
    sources["nemo"] = foreign.write_nemo(tmp_path / "a.nemo", {}, foreign.rank_files(nemo, 1, 1))
    for to in ("trtllm", "gguf", "peft"):
        sources[f"to {to}"] = convert(sources["nemo"], tmp_path / f"to_{to}", to, base=model).path
    with LLM(model, sources, **SHARDED) as llm:
        for name in sources:
            assert_scores(llm, name, tuned)
    (prompt,) = prompts(30)
    expected = pytest.approx(expected_scores(tuned, None, prompt), abs=TOLERANCE)
    assert expected_scores(model, sources["to peft"], prompt) == expected


@pytest.mark.parametrize(
    ("fused", "storage", "mode"),
    [
        (True, {"tp": 1, "pp": 1, "legacy": True}, "w:gz"),
        (True, {"tp": 2, "pp": 4}, "w"),
        (False, {"tp": 2, "pp": 1}, None),
        (False, {"tp": 1, "pp": 2, "chunks": 2}, "w"),
        (True, "torch_dist", "w"),
    ],
    ids=str,
)
def test_nemo(serves, llama, lora, tmp_path, fused, storage, mode):
    state = foreign.nemo_lora_state(lora, fused=fused)
    is_dist = storage == "torch_dist"
    files = foreign.torch_dist_files(state, tmp_path / "chunks") if is_dist else foreign.rank_files(state, **storage)
    source = foreign.write_nemo(tmp_path / "adapter", NEMO_LORA, files, mode)
    serves(source, lora)
    serves(convert(source, tmp_path / "trtllm", "trtllm").path, lora)
    assert_same_in_peft(llama, convert(source, tmp_path / "peft", "peft").path, lora)


def test_a_nemo_index_whose_enums_were_pickled_by_name_as_in_python_3_11_2(serves, lora, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(enum.Enum, "__reduce_ex__", lambda member, _: (getattr, (type(member), member.name)))
        files = foreign.torch_dist_files(foreign.nemo_lora_state(lora, fused=True), tmp_path / "chunks")
    assert b"getattr" in files["model_weights/.metadata"]
    serves(foreign.write_nemo(tmp_path / "adapter", NEMO_LORA, files), lora)


def test_nemo_to_a_fused_trtllm_module_on_request(serves, lora, tmp_path):
    source = foreign.write_nemo(
        tmp_path / "a", NEMO_LORA, foreign.rank_files(foreign.nemo_lora_state(lora, fused=True), 1, 1)
    )
    folder = convert(Described(source, qkv_order="blocks"), tmp_path / "trtllm", "trtllm").path
    assert {module.trtllm_id: module.ranks for module in inspect(folder).modules} == {n: [4] for n in (0, 4, 5, 6, 7)}
    serves(Described(folder, qkv_order="blocks"), lora)


def test_a_nemo_adapter_that_lacks_a_stage_or_has_other_heads(llama, lora, tmp_path):
    files, model = foreign.rank_files(foreign.nemo_lora_state(lora, fused=True), 1, 2), open_model(llama)
    with pytest.raises(ManyLoraError, match="num_query_groups is 4, but this one's is 2"):
        open_adapter(foreign.write_nemo(tmp_path / "a", NEMO_LORA | {"num_query_groups": 4}, files), model)
    del files["tp_rank_00_pp_rank_001/model_weights.ckpt"]
    with pytest.raises(ManyLoraError, match=r"lacks the weights .*\(1, 0\)"):
        open_adapter(foreign.write_nemo(tmp_path / "b", NEMO_LORA | {"pipeline_model_parallel_size": 2}, files), model)


def test_gguf(serves, llama, lora, tmp_path):
    serves(foreign.write_gguf(tmp_path / "a.gguf", lora), lora)
    assert_same_in_peft(llama, convert(tmp_path / "a.gguf", tmp_path / "peft", "peft", base=llama).path, lora)
    theirs, ours = (
        gguf.GGUFReader(file) for file in (tmp_path / "a.gguf", convert(lora, tmp_path / "b", "gguf", base=llama).path)
    )
    assert {t.name: t.data.tolist() for t in ours.tensors} == {t.name: t.data.tolist() for t in theirs.tensors}
    for key in ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"):
        assert ours.fields[key].contents() == theirs.fields[key].contents()


def test_ggufs_norms_hold_whole_gains(tmp_path):
    model = make_family(tmp_path / "gemma", "gemma", **GROUPED, head_dim=6, num_hidden_layers=1)
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=["v_proj"], modules_to_save=["input_layernorm"])
    gain = weights_of(adapter)["base_model.model.model.layers.0.input_layernorm.weight"] + 1
    file = foreign.write_gguf(tmp_path / "a.gguf", adapter, "F32", "gemma", {"blk.0.attn_norm.weight": gain})
    assert_same_in_peft(model, convert(file, tmp_path / "peft", "peft", base=model).path, adapter)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_ggufs_types(llama, tmp_path, kind):
    adapter = make_adapter(tmp_path / "wide", llama, r=32, target_modules=["v_proj"], layers_to_transform=[1])
    file = foreign.write_gguf(tmp_path / "a.gguf", adapter, kind)
    ((term,),) = (each.terms for each in open_adapter(file, open_model(llama)).changes.loras)
    stored = gguf.GGUFReader(file).tensors[1]
    assert stored.tensor_type.name == kind
    assert term.b.read().tolist() == gguf.dequantize(stored.data, stored.tensor_type).tolist()


def whole_state(model, adapter):
    return {
        name: values.clone()
        for name, values in PeftModel.from_pretrained(load_base(model), adapter).state_dict().items()
    }


@pytest.mark.parametrize("name", [".default", "", ".chat"])
def test_params_p(serves, engine, llama, lora, tmp_path, name):
    state = {key.replace(".default", name): t for key, t in whole_state(llama, lora).items() if "lora_" in key}
    torch.save({key: torch.nn.Parameter(t) for key, t in state.items()} if name else state, tmp_path / "params.p")
    with pytest.raises(ManyLoraError, match=r"--alpha .* used 32"):
        engine.add_adapter("a", tmp_path / "params.p")
    serves(Described(tmp_path, alpha=8), lora)
    with pytest.warns(ManyLoraWarning, match="records its own scale"):
        serves(Described(lora, alpha=99), lora)


def test_a_trainers_checkpoint_brings_all_that_was_trained(tmp_path):
    model = make_family(tmp_path / "biased", "llama", **GROUPED, attention_bias=True)
    options = {"bias": "all", "use_dora": True, "modules_to_save": ["lm_head", "norm"], "rank_pattern": {"v_proj": 2}}
    adapter = make_adapter(tmp_path / "trained", model, vocab_size=310, target_modules=["q_proj", "v_proj"], **options)
    (folder := tmp_path / "checkpoint-9").mkdir()
    torch.save(reference(model, adapter).state_dict(), folder / "pytorch_model.bin")
    with LLM(model, {"a": Described(folder, alpha=8)}, **SHARDED) as llm:
        assert_scores(llm, "a", model, adapter)
    edit_tensors(model / "model.safetensors", lambda t: t["model.layers.2.mlp.up_proj.weight"].mul_(1.1))
    with pytest.raises(ManyLoraError, match=r"trained on another model .*layers\.2\.mlp\.up_proj"):
        open_adapter(Described(folder, alpha=8), open_model(model))


@pytest.mark.parametrize("writer", ["0.37", "0.39", "Linear8bitLt", "Linear4bit"])
def test_a_trainers_checkpoint_with_a_quantised_base(serves, llama, lora, tmp_path, writer):
    state = whole_state(llama, lora)
    for key in [key for key in state if key.endswith("base_layer.weight")]:
        stem, weight = key.removesuffix("weight"), state.pop(key)
        if writer.startswith("Linear"):
            layers = pytest.importorskip("bitsandbytes").nn
            options = {"has_fp16_weights": False} if writer == "Linear8bitLt" else {}
            layer = getattr(layers, writer)(*weight.shape[::-1], bias=False, **options)
            layer.load_state_dict({"weight": weight})
            state |= layer.to("cpu").state_dict(prefix=stem)
            assert not state[key].is_floating_point()
            continue
        stem, scales = stem.replace("base_layer.", ""), weight.abs().amax(1)
        state[f"{stem}weight"] = (weight / scales[:, None] * 127).round().to(torch.int8)
        state |= {f"{stem}SCB": scales, f"{stem}weight_format": "col_ampere"} if writer == "0.39" else {}
    state["base_model.model.lm_head.0.weight"] = state.pop("base_model.model.lm_head.weight").half()
    torch.save(state, tmp_path / "pytorch_model.bin")
    serves(Described(tmp_path / "pytorch_model.bin", alpha=8), lora)


@pytest.mark.parametrize(
    ("family", "fields", "modules"),
    [
        ("phi3", GROUPED, ["qkv_proj", "gate_up_proj"]),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, ["query_key_value", "dense_h_to_4h"]),
    ],
)
def test_modules_that_transformers_fuses(tmp_path, family, fields, modules):
    model = make_family(tmp_path / family, family, **fields, num_hidden_layers=2)
    adapter = make_adapter(tmp_path / "fused", model, target_modules=modules)
    sources = {to: convert(adapter, tmp_path / to, to, base=model).path for to in ("trtllm", "gguf")}
    order = "interleaved" if family == "falcon" else None
    sources["no base"] = Described(convert(adapter, tmp_path / "no_base", "trtllm").path, qkv_order=order)
    if family == "phi3":
        rows = {key: [a, b.roll(len(b) // 2, 0) if key[0] == 5 else b] for key, (a, b) in trtllm_rows(adapter).items()}
        sources["theirs"] = write_trtllm(tmp_path / "theirs", rows)
    with LLM(model, sources, **SHARDED) as llm:
        for name in sources:
            assert_scores(llm, name, model, adapter)
    assert_same_in_peft(model, convert(sources["gguf"], tmp_path / "peft", "peft", base=model).path, adapter)
