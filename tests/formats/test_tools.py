"""inspect, convert and merge. What they write is judged by transformers, PEFT, numpy and a LLaMA of the tests' own."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import foreign
import numpy as np
import pytest
import seq2seq
import torch
from foreign import GROUPED, make_family, run_meta, weights_of
from tiny import (
    TOLERANCE,
    edit_json,
    edit_tensors,
    expected_distributions,
    make_adapter,
    make_tokenizer,
    prompts,
    reference,
)
from transformers import AutoTokenizer

from manylora import LLM, ManyLoraError, ManyLoraWarning, convert, inspect, merge
from manylora.formats.hf import writer as hf_writer
from manylora.formats.trtllm import writer as trtllm_writer
from manylora.storage import tensors as lazy_tensors

(PROMPT,) = prompts(70)
TYPES = ("float32", "float16", "bfloat16")


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(lazy_tensors, "_BAND_ELEMENTS", 3000)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("lora"), llama, r=16, lora_alpha=4, use_rslora=True)


def distributions(model, adapter=None):
    return expected_distributions(model, adapter, PROMPT)


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() < TOLERANCE


@pytest.mark.filterwarnings("always::manylora.errors.ManyLoraWarning")
def test_a_hugging_face_adapter_with_its_own_vocabulary_goes_to_trtllm(run, llama, tmp_path):
    adapter = make_adapter(tmp_path / "chinese", llama, vocab_size=330, modules_to_save=["embed_tokens", "lm_head"])
    status, output, _ = run("inspect", adapter, "--base", llama)
    assert status == 0
    for words in ("PEFT", "7 modules", "gate_proj  5 (mlp_h_to_4h)", "lm_head.weight", "It fits the base", "Next: "):
        assert words in output
    described = json.loads(run("inspect", adapter, "--json")[1])
    assert [module["trtllm_id"] for module in described["modules"]] == [1, 2, 3, 4, 5, 6, 7]
    assert (described["module_count"], described["modules"][0]["ranks"], described["modules"][0]["scales"]) == (
        7,
        [4],
        [2],
    )

    command = ("convert", "--in-file", adapter, "--out-dir", tmp_path / "out", "--write-cpp-runtime-tensors")
    for base in ((), ("--base", llama)):
        status, _, messages = run(*command, *base)
        assert (status, messages.count("\n"), (tmp_path / "out").exists()) == (1, 1, False)
        assert "lm_head" in messages.partition("--drop embed_tokens,lm_head")[0] != messages
    status, output, messages = run(*command, "--drop", "embed_tokens,lm_head", "--storage-type", "float16")
    assert "answers will change" in messages
    assert (status, "largest difference" in output, "rounding loss" in output) == (0, True, True)
    rows = dict(sorted(foreign.trtllm_rows(adapter).items(), key=lambda item: item[0][::-1]))
    theirs = foreign.write_trtllm(tmp_path / "theirs", rows, torch.float16)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == sorted(file.name for file in theirs.iterdir())
    for file in theirs.iterdir():
        np.testing.assert_array_equal(np.load(tmp_path / "out" / file.name), np.load(file), strict=True)


def test_a_fine_tuning_runs_leftovers_become_one_pth(run, llama, tmp_path):
    adapter = make_adapter(
        tmp_path / "trained", llama, r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], strength=0.1
    )
    base, out = foreign.write_meta(tmp_path / "LLaMA/7B", llama, shards=2), tmp_path / "my run"
    (tmp_path / "LLaMA/tokenizer.model").write_bytes(pieces := foreign.sentencepiece_model())
    state = reference(llama, adapter).state_dict()
    for step in (500, 2500):
        (checkpoint := out / f"checkpoint-{step}").mkdir(parents=True)
        torch.save(
            {k: t.to(torch.int8) if "proj.base" in k or "_proj.weight" in k else t for k, t in state.items()},
            checkpoint / "pytorch_model.bin",
        )
        for name in ("optimizer.pt", "training_args.bin", "trainer_state.json"):
            (checkpoint / name).write_text("never opened")
    assert [file.name for file in inspect(out).files if file.use] == ["checkpoint-2500"]
    assert "resume training" in str(inspect(checkpoint))
    torch.save({name: values for name, values in state.items() if "lora_" in name}, out / "params.p")

    status, output, _ = run("inspect", out, "--base", base)
    assert (status, "8-bit" in output, "It fits the base" in output) == (0, True, True)
    assert "USE THIS" in next(line for line in output.splitlines() if line.startswith("  params.p"))
    assert shlex.split(output.splitlines()[-1])[2:] == [
        "merge",
        str(base),
        str(out / "params.p"),
        "-o",
        "merged",
        "--alpha",
        "32",
    ]
    status, _, messages = run("merge", base, out / "params.p", "-o", tmp_path / "a", "--to", "meta")
    assert (status, "--alpha" in messages, "32" in messages) == (1, True, True)
    for source, target in ((out / "params.p", tmp_path / "a"), (checkpoint, tmp_path / "b")):
        assert run("merge", base, source, "-o", target, "--to", "meta", "--alpha", 32)[0] == 0
        assert sorted(file.name for file in target.glob("*.pth")) == ["consolidated.00.pth"]
        assert (target / "tokenizer.model").read_bytes() == pieces
        assert_close(run_meta(target, PROMPT), distributions(llama, adapter))
    assert (distributions(llama, adapter) - distributions(llama)).abs().max() > 0.1
    assert run("convert", "-i", out / "params.p", "-o", tmp_path / "peft", "--to", "peft", "--alpha", 32)[0] == 0
    assert_close(distributions(llama, tmp_path / "peft"), distributions(llama, adapter))


def test_a_grouped_query_model_goes_to_metas_shards(llama, zoo, tmp_path):
    assert convert(llama, tmp_path / "meta", "meta", shards=2).largest_difference == 0
    assert_close(run_meta(tmp_path / "meta", PROMPT), distributions(llama))
    with pytest.raises(ManyLoraError, match="4 of them cannot share 2 KV heads"):
        convert(llama, tmp_path / "four", "meta", shards=4)
    with pytest.raises(ManyLoraError, match=r"differs in .*'head_size'.*'biased'"):
        convert(zoo.model, tmp_path / "biased", "meta")


def test_rslora_keeps_its_scale_served_merged_and_exported(llama, lora, tmp_path):
    exports = {
        to: convert(lora, tmp_path / to, to, base=llama / "config.json").path for to in ("peft", "trtllm", "gguf")
    }
    with LLM(llama, exports | {"itself": lora}) as llm:
        for name in llm.adapters:
            foreign.assert_scores(llm, name, llama, lora)
    written = merge(llama, lora, tmp_path / "merged", shards=3)
    assert (written.largest_difference, len(list(written.path.glob("model-*-of-00003.safetensors")))) == (0, 3)
    assert_close(distributions(written.path), distributions(llama, lora))
    assert {scale for module in inspect(exports["gguf"]).modules for scale in module.scales} == {1}


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"use_dora": True, "bias": "all", "modules_to_save": ["norm"]}, True),
        ({"lora_bias": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}, True),
        ({"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}, False),
        ({"target_modules": ["lm_head", "up_proj"]}, False),
        ({"trainable_token_indices": [200, 7]}, True),
        ({"vocab_size": 320, "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"vocab_size": 320}, True),
        ({"init_lora_weights": "olora"}, True),
    ],
    ids=str,
)
def test_a_merged_model_equals_the_unmerged_one(zoo, tmp_path, options, stays_tied):
    adapter = make_adapter(tmp_path / "adapter", zoo.model, **options)
    tokenizer = make_tokenizer(adapter, shift=3) if "vocab_size" in options else zoo.tokenizer
    merged = merge(zoo.model, adapter, tmp_path / "merged").path
    assert_close(distributions(merged), distributions(zoo.model, adapter))
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert (merged / "tokenizer.json").read_text() == tokenizer.backend_tokenizer.to_str(pretty=True)


@pytest.mark.parametrize(
    ("family", "fields", "modules"),
    [
        ("gpt2", {}, ["c_attn", "c_proj"]),
        ("gpt_bigcode", {"multi_query": False}, ["c_attn"]),
        ("gemma2", GROUPED, "all-linear"),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_merging_other_layouts(tmp_path, family, fields, modules):
    model = make_family(tmp_path / family, family, **fields, num_hidden_layers=2)
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=modules)
    assert_close(distributions(merge(model, adapter, tmp_path / "out").path), distributions(model, adapter))


@pytest.mark.parametrize("name", ["flan", "bart", "mbart", "m2m100", "marian", "marian apart"])
def test_merging_into_an_encoder_decoder_model(tmp_path, name):
    model = seq2seq.make_model(tmp_path / name, name)
    adapter = seq2seq.make_adapter(tmp_path / "adapter", model, target_modules="all-linear")
    networks = seq2seq.reference(merge(model, adapter, tmp_path / "out").path), seq2seq.reference(model, adapter)
    found, expected = (seq2seq.expected_scores(network, [5, 9, 7], [8, 6, 11]) for network in networks)
    assert found == pytest.approx(expected, abs=TOLERANCE)


def test_merging_a_weighted_mix(run, zoo, tmp_path):
    one, five = zoo.adapters["one"], zoo.adapters["five"]
    assert run("merge", zoo.model, f"{one}:0.7", f"{five}:-0.5", "-o", tmp_path / "out")[0] == 0
    assert_close(distributions(tmp_path / "out"), distributions(zoo.model, ((one, 0.7), (five, -0.5))))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == zoo.tokenizer.chat_template


def test_a_merged_model_ends_at_its_adapters_end_of_text(zoo, tmp_path):
    make_tokenizer(adapter := zoo.copy("one", tmp_path))
    edit_json(adapter / "tokenizer_config.json", eos_token="ab")
    generation = json.loads((merge(zoo.model, adapter, tmp_path / "out").path / "generation_config.json").read_text())
    assert generation["eos_token_id"] == zoo.tokenizer.convert_tokens_to_ids(["<end>", "ab"])


def test_bottleneck_layers_are_neither_merged_nor_converted(tmp_path):
    recorded = Path(__file__).parents[1] / "support" / "adapterhub" / "t5"
    adapter = min((recorded / "adapters").iterdir())
    assert inspect(adapter, recorded / "model").fits
    for attempt in (lambda: merge(recorded / "model", adapter, tmp_path), lambda: convert(adapter, tmp_path, "peft")):
        with pytest.raises(ManyLoraError, match="bottleneck"):
            attempt()


def test_the_reported_rounding_is_the_real_one(tmp_path):
    model = make_family(tmp_path / "model", "llama", torch.bfloat16, **GROUPED, num_hidden_layers=1)
    adapter = make_adapter(tmp_path / "weak", model, strength=0.004, target_modules=["q_proj"])
    with pytest.warns(ManyLoraWarning, match="--storage-type float32 keeps it"):
        written = merge(model, adapter, tmp_path / "out")
    ((a, b),), name = foreign.factors_of(adapter)[0].values(), "model.layers.0.self_attn.q_proj.weight"
    lost = weights_of(written.path)[name].float() - weights_of(model)[name].float() - 2 * b @ a
    assert {values.dtype for values in weights_of(written.path).values()} == {torch.bfloat16}
    assert written.largest_difference == pytest.approx(lost.abs().max().item(), rel=1e-3)
    assert written.rounding_loss == pytest.approx((lost.norm() / (2 * b @ a).norm()).item(), rel=1e-3)


def test_every_storage_type_with_every_compute_type(llama, lora, tmp_path):
    exports = {
        f"{to} {dtype}": convert(lora, tmp_path / f"{to}.{dtype}", to, base=llama, storage_type=dtype).path
        for to in ("peft", "trtllm", "gguf")
        for dtype in TYPES
    }
    assert [inspect(path).dtype for path in exports.values()] == [*TYPES] * 3
    expected = distributions(llama, lora)[range(69), PROMPT[1:]]
    effect = (expected - distributions(llama)[range(69), PROMPT[1:]]).abs().mean()
    for dtype in TYPES:
        with LLM(llama, exports, dtype=dtype) as llm:
            for scores in llm.score([PROMPT] * len(exports), list(exports)):
                assert (torch.tensor(scores) - expected).abs().mean() < effect / 10


def test_bfloat16_in_npy_keeps_its_bits(llama, lora, tmp_path):
    rows = dict(sorted(foreign.trtllm_rows(lora).items(), key=lambda item: item[0][::-1]))
    first = foreign.write_trtllm(tmp_path / "first", rows, torch.bfloat16)
    assert convert(first, tmp_path / "peft", "peft", base=llama).dtype == "bfloat16"
    again = convert(tmp_path / "peft", tmp_path / "again", "trtllm").path
    one, other = (np.load(folder / "model.lora_weights.npy") for folder in (first, again))
    assert (other.dtype.str, other.tobytes()) == ("|V2", one.tobytes())


@pytest.mark.parametrize(
    ("options", "to", "message"),
    [
        ({"use_dora": True}, "gguf", "lora_magnitude_vector'.*--drop lora_magnitude_vector,"),
        ({"modules_to_save": ["lm_head"]}, "gguf", r"lm_head\.weight'.*--drop lm_head,"),
        ({"modules_to_save": ["input_layernorm"]}, "trtllm", r"input_layernorm\.weight'.*--drop input_layernorm,"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "trtllm", "lora_embedding_A'.*--drop embed_tokens,"),
        ({"lora_bias": True}, "trtllm", r"lora_B\.bias'.*--drop bias,"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(lora_bias|save_embedding_layers)")
def test_an_export_that_would_lose_a_tensor_is_refused_until_it_is_dropped(llama, tmp_path, options, to, message):
    adapter = make_adapter(tmp_path / "adapter", llama, **options)
    with pytest.raises(ManyLoraError, match=f"{to} cannot hold .*{message}"):
        convert(adapter, tmp_path / "out", to, base=llama)
    with pytest.warns(ManyLoraWarning, match="answers will change"):
        assert convert(adapter, tmp_path / "out", to, base=llama, drop=message.split()[-1]).rounding_loss < 1e-6


def test_a_bias_that_the_model_has_no_place_for_is_not_merged(llama, tmp_path):
    with pytest.warns(UserWarning, match="lora_bias"):
        adapter = make_adapter(tmp_path / "adapter", llama, lora_bias=True)
    with pytest.raises(ManyLoraError, match=r"lora_B\.bias' adds a bias"):
        merge(llama, adapter, tmp_path / "out")


def test_existing_files_are_replaced_only_with_force(llama, lora, tmp_path):
    out = merge(llama, lora, tmp_path / "out", shards=2).path
    (out / "notes.txt").write_text("mine")
    with pytest.raises(ManyLoraError, match=r"already exists.*--force"):
        convert(llama, out, "hf")
    convert(llama, out, "hf", force=True)
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert sorted(file.name for file in out.iterdir()) == names
    convert(lora, out, "trtllm", force=True)
    assert {file.name for file in out.iterdir()} > set(names)
    for attempt in (lambda: merge(out, lora, out, force=True), lambda: convert(out, out, "meta", force=True)):
        with pytest.raises(ManyLoraError, match="would replace the input"):
            attempt()


def test_nothing_is_left_of_an_output_that_fails(llama, lora, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done > total / 4:
            raise KeyboardInterrupt

    out, diverged = tmp_path / "new/out", shutil.copytree(lora, tmp_path / "diverged")
    with pytest.raises(KeyboardInterrupt):
        merge(llama, lora, out, on_progress=interrupt)
    edit_tensors(diverged / "adapter_model.safetensors", lambda tensors: [*tensors.values()][-1].fill_(1e7))
    with pytest.raises(ManyLoraError, match="too large for float16"):
        convert(diverged, out, "trtllm", storage_type="fp16")
    # The check of the output catches a writer's faults.
    fused, single = hf_writer._fused, trtllm_writer.single
    monkeypatch.setattr(hf_writer, "_fused", lambda *arguments: (band.flip(0) for band in fused(*arguments)))
    monkeypatch.setattr(trtllm_writer, "single", lambda lora: replace(single(lora), scale=2))
    for attempt in (lambda: merge(llama, lora, out), lambda: convert(lora, out, "trtllm")):
        with pytest.raises(ManyLoraError, match="differs from its source"):
            attempt()
    assert list(tmp_path.iterdir()) == [diverged]


def test_inspecting_models_and_folders_of_adapters(run, zoo, llama, lora):
    assert "a whole llama model in Hugging Face's format (float32" in run("inspect", zoo.model)[1]
    folder = inspect(zoo.folder, zoo.model)
    assert (folder.kind, folder.fits, len(folder.files)) == ("folder", True, len(zoo.adapters) - 1)
    patterns = {module.name: (module.ranks, module.scales) for module in inspect(zoo.adapters["patterns"]).modules}
    assert (patterns["q_proj"], patterns["v_proj"]) == (([2], [4, 10]), ([4], [0.75]))
    status, output, _ = run("inspect", lora, "--base", zoo.model)
    assert (status, "It does not fit the base" in output) == (1, True)


def test_one_shard_of_a_trainers_checkpoint_stands_for_all(llama, lora, tmp_path):
    state, out = reference(llama, lora).state_dict(), tmp_path / "checkpoint-1"
    files = {name: f"pytorch_model-0000{1 if '.0.' in name else 2}-of-00002.bin" for name in state}
    out.mkdir()
    for file in set(files.values()):
        torch.save({name: values for name, values in state.items() if files[name] == file}, out / file)
    (index := out / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    first = out / min(files.values())
    assert inspect(first).modules[0].layers == inspect(lora).modules[0].layers != [0]
    index.unlink()
    with pytest.raises(ManyLoraError, match="index"):
        inspect(first)


def test_a_file_that_is_named_is_the_one_that_is_read(llama, lora, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    assert inspect(model / "model.safetensors").kind == "model"
    with pytest.raises(ManyLoraError, match=r"model_tuned.*model\.safetensors"):
        inspect(shutil.copy(model / "model.safetensors", model / "model_tuned.safetensors"))
    found = inspect(lora / "adapter_model.safetensors")
    assert (found.format, found.trained_on) == ("peft", str(llama))


def test_inspect_finds_a_checkpoint_beside_a_result_that_is_unusable(lora, tmp_path):
    out = shutil.copytree(lora, tmp_path / "out")
    edit_tensors(out / "adapter_model.safetensors", lambda _: {})
    with pytest.raises(ManyLoraError, match="holds no tensors"):
        inspect(out)
    shutil.copytree(lora, out / "checkpoint-7")
    found = inspect(out)
    assert [file.name for file in found.files if file.use] == ["checkpoint-7"]
    assert "holds no tensors" in str(found)


def test_a_base_with_no_weights_is_not_called_a_misfit(zoo, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", zoo.model, modules_to_save=["lm_head"])
    found = inspect(adapter, zoo.model / "config.json")
    assert (found.fits, "has no weights" in found.problem) == (None, True)
    assert shlex.split(found.next_command)[2] == str(zoo.model)


def test_a_merged_model_keeps_a_chat_template_that_only_its_base_has(zoo, tmp_path):
    model, adapter = zoo.copy("tiny", tmp_path), zoo.copy("one", tmp_path)
    (model / "chat_template.jinja").unlink()
    edit_json(model / "tokenizer_config.json", chat_template="{{ 'old' }}")
    make_tokenizer(adapter, template=None)
    assert AutoTokenizer.from_pretrained(merge(model, adapter, tmp_path / "out").path).chat_template == "{{ 'old' }}"


def test_a_misspelt_word_to_drop_is_named(lora, tmp_path):
    with pytest.warns(ManyLoraWarning) as caught:
        convert(lora, tmp_path / "out", "peft", drop="q_proj,k_prj")
    assert "no tensors of 'k_prj'" in str(caught[0].message)
