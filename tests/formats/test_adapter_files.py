"""A PEFT adapter is applied exactly, or refused by name."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from json_values import JSON_VALUES
from safetensors.torch import load_file
from tiny import assert_serves, edit_json, edit_tensors, make_adapter, make_model, prompts

from manylora import ManyLoraError, ManyLoraWarning
from manylora.formats.peft.config import LoraConfig
from manylora.protocol.fields import Fields

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def engine(zoo):
    with zoo.engine(adapters=None, tp=2, pp=2) as llm:
        yield llm


@pytest.fixture
def folder(zoo, tmp_path):
    return zoo.copy("three", tmp_path)


def configured(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def edited(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def renamed(old, new):
    return edited(lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})


def added(name, *shape):
    return edited(lambda tensors: tensors.update({name: torch.ones(shape)}))


def pickled(**options):
    def change(folder):
        tensors = {name: tensor.T.contiguous().T for name, tensor in load_file(folder / WEIGHTS).items()}
        torch.save(tensors, folder / "adapter_model.bin", **options)
        (folder / WEIGHTS).unlink()

    return change


def resaved(encoding):
    def change(folder):
        text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=2)
        (folder / CONFIG).write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))

    return change


@pytest.mark.parametrize(
    "change",
    [
        renamed("base_model.model.", ""),
        renamed("base_model.model.model.", ""),
        renamed("base_model.", "module.base_model.model.base_model."),
        renamed(".weight", ".default.weight"),
        resaved("utf-8-sig"),
        resaved("utf-16"),
        configured(corda_config={"corda_method": "ipm"}),  # as PEFT leaves it after converting to plain LoRA
        pickled(_use_new_zipfile_serialization=True),
        pickled(_use_new_zipfile_serialization=False),
        configured(target_modules=r".*\.[qv]_proj"),
        configured(target_modules="all-linear", exclude_modules=r".*(mlp.*|[ko]_proj)"),
        configured(target_modules=None, init_lora_weights="gaussian", lora_dropout=0.1, an_unset_future_option=None),
    ],
)
def test_other_spellings_of_the_same_adapter(zoo, engine, folder, change):
    change(folder)
    engine.add_adapter("a", folder)
    assert_serves(engine, zoo.model, {"a": zoo.adapters["three"]})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / CONFIG).unlink(), "adapter_config.json is missing"),
        (lambda folder: (folder / WEIGHTS).unlink(), "adapter_model.safetensors is missing"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1]), "truncated"),
        (edited(lambda tensors: {}), "holds no tensors"),
        (configured(r=0), r"rank \(r\) of 0, but its tensors have rank 3"),
        (configured(r=-5), "of -5, but its tensors have rank 3"),
        (configured(r=4), "of 4, but its tensors have rank 3"),
        (configured(rank_pattern={"q_proj": 2}), "of 2, but its tensors have rank 3"),
        (configured(lora_alpha=None), "'lora_alpha' is None"),
        (configured(alpha_pattern={"(": 2}), "alpha_pattern.*regular expression"),
        (configured(target_modules=r"(.|..|\w|\w\w)*\d{3}(?<=x)"), "target_modules"),
        (configured(target_modules=["v_proj"]), "q_proj.lora_A.weight' is on a module that .* does not target"),
        (configured(layers_to_transform=[0]), "does not target"),
        (configured(peft_type="IA3"), "'IA3'"),
        (configured(init_lora_weights="pissa_niter_4"), "pissa_niter_4.*path_initial_model"),
        (configured(init_lora_weights="loftq"), "loftq"),
        (configured(use_dora=True), "use_dora"),
        (configured(bias="some"), "'bias' is 'some'"),
        (configured(peft_type="PROMPT_TUNING"), "PROMPT_TUNING"),
        (configured(trainable_token_indices=[3]), "trainable_token_indices"),
        (configured(use_qalora=True), "use_qalora"),
        (added("base_model.model.model.layers.0.mlp.up_proj.weight", 91, 54), "up_proj.weight' cannot be applied"),
        (added("base_model.model.model.norm.bias", 54), "norm.bias' cannot be applied"),
        (added("base_model.model.model.layers.0.mlp.up_proj.ia3_l", 91), "ia3_l' is not a tensor of LoRA"),
        (configured(lora_bias=True), "lora_bias"),
        (configured(modules_to_save=["lm_head"]), "modules_to_save"),
        (configured(alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (configured(layer_replication=[[0, 2], [1, 5]]), "layer_replication"),
        (configured(use_something_new=True), "use_something_new"),
        (renamed("base_model.model.", "policy."), "is under 'policy', which manylora does not know as a wrapper"),
        (renamed("layers.4.", "layers.5."), r"layers\.5\..*5 layers"),
        (added(f"{Q}.lora_magnitude_vector", 108), "lora_magnitude_vector"),
        (added("base_model.model.lm_head.weight", 301, 53), "lm_head.weight' has shape"),
        (added(f"{Q}.lora_A.default.weight", 3, 54), "the same tensor"),
        (added(f"{Q}.lora_B.weight", 108, 2), r"shape \[108, 2\] and its lora_A \[3, 54\], so their ranks differ"),
        (added(f"{Q}.lora_A.weight"), r"shape \[\]"),
        (edited(lambda tensors: tensors.pop(f"{Q}.lora_A.weight")), "lora_B.weight' comes without its lora_A"),
        (edited(lambda tensors: tensors[f"{Q}.lora_B.weight"][-1].fill_(torch.nan)), "lora_B.weight' holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_leave_the_old_version_serving(zoo, engine, folder, damage, message):
    engine.add_adapter("a", zoo.adapters["one"])
    before = engine.score(prompts(9), "a")
    damage(folder)
    with pytest.raises(ManyLoraError, match=f"adapter 'a': .*{message}"):
        engine.add_adapter("a", folder)
    assert engine.score(prompts(9), "a") == before


def test_an_adapter_for_another_model(engine, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", make_model(tmp_path / "other", hidden_size=36))
    with pytest.raises(ManyLoraError, match=r"\[36, 4\], but this model needs \[54, 4\].*another model"):
        engine.add_adapter("a", adapter)


def test_values_that_overflow_the_engines_type(zoo, folder):
    edited(lambda tensors: tensors[f"{Q}.lora_A.weight"].fill_(1e6))(folder)
    with pytest.raises(ManyLoraError, match=r"too large for torch\.float16"):
        zoo.engine(adapters={"a": folder}, dtype="float16")


def test_another_base_name_gets_one_warning(zoo, engine, folder):
    configured(base_model_name_or_path=f"C:\\models\\{zoo.model.name.upper()}\\")(folder)
    engine.add_adapter("a", folder)
    configured(base_model_name_or_path="org/cousin")(folder)
    with pytest.warns(ManyLoraWarning, match="trained on 'org/cousin'"):
        engine.add_adapter("a", folder)
    engine.add_adapter("b", shutil.copytree(folder, folder.parent / "second"))


def test_one_stages_file_gets_a_warning_that_names_the_missing_layers(engine, folder):
    edited(lambda tensors: {name: t for name, t in tensors.items() if ".layers.0." in name or ".layers.1." in name})(
        folder
    )
    with pytest.warns(ManyLoraWarning, match="layers 2, 3, 4"):
        engine.add_adapter("a", folder)


KEYS = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform"]


@given(st.dictionaries(st.sampled_from([*KEYS, "init_lora_weights", "use_rslora"]), JSON_VALUES))
def test_any_config_gives_a_scale_or_a_clear_error(values):
    try:
        config = LoraConfig(Fields({"peft_type": "LORA"} | values, CONFIG))
        outcome = (
            config.targets(SimpleNamespace(path="layers.0.q", layer=0)),
            abs(config.scale("layers.0.q", 8)) < 1e38,
        )[1]
    except ManyLoraError as error:
        outcome = str(error).startswith(CONFIG)
    assert outcome


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_that_holds_code_is_not_run(engine, folder, zipped):
    class Trap:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    (folder / WEIGHTS).unlink()
    torch.save({"a": Trap()}, folder / "adapter_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ManyLoraError, match="holds more than tensors"):
        engine.add_adapter("a", folder)
    assert not (folder / "ran").exists()
