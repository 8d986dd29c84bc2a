"""Hub ids, against a stand-in for the hub on loopback."""

import contextlib

import pytest
import transformers
from huggingface_hub import HfApi, constants, snapshot_download
from stores import Hub, files_of
from tiny import assert_serves
from werkzeug import Response

from manylora import LLM, ManyLoraError, ManyLoraWarning, tools
from manylora.errors import StoreError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.closing(Hub()) as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: HfApi(server.url), raising=False)
        yield server


def go_offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.log.clear()


def test_subfolders_and_revisions(zoo, hub, monkeypatch):
    files = files_of(zoo.adapters["one"], "a/") | files_of(zoo.adapters["five"], "deep/b/")
    commit = hub.publish("me/many", files | {"README.md": b"#", "a/optimizer.pt": b"?"})
    hub.publish("me/many", files_of(zoo.adapters["three"], "a/"), "refs/pr/1")
    sources = {"me/many/a": "one", f"me/many/deep/b@{commit}": "five", "me/many/a@refs/pr/1": "three"}
    with zoo.engine(adapters={"first": "me/many/a"}) as llm:
        assert hub.downloads() == [f"a/{CONFIG}", f"a/{WEIGHTS}"]
        for source, cause in (
            ("me/many", "it holds 'a', 'deep/b'"),
            ("me/many/c", "does not exist: the repository holds 'README.md', 'a', 'deep'"),
            ("me/many/a@absent", "Revision Not Found"),
            ("me/absent", "Repository Not Found"),
            ("me/many/../a", "does not exist"),
        ):
            with pytest.raises(ManyLoraError, match=cause) as refusal:
                llm.add_adapter("a", source)
            assert refusal.type is ManyLoraError
        for _ in ("online", "offline"):
            for source in sources:
                llm.add_adapter(source, source)
            assert_serves(llm, zoo.model, {source: zoo.adapters[name] for source, name in sources.items()})
            calls = list(hub.log)
            go_offline(hub, monkeypatch)
        assert calls == []


def test_a_repository_with_only_a_gguf_adapter(zoo, hub, tmp_path):
    data = tools.convert(zoo.adapters["five"], tmp_path / "a.gguf", "gguf", base=zoo.model).path.read_bytes()
    hub.publish("me/one", {"lora-f32.gguf": data, "README.md": b"#", ".gitattributes": b"*"})
    hub.publish("me/two", {"lora-f32.gguf": data, "lora-q8.gguf": b"?"})
    with zoo.engine(adapters={"one": "me/one", "two": "me/two/lora-f32.gguf"}) as llm:
        assert_serves(llm, zoo.model, dict.fromkeys(("one", "two"), zoo.adapters["five"]))
        with pytest.raises(ManyLoraError, match=r"it holds 'lora-f32\.gguf', 'lora-q8\.gguf'"):
            llm.add_adapter("a", "me/two")
    assert tools.inspect("me/one").format == "gguf"
    assert set(hub.downloads()) == {"lora-f32.gguf"}


def test_a_sharded_model_that_transformers_cached_is_served_offline(zoo, hub, monkeypatch):
    hub.publish("me/tiny", files_of(zoo.model) | {"LICENSE.txt": b"Free"})
    transformers.AutoModelForCausalLM.from_pretrained("me/tiny")
    assert sum(name.endswith(".safetensors") for name in hub.downloads()) > 1
    assert "LICENSE.txt" not in hub.downloads()
    go_offline(hub, monkeypatch)
    with LLM("me/tiny", launcher="threads") as llm:
        assert_serves(llm, zoo.model, {None: None})
    assert hub.log == []


@pytest.mark.thorough
def test_a_model_and_a_training_run_are_downloaded_without_their_spare_files(zoo, hub):
    spare = dict.fromkeys(("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"), b"?")
    hub.publish("me/tiny", files_of(zoo.model) | spare, "v1")
    hub.publish(
        "me/run", files_of(zoo.adapters["one"], "checkpoint-9/") | files_of(zoo.adapters["five"], "checkpoint-10/")
    )
    with LLM("me/tiny", {"run": "me/run"}, revision="v1", tokenizer="me/tiny@v1", launcher="threads") as llm:
        assert_serves(llm, zoo.model, {"run": zoo.adapters["five"]})
    assert hub.downloads() == sorted([*files_of(zoo.model), f"checkpoint-10/{CONFIG}", f"checkpoint-10/{WEIGHTS}"])
    with pytest.raises(ManyLoraError, match="give one revision"):
        LLM("me/tiny@v1", revision="v2")


@pytest.mark.thorough
def test_a_failing_hub_leaves_the_cache(zoo, hub, monkeypatch):
    for repo in ("me/cached", "me/cold"):
        hub.publish(repo, zoo.adapters["one"])
    tools.inspect("me/cached")

    def check():
        assert tools.inspect("me/cached").format == "peft"
        with pytest.raises(StoreError, match="the hub did not supply it"):
            tools.inspect("me/cold")

    for status in (403, 503):
        hub.interfere = lambda _, status=status: Response("", status)
        check()
    monkeypatch.setenv("MANYLORA_STORE_TIMEOUT", "0.1")
    with hub.stalling("me/"):
        check()


@pytest.mark.thorough
def test_an_adapters_file_that_the_cache_lacks_is_named(zoo, hub, monkeypatch):
    hub.publish("me/a", files_of(zoo.adapters["one"]) | {"chat_template.jinja": b"{{ messages }}"})
    snapshot_download("me/a", allow_patterns="adapter_*")
    go_offline(hub, monkeypatch)
    with pytest.warns(ManyLoraWarning, match="lacks 'chat_template.jinja'"):
        tools.inspect("me/a")
