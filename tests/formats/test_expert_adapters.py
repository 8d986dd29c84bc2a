"""Adapters on routed experts, in each layout that trainers write."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from families import VARIANTS, config_of
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import TOLERANCE, edit_json, edit_tensors, expected_scores, load_base, make_adapter, prompts, save_model
from torch import nn

from manylora import LLM, convert, merge
from manylora.adapters.experts import with_stacks
from manylora.adapters.slices import check_values, largest_slice
from manylora.adapters.versions import version_of
from manylora.errors import ManyLoraError
from manylora.formats.detect import open_adapter, open_model
from manylora.model.layout import Layout
from manylora.protocol.options import Options
from manylora.tools.random_adapters import bytes_on_a_rank, write_random_loras

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
BOTH = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
(PROMPT,) = prompts(60)
thorough = pytest.mark.thorough


def make_base(root, variant, **changes):
    return save_model(root / "model", config_of(variant, **changes))


def assert_scores(model, expected, **options):
    """`expected` has the scores of PROMPT, by adapter folder."""
    with LLM(model, {folder.name: folder for folder in expected}, launcher="threads", **{"tp": 2} | options) as llm:
        found = llm.score([PROMPT] * len(expected), [folder.name for folder in expected])
    for scores, (folder, wanted) in zip(found, expected.items(), strict=True):
        assert scores == pytest.approx(wanted, abs=TOLERANCE), folder.name


def copied(folder, name, change, **fields):
    copy = shutil.copytree(folder, folder.with_name(name))
    edit_tensors(copy / WEIGHTS, change)
    edit_json(copy / CONFIG, **fields)
    return copy


def stacks_in(tensors, count):
    """Yields each stack's key without its factor, with A as [expert, rank, in] and B as [expert, out, rank]."""
    for name in [name for name in tensors if re.search(r"experts(\.base_layer)?\.lora_A", name)]:
        a, b = tensors[name], tensors[name.replace("_A", "_B")]
        yield (
            name.removesuffix(".lora_A.weight"),
            a.unflatten(0, (count, -1)),
            b.unflatten(1, (-1, count)).movedim(2, 0),
        )


def swapped(folder, count, version="0.18.1"):
    def change(tensors):
        for path, a, b in stacks_in(tensors, count):
            tensors[f"{path}.lora_A.weight"] = b.mT.flatten(0, 1).contiguous()
            tensors[f"{path}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1).contiguous()

    return copied(folder, f"{folder.name} swapped", change, peft_version=version)


def factors_by_expert(folder, count, alternates=False):
    for path, a, b in stacks_in(load_file(folder / WEIGHTS), count):
        halves = (b[:, 0::2], b[:, 1::2]) if alternates else b.chunk(2, 1)
        parts = zip(("gate", "up"), halves, strict=True) if path.endswith("base_layer") else [("down", b)]
        for name, part in parts:
            yield path.removesuffix(".base_layer"), f"{name}_proj", a.clone(), part.clone().contiguous()


def by_expert(folder, count, alternates=False):
    tensors = {
        f"{path}.{expert}.{name}.lora_{factor}.weight": values[expert].clone()
        for path, name, a, b in factors_by_expert(folder, count, alternates)
        for factor, values in (("A", a), ("B", b))
        for expert in range(count)
    }
    targets = r".*experts\.\d+\..*"
    return copied(folder, f"{folder.name} by expert", lambda _: tensors, target_modules=targets, target_parameters=None)


def as_mlx(folder, count, block, alternates=False):
    (own := folder.with_name("mlx")).mkdir()
    tensors = {
        f"{path.removeprefix('base_model.model.').replace('experts', block)}.{name}.lora_{factor}": values
        for path, name, a, b in factors_by_expert(folder, count, alternates)
        for factor, values in (("a", a), ("b", b))
    }
    save_file(tensors, own / "adapters.safetensors")
    (own / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 4, "scale": 2}}))
    return own


@pytest.mark.parametrize(
    "variant",
    ["gpt_oss", *(pytest.param(name, marks=thorough) for name in VARIANTS if "num_experts" in VARIANTS[name])],
)
def test_every_layout_gives_the_same_answers_and_version(tmp_path, variant):
    model, is_oss = make_base(tmp_path, variant), variant == "gpt_oss"
    opened, stacked = open_model(model), make_adapter(tmp_path / "stacked", model, **BOTH)
    count = opened.spec.num_experts
    folders = [stacked, swapped(stacked, count), by_expert(stacked, count, is_oss)]
    folders.append(as_mlx(stacked, count, "experts" if is_oss else "switch_mlp", is_oss))
    expected = expected_scores(model, stacked, PROMPT)
    assert expected != pytest.approx(expected_scores(model, None, PROMPT), abs=0.1)
    assert_scores(model, dict.fromkeys(folders, expected))
    assert len({version_of(open_adapter(folder, opened)) for folder in folders}) == 1


class ByExpert(nn.ModuleList):
    """Qwen's experts as transformers 4 held them, with three linears each."""

    def __init__(self, stacks):
        names = ("gate_proj", "up_proj", "down_proj")
        weights = zip(*stacks.gate_up_proj.chunk(2, 1), stacks.down_proj, strict=True)
        super().__init__(nn.ModuleDict(zip(names, map(linear, own), strict=True)) for own in weights)

    def forward(self, x, chosen, weights):
        return mixed([e.down_proj(nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], chosen, weights)


class Unsloths(nn.Module):
    """gpt-oss's experts as Unsloth holds them, with two linears each."""

    def __init__(self, stacks):
        super().__init__()
        self.gate_up_projs = nn.ModuleList(map(linear, stacks.gate_up_proj.mT, stacks.gate_up_proj_bias))
        self.down_projs = nn.ModuleList(map(linear, stacks.down_proj.mT, stacks.down_proj_bias))
        self.activate = stacks._apply_gate

    def forward(self, x, chosen, weights):
        pairs = zip(self.gate_up_projs, self.down_projs, strict=True)
        return mixed([down(self.activate(gate_up(x))) for gate_up, down in pairs], chosen, weights)


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def mixed(outputs, chosen, weights):
    return (torch.stack(outputs, 1).take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


def trained_on_linears(folder, model, experts, **options):
    """Saves what PEFT trains on a model whose experts are linears. Returns its scores."""
    base = load_base(model)
    for layer in base.model.layers:
        layer.mlp.experts = experts(layer.mlp.experts)
    base.config.model_type = "other"  # or PEFT would look for stacks
    torch.manual_seed(0)
    adapted = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 8} | options)).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.add_(torch.randn_like(parameter) * 0.15)
        adapted.save_pretrained(folder)
        scores = adapted(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return scores[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


@thorough
@pytest.mark.parametrize(
    ("variant", "experts"), [("qwen3_moe", ByExpert), ("qwen3_moe wide", ByExpert), ("gpt_oss", Unsloths)]
)
def test_experts_that_differ_and_dora_biases_and_pissa(tmp_path, variant, experts):
    model = make_base(tmp_path, variant)
    every, some = r".*experts\.(\d+\.\w+|\w+\.\d+)", r".*experts\.([02]\.\w+|\w+\.[02])"
    patterns = {"rank_pattern": {r"experts\.(2\.\w+|\w+\.2)": 7}, "alpha_pattern": {r"experts\.(0\.\w+|\w+\.0)": 3}}
    kinds = {
        "plain": {"target_modules": every},
        "unlike": {"target_modules": some, **patterns},
        "dora": {"target_modules": some, "use_dora": True, "bias": "all", **patterns},
        "biases": {"target_modules": some, "lora_bias": True},
        "pissa": {"target_modules": every, "init_lora_weights": "pissa"},
    }
    expected = {
        tmp_path / name: trained_on_linears(tmp_path / name, model, experts, **kind) for name, kind in kinds.items()
    }
    assert_scores(model, expected)
    merge(model, tmp_path / "dora", tmp_path / "merged")
    assert expected_scores(tmp_path / "merged", None, PROMPT) == pytest.approx(
        expected[tmp_path / "dora"], abs=TOLERANCE
    )


@thorough
def test_a_mix_of_stacks_and_single_experts(tmp_path):
    model = make_base(tmp_path, "qwen3_moe")
    first, second = (make_adapter(tmp_path / f"rank {r}", model, r=r, **BOTH) for r in (4, 3))
    trained_on_linears(tmp_path / "few", model, ByExpert, target_modules=r".*experts\.[15]\.\w+")
    parts = {first: 0.5, second: -0.7, tmp_path / "few": 1.2}
    merge(model, list(parts.items()), tmp_path / "merged")
    with LLM(model, {folder.name: folder for folder in parts}, tp=2, launcher="threads") as llm:
        (scores,) = llm.score([PROMPT], {folder.name: weight for folder, weight in parts.items()})
    assert scores == pytest.approx(expected_scores(tmp_path / "merged", None, PROMPT), abs=TOLERANCE)


@thorough
def test_square_experts_are_read_by_evidence_or_refused(tmp_path):
    model = make_base(tmp_path, "gpt_oss", intermediate_size=48)
    both = make_adapter(tmp_path / "both", model, **BOTH)
    down = make_adapter(tmp_path / "down", model, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    old = copied(down, "old", lambda _: None, peft_version="0.17.1")
    of_both, of_down = (expected_scores(model, folder, PROMPT) for folder in (both, down))
    assert_scores(model, {both: of_both, swapped(both, 5, "0.19.0"): of_both, old: of_down})
    with pytest.raises(ManyLoraError, match=r"experts\.lora_A\.weight' adapts square matrices"):
        open_adapter(down, open_model(model))


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    model = make_base(root := tmp_path_factory.mktemp("oss"), "gpt_oss")
    routers = {"target_parameters": [*BOTH["target_parameters"], "mlp.router.weight"]}
    return model, make_adapter(root / "stacked", model, **BOTH | routers)


@thorough
def test_unsloths_router_and_the_stacked_biases_that_older_peft_trained(oss, tmp_path):
    model, stacked = oss
    other = shutil.copytree(model, tmp_path / "other")
    biases = {key: value + torch.randn_like(value) for key, value in load_file(model / "model.safetensors").items()}
    biases = {key: value for key, value in biases.items() if key.endswith("_proj_bias")}
    edit_tensors(other / "model.safetensors", lambda tensors: tensors.update(biases))

    def change(tensors):
        tensors |= {
            f"base_model.model.{k.replace('experts', 'experts.base_layer.base_layer')}": v for k, v in biases.items()
        }
        return {key.replace("router", "router.linear"): value for key, value in tensors.items()}

    folder = copied(stacked, "with biases", change, bias="all", target_modules=["router.linear"])
    assert_scores(model, {folder: expected_scores(other, stacked, PROMPT)})


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [
        ("self_attn.sinks", (6,), "sinks' changes a parameter that belongs to no linear"),
        ("mlp.experts.gate_up_proj", (5, 48, 136), "gate_up_proj' is not a tensor of LoRA"),
        ("mlp.router.weight", (5, 48), r"router\.weight' cannot be applied"),
        ("mlp.experts.lora_A.weight", (20, 67), r"has shape \[20, 67\], but this model needs \[20, 68\]"),
    ],
)
def test_what_cannot_be_applied_is_named(oss, key, shape, cause):
    folder = copied(
        oss[1], key, lambda tensors: tensors.update({f"base_model.model.model.layers.1.{key}": torch.ones(shape)})
    )
    with pytest.raises(ManyLoraError, match=cause):
        open_adapter(folder, open_model(oss[0]))


def test_two_layouts_in_one_file_and_a_lora_on_the_biases_are_refused(oss):
    model, single = open_model(oss[0]), by_expert(oss[1], 5, alternates=True)
    with pytest.raises(ManyLoraError, match="name the same tensor"):
        open_adapter(
            copied(single, "twice", lambda tensors: tensors.update(load_file(oss[1] / WEIGHTS)), **BOTH), model
        )
    with pytest.raises(ManyLoraError, match="LoRA on the experts' biases"):
        open_adapter(copied(oss[1], "on biases", lambda _: None, target_parameters=["down_proj_bias"]), model)
    key = "base_model.model.model.layers.1.mlp.experts.3.up_proj.lora_B.weight"
    changes = open_adapter(copied(single, "nan", lambda tensors: tensors[key].fill_(torch.nan)), model).changes
    with pytest.raises(ManyLoraError, match=r"experts\.3\.up_proj\.lora_B\.weight' holds NaN"):
        check_values(with_stacks(changes, 5), model.spec, "float32")


@thorough
def test_a_lora_on_a_delta_nets_convolution_is_refused(tmp_path):
    model = make_base(tmp_path, "qwen3_5_text")
    folder = make_adapter(tmp_path / "a", model, target_modules=["in_proj_z"], modules_to_save=["conv1d"])
    with pytest.raises(ManyLoraError, match=r"conv1d\.weight' changes a parameter that belongs to no linear"):
        open_adapter(folder, open_model(model))


@thorough
@pytest.mark.parametrize(
    ("variant", "refused"),
    [
        ("qwen3_moe", {"gguf"}),
        ("qwen2_moe", {"gguf", "trtllm"}),
        ("qwen3_next", {"gguf", "trtllm"}),
        ("gpt_oss", {"gguf"}),
    ],
)
def test_a_conversion_keeps_the_answers_or_names_the_family(tmp_path, variant, refused):
    model = make_base(tmp_path, variant)
    adapter = make_adapter(
        tmp_path / "a", model, target_modules="all-linear", target_parameters=BOTH["target_parameters"]
    )
    expected = expected_scores(model, adapter, PROMPT)
    for to in refused:
        with pytest.raises(ManyLoraError, match=f"not supported for {variant} models"):
            convert(adapter, tmp_path / to, to, base=model)
    written = [convert(adapter, tmp_path / to, to, base=model).path for to in {"peft", "trtllm"} - refused]
    assert_scores(model, dict.fromkeys(written, expected))
    if variant == "gpt_oss":
        with pytest.raises(ManyLoraError, match="experts only as stacks"):
            convert(tmp_path / "trtllm", tmp_path / "back", "peft", base=model)
    elif "trtllm" not in refused:
        convert(tmp_path / "trtllm", tmp_path / "back", "peft", base=model)
        assert expected_scores(model, tmp_path / "back", PROMPT) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("stacks_experts", [False, True])
def test_a_layers_experts_are_read_as_three_stacks(tmp_path, stacks_experts):
    model = open_model(make_base(tmp_path, "qwen3_moe", num_experts=12))
    write_random_loras(tmp_path / "random", model, ["a"], [3], [], stacks_experts=stacks_experts)
    adapter = open_adapter(tmp_path / "random" / "a", model)
    changes = with_stacks(adapter.changes, 12)
    assert (len(changes.loras), len(changes.stacks)) == (2 * 4, 2 * 3)
    apart = replace(changes, loras=changes.all_loras(), stacks=())
    assert version_of(replace(adapter, changes=changes)) == version_of(replace(adapter, changes=apart))
    size, planned = (
        largest_slice(changes, [Layout(model.spec, 1, 1, 0)], torch.float32).bytes,
        bytes_on_a_rank(model, 3, [], Options()),
    )
    assert planned - size == (2 * 12 * 3 * 48 * 4 if stacks_experts else 0)  # a stacked gate and up share their A


def test_stacks_have_the_version_that_earlier_releases_gave_to_the_same_experts():
    recorded = Path(__file__).parents[1] / "support/trainers"
    model = open_model(recorded / "models/mixtral")
    adapter = open_adapter(recorded / "mlx_lm/experts", model)
    changes = with_stacks(adapter.changes, model.spec.num_experts)
    assert changes.stacks
    assert version_of(replace(adapter, changes=changes)) == "6fc7761f096209ce"
