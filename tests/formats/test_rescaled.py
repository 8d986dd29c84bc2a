"""Bases whose channels were rescaled before they were quantised, as AWQ and SmoothQuant do."""

import json
import shutil
from functools import partial

import pytest
import quantisers
import torch
from families import COMMON
from peft import LoraConfig, get_peft_model
from quantisers import WEIGHTS, edit_settings, make_source, quantise, trained_on
from safetensors.torch import load_file
from tiny import (
    PROJECTIONS,
    TOLERANCE,
    assert_serves,
    edit_json,
    edit_tensors,
    expected_scores,
    load_base,
    make_adapter,
    prompts,
    save_model,
)
from transformers import AutoConfig

from manylora import LLM, ManyLoraError, ManyLoraWarning, tools
from manylora.formats.detect import open_model
from manylora.formats.rescaled.binding import Binder
from manylora.storage.selection import model_files

RECIPE = "stage:\n  modifiers:\n    {}Modifier: {{}}\n    GPTQModifier: {{}}\n"
FP8 = partial(quantisers.fp8, block=(32, 32))
KINDS = {
    "lora": {},
    "dora": {"use_dora": True},
    "biases": {"lora_bias": True, "bias": "all"},
    "norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm"]},
}
REFUSAL = "original_model.*allow_rescaled_base"
PROMPT = prompts(24)[0]


def rescale(source, folder, power=1, dtype=torch.bfloat16):
    """Divides each norm, v and up by factors from 0.5 to 2, and multiplies their readers. A power of -1 undoes it."""
    model, generator = load_base(source), torch.Generator().manual_seed(0)
    offset = int(model.config.model_type.startswith("gemma"))
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for maker, readers in (
            (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
            (attention.v_proj, [attention.o_proj]),
            (mlp.up_proj, [mlp.down_proj]),
        ):
            factors = 2 ** (power * (2 * torch.rand(len(maker.weight), generator=generator) - 1))
            if maker.weight.dim() == 1:
                maker.weight.data = (maker.weight.data + offset) / factors - offset
            else:
                maker.weight.data /= factors[:, None]
            if getattr(maker, "bias", None) is not None:
                maker.bias.data /= factors
            if maker is attention.v_proj:
                factors = factors.view(-1, attention.head_dim).repeat_interleave(2, 0).flatten()
            for reader in readers:
                reader.weight.data *= factors
    model.to(dtype).save_pretrained(folder)
    return folder


class Rescaled:
    """`ideal` has the checkpoint's rounded weights in the original's channels, so adapters are right on it."""

    def __init__(self, root, writer, original=None, kinds=KINDS):
        self.original = original or make_source(root / "original")
        self.model, self.dense = quantise(rescale(self.original, root / "rescaled"), root, writer)
        self.ideal = rescale(self.dense, root / "ideal", -1, torch.float32)
        self.adapters = {name: make_adapter(root / name, self.original, **KINDS[name]) for name in kinds}
        edit_json(self.model / "config.json", _name_or_path=str(self.original))  # as the tools leave it
        if writer is FP8:
            (self.model / "recipe.yaml").write_text(RECIPE.format("SmoothQuant"))

    def engine(self, adapters=None, **options):
        return LLM(self.model, adapters=adapters, dtype="float32", backend="reference", launcher="threads", **options)

    def error(self, scores, name):
        return torch.dist(torch.tensor(scores), torch.tensor(expected_scores(self.ideal, self.adapters[name], PROMPT)))

    def assert_corrects(self, **layout):
        errors, names = [], list(self.adapters)
        for options in ({"allow_rescaled_base": True}, {"original_model": self.original, **layout}):
            with self.engine(self.adapters, **options) as llm:
                errors.append(list(map(self.error, llm.score([PROMPT] * len(names), names), names)))
        for name, before, after in zip(names, *errors, strict=True):
            assert before > 1, name
            assert after < 0.1 * before, name


@pytest.fixture(scope="module")
def smoothed(tmp_path_factory):
    return Rescaled(tmp_path_factory.mktemp("smoothed"), FP8)


def test_the_original_model_removes_nine_tenths_of_the_error(smoothed):
    smoothed.assert_corrects(tp=3, pp=2)


@pytest.mark.thorough
def test_the_same_for_awq_in_4_bits(tmp_path):
    rescaled = Rescaled(tmp_path, quantisers.awq)
    with pytest.raises(ManyLoraError, match=f"with AWQ.*{REFUSAL}"):
        rescaled.engine(rescaled.adapters)
    rescaled.assert_corrects()


@pytest.mark.thorough
def test_the_same_for_gains_that_are_stored_less_one(tmp_path):
    config = AutoConfig.for_model("gemma", **quantisers.SHAPE, vocab_size=301, max_position_embeddings=64)
    original = save_model(tmp_path / "original", config, torch.bfloat16)
    Rescaled(tmp_path, FP8, original, ["dora", "norms"]).assert_corrects()


def test_only_an_adapter_that_records_the_checkpoint_is_served_as_it_is(smoothed, tmp_path):
    lora = smoothed.adapters["lora"]
    own = trained_on(lora, smoothed.model, tmp_path / "own")
    expected = expected_scores(smoothed.dense, own, PROMPT)
    for options in ({"original_model": smoothed.original}, {}):
        with smoothed.engine({"own": own}, **options) as llm:
            assert llm.score([PROMPT], "own")[0] == pytest.approx(expected, abs=TOLERANCE)
    trained_on(lora, None, tmp_path / "unrecorded")
    with smoothed.engine(tmp_path) as llm:
        for attempt in (
            partial(llm.add_adapter, "a", lora),
            partial(llm.add_adapter, "a", load_file(lora / "adapter_model.safetensors"), config={"r": 4}),
            partial(llm.score, [PROMPT], "unrecorded"),
        ):
            with pytest.raises(ManyLoraError, match=f"SmoothQuantModifier.*{REFUSAL}"):
                attempt()
    assert tools.inspect(lora, smoothed.model).fits is False
    assert tools.inspect(smoothed.model).rescaled


@pytest.mark.parametrize(
    ("place", "recorded", "is_served"),
    [
        ("Tiny-AWQ", "maker/tiny-awq", True),
        ("Tiny-AWQ", "maker/Tiny", False),
        ("awq/Tiny", "maker/Tiny", False),
        ("awq/QuantumLM", "maker/QuantumLM", False),
        ("models--maker--Tiny/snapshots/0a", "maker/Tiny", True),
        ("models--maker--Tiny/snapshots/1b", "maker/Tiny", False),  # 0a is the main branch
        ("models--maker--Tiny/snapshots/1b", "/elsewhere/models--maker--Tiny/snapshots/0a", False),
        ("models--maker--Tiny/snapshots/1b", "/elsewhere/models--maker--Tiny/snapshots/1b", True),
        ("models--maker--Tiny-AWQ/snapshots/1b", "maker/Tiny-AWQ", True),
        ("models--maker--Tiny-AWQ/snapshots/0a", "other/Tiny-AWQ", False),
    ],
)
def test_names_that_mean_the_checkpoint(smoothed, tmp_path, place, recorded, is_served):
    binder = Binder(open_model(shutil.copytree(smoothed.model, tmp_path / place)))
    (refs := tmp_path / "models--maker--Tiny" / "refs").mkdir(parents=True)
    (refs / "main").write_text("0a")
    adapter = trained_on(smoothed.adapters["lora"], recorded, tmp_path / "adapter")
    if is_served:
        assert binder.open(adapter).base_name == recorded
    else:
        with pytest.raises(ManyLoraError, match=REFUSAL):
            binder.open(adapter)


def test_a_name_that_the_original_has_too_means_the_original(smoothed, tmp_path):
    model, original = (
        shutil.copytree(each, tmp_path / each.name / "Tiny-8bit") for each in (smoothed.model, smoothed.original)
    )
    binder = Binder(open_model(model), original)
    named, unnamed = (
        trained_on(smoothed.adapters["lora"], name, tmp_path / str(i)) for i, name in enumerate(("a/Tiny-8bit", None))
    )
    factors = [each.open(named).changes.loras[0].terms[0].a.read() for each in (binder, Binder(open_model(model)))]
    assert torch.equal(factors[0], binder.open(unnamed).changes.loras[0].terms[0].a.read())
    assert not torch.equal(*factors)


def test_doras_gains_are_not_exported_from_a_rescaled_base(smoothed, tmp_path):
    with pytest.raises(ManyLoraError, match=r"rescaled channels.*as --base"):
        tools.convert(smoothed.adapters["dora"], tmp_path / "wrong", "trtllm", base=smoothed.model)
    assert not (tmp_path / "wrong").exists()


def test_a_warning_where_the_files_do_not_tell(smoothed, tmp_path):
    model, lora = shutil.copytree(smoothed.original, tmp_path / "model"), smoothed.adapters["lora"]
    edit_json(model / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    binder = Binder(open_model(model))
    binder.open(trained_on(lora, model, tmp_path / "own"))
    with pytest.warns(ManyLoraWarning, match=f"may have rescaled.*{REFUSAL}"):
        binder.open(lora)
    binder.open(lora)  # any further warning would be an error
    Binder(open_model(model), allow_rescaled_base=True).open(lora)
    assert Binder(open_model(model), smoothed.original).open(lora).changes == binder.open(lora).changes
    for modifier, is_certain in (("Quantization", None), ("Novel", False), ("AWQ", True)):
        (model / "recipe.yaml").write_text(RECIPE.format(modifier))
        assert getattr(open_model(model).rescaling, "is_certain", None) is is_certain
    (model / "recipe.yaml").unlink()
    edit_settings(model, quant_method="modelopt", quant_algo="NVFP4_AWQ")
    assert open_model(model).rescaling.is_certain
    assert "recipe.yaml" in model_files(["recipe.yaml", WEIGHTS])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.embed_tokens.weight", lambda weight: weight * 1.02),
        ("model.layers.1.self_attn.k_proj.weight", lambda weight: weight.roll(1, 0)),
        ("model.layers.0.input_layernorm.weight", torch.neg),
    ],
)
def test_another_original_is_refused(smoothed, tmp_path, name, change):
    other = shutil.copytree(smoothed.original, tmp_path / "other")
    edit_tensors(other / WEIGHTS, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(ManyLoraError, match=f"original_model is.*'{name}'"):
        smoothed.engine(original_model=other)
    with pytest.raises(ManyLoraError, match="quantised too"):
        smoothed.engine(original_model=smoothed.model)


def test_a_trainers_copy_of_the_base_is_compared_with_the_original(smoothed, tmp_path):
    wrapped = get_peft_model(load_base(smoothed.original), LoraConfig(r=4, target_modules=PROJECTIONS))
    torch.save(wrapped.state_dict(), tmp_path / "pytorch_model.bin")
    shutil.copy(smoothed.adapters["lora"] / "adapter_config.json", tmp_path)
    changes = Binder(open_model(smoothed.model), smoothed.original).open(tmp_path).changes
    assert (len(changes.loras), changes.replacements, changes.offsets) == (14, (), ())


def test_merge_corrects_and_its_output_is_still_rescaled(smoothed, run, tmp_path):
    command = ("merge", smoothed.model, smoothed.adapters["dora"], "-t", "float32", "-o")
    status, _, messages = run(*command, tmp_path / "refused")
    assert status
    assert "--original-model" in messages
    errors = []
    for flags in (["--allow-rescaled-base"], ["--original-model", smoothed.original]):
        output = tmp_path / flags[0].strip("-")
        assert not run(*command, output, *flags)[0]
        errors.append(smoothed.error(expected_scores(output, None, PROMPT), "dora"))
    assert errors[1] < 0.1 * errors[0]
    assert "quantization_config" not in json.loads((output / "config.json").read_text())
    with pytest.raises(ManyLoraError, match=REFUSAL):
        tools.merge(output, smoothed.adapters["lora"], tmp_path / "again")


@pytest.mark.thorough
def test_factors_from_norms_are_exact(tmp_path):
    """Falcon has one norm, with a bias, before a fused QKV and the MLP. One channel's gain is 0 in each norm."""
    config = AutoConfig.for_model("falcon", **COMMON, tie_word_embeddings=False)
    model = load_base(original := save_model(tmp_path / "original", config))
    pairs = [
        (each.input_layernorm, [each.self_attention.query_key_value, each.mlp.dense_h_to_4h])
        for each in model.transformer.h
    ]
    pairs.append((model.transformer.ln_f, [model.lm_head]))
    for norm, _ in pairs:
        norm.weight.data[5] = 0
    model.save_pretrained(original)
    for norm, readers in pairs:
        factors = torch.rand(48) + 0.5
        for parameter in norm.parameters():
            parameter.data /= factors
        for reader in readers:
            reader.weight.data *= factors
    model.save_pretrained(base := tmp_path / "base")
    targets = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    own = {"target_modules": targets, "use_dora": True, "modules_to_save": ["input_layernorm", "ln_f"]}
    adapter = make_adapter(tmp_path / "dora", original, **own)
    with LLM(base, adapters={"dora": adapter}, original_model=original, launcher="threads") as llm:
        assert_serves(llm, original, {None: None, "dora": adapter})
        with pytest.raises(ManyLoraError, match=r"lm_head\.weight' replaces rows of a rescaled head"):
            llm.add_adapter(
                "a", make_adapter(tmp_path / "a", original, target_modules=targets, modules_to_save=["lm_head"])
            )
