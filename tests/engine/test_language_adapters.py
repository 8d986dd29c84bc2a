"""AdapterHub's bottlenecks against what its library recorded, and TensorRT-LLM's languages against a plain pass."""

import argparse
import json
import shutil
from pathlib import Path

import fairseq_model
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny import edit_json, edit_tensors

from manylora import LLM, ManyLoraError, SamplingParams

RECORDED = Path(__file__).parents[1] / "support" / "adapterhub"
EXPECTED = json.loads((RECORDED / "expected.json").read_text())


def assert_as_recorded(llm, family, names=None):
    names = names or list(EXPECTED[family])
    scores = llm.score([EXPECTED["source"]] * len(names), names, targets=[EXPECTED["target"]] * len(names))
    assert dict(zip(names, scores, strict=True)) == {n: pytest.approx(EXPECTED[family][n], abs=1e-4) for n in names}


@pytest.mark.parametrize("ranks", [{}, {"tp": 2, "pp": 3, "launcher": "threads"}], ids=str)
@pytest.mark.parametrize("family", ["t5", "untied", "bart", "mbart"])
def test_all_kinds_and_stacks_in_one_batch(family, ranks):
    with LLM(RECORDED / family / "model", RECORDED / family / "adapters", **ranks) as llm:
        assert_as_recorded(llm, family)
        # Decoding replays recorded steps, which must follow the kinds that are in the batch.
        params, source = SamplingParams(num_beams=2, max_tokens=4, ignore_eos=True, logprobs=0), EXPECTED["source"]
        for name in ("seq_bn", "double_seq_bn_inv", None):
            (output,) = llm.generate(source, params, name)[0].outputs
            assert llm.score([source], name, targets=[output.token_ids]) == [output.logprobs]


def test_a_stack_has_the_head_of_its_task():
    with LLM(RECORDED / "untied" / "model", RECORDED / "untied" / "adapters") as llm:
        rows = [
            llm._engine._registry.find(f"headed+{task}").contents.changes.rows for task in ("seq_bn", "double_seq_bn")
        ]
    assert list(map(bool, rows)) == [False, True]  # the first was saved with the model's own, and the second with none


def test_on_triton():
    with LLM(RECORDED / "bart" / "model", RECORDED / "bart" / "adapters", backend="triton") as llm:
        assert_as_recorded(llm, "bart", ["seq_bn_inv+seq_bn"])


def test_what_is_not_applied_is_refused_by_name(tmp_path, zoo, llm):
    def edited(name, file="adapter_config.json", **changes):
        folder = shutil.copytree(RECORDED / "t5" / "adapters" / name, tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(folder / file, config=json.loads((folder / file).read_text())["config"] | changes)
        return folder

    options = {"ln_before": True, "ln_after": True, "is_parallel": True, "use_gating": True, "phm_layer": True}
    options |= {"scaling": "learned", "inv_adapter": "glow", "architecture": "lora", "residual_before_ln": "post_add"}
    options |= {"original_ln_after": False, "non_linearity": "leakyrelu"}
    cases = [(edited("seq_bn", **{key: value}), key) for key, value in options.items()]
    cases += [(edited("seq_bn", mh_adapter=True), "lacks"), (edited("seq_bn", leave_out=[0]), "has no place")]
    cases += [(edited("headed", "head_config.json", head_type="classification"), "head_type")]
    cases += [(RECORDED / "bart" / "adapters" / "seq_bn", "model_type"), (edited("headed"), "tied embedding")]
    edit_tensors(cases[-1][0] / "model_head.safetensors", lambda found: {k: v + 1 for k, v in found.items()})
    with LLM(RECORDED / "t5" / "model", RECORDED / "t5" / "adapters") as t5:
        for folder, cause in cases:
            with pytest.raises(ManyLoraError, match=cause):
                t5.add_adapter("new", folder)
        for name, cause in [
            ("seq_bn+seq_bn_inv", "only the first"),
            ("seq_bn+x", "no adapter"),
            ({"seq_bn": 1}, "mixed"),
        ]:
            with pytest.raises(ManyLoraError, match=cause):
                t5.generate([[3]], adapter=name)
    with pytest.raises(ManyLoraError, match="T5, BART and mBART only"):
        llm.add_adapter("new", RECORDED / "t5" / "adapters" / "seq_bn")


@pytest.mark.parametrize("pre_norm", [False, True])
def test_tensorrt_llm_languages_by_position_with_beams(tmp_path, run, pre_norm):
    model = fairseq_model.Model(pre_norm)
    (folder := tmp_path / "source").mkdir()
    (folder / "config.ini").write_text(model.config_ini().replace("False", "no"), "utf-8-sig", newline="\r\n")
    extras = {
        "args": argparse.Namespace(seed=1),
        "optimizer_history": [{"num_updates": 9}],
        "extra_state": {"epoch": 2},
    }
    torch.save({"model": model.weights | {"encoder.version": torch.ones(1)}, **extras}, folder / "model.pt")
    sources = [[5, 17, 9, 30, 4, 2], [8, 8, 21, 13, 6, 2]]
    expected = [model.search(source, name, 3, 6) for source, name in zip(sources, ["fr_FR", "es_ES"], strict=True)]

    np.save(tmp_path / "ids.npy", np.array(sources, np.int32))
    flags = ["--language_task_uids", 3, 2, "--num-beams", 3, "--max-tokens", 6]
    status, _, messages = run("batch", folder, "-i", tmp_path / "ids.npy", "-o", tmp_path / "out.jsonl", *flags)
    assert status == 0, messages
    lines = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda line: line["id"])
    assert [line["token_ids"] for line in lines] == [beams[0][1] for beams in expected]

    for side, (config, tensors) in model.converted().items():
        (tmp_path / "converted" / side).mkdir(parents=True)
        (tmp_path / "converted" / side / "config.json").write_text(json.dumps(config))
        save_file(tensors, tmp_path / "converted" / side / "rank0.safetensors")
    for path, ranks in ((folder, {"tp": 2, "pp": 3, "launcher": "threads"}), (tmp_path / "converted", {})):
        with LLM(path, **ranks) as llm:
            assert llm.adapters == fairseq_model.LANGUAGES
            results = llm.generate(sources, SamplingParams(num_beams=3, n=3, max_tokens=6), language_task_uids=[3, 2])
            for result, beams in zip(results, expected, strict=True):
                assert [(o.score, o.token_ids) for o in result.outputs] == [
                    (pytest.approx(s, abs=1e-4), t) for s, t in beams
                ]
            with pytest.raises(ManyLoraError, match=r"no language with the id 4.*3 \(fr_FR\)"):
                llm.generate(sources, language_task_uids=[4, 2])
