"""Adapters that real trainers wrote give those trainers' log-probabilities. See support/trainers/record.py."""

import contextlib
import functools
import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from foreign import GROUPED, assert_scores, make_family, trtllm_rows, write_trtllm
from safetensors.torch import load_file
from tiny import TOLERANCE, edit_json, edit_tensors, expected_scores, make_adapter

from manylora import LLM, Described, ManyLoraError, ManyLoraWarning, convert, inspect, merge
from manylora.formats.detect import open_model
from manylora.formats.needed_files import adapter_files
from manylora.formats.runs import last_checkpoint

ROOT = Path(__file__).parents[1] / "support/trainers"
RECORDED = {
    f"{file.parent.name}/{name}": case
    for file in sorted(ROOT.glob("*/expected.json"))
    for name, case in json.loads(file.read_text()).items()
}
LLAMA, TOKENS = ROOT / "models/llama", RECORDED["unsloth/lora"]["tokens"]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NO_ALPHA, PHI = "verl/merged_without_meta/lora_adapter", "torchtune/phi3_dora"


@pytest.fixture(scope="module")
def engine_of():
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda model: stack.enter_context(LLM(ROOT / "models" / model, tp=2, pp=2, launcher="threads"))
        )


@pytest.fixture
def scores(engine_of):
    def score(source, model="llama"):
        engine_of(model).add_adapter("a", source)
        return engine_of(model).score([TOKENS], "a")[0]

    return score


@pytest.fixture
def copy(tmp_path):
    return lambda name, target="copy": shutil.copytree(ROOT / name, tmp_path / target)


def close_to(values):
    return pytest.approx(values, abs=TOLERANCE)


def recorded(name):
    return close_to(RECORDED[name]["scores"])


def source_of(name):
    return Described(ROOT / name, alpha=6) if name in (NO_ALPHA, PHI) else ROOT / name


def rename(folder, change):
    edit_tensors(folder / WEIGHTS, lambda tensors: {change(key): tensor for key, tensor in tensors.items()})


def warns_of_vision(name):
    return (
        pytest.warns(ManyLoraWarning, match="6 tensors for 'vision_tower'")
        if "vision" in name
        else contextlib.nullcontext()
    )


@pytest.mark.parametrize("name", RECORDED)
def test_a_trainers_files_are_served(engine_of, scores, name):
    model = RECORDED[name]["model"]
    with warns_of_vision(name):
        assert scores(source_of(name), model) == recorded(name)
    assert engine_of(model).score([TOKENS])[0] != pytest.approx(RECORDED[name]["scores"], abs=0.3)


@pytest.mark.thorough
@pytest.mark.parametrize("name", RECORDED)
def test_peft_and_transformers_run_what_is_converted_and_merged(tmp_path, name):
    model, drop = ROOT / "models" / RECORDED[name]["model"], ["vision_tower"] * ("vision" in name)
    with pytest.warns(ManyLoraWarning, match="dropped") if drop else contextlib.nullcontext():
        convert(source_of(name), tmp_path / "peft", "peft", base=model, drop=drop)
    assert expected_scores(model, tmp_path / "peft", TOKENS) == recorded(name)
    with warns_of_vision(name):
        merge(model, source_of(name), tmp_path / "merged")
    assert expected_scores(tmp_path / "merged", None, TOKENS) == recorded(name)


@pytest.mark.parametrize(
    "name", ["mlx_lm/lora", "mlx_lm/dora", "torchtune/qwen2_lora", "torchtune/llama_dora", "wrappers/compiled_first"]
)
def test_converting_without_the_base(scores, tmp_path, name):
    convert(ROOT / name, tmp_path / "a", to := "peft" if "dora" in name else "trtllm")
    assert (inspect(tmp_path / "a").format, scores(tmp_path / "a", RECORDED[name]["model"])) == (to, recorded(name))


def test_an_alpha_of_zero_is_named(engine_of, scores, copy, tmp_path):
    folder, message = ROOT / NO_ALPHA, "'lora_alpha' is 0, so LoRA would have no effect. verl"
    tensors, config = load_file(folder / WEIGHTS), json.loads((folder / CONFIG).read_text())
    for use in (
        lambda: scores(folder),
        lambda: scores(folder / WEIGHTS),
        lambda: engine_of("llama").add_adapter("a", tensors, config=config),
        lambda: merge(LLAMA, folder, tmp_path / "out"),
        lambda: convert(folder, tmp_path / "out", "peft"),
        lambda: convert(folder, tmp_path / "out", "trtllm"),
    ):
        with pytest.raises(ManyLoraError, match=message):
            use()
    assert not (tmp_path / "out").exists()
    for report in (inspect(folder), inspect(folder, LLAMA)):
        assert message in str(report)
        assert report.next_command.endswith("--alpha ALPHA")
    edit_json((patterned := copy(NO_ALPHA)) / CONFIG, alpha_pattern={".*": 6})
    assert scores(patterned) == recorded(NO_ALPHA)


@pytest.mark.parametrize(
    "fields",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"lora_dtype": "float32", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-6},
    ],
)
def test_a_field_that_records_training_is_no_reason_to_refuse(scores, copy, fields):
    edit_json((folder := copy("unsloth/lora")) / CONFIG, **fields)
    assert scores(folder) == recorded("unsloth/lora")


@pytest.mark.thorough
@pytest.mark.parametrize("option", [{"velora_config": {"num_groups": 2}}, {"monteclora_config": {"num_samples": 2}}])
def test_pefts_variants_that_change_only_training(scores, tmp_path, option):
    folder = make_adapter(tmp_path / "a", LLAMA, **option)
    assert scores(folder) == close_to(expected_scores(LLAMA, folder, TOKENS))


@pytest.mark.parametrize(
    "marks",
    [
        {"lora_B_layout": "grouped_by_expert"},
        {"auto_mapping": {"unsloth_fixed": True}},
        {"auto_mapping": {"unsloth_fixed": True}, "lora_B_layout": "rank_major"},
    ],
)
def test_unsloths_order_of_stacked_experts(scores, tmp_path, marks):
    def group(tensors):
        for key in filter(re.compile("lora_B").search, tensors):  # column j * experts + e goes to e * rank + j
            tensors[key] = tensors[key][:, [j * 3 + e for e in range(3) for j in range(4)]].contiguous()

    model, stacks = ROOT / "models/mixtral", ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    original = make_adapter(tmp_path / "original", model, target_modules=[], target_parameters=stacks)
    expected, folder = close_to(expected_scores(model, original, TOKENS)), shutil.copytree(original, tmp_path / "a")
    edit_json(folder / CONFIG, **marks)
    if marks.get("lora_B_layout") != "rank_major":
        edit_tensors(folder / WEIGHTS, group)
    assert scores(folder, "mixtral") == expected
    convert(folder, tmp_path / "peft", "peft", base=model)
    assert expected_scores(model, tmp_path / "peft", TOKENS) == expected


def test_torchtunes_export_without_its_own_file(scores, copy):
    names = ("llama_lora", "qwen2_lora", "llama_dora")
    llama, qwen, dora = (copy(f"torchtune/{name}/epoch_0", name) for name in names)
    assert (
        scores(qwen / WEIGHTS, "qwen2")
        == scores(qwen / "adapter_model.pt", "qwen2")
        == recorded(f"torchtune/{names[1]}")
    )
    assert scores(llama / "adapter_model.pt") == recorded("torchtune/llama_lora")
    for folder in (llama, qwen, dora):
        (folder / "adapter_model.pt").unlink()
    assert scores(llama) == recorded("torchtune/llama_lora")
    with pytest.warns(ManyLoraWarning, match="torchtune's export.*wrong order for Qwen"):
        assert scores(qwen, "qwen2") != recorded("torchtune/qwen2_lora")
    with pytest.raises(ManyLoraError, match=r"torchtune's export.*DoRA.*adapter_model\.pt"):
        scores(dora)
    with pytest.raises(ManyLoraError, match=r"does not record LoRA's alpha.*--alpha"):
        scores(ROOT / PHI, "phi3")


def test_mlx_lms_checkpoints_and_older_configs(scores, copy):
    folder = copy("mlx_lm/dora")
    file = (folder / "adapters.safetensors").rename(folder / "0000100_adapters.safetensors")
    assert scores(file, "qwen2") == recorded("mlx_lm/dora")
    with pytest.raises(ManyLoraError, match=r"/adapters\.safetensors is missing"):
        scores(folder, "qwen2")
    (folder / CONFIG).write_text(json.dumps({"use_dora": True, "lora_parameters": {"rank": 3, "scale": 5, "alpha": 9}}))
    with pytest.warns(ManyLoraWarning, match="'alpha' is ignored"):
        assert scores(file, "qwen2") == recorded("mlx_lm/dora")
    report = inspect(ROOT / "mlx_lm/lora", LLAMA)
    assert (report.format, report.fits, report.modules[0].layers, report.modules[0].scales) == ("mlx", True, [1], [5])


def configured(**fields):
    return lambda folder: edit_json(folder / CONFIG, **fields)


def edited(change):
    return lambda folder: edit_tensors(next(folder.glob("adapter*.safetensors")), change)


def each(change):
    return edited(lambda tensors: {key: change(tensor).clone() for key, tensor in tensors.items()})


def added(key, *shape):
    return edited(lambda tensors: tensors.update({key: torch.ones(shape)}))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("unsloth/lora", each(torch.flatten), "flat or empty, as FSDP"),
        ("unsloth/lora", each(lambda tensor: torch.zeros(0)), "flat or empty, as FSDP and DeepSpeed"),
        ("unsloth/lora", each(lambda tensor: tensor.chunk(2)[0]), "ranks differ.*Gather"),
        ("unsloth/lora", added("base_model.model._fsdp_wrapped_module._flat_param", 9), "Gather"),
        ("unsloth/lora", added("base_model.model.score.weight", 1, 24), "a head that classifies or scores"),
        ("unsloth/lora", added("base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector", 20), "use_dora"),
        ("unsloth/lora", lambda folder: rename(folder, "actor.{}".format), "is under 'actor'"),
        ("unsloth/lora", lambda folder: rename(folder, "visual.{}".format), "only for 'visual'.*no effect on text"),
        ("unsloth/lora", configured(unsloth_something_new=True), "'unsloth_something_new' is True"),
        ("axolotl/run", configured(nvfp4_merge_aware={"scale_mode": "fresh"}), "'nvfp4_merge_aware'"),
        ("wrappers/multimodal", configured(target_modules=r"model\.layers.*"), "does not target"),
        ("mlx_lm/lora", configured(fine_tune_type="full", lora_parameters=None), "'full'.*mlx_lm.fuse"),
        ("mlx_lm/lora", configured(lora_parameters={"rank": 3}), "'scale' is None"),
        ("mlx_lm/lora", configured(lora_parameters={"rank": 3, "scale": 0}), "would do nothing"),
        ("mlx_lm/lora", configured(lora_parameters={"rank": 8, "scale": 1}), "of 8, but its tensors have rank 3"),
        ("mlx_lm/lora", configured(lora_parameters={"rank": 3, "scale": 1, "use_rslora": True}), "'use_rslora'"),
        ("mlx_lm/lora", configured(unsloth_mlx_requires_unsloth_loader=True), "scales differ"),
        ("mlx_lm/lora", edited(lambda tensors: {}), "holds no tensors"),
        ("mlx_lm/lora", added("model.layers.1.mlp.up_proj.scales", 20), "up_proj.scales' is not a tensor of LoRA"),
        ("mlx_lm/tables", added("model.embed_tokens.m", 40), "a magnitude for each token"),
    ],
)
def test_a_refusal_names_the_real_cause(scores, copy, name, change, cause):
    change(folder := copy(name))
    with pytest.raises(ManyLoraError, match=cause) as raised:
        scores(folder)
    assert "another model" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "model"),
    [("mlx_lm/experts", "llama"), ("wrappers/multimodal", "phi3"), ("torchtune/qwen2_lora", "mixtral")],
)
def test_another_model_is_blamed_when_it_is_the_cause(scores, name, model):
    with pytest.raises(ManyLoraError, match="another model"):
        scores(ROOT / name, model)


@pytest.mark.parametrize("prefix", ["language_model.model.", "language_model.", "model.text_model."])
def test_other_multimodal_classes(scores, copy, prefix):
    rename(folder := copy("unsloth/lora"), lambda key: key.replace("model.layers", f"{prefix}layers"))
    edit_json(folder / CONFIG, target_modules=rf"{prefix}layers\..*_proj")
    assert scores(folder) == recorded("unsloth/lora")


@pytest.mark.parametrize(("to", "base"), [("peft", LLAMA), ("gguf", LLAMA), ("trtllm", None)])
def test_a_conversion_does_not_lose_vision_tensors(tmp_path, to, base):
    with pytest.raises(ManyLoraError, match="give --drop vision_tower"):
        convert(ROOT / "wrappers/multimodal_with_vision", tmp_path / "a", to, base=base)


@pytest.fixture
def run(copy):
    """A run's output with no final adapter. Only checkpoint-100 gives axolotl's answers."""
    folder = copy("axolotl/run/checkpoint-4", "runs/first/checkpoint-100").parent
    edit_json(copy("axolotl/run/checkpoint-4", "runs/first/checkpoint-90") / CONFIG, lora_alpha=1)
    (folder / "runs").mkdir()
    return folder


def test_a_runs_output_serves_its_last_checkpoint(scores, run, caplog, tmp_path):
    with LLM(LLAMA, run.parent, launcher="threads") as llm:
        assert llm.score([TOKENS], "first")[0] == recorded("axolotl/run")
    assert caplog.messages == [f"{run} has no final adapter, so its last checkpoint is used: checkpoint-100"]
    shutil.copy(ROOT / "axolotl/run" / CONFIG, run)  # axolotl writes it before the first step
    assert scores(run) == recorded("axolotl/run")
    convert(run, tmp_path / "peft", "peft")
    assert (tmp_path / "peft/tokenizer.json").exists()
    shutil.copytree(ROOT / "unsloth/lora", run, dirs_exist_ok=True)
    assert scores(run) == recorded("unsloth/lora")


@pytest.mark.parametrize("name", ["norms.pkl", "flax_model.msgpack", "tf_model.h5"])
def test_weights_in_a_container_of_another_framework_are_named(scores, copy, name):
    folder = copy("unsloth/lora")
    (folder / name).write_bytes(b"weights")
    (folder / "custom_checkpoint_0.pkl").write_bytes(b"accelerate's state")
    with pytest.warns(ManyLoraWarning, match=f"applied: '{name}' may hold more weights[^;]*$"):
        assert scores(folder) == recorded("unsloth/lora")


def test_a_runs_own_files_that_its_checkpoint_lacks_are_named(scores, run):
    for name in (CONFIG, "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ROOT / "axolotl/run" / name, run)  # axolotl writes them before the first step
    with warnings.catch_warnings(action="error", category=ManyLoraWarning):
        scores(run)
    shutil.copy(ROOT / "llamafactory/run/chat_template.jinja", run)
    (run / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    edit_json(run / "config.json", rms_norm_eps=0.1)
    named = r"chat_template.jinja' differs.*outside the checkpoint.*'rms_norm_eps'.*generation_config.json' differs"
    with pytest.warns(ManyLoraWarning, match=named):
        assert scores(run) == recorded("axolotl/run")
    downloaded = adapter_files([file.relative_to(run).as_posix() for file in run.rglob("*") if file.is_file()])
    assert {name for name in downloaded if "/" not in name} == {
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
    }


def test_a_checkpoint_that_is_half_written_is_passed_over(scores, run, caplog):
    (late := run / "checkpoint-110").mkdir()
    for file in (WEIGHTS, CONFIG):  # in the order in which a Trainer writes them, before its state
        shutil.copy(run / "checkpoint-90" / file, late)
        assert scores(run) == recorded("axolotl/run")
        assert caplog.messages[-1].endswith("checkpoint-100; 'checkpoint-110' is not completely written")
        assert [file.name for file in inspect(run).files if file.use] == ["checkpoint-100"]
    for folder in run.glob("checkpoint-*"):
        (folder / CONFIG).unlink()
    with pytest.raises(ManyLoraError, match=r"no final result.*completely written"):
        scores(run)


@pytest.mark.parametrize(
    ("folders", "others", "chosen"),
    [
        (["checkpoint-9", "checkpoint-10", "checkpoint-best"], ["training_args.bin", CONFIG], "checkpoint-10"),
        (["checkpoint-9", "checkpoint-10"], ["checkpoint-9/trainer_state.json"], "checkpoint-9"),
        (["checkpoint-9"], ["checkpoint-10/pytorch_model.bin"], "checkpoint-10"),
        (["checkpoint-9"], ["params.p"], None),
        (["epoch_0"], ["recipe_state.pt", "optimizer.pt", "rng_state.pth"], "epoch_0"),
        (["epoch_9", "epoch_10"], ["recipe_state/recipe_state.pt"], "epoch_10"),
        (["global_step_5/actor/lora_adapter"], [], "global_step_5/actor/lora_adapter"),
        (["other/checkpoint-9", "tmp-checkpoint-9"], [], None),
    ],
)
def test_the_last_checkpoint_is_chosen_by_names(folders, others, chosen):
    assert (
        last_checkpoint([*(f"{folder}/{file}" for folder in folders for file in (WEIGHTS, CONFIG)), *others]) == chosen
    )


@pytest.mark.parametrize(
    ("name", "place"),
    [("torchtune/llama_lora/epoch_0", "epoch_{}"), ("verl/merged/lora_adapter", "global_step_{}/actor/lora_adapter")],
)
def test_inspect_marks_the_checkpoint_that_is_served(copy, tmp_path, name, place):
    for step in (9, 10):
        last = copy(name, f"run/{place.format(step)}")
    shutil.copy(ROOT / "llamafactory/run/chat_template.jinja", tmp_path / "run")
    found = inspect(tmp_path / "run", LLAMA)
    assert found.fits
    assert [file.name for file in found.files if file.use] == [place.format(10).partition("/")[0]]
    assert found.next_command.endswith(f"tuned={last}")
    assert "chat_template.jinja" in "".join(found.notes)


def test_verls_other_folders(scores, copy, tmp_path):
    (actor := tmp_path / "run/global_step_5/actor").mkdir(parents=True)
    (actor / "model_world_size_1_rank_0.pt").touch()
    for folder in (actor, tmp_path / "run"):
        with pytest.raises(ManyLoraError, match=r"verl\.model_merger"):
            scores(folder)
    copy("verl/merged/lora_adapter", "run/global_step_5/actor/lora_adapter")
    assert scores(tmp_path / "run") == recorded("verl/merged/lora_adapter")
    merged = shutil.copytree(LLAMA, copy("verl/merged"), dirs_exist_ok=True)  # the merger leaves the base unchanged
    with pytest.raises(ManyLoraError, match=r"give .*/lora_adapter"):
        scores(merged)
    with pytest.warns(ManyLoraWarning, match="verl does not merge"):
        open_model(merged)


def test_metas_format_gets_a_rotary_base_of_10000(tmp_path):
    written = merge(LLAMA, ROOT / "unsloth/lora", tmp_path / "a", to="meta")
    params = json.loads((tmp_path / "a/params.json").read_text())
    assert params["rope_theta"] == 10_000
    assert "pyllama, delete rope_theta" in str(written)
    merge(tmp_path / "a", ROOT / "unsloth/lora", tmp_path / "b", to="meta")
    assert json.loads((tmp_path / "b/params.json").read_text()) == params

    # Meta's own LLaMA 1 and 2 lack the field, and their code refuses it.
    del params["rope_theta"]
    (tmp_path / "a/params.json").write_text(json.dumps(params))
    assert "has no rope_theta" in str(merge(tmp_path / "a", ROOT / "unsloth/lora", tmp_path / "c", to="meta"))
    assert json.loads((tmp_path / "c/params.json").read_text()) == params


def test_nemotrons_up_proj_in_trtllms_module_7(tmp_path):
    model = make_family(tmp_path / "nemotron", "nemotron", **GROUPED, num_hidden_layers=2, head_dim=8)
    adapter = make_adapter(tmp_path / "peft", model, target_modules=["q_proj", "up_proj", "down_proj"])
    rows = trtllm_rows(adapter)
    assert {module for module, _ in rows} == {1, 6, 7}
    write_trtllm(tmp_path / "theirs", rows)
    convert(adapter, tmp_path / "ours", "trtllm")
    with LLM(model, launcher="threads") as llm:
        for name in ("theirs", "ours"):
            llm.add_adapter(name, tmp_path / name)
            assert_scores(llm, name, model, adapter)
        with pytest.raises(ManyLoraError, match="another model"):  # modules 5 and 7 together are a gated MLP's
            llm.add_adapter("gated", write_trtllm(tmp_path / "gated", rows | {(5, 0): rows[7, 0]}))


def test_torchtunes_merged_model_beside_its_adapter(scores, copy, tmp_path):
    """A recipe saves both, unless save_adapter_weights_only is set."""
    for name, model in (("torchtune/qwen2_lora", "qwen2"), (PHI, "phi3")):
        folder, shard = copy(f"{name}/epoch_0", model), "model-00001-of-00001.safetensors"
        merged = merge(ROOT / "models" / model, source_of(name), tmp_path / f"merged_{model}").path
        index = {
            "weight_map": dict.fromkeys(load_file(shutil.copy(merged / "model.safetensors", folder / shard)), shard)
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert scores(Described(folder, alpha=6) if name == PHI else folder, model) == recorded(name)
        names = [file.name for file in folder.iterdir()]
        assert set(names) - set(adapter_files(names)) == {shard}  # so it is not downloaded
        (folder / shard).unlink()
        assert scores(Described(folder, alpha=6) if name == PHI else folder, model) == recorded(name)
