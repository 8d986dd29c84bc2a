"""NLLB, M2M100, mBART and Marian with a language for each request, against transformers and PEFT."""

import json
import shutil

import openai
import pytest
import seq2seq
import torch
from batch_files import read
from seq2seq import assert_generates, expected_scores, params_of, reference
from serving import serving
from tiny import TOLERANCE, edit_json, edit_tensors
from transformers import AutoTokenizer
from translators import ENGLISH, FRENCH, make_translator

from manylora import LLM, ManyLoraError, SamplingParams, inspect, merge
from manylora.storage.selection import model_files

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")]

CODES = {  # for each request: its source's language and its target's
    "nllb": [("deu_Latn", "fra_Latn"), (None, "deu_Latn")],
    "old nllb": [("deu_Latn", "fra_Latn"), (None, "deu_Latn")],
    "m2m100": [("de", "fr"), (None, "zu")],
    "old m2m100": [("de", "fr"), (None, "zu")],
    "mbart50": [("de_DE", "fr_XX"), (None, "de_DE")],
    "mbart25": [("de_DE", "fr_XX"), (None, "de_DE")],
    "marian": [("en", "fra"), (None, "spa")],
    "marian apart": [("en", "fr"), (None, None)],
}
OPTIONS = [{"max_tokens": 9, "num_beams": 3, "n": 2}, {"max_tokens": 14}]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    root = tmp_path_factory.mktemp("translators")

    def make(name):
        model, adapter = root / name, root / f"{name} adapter"
        if not model.exists():
            seq2seq.make_adapter(adapter, make_translator(model, name), target_modules="all-linear")
        return model, adapter

    return make


def their_request(model, name, source, target):
    """Returns the source's ids and the arguments of `generate`, by the family's own recipe."""
    if "marian" in name:
        return AutoTokenizer.from_pretrained(model).encode(f">>{target}<< " * (name == "marian") + ENGLISH), {}
    tokenizer = AutoTokenizer.from_pretrained(model, **({"src_lang": source} if source else {}))
    token = tokenizer.get_lang_id(target) if "m2m100" in name else tokenizer.convert_tokens_to_ids(target)
    return tokenizer.encode(ENGLISH), {"decoder_start_token_id" if name == "mbart25" else "forced_bos_token_id": token}


def assert_translates(llm, model, adapter, name, options=OPTIONS):
    params = [
        params_of(own | {"source_language": source, "target_language": target})
        for own, (source, target) in zip(options, CODES[name], strict=True)
    ]
    results = llm.generate([ENGLISH] * 2, params, ["a", None])
    for result, own, codes, folder in zip(results, options, CODES[name], (adapter, None), strict=True):
        ids, theirs = their_request(model, name, *codes)
        assert result.prompt_token_ids == ids
        assert_generates(result, reference(model, folder), own | theirs)
    return params, results


@pytest.mark.parametrize("name", CODES)
def test_languages_adapters_and_beams_mix_in_one_batch(make, name):
    model, adapter = make(name)
    tokenizer = AutoTokenizer.from_pretrained(model)
    with LLM(model, {"a": adapter}) as llm:
        params, results = assert_translates(llm, model, adapter, name)
        assert "".join(piece.text for piece in llm.stream(ENGLISH, params[1])) == results[1].outputs[0].text
        sampled = SamplingParams(temperature=9, seed=0, max_tokens=90, target_language=CODES[name][0][1])
        pieces = list(llm.stream(ENGLISH, sampled))
        (scores,) = llm.score([ENGLISH], targets=[FRENCH])
    texts = [(output.text, output.token_ids) for result in results for output in result.outputs]
    texts.append(("".join(each.text for each in pieces), [token for each in pieces for token in each.token_ids]))
    for text, tokens in texts:
        # M2M100's languages and unused ids come after its words, and transformers may spell them out.
        words = [token for token in tokens if "m2m100" not in name or token < tokenizer.vocab_size]
        assert text == tokenizer.decode(words, skip_special_tokens=True)
    encoded = tokenizer(ENGLISH, text_target=FRENCH)
    assert scores == pytest.approx(expected_scores(reference(model), encoded.input_ids, encoded.labels), abs=TOLERANCE)


@pytest.mark.parametrize("name", ["nllb", "marian"])
def test_at_tp_2_and_pp_2_on_the_c_kernels_and_on_triton(make, name):
    model, adapter = make(name)
    with LLM(model, {"a": adapter}, tp=2, pp=2, launcher="threads") as llm:
        assert_translates(llm, model, adapter, name)
    with LLM(model, {"a": adapter}, tp=2, pp=2, launcher="threads", backend="triton") as llm:
        assert_translates(llm, model, adapter, name, [{"max_tokens": 3}] * 2)


@pytest.mark.parametrize("name", ["m2m100", "marian apart"])
def test_a_merged_model_keeps_its_tokenizer(make, name, tmp_path):
    model, adapter = make(name)
    assert inspect(adapter, model).fits
    params = params_of({"max_tokens": 6, "target_language": "fr"})
    with LLM(merge(model, adapter, tmp_path / "out").path) as llm:
        (result,) = llm.generate(ENGLISH, params)
    ids, theirs = their_request(model, name, None, "fr")
    assert result.prompt_token_ids == ids
    assert_generates(result, reference(model, adapter), {"max_tokens": 6} | theirs)


def test_an_adapter_may_bring_a_tokenizer_and_a_spare_sentencepiece_file_keeps_its_version(make, tmp_path):
    model, adapter = make("nllb")
    AutoTokenizer.from_pretrained(model, src_lang="deu_Latn").save_pretrained(shutil.copytree(adapter, tmp_path / "a"))
    (shutil.copytree(tmp_path / "a", tmp_path / "b") / "sentencepiece.bpe.model").write_bytes(b"unused")
    with LLM(model, tmp_path) as llm:
        one, other = llm.generate([ENGLISH] * 2, SamplingParams(max_tokens=1), ["a", "b"])
    assert one.adapter_version == other.adapter_version
    assert one.prompt_token_ids == their_request(model, "nllb", "deu_Latn", "fra_Latn")[0]


@pytest.mark.parametrize("name", ["m2m100", "marian apart"])
def test_a_download_has_all_of_a_translation_models_files(make, name):
    names = sorted(file.name for file in make(name)[0].iterdir())
    assert model_files(names) == names


def test_marians_saved_position_tables_are_used(tmp_path):
    model = seq2seq.make_model(tmp_path, "marian")
    tables = {f"model.{side}.embed_positions.weight": torch.randn(96, 30) for side in ("encoder", "decoder")}
    edit_tensors(model / "model.safetensors", lambda tensors: tensors.update(tables))
    with LLM(model) as llm:
        assert_generates(llm.generate([[5, 6, 7]], params_of(OPTIONS[1]))[0], reference(model), OPTIONS[1])
    edit_json(model / "config.json", decoder_vocab_size=77)
    with pytest.raises(ManyLoraError, match="decoder_vocab_size"):
        LLM(model)


def test_the_server_and_batch_jobs_take_languages(make, run, tmp_path):
    model, _ = make("nllb")
    lines = [{"prompt": ENGLISH, "target_language": "deu_Latn"}, {"prompt": ENGLISH}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ("--target-language", "fra_Latn", "--max-tokens", 5)
    assert run("batch", model, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *flags)[0] == 0
    german, french = read(tmp_path / "out.jsonl")
    first = AutoTokenizer.from_pretrained(model).convert_ids_to_tokens([german["token_ids"][0], french["token_ids"][0]])
    assert first == ["deu_Latn", "fra_Latn"]
    with LLM(model) as llm, serving(llm) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        asked = {"model": client.models.list().data[0].id, "prompt": ENGLISH, "max_tokens": 5}
        body = {"target_language": "fra_Latn", "return_token_ids": True}
        (choice,) = client.completions.create(**asked, extra_body=body).choices
        assert (choice.text, choice.token_ids) == (french["text"], french["token_ids"])
        with pytest.raises(openai.BadRequestError, match="did you mean 'fra_Latn'"):
            client.completions.create(**asked, extra_body={"target_language": "fr"})


@pytest.mark.parametrize(("name", "code", "mark"), [("nllb", "fra_Latn", "eng_Latn"), ("marian", "fra", ">>fra<<")])
def test_a_truncated_source_keeps_its_mark_and_no_answer_is_padded(make, name, code, mark):
    tokenizer = AutoTokenizer.from_pretrained(model := make(name)[0])
    fields = {"target_language": code, "truncate_prompt_tokens": 4, "logit_bias": {tokenizer.pad_token_id: 99}}
    with LLM(model) as llm:
        (result,) = llm.generate(ENGLISH, SamplingParams(max_tokens=5, **fields))
    assert result.prompt_token_ids == [tokenizer.convert_tokens_to_ids(mark), *tokenizer.encode(ENGLISH)[-3:]]
    assert tokenizer.pad_token_id not in result.outputs[0].token_ids


@pytest.mark.parametrize(
    ("name", "prompt", "fields", "cause"),
    [
        ("nllb", ENGLISH, {"source_language": "xx"}, "source language 'xx' is unknown; the model has 'deu_Latn'"),
        ("nllb", [5, 6], {"source_language": "deu_Latn"}, "source_language is for a text"),
        ("nllb", ENGLISH, {"target_language": "deu_Latn", "forced_bos_token_id": 5}, "give one of them"),
        ("nllb", [5, 1, 6], {}, "pad token"),
        ("marian", f">>deu<< {ENGLISH}", {}, "'deu' is unknown; the model has 'fra', 'spa'"),
        ("marian", f">>spa<< {ENGLISH}", {"target_language": "fra"}, "another language's code"),
        ("marian apart", ENGLISH, {"target_language": "de"}, "the model has 'fr'"),
    ],
)
def test_refusals(make, name, prompt, fields, cause):
    with LLM(make(name)[0]) as llm, pytest.raises(ManyLoraError, match=cause):
        llm.generate([prompt], SamplingParams(**fields))


def test_a_model_without_an_encoder_refuses_a_language(zoo):
    with zoo.engine() as llm, pytest.raises(ManyLoraError, match="for translation models"):
        llm.generate("a", SamplingParams(target_language="fr"))
