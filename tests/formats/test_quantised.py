"""Quantised checkpoints as their tools write them, against PEFT on the weights that those tools dequantise."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import quantisers
import torch
from families import COMMON
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from quantisers import WEIGHTS, WRITERS, edit_settings, make_source, quantise, trained_on
from safetensors.torch import load_file
from tiny import (
    PROJECTIONS,
    TOLERANCE,
    edit_json,
    edit_tensors,
    expected_scores,
    load_base,
    make_adapter,
    prompts,
    sampled,
    save_model,
)
from transformers import AutoConfig

from manylora import LLM, ManyLoraError, tools
from manylora.formats.detect import open_adapter, open_model
from manylora.formats.random_weights import random_model
from manylora.model.layout import Layout
from manylora.storage.quantised import source_of
from manylora.tools.sizing import weight_bytes
from manylora.worker.comm import shipping

BACKENDS = ["cpu", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("reference", "triton"))]
SHARDED = {"tp": 3, "pp": 2}
QUICK = ("fp8 in ragged blocks", "fp8 by matrix, with plain k", "compressed int4 with zeros", "nf4")
# Triton's interpreter takes 10 to 40 s a case. A back end sees only a form of codes, and these have the hardest ones.
INTERPRETED = [("compressed mixture", SHARDED), ("gptq shuffled", SHARDED), ("compressed nvfp4", {})]
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
thorough = pytest.mark.thorough


def skip_unless_every_format():
    if not os.environ.get("MANYLORA_TEST_EVERY_FORMAT"):
        pytest.skip("set MANYLORA_TEST_EVERY_FORMAT=1 to run every format in Triton's interpreter, for 20 minutes")


def case(kind, *values, **options):
    """A test's parameters, which are quick if the tool that writes `kind` is."""
    return pytest.param(kind, *values, marks=() if kind in QUICK else thorough, **options)


KINDS = [case(kind) for kind in WRITERS]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_source(tmp_path_factory.mktemp("source"))


def make_adapters(root, source, **options):
    kinds = {"lora": {}, "dora": {"use_dora": True}}
    return {name: make_adapter(root / name, source, **own | options) for name, own in kinds.items()}


@pytest.fixture(scope="module")
def adapters(source, tmp_path_factory):
    return make_adapters(tmp_path_factory.mktemp("adapters"), source)


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    return functools.cache(lambda kind: quantise(source, tmp_path_factory.mktemp("made"), WRITERS[kind]))


@pytest.fixture
def copied(made, tmp_path):
    return lambda kind: shutil.copytree(made(kind)[0], tmp_path / "copy")


def engine(model, adapters=None, backend="reference", **options):
    llm = LLM(model, dtype="float32", backend=backend, launcher="threads", max_model_len=32, **options)
    for name, folder in (adapters or {}).items():
        tensors, config = load_file(folder / "adapter_model.safetensors"), (folder / "adapter_config.json").read_text()
        llm.add_adapter(name, tensors, config=json.loads(config) | {"base_model_name_or_path": str(model)})
    return llm


def assert_exact(llm, dense, adapters):
    """One batch with the base and every adapter, through a prompt and one more step."""
    names = [None, *adapters]
    inputs = prompts(*range(4, 4 + len(names)))
    for result in llm.generate(inputs, sampled(2), names):
        (output,) = result.outputs
        expected = expected_scores(dense, adapters.get(result.adapter), result.prompt_token_ids + output.token_ids)
        assert output.logprobs == pytest.approx(expected[-2:], abs=TOLERANCE)


def assert_same_weights(model, dense):
    own, expected = (open_model(each).tensors for each in (model, dense))
    for key, tensor in own.items():
        torch.testing.assert_close(tensor.read().float(), expected[key].read(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", [{}, SHARDED], ids=["one rank", "sharded"])
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_are_exact_on_every_format(made, adapters, kind, layout, backend):
    if backend == "triton" and (kind, layout) not in INTERPRETED:
        skip_unless_every_format()
    model, dense = made(kind)
    with engine(model, adapters, backend, **layout) as llm:
        assert_exact(llm, dense, adapters)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_stay_as_they_are_stored(made, kind):
    model, dense = made(kind)
    assert_same_weights(model, dense)
    opened, in_file = open_model(model), load_file(model / WEIGHTS)
    assert opened.dtype == "bfloat16"
    resident = 0
    for key, tensor in opened.tensors.items():
        if key[0] is not None and len(tensor.shape) == 2:
            own = source_of(tensor)
            groups = own and int(own.groups(range(tensor.shape[1])).max()) + 1
            resident += own.format.size(*tensor.shape, groups) if own else 2 * math.prod(tensor.shape)
    stored = sum(tensor.nbytes for name, tensor in in_file.items() if "_proj." in name and "bias" not in name)
    assert resident <= 1.15 * stored


@pytest.mark.parametrize("kind", KINDS)
def test_the_config_alone_gives_the_size_and_a_model_that_runs(made, kind):
    model, _ = made(kind)
    real, random = open_model(model), random_model(model / "config.json")
    if kind == "fp8 by matrix, with plain k":  # its config does not say so
        assert not source_of(real.tensors[0, "k", "weight"])
        return
    for layout in (Layout(real.spec, 1, 1, 0), Layout(real.spec, 3, 2, 4)):
        assert weight_bytes(random, layout, 2) == pytest.approx(weight_bytes(real, layout, 2), rel=0.01)
    assert random.tensors[1, "down", "weight"].read().std() == pytest.approx(128**-0.5, rel=0.1)


@thorough
def test_fp8_does_not_round_the_inputs_of_a_mixtures_integers(made, adapters):
    model, dense = made("compressed mixture")
    with engine(model, adapters, "cpu", quantization="fp8") as llm:
        assert_exact(llm, dense, adapters)


def test_q_k_and_v_keep_their_own_scales(made):
    tensors = open_model(made("fp8 by matrix, with plain k")[0]).tensors
    q, k, v = (source_of(tensors[0, name, "weight"]) for name in "qkv")
    assert k is None
    assert q.block([range(1)], range(128)).scales != v.block([range(1)], range(128)).scales


@thorough
def test_symmetric_zeros_are_dropped_only_if_they_are_the_middle(made, copied):
    assert not source_of(open_model(made("gptq")[0]).tensors[0, "q", "weight"]).format.has_zeros
    edit_settings(mislabelled := copied("gptq shuffled"), sym=True)
    assert_same_weights(mislabelled, made("gptq shuffled")[1])


@thorough
def test_older_and_mixed_gptq_checkpoints(made, copied):
    model = copied("gptq shuffled")
    settings = json.loads((model / "config.json").read_text())["quantization_config"]
    del settings["quant_method"]
    overridden = {"bits": 8, "group_size": 128, "dynamic": {"+:.*": {"bits": 4, "group_size": 32}}}
    (model / "quantize_config.json").write_text(json.dumps(settings | overridden))
    edit_json(model / "config.json", quantization_config=None)
    edit_tensors(model / WEIGHTS, lambda tensors: tensors | {f"{DOWN}.bias": torch.zeros(128)})
    assert_same_weights(model, made("gptq shuffled")[1])


@thorough
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "options", "writer"),
    [
        ("phi3", {"num_key_value_heads": 2, "intermediate_size": 96}, partial(quantisers.fp8, block=(48, 32))),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, partial(quantisers.awq, group_size=32)),
        ("gpt2", {}, partial(quantisers.gptq, group_size=32, desc_act=True)),
        ("gpt2", {"hidden_size": 96}, WRITERS["nf4"]),  # blocks of 64 go on into the next row
        ("llama", {"intermediate_size": 96}, partial(quantisers.compressed, groups={"Linear": "W8A8"}, head=True)),
    ],
    ids=["phi3", "falcon", "gpt2", "gpt2 in nf4", "a quantised head"],
)
def test_fused_and_transposed_modules(tmp_path, family, options, writer, backend):
    if backend == "triton" and family != "phi3":
        skip_unless_every_format()
    config = AutoConfig.for_model(family, **COMMON | {"hidden_size": 64, "num_attention_heads": 4} | options)
    source = save_model(tmp_path / "source", config, torch.bfloat16)
    model, dense = quantise(source, tmp_path, writer)
    adapters = make_adapters(tmp_path, source, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    assert_same_weights(model, dense)
    with engine(model, adapters, backend, **SHARDED) as llm:
        assert_exact(llm, dense, adapters)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_trained_with_qlora(made, tmp_path, backend):
    model, dense = made("nf4")
    torch.manual_seed(0)
    base = prepare_model_for_kbit_training(load_base(model), use_gradient_checkpointing=False)
    trained = get_peft_model(base, LoraConfig(r=4, target_modules=PROJECTIONS)).train()
    optimizer = torch.optim.Adam([each for each in trained.parameters() if each.requires_grad], 0.01)
    tokens = torch.tensor(prompts(8))
    for _ in range(3):
        trained(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained.save_pretrained(adapter := tmp_path / "qlora")
    shutil.copy(model / "config.json", adapter)  # as axolotl does
    with LLM(model, adapters={"qlora": adapter}, dtype="float32", backend=backend, launcher="threads") as llm:
        plain, tuned = llm.score(tokens.tolist() * 2, [None, "qlora"])
    assert tuned == pytest.approx(expected_scores(dense, adapter, tokens[0].tolist()), abs=TOLERANCE)
    assert sum(tuned) > sum(plain) + 5


def test_a_trainers_copy_of_the_unquantised_base_is_not_another_model(made, source, adapters, tmp_path):
    wrapped = get_peft_model(load_base(source), LoraConfig(r=4, target_modules=PROJECTIONS))
    torch.save(wrapped.state_dict(), tmp_path / "pytorch_model.bin")
    shutil.copy(adapters["lora"] / "adapter_config.json", tmp_path)
    model = open_model(made("nf4")[0])
    assert len(open_adapter(tmp_path, model).changes.loras) == 14
    wrapped.base_model.model.model.norm.weight.data += 1
    torch.save(wrapped.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ManyLoraError, match="another model"):
        open_adapter(tmp_path, model)


def test_hidden_files_and_deep_sleep(made, adapters, monkeypatch):
    monkeypatch.setattr(shipping, "is_here", lambda _: False)
    model, dense = made("nf4")
    with engine(model, adapters, tp=2) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        assert_exact(llm, dense, adapters)


@thorough
def test_a_rank_in_its_own_process_knows_every_source():
    names = {"Packed", "RandomCodes", "Rounded", "Scaled"}
    code = f"import manylora.worker.rank, manylora.protocol.wire as w; print({names} <= w._records.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


@thorough
def test_the_caches_scales(made, copied):
    model = made("compressed fp8")[0]
    stored = load_file(model / WEIGHTS)
    own = [[stored[f"model.layers.{layer}.self_attn.{side}_scale"].item() for side in "kv"] for layer in (0, 1)]
    assert open_model(model).kv_scales == dict(enumerate(map(tuple, own)))
    assert own[0][0] != own[0][1]
    as_modelopt = {"model.layers.1.self_attn.v_proj.v_scale": torch.tensor(0.5)}
    edit_tensors((other := copied("fp8 in blocks")) / WEIGHTS, lambda tensors: tensors | as_modelopt)
    assert open_model(other).kv_scales == {1: (1, 0.5)}


def without(name):
    return lambda folder: edit_tensors(folder / WEIGHTS, lambda tensors: tensors.pop(name))


def changed(name, change):
    return lambda folder: edit_tensors(
        folder / WEIGHTS, lambda all_: all_ | {name: change(all_.get(name)).contiguous()}
    )


def last_set_to(name, value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return changed(name, change)


def configured(**changes):
    return lambda folder: edit_settings(folder, **changes)


def with_weights(**changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, "symmetric": False} | changes}
    return configured(config_groups={"group_0": group})


FP8, INT4 = "fp8 in ragged blocks", "compressed int4 with zeros"
DAMAGE = [
    (FP8, without(f"{Q}.weight_scale_inv"), f"lack '{Q}.weight_scale_inv'"),
    (FP8, changed(f"{Q}.weight_scale_inv", torch.t), rf"{Q}.weight_scale_inv' has shape \[2, 3\].*\[3, 2\]"),
    (FP8, last_set_to(f"{DOWN}.weight_scale_inv", torch.nan), f"{DOWN}.weight_scale_inv' holds NaN"),
    (FP8, last_set_to(f"{DOWN}.weight", torch.nan), f"{DOWN}.weight' holds NaN"),
    (FP8, changed(f"{Q}.weight", lambda codes: codes.bfloat16()), f"{Q}.weight' has type bfloat16"),
    (FP8, changed(f"{Q}.weight", lambda codes: codes.to(torch.float8_e5m2)), f"{Q}.weight' has type F8_E5M2"),
    (FP8, changed(f"{Q}.other_scale", lambda _: torch.ones(1)), f"no use for: '{Q}.other_scale'"),
    (FP8, changed("model.layers.0.self_attn.k_scale", lambda _: torch.zeros(1)), "k_scale' is .0.0.; expected"),
    (FP8, configured(weight_block_size=[128, 128]), f"{Q}.weight_scale_inv' has shape.*128 by 128"),
    (FP8, configured(quant_method="hqq"), "'quant_method' is 'hqq'.*'gptq'"),
    (FP8, configured(quant_method="gptq", bits=3), "'bits' is 3"),
    (FP8, configured(quant_method="gptq", bits=4, checkpoint_format="marlin"), "'marlin'"),
    (FP8, configured(quant_method="awq", version="gemv"), "'version' is 'gemv'"),
    (FP8, configured(quant_method="modelopt", quant_algo="W4A8_AWQ"), "'quant_algo' is 'W4A8_AWQ'"),
    (FP8, lambda folder: (folder / "recipe.yaml").write_text("SpinQuantModifier: {}"), "SpinQuantModifier"),
    (INT4, without(f"{Q}.weight_zero_point"), f"lack '{Q}.weight_zero_point'"),
    (INT4, without(f"{Q}.weight_scale"), f"lack '{Q}.weight_scale'"),
    (INT4, with_weights(group_size=48), f"{Q}.weight_scale' has shape.*1 by 48"),
    (INT4, with_weights(num_bits=8), f"{Q}.weight_packed' has shape.*8 bits"),
    (INT4, with_weights(num_bits=3), "'num_bits' is 3"),
    (INT4, with_weights(symmetric=True), "weight_zero_point' holds other zeros"),
    (INT4, with_weights(actorder="group"), f"lack '{Q}.weight_g_idx'"),
    (INT4, configured(transform_config={"config_groups": {"u": {}}}), "'transform_config'"),
    (INT4, configured(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
    (INT4, configured(format="mxfp4-pack-quantized"), "'mxfp4-pack-quantized'"),
    ("nf4", without(f"{Q}.weight.absmax"), f"lack '{Q}.weight.absmax'"),
    ("nf4", without(f"{Q}.weight.quant_state.bitsandbytes__nf4"), f"lack '{Q}.weight.quant_state"),
    ("nf4", changed(f"{Q}.weight.absmax", lambda scales: scales[1:]), f"{Q}.weight.absmax' has shape.*blocks of 64"),
    ("nf4", changed(f"{Q}.weight", lambda codes: codes[1:]), f"{Q}.weight' is uint8"),
    ("nf4", last_set_to(f"{Q}.weight.nested_absmax", torch.nan), f"{Q}.weight.nested_absmax' holds NaN"),
    ("nf4", last_set_to(f"{Q}.weight.quant_map", torch.inf), f"{Q}.weight.quant_map' holds NaN"),
    ("llm.int8", changed(f"{Q}.weight_format", lambda order: order + 2), f"{Q}.weight_format'"),
    ("gptq", configured(group_size=64), f"{Q}.scales' has shape.*group_size of 64"),
    ("gptq", configured(checkpoint_format="gptq_v2"), f"{Q}.qzeros' means a zero of 7"),
    ("gptq", last_set_to(f"{DOWN}.qzeros", 0), f"{DOWN}.qzeros' holds other zeros"),
    ("gptq shuffled", without(f"{Q}.g_idx"), f"lack '{Q}.g_idx'"),
    ("gptq shuffled", last_set_to(f"{Q}.g_idx", 4), f"{Q}.g_idx' names groups from 0 to 4"),
    ("awq", last_set_to(f"{Q}.scales", torch.inf), f"{Q}.scales' holds NaN or infinite"),
    ("compressed nvfp4", last_set_to(f"{Q}.weight_global_scale", 0), f"{Q}.weight_global_scale' is"),
    ("modelopt nvfp4", last_set_to(f"{Q}.weight_scale", torch.nan), f"{Q}.weight_scale' holds NaN"),
    ("modelopt nvfp4", changed(f"{Q}.pre_quant_scale", lambda _: torch.ones(128)), f"{Q}.pre_quant_scale'"),
]


@pytest.mark.parametrize(("kind", "damage", "message"), [case(*each, id=each[2][-40:]) for each in DAMAGE])
def test_a_bad_checkpoint_gets_one_line(copied, kind, damage, message):
    damage(model := copied(kind))
    with pytest.raises(ManyLoraError, match=message) as refusal:
        engine(model).close()
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("start", ["pissa", "olora", "loftq", "corda"])
def test_adapters_that_need_the_unrounded_base_are_refused(made, adapters, tmp_path, start):
    adapter = trained_on(adapters["lora"], None, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(ManyLoraError, match=f"'init_lora_weights' is '{start}'.*cannot be rebuilt"):
        open_adapter(adapter, open_model(made(FP8)[0]))


@pytest.mark.parametrize("name", ["dora", None])
def test_merge_and_convert_write_16_bits(made, adapters, tmp_path, name):
    (model, dense), (prompt,) = made(FP8), prompts(9)
    write = partial(tools.merge, model, adapters[name]) if name else partial(tools.convert, model, to="hf")
    assert write(tmp_path / "small").dtype == "bfloat16"
    assert {tensor.dtype for tensor in load_file(tmp_path / "small" / WEIGHTS).values()} == {torch.bfloat16}
    assert "quantization_config" not in json.loads((tmp_path / "small" / "config.json").read_text())
    write(tmp_path / "exact", storage_type="float32")
    expected = expected_scores(dense, adapters.get(name), prompt)
    assert expected_scores(tmp_path / "exact", None, prompt) == pytest.approx(expected, abs=TOLERANCE)


def test_inspect_shows_the_quantisation(made, run):
    status, output, _ = run("inspect", made("nf4")[0])
    assert not status
    assert "(bitsandbytes' NF4), with 14 matrices in 4-bit floats with groups of 64" in output
    found = json.loads(run("inspect", made(INT4)[0], "--json")[1])
    assert (found["quantization"], found["rescaled"], found["dtype"]) == ("compressed-tensors", None, "bfloat16")


def test_plan_counts_codes_scales_and_the_cache(made, source, run):
    def sizes(model, *flags):
        (rank,) = json.loads(run("plan", model, "--gpus", 1, "--json", *flags)[1])["choices"][0]["ranks"]
        return rank["weight_bytes"], rank["kv_bytes_per_token"]

    (dense, kv), weights, table = sizes(source), 2 * 128 * (2 * 128 + 2 * 64 + 3 * 256), 301 * 128
    others = dense - 2 * weights
    assert sizes(made("nf4")[0] / "config.json") == (others + weights // 2 + 4 * weights // 64, kv)
    assert sizes(made("nf4")[0], "--kv-cache-dtype", "fp8") == (others + weights // 2 + 4 * weights // 64, kv // 2)
    rounded = others - table + weights // 2 + 2 * (weights + table) // 32
    assert sizes(source, "--quantization", "w4a16") == (rounded, kv)
    with_plain_k = others + weights + 2 * 64 * 128 + 4 * 2 * (3 * 128 + 64 + 2 * 256)
    assert sizes(made("fp8 by matrix, with plain k")[0]) == (with_plain_k, kv)


@thorough
@pytest.mark.parametrize("flags", [(), ("--random-weights",)])
def test_bench_on_a_quantised_model(made, run, flags):
    small = ("--runs", 1, "--num-adapters", 2, "--num-requests", 2, "--input-len", 4, "--output-len", 2, "--ranks", 4)
    status, output, messages = run("bench", made("awq")[0], "--backend", "reference", "--json", *small, *flags)
    assert not status, messages
    assert json.loads(output)["cases"]
