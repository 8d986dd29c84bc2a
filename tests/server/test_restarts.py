"""A server's start: health checks while it loads, pinned adapters, and the adapters that it has kept."""

import json
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from peft import LoraConfig
from safetensors.torch import load_file
from serving import http, metric, serving, wait_until
from tiny import assert_matches, sampled

import manylora
from manylora import ManyLoraError
from manylora.server.kept import KeptAdapters
from manylora.server.running import Server, bind, url_of
from manylora.server.settings import Settings


@pytest.mark.parametrize("fails", [False, True])
def test_while_the_model_loads_the_server_is_live_but_not_ready_and_requests_wait(llm, fails):
    may_finish, is_loading, urls = threading.Event(), threading.Event(), queue.SimpleQueue()

    def load():
        is_loading.set()
        assert may_finish.wait(60)
        if fails:
            raise ManyLoraError("no such model")
        return llm._engine

    with bind("127.0.0.1", 0) as listener, ThreadPoolExecutor() as pool:
        server, url = Server(load, Settings(model_name="tiny"), listener, urls.put), url_of(listener)
        running = pool.submit(server.serve_until_stopped)
        try:
            assert is_loading.wait(60)
            early = pool.submit(http.post, f"{url}/v1/completions", json={"model": "tiny", "prompt": "a"})
            wait_until(lambda: server.service.memory.total)
            answers = [http.get(url + path) for path in ("/health/live", "/health")]
            assert [(each.status_code, each.json()["status"]) for each in answers] == [
                (200, "loading"),
                (503, "loading"),
            ]
            assert urls.empty()
            may_finish.set()
            assert early.result().status_code == (503 if fails else 200)
        finally:
            may_finish.set()
            server.handle_exit(signal.SIGTERM, None)
        assert str(running.exception()) == ("no such model" if fails else "None")


def test_a_pinned_adapter_is_loaded_at_the_start_and_never_evicted(zoo):
    with zoo.engine() as probe:
        size = probe._engine._core.bytes_of(probe._engine._registry.find("five"))
    adapters = dict.fromkeys("abc", zoo.adapters["five"])
    with (
        zoo.engine(adapters=adapters, adapter_cache_bytes=2 * size) as llm,
        serving(llm, pinned_adapters=("a",)) as server,
    ):
        llm.generate(["x"] * 4, sampled(), list("bcbc"))
        loads = metric(server.url, "adapter_loads_total")
        llm.generate("x", sampled(), "a")
        assert metric(server.url, "adapter_loads_total") == loads
        llm._engine.pin_adapter("b")
        with pytest.raises(ManyLoraError, match="pinned adapters leave no room for 'c'"):
            llm.generate("x", sampled(), "c")


def test_loads_uploads_and_unloads_are_kept_across_restarts(zoo, tmp_path, caplog):
    allowed, kept = tmp_path.resolve() / "allowed", tmp_path / "kept.json"
    copy = zoo.copy("one", allowed)
    settings = {"adapter_folders": (allowed,), "allows_uploads": True, "kept_file": kept}

    def upload(remote, name, source):
        folder = zoo.adapters[source]
        return remote.add_adapter(
            name, load_file(folder / "adapter_model.safetensors"), config=LoraConfig.from_pretrained(folder)
        )

    with zoo.engine() as llm, serving(llm, **settings) as server, manylora.connect(server.url) as remote:
        upload(remote, "sent", "three")
        versions = {"loaded": remote.add_adapter("loaded", "one"), "sent": upload(remote, "sent", "five")}
        upload(remote, "brief", "wide")
        for name in ("brief", "early"):
            remote.remove_adapter(name)
        served = remote.adapters
    assert json.loads(kept.read_text()) == {
        "format": 1,
        "adapters": {
            "sent": {"action": "upload", "version": versions["sent"]},
            "loaded": {"action": "load", "path": str(copy), "version": versions["loaded"]},
            "early": {"action": "unload"},
        },
    }
    assert [path.stem for path in (tmp_path / "kept.json.uploads").iterdir()] == [versions["sent"]]

    copy.rename(allowed / "away")
    with zoo.engine() as llm, serving(llm, **settings):
        assert {*served} - {*llm.adapters} == {"loaded"}
    assert "a kept adapter is not served" in caplog.messages
    (allowed / "away").rename(copy)
    with zoo.engine() as llm, serving(llm, **settings, pinned_adapters=("sent",)):
        assert llm.adapters == served
        for name, source in (("loaded", "one"), ("sent", "five")):
            (result,) = llm.generate("a", sampled(), name)
            assert result.adapter_version == versions[name]
            assert_matches(result, zoo.model, zoo.adapters[source])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2, "adapters": {}}', "has the format 2"),
        ('{"format": 1, "adap', "not valid JSON"),
        ('{"format": 1, "adapters": {"a": {"action": "upload", "version": "../x"}}}', "adapters.a.version"),
    ],
)
def test_a_file_of_kept_adapters_that_cannot_be_read_is_left_as_it_is(tmp_path, text, cause):
    (path := tmp_path / "kept.json").write_text(text)
    with pytest.raises(ManyLoraError, match=cause):
        KeptAdapters(path)
    assert path.read_text() == text
