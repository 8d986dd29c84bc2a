"""Every file in an adapter's folder is applied, or named in a warning, unless it cannot change the answers."""

import gc
import json
import os
import shutil
import weakref
from pathlib import Path

import foreign
import pytest
import seq2seq
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import EOS, TOLERANCE, edit_json, load_base, make_adapter, make_tokenizer, prompts, sampled
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, Trainer, TrainingArguments

from manylora import LLM, Described, ManyLoraError, ManyLoraWarning, SamplingParams, convert, inspect, merge
from manylora.adapters.mixing import mix, stack
from manylora.adapters.versions import version_of
from manylora.formats.beside import can_matter
from manylora.formats.detect import open_adapter, open_model
from manylora.frontend.text import Tokenizers

(PROMPT,) = prompts(40)
CHAT = [{"role": "user", "content": "hi"}]
OWN = "{{ messages[0].content }}!"
BART = Path(__file__).parents[1] / "support" / "adapterhub" / "bart"
NORMS = ("model.norm.weight", "model.layers.1.input_layernorm.weight")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its config ends a text with token 0, and its tokenizer with EOS."""
    folder = foreign.make_family(tmp_path_factory.mktemp("model"), "llama", **foreign.GROUPED, attention_bias=True)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    make_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def base(model):
    return open_model(model)


@pytest.fixture(scope="module")
def lora(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("made") / "lora", model)


@pytest.fixture(scope="module")
def engine(model):
    with LLM(model) as llm:
        yield llm


@pytest.fixture
def folder(lora, tmp_path):
    return shutil.copytree(lora, tmp_path / "adapter")


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    return folder


def trained(model, *names):
    """The base's tensors of these names, as training would move them."""
    torch.manual_seed(0)
    weights = foreign.weights_of(model)
    return {name: weights[name] + 0.2 * torch.randn_like(weights[name]) for name in names}


def scores_of(network):
    with torch.no_grad():
        logits = network.eval()(torch.tensor([PROMPT])).logits[0]
    return pytest.approx(logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), abs=TOLERANCE)


def expected_with(model, lora, tensors):
    """As LongLoRA and LLaVA load their files: first the further weights, then the adapter."""
    network = load_base(model)
    assert not network.load_state_dict(tensors, strict=False).unexpected_keys
    return scores_of(PeftModel.from_pretrained(network, lora))


def served(engine, source):
    engine.add_adapter("a", source)
    return engine.score([PROMPT], "a")[0]


def ends_at(engine, adapter, token):
    params = SamplingParams(max_tokens=3, temperature=0, logit_bias={token: 100})
    return engine.generate([PROMPT], params, adapter)[0].outputs[0].finish_reason == "stop"


def chat_text(engine, model, adapter):
    return AutoTokenizer.from_pretrained(model).decode(engine.chat(CHAT, sampled(1), adapter)[0].prompt_token_ids)


def actions(source, model):
    return {file.name: file.action for file in inspect(source, model).files}


def test_a_name_tells_whether_a_file_can_matter():
    matter = """adapter_config.json adapter_model.safetensors trainable_params.bin value_head.safetensors config.json
        generation_config.json tokenizer.model merges.txt chat_template.json additional_chat_templates/rag.jinja
        model.safetensors.index.json model.lora_config.npy mp_rank_00/model_weights.ckpt tuned.gguf params.p"""
    inert = """optimizer.pt scheduler.pt rng_state_3.pth training_args.bin trainer_state.json README.md .gitattributes
        runs/today/events.out.tfevents.1 checkpoint-90/adapter_model.safetensors ref/adapter_config.json loss.png
        global_step9/mp_rank_00_model_states.pt pytorch_model_fsdp.bin all_results.json zero_to_fp32.py"""
    assert [name for name in (matter + " " + inert).split() if can_matter(name)] == matter.split()


def test_trained_weights_beside_an_adapter_are_served_merged_and_converted(engine, model, lora, folder, tmp_path):
    tensors = trained(
        model, *NORMS, "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.bias"
    )
    torch.save({f"base_model.model.{name}": each for name, each in tensors.items()}, folder / "trainable_params.bin")
    expected = expected_with(model, lora, tensors)
    assert served(engine, lora) != expected
    assert served(engine, folder) == expected
    assert served(engine, folder / "adapter_model.safetensors") == expected
    assert scores_of(load_base(merge(model, folder, tmp_path / "merged").path)).expected == expected
    converted = convert(folder, tmp_path / "peft", "peft", base=model).path
    assert scores_of(PeftModel.from_pretrained(load_base(model), converted)).expected == expected
    with pytest.raises(ManyLoraError, match=r"trainable_params\.bin.*--base"):
        convert(folder, tmp_path / "no", "peft")
    with pytest.raises(ManyLoraError, match=r"gguf cannot hold .*embed_tokens"):
        convert(folder, tmp_path / "no", "gguf", base=model)
    with pytest.raises(ManyLoraError, match=r"trainable_params\.bin would be applied"):
        convert(lora, folder, "peft", force=True)


@pytest.mark.parametrize("format_", ["trtllm", "nemo", "raw"])
def test_other_formats_take_the_files_beside_them_too(engine, model, base, lora, tmp_path, format_):
    folder = source = tmp_path / "adapter"
    if format_ == "trtllm":
        convert(lora, folder, "trtllm", base=model)
    elif format_ == "nemo":
        config = {"peft": {"lora_tuning": {"alpha": 8}}, "num_layers": foreign.LAYERS}
        foreign.write_nemo(folder, config, foreign.rank_files(foreign.nemo_lora_state(lora, fused=False), 1, 1), None)
    else:
        folder.mkdir()
        torch.save(load_file(lora / "adapter_model.safetensors"), folder / "params.p")
        source = Described(folder / "params.p", alpha=8)
    before = open_adapter(source, base)
    write(folder, {"tokenizer_config.json": {"padding_side": "left"}, "optimizer.pt": "", "README.md": ""})
    assert version_of(open_adapter(source, base)) == version_of(before)
    tensors = trained(model, *NORMS)
    torch.save(tensors, write(folder, {"chat_template.jinja": OWN}) / "non_lora_trainables.bin")
    assert served(engine, source) == expected_with(model, lora, tensors)
    assert chat_text(engine, model, "a") == "hi!"


def test_weights_that_are_not_applied_are_named(engine, model, lora, folder):
    norms = trained(model, *NORMS)
    save_file({"v_head.summary.weight": torch.ones(1, foreign.HIDDEN)}, folder / "value_head.safetensors")
    save_file(trained(model, "lm_head.weight"), folder / "backup.safetensors")
    torch.save(norms | {"model.mm_projector.0.weight": torch.ones(4, 4)}, folder / "non_lora_trainables.bin")
    write(folder, {"notes.bin": "not tensors", "heads/reward.pt": ""})
    with pytest.warns(ManyLoraWarning, match="backup.*heads/.*mm_projector.*notes.bin.*v_head"):
        assert served(engine, folder) == expected_with(model, lora, norms)
    found = actions(folder, model)
    assert (found["non_lora_trainables.bin"], found["value_head.safetensors"]) == ("partial", "ignored")


def test_an_embedding_with_a_padding_token_and_no_head_is_applied_without_that_token(engine, model, lora, folder):
    tensors = trained(model, name := "model.embed_tokens.weight")
    torch.save({"weight": torch.cat([tensors[name], tensors[name][:1]])}, folder / "embed_tokens.pt")
    with pytest.warns(ManyLoraWarning, match="embeddings from token 304 on"):
        assert served(engine, folder) == expected_with(model, lora, tensors)


def test_trained_weights_that_cannot_be_applied_are_refused(model, base, folder, tmp_path):
    torch.save(trained(model, "model.layers.0.mlp.up_proj.weight"), file := folder / "trainable_params.bin")
    with pytest.raises(ManyLoraError, match=r"trainable_params\.bin: .*up_proj.* cannot be applied"):
        open_adapter(folder, base)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ManyLoraError, match=r"trainable_params\.bin is truncated"):
        open_adapter(folder, base)
    hub, bart = shutil.copytree(BART / "adapters" / "seq_bn", tmp_path / "hub"), open_model(BART / "model")
    torch.save(trained(BART / "model", "model.decoder.layernorm_embedding.weight"), hub / "trainable_params.bin")
    with pytest.raises(ManyLoraError, match=r"layernorm_embedding.*bottleneck"):
        open_adapter(hub, bart)
    (hub / "trainable_params.bin").unlink()
    (hub / "head_config.json").unlink()
    torch.save({"heads.a.1.weight": torch.ones(2, 2)}, hub / "pytorch_model_head.bin")
    with pytest.warns(ManyLoraWarning, match="pytorch_model_head"):
        open_adapter(hub, bart)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}, "rope_param"),
        ("config.json", {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ("config.json", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("config.json", {"model_type": "llava"}, "llava"),
        ("generation_config.json", {"temperature": 0.2, "top_k": 50}, "in 'temperature'$"),
        ("generation_config.json", {"eos_token_id": "end"}, "cannot be used"),
        ("tokenizer_config.json", {"tokenizer_class": [7], "eos_token": 7}, "cannot be used"),
    ],
)
def test_a_config_that_differs_from_the_bases_is_named(model, base, lora, folder, name, changes, named):
    edit_json(Path(shutil.copy(model / name, folder)), **changes)
    with pytest.warns(ManyLoraWarning, match=f"{name}.*{named}"):
        assert version_of(open_adapter(folder, base)) == version_of(open_adapter(lora, base))


def test_an_adapters_own_end_tokens_are_part_of_its_version(base, lora, folder):
    write(folder, {"generation_config.json": {"eos_token_id": [0, 7]}})
    assert version_of(open_adapter(folder, base)) != version_of(open_adapter(lora, base))


def test_merge_convert_and_inspect_name_a_config_that_differs(run, model, folder, tmp_path):
    write(folder, {"config.json": {"rope_scaling": {"type": "linear", "factor": 4}}})
    with pytest.warns(ManyLoraWarning, match="rope_scaling"):
        merge(model, folder, tmp_path / "merged")
    with pytest.warns(ManyLoraWarning, match="rope_scaling"):
        convert(folder, tmp_path / "peft", "peft", base=model)
    assert "without 'config.json'" in str(convert(folder, tmp_path / "blind", "peft"))
    assert "NOT APPLIED: it differs from the base's in 'rope_scaling'" in run("inspect", folder, "--base", model)[1]
    files = json.loads(run("inspect", folder, "--json")[1])["files"]
    assert {file["name"]: file["action"] for file in files} == {
        "README.md": "unneeded",
        "adapter_config.json": "applied",
        "adapter_model.safetensors": "applied",
        "config.json": "unchecked",
    }
    assert actions(folder, model / "config.json")["config.json"] == "ignored"


def test_a_nemo_adapter_for_other_rotary_frequencies_is_named(base, lora, tmp_path):
    files = foreign.rank_files(foreign.nemo_lora_state(lora, fused=True), 1, 1)
    source = foreign.write_nemo(tmp_path / "a.nemo", foreign.NEMO_LLAMA | {"rotary_base": 5e5}, files)
    with pytest.warns(ManyLoraWarning, match="a.nemo.*rotary"):
        open_adapter(source, base)


def test_files_without_effect_give_no_warning_and_keep_the_version(model, base, lora, folder):
    config = json.loads((model / "config.json").read_text())
    config |= {"use_cache": False, "pad_token_id": 3, "quantization_config": {"load_in_4bit": True}, "top_k": 50}
    generation = '\ufeff{"eos_token_id": [0],\r\n"pad_token_id": 3, "do_sample": false, "max_length": 2048}'
    template = (model / "chat_template.jinja").read_text()
    write(folder, {"config.json": config, "generation_config.json": generation, "optimizer.pt": "", "runs/a": ""})
    write(folder, {"chat_template.json": {"chat_template": template}, "all_results.json": "{"})
    shutil.copytree(lora, folder / "ref")
    own = load_file(lora / "adapter_model.safetensors")
    torch.save(own, folder / "adapter_model.bin")
    torch.save(own | foreign.weights_of(model), folder / "pytorch_model.bin")
    os.mkfifo(folder / "pipe.bin")
    adapter = open_adapter(folder, base)
    assert (version_of(adapter), adapter.end_tokens) == (version_of(open_adapter(lora, base)), ())


@pytest.mark.thorough
def test_what_a_trainer_saves_gives_no_warning(model, base, lora, tmp_path):
    arguments = TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to="none")
    network = PeftModel.from_pretrained(load_base(model), lora, is_trainable=True)
    tokenizer, data = AutoTokenizer.from_pretrained(model, pad_token="<end>"), [{"input_ids": PROMPT, "labels": PROMPT}]
    trainer = Trainer(network, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    for saved in (tmp_path, tmp_path / "checkpoint-1"):
        assert Tokenizers(base, None, None).end_tokens(open_adapter(saved, base)) == (0, EOS)
        assert set(actions(saved, model).values()) == {"applied", "unneeded"}


def test_files_beside_a_named_gguf_are_named_and_never_applied(base, model, lora, tmp_path):
    file = convert(lora, tmp_path / "a.gguf", "gguf", base=model).path
    before = version_of(open_adapter(file, base))
    torch.save(trained(model, *NORMS), write(tmp_path, {"chat_template.jinja": OWN}) / "trainable_params.bin")
    with pytest.warns(ManyLoraWarning, match="chat_template.*trainable_params"):
        assert version_of(open_adapter(file, base)) == before


def test_an_answer_ends_at_the_models_end_token_and_at_the_adapters(engine, model, lora, folder, tmp_path):
    make_tokenizer(folder)
    write(folder, {"generation_config.json": {"eos_token_id": [0, 9]}})
    engine.add_adapter("a", folder)
    engine.add_adapter("bare", lora)
    engine.add_adapter("converted", convert(folder, tmp_path / "peft", "peft").path)
    for adapter in ("a", "converted", {"a": 0.5, "bare": 0.5}):
        assert [ends_at(engine, adapter, token) for token in (0, 9, EOS, 10)] == [True, True, True, False]
    assert not ends_at(engine, "bare", 9)
    for index, adapters in enumerate((folder, {folder: 0.5, lora: 0.5})):
        merged = merge(model, adapters, tmp_path / str(index)).path
        assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [0, 9, EOS]
    assert "'generation_config.json'" in str(convert(folder, tmp_path / "arrays", "trtllm"))


def ending_every_text(folder):
    tokenizer = make_tokenizer(folder)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <end>", special_tokens=[("<end>", EOS)])
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    assert AutoTokenizer.from_pretrained(folder).encode("hi")[-1] == EOS
    return tokenizer


def test_a_prompt_is_not_ended_by_a_tokenizer_saved_with_add_eos_token(engine, folder):
    tokenizer = ending_every_text(folder)
    engine.add_adapter("a", folder)
    for text in ("hi", "hi<end>"):
        assert engine.generate(text, sampled(1), "a")[0].prompt_token_ids == tokenizer.encode(text)[:-1]


def test_an_encoders_source_keeps_its_end_token(tmp_path):
    tokenizer = ending_every_text(seq2seq.make_model(tmp_path, "t5"))
    assert Tokenizers(open_model(tmp_path), None, None).find(None).encode("hi") == tokenizer.encode("hi")


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": OWN}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": OWN}]}},
        {"chat_template.json": {"chat_template": OWN}},
        {"additional_chat_templates/default.jinja": OWN},
    ],
)
def test_a_template_is_applied_wherever_it_is_kept(engine, model, folder, tmp_path, files):
    engine.add_adapter("a", write(folder, files))
    engine.add_adapter("converted", convert(folder, tmp_path / "peft", "peft").path)
    assert chat_text(engine, model, "a") == chat_text(engine, model, "converted") == "hi!"
    assert AutoTokenizer.from_pretrained(merge(model, folder, tmp_path / "merged").path).chat_template == OWN


def test_templates_that_are_not_used_are_named(base, folder):
    files = {"chat_template.json": {"chat_template": "{{ 1 }}"}, "additional_chat_templates/tool_use.jinja": "{{ 2 }}"}
    with pytest.warns(ManyLoraWarning, match="tool_use.*chat_template.json"):
        assert open_adapter(write(folder, files | {"chat_template.jinja": OWN}), base).chat_template == OWN


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "ab"}},
        {"special_tokens_map.json": {"eos_token": {"content": "ab", "lstrip": False}}},
    ],
)
def test_settings_without_a_vocabulary_apply_to_the_bases(engine, model, folder, tmp_path, files):
    token = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("ab")
    engine.add_adapter("a", write(folder, files))
    assert engine.generate("ab", sampled(1), "a")[0].prompt_token_ids == [token]
    assert ends_at(engine, "a", token)
    assert chat_text(engine, model, "a") == chat_text(engine, model, None)
    assert AutoTokenizer.from_pretrained(merge(model, folder, tmp_path / "merged").path).eos_token_id == token


def test_a_mix_has_its_parts_common_template_and_tokenizer_or_names_them(engine, model, lora, tmp_path):
    folders = {name: shutil.copytree(lora, tmp_path / name) for name in ("own", "twin", "saved", "shifted", "bare")}
    make_tokenizer(folders["own"], OWN)
    write(folders["twin"], {"chat_template.jinja": OWN})
    edit_json(make_tokenizer(folders["saved"]) and folders["saved"] / "tokenizer_config.json", pad_token="<end>")
    shifted = make_tokenizer(folders["shifted"], shift=5)
    for name, folder in folders.items():
        engine.add_adapter(name, folder)
    usual = chat_text(engine, model, None)
    assert chat_text(engine, model, {"own": 1, "twin": 1, "bare": 0}) == "hi!"
    assert chat_text(engine, model, {"saved": 1, "bare": 1}) == usual
    assert engine.generate("hi", sampled(1), {"shifted": 0.5})[0].prompt_token_ids == shifted.encode("hi")
    with pytest.warns(ManyLoraWarning, match="'bare', 'own' have different chat templates"):
        assert chat_text(engine, model, {"own": 1, "bare": 1}) == usual
    with pytest.warns(ManyLoraWarning, match="'bare', 'shifted' have different tokenizers"):
        assert chat_text(engine, model, {"shifted": 1, "bare": 1}) == usual
    merged = merge(model, {folders["own"]: 1, folders["twin"]: 1}, tmp_path / "merged").path
    assert AutoTokenizer.from_pretrained(merged).chat_template == OWN


def test_a_stack_ends_at_its_parts_end_tokens(tmp_path):
    bart, task = open_model(BART / "model"), shutil.copytree(BART / "adapters" / "seq_bn", tmp_path / "task")
    write(task, {"generation_config.json": {"eos_token_id": 9}})
    parts = [("language", open_adapter(BART / "adapters" / "seq_bn_inv", bart)), ("task", open_adapter(task, bart))]
    assert Tokenizers(bart, None, None).end_tokens(stack(parts)) == (*bart.eos_token_ids, 9)


def test_adapters_that_differ_in_their_template_share_a_tokenizer_which_is_freed_with_the_last(base, folder):
    make_tokenizer(folder, shift=11)
    tokenizers, adapters = Tokenizers(base, None, None), []
    (folder / "chat_template.jinja").unlink()
    for index in range(40):
        if index < 20:
            edit_json(folder / "tokenizer_config.json", chat_template=f"{{{{ {index} }}}}")
        else:
            write(folder, {"chat_template.jinja": f"{{{{ {index} }}}}"})
        adapters.append(open_adapter(folder, base))
    assert [tokenizers.chat_template(each) for each in adapters] == [f"{{{{ {index} }}}}" for index in range(40)]
    assert len({id(each.tokenizer.contents["tokenizer.json"]) for each in adapters}) == 1
    adapters.append(mix([("a", adapters[0], 1), ("b", adapters[39], 1)], base.spec.vocab_size))
    (loaded,) = {weakref.ref(tokenizers.find(each)) for each in adapters}
    del adapters[1:]
    assert loaded() is tokenizers.find(adapters[0])
    adapters.clear()
    gc.collect()
    assert loaded() is None
