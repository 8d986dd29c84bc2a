"""Adapters from S3, on moto's server, and from other URLs."""

import asyncio
import functools
import gc
import http.server
import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import pytest
from serving import http as client
from serving import serving, wait_until
from tiny import assert_serves, prompts, sampled
from werkzeug import Response

from manylora import LLM, AsyncLLM, Described, ManyLoraError, tools
from manylora.adapters import rechecks
from manylora.errors import NoRoomError, StoreError, UnknownAdapterError
from manylora.formats.needed_files import adapter_files
from manylora.server.settings import Settings
from manylora.storage import remote
from manylora.storage.stores import Place
from manylora.storage.urls import lies_under, without_credentials

(PROMPT,) = prompts(9)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def version(llm, name):
    return llm.generate([PROMPT], sampled(1), name)[0].adapter_version


def fetch(url):
    return remote.fetch(Place.at(url), adapter_files)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def put_fake(s3, key, fill=b"a"):
    """Files that the cache takes for an adapter of 1,000 bytes."""
    s3.put(f"{key}/{WEIGHTS}", fill * 1000)
    return f"{s3.root}/{key}"


def test_a_folder_is_fetched_on_first_use_and_then_costs_no_call(zoo, llm, s3):
    url = s3.upload(zoo.folder, "all")
    for name in ("optimizer.pt", "adapter_model.bin", "checkpoint-5/adapter_model.safetensors", "../escape.json"):
        s3.put(f"all/one/{name}", b"not needed")
    with zoo.engine(adapters=url) as engine:
        assert (engine.adapters, s3.downloads()) == (llm.adapters, [])
        assert_serves(engine, zoo.model, {name: zoo.adapters[name] for name in ("one", "five")})
        assert s3.downloads() == [f"all/{name}/{file}" for name in ("five", "one") for file in (CONFIG, WEIGHTS)]
        s3.log.clear()
        for adapter in ("one", {"one": 1, "five": 0.5}):
            assert version(engine, adapter) == version(llm, adapter)
        assert (engine.adapters, s3.log) == (llm.adapters, [])

        s3.upload(zoo.adapters["three"], "all/new")
        assert version(engine, "new") == version(llm, "three")
        assert "new" in engine.adapters
        for name in ("on", "..", "one/", "o*", "one?versionId=1"):
            with pytest.raises(UnknownAdapterError):
                version(engine, name)


def test_one_adapter_by_its_url_and_the_same_bytes_are_fetched_once(zoo, llm, s3):
    first, second = (s3.upload(zoo.adapters["five"], key) for key in ("first", "a b/é"))
    with zoo.engine(adapters={"a": first}) as engine:
        assert_serves(engine, zoo.model, {"a": zoo.adapters["five"]})
        for source in (second + "/", f"{second}/{WEIGHTS}", Described(second)):
            assert engine.add_adapter("b", source) == version(llm, "five")
        assert s3.downloads() == [f"first/{CONFIG}", f"first/{WEIGHTS}"]

        s3.put(f"first/{WEIGHTS}", (zoo.adapters["five"] / WEIGHTS).read_bytes()[:-9])
        for source, cause in (
            (first, f"adapter 'a': {first}/{WEIGHTS} is truncated"),
            (f"{s3.root}/firs", "firs does not exist"),
            ("s3://no-such-bucket/a", "does not exist"),
            (s3.root, "it holds 'a b/é', 'first'"),
            ("s3://", "names no bucket"),
            ("nothing://a/b", "no back end for nothing://"),
            (f"simplecache::{first}", "chained"),
        ):
            with pytest.raises(ManyLoraError, match=cause):
                engine.add_adapter("a", source)
        assert version(engine, "a") == version(llm, "five")
    for url, cause in ((first, "is one adapter"), (f"{s3.root}/absent", "does not exist")):
        with pytest.raises(ManyLoraError, match=cause):
            zoo.engine(adapters=url)
    with pytest.raises(ManyLoraError, match="the model is a URL"):
        LLM(first)


def test_a_missing_back_end_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    for start in (lambda: tools.inspect("s3://a/b"), lambda: Settings(model_name="a", adapter_urls=("s3://a/b",))):
        with pytest.raises(ManyLoraError, match=r"pip install 'manylora\[s3\]'"):
            start()


@pytest.mark.thorough
def test_listings_of_over_a_thousand_keys(zoo, llm, s3):
    for number in range(1100):
        s3.put(f"all/{number}/{CONFIG}", b"{}")
        s3.put(f"all/run/a-log/{number}", b"")
    for step, name in ((90, "one"), (100, "five")):
        s3.upload(zoo.adapters[name], f"all/run/checkpoint-{step}")
    with zoo.engine(adapters=f"{s3.root}/all") as engine:
        assert engine.adapters == sorted([*map(str, range(1100)), "run"])
        assert version(engine, "run") == version(llm, "five")
    assert s3.downloads() == [f"all/run/checkpoint-100/{file}" for file in (CONFIG, WEIGHTS)]
    assert sum("continuation-token" in path for _, path in s3.log) >= 2


def test_objects_replaced_in_the_middle_of_a_download(zoo, s3, downloads):
    url, fills = put_fake(s3, "a", b"a"), [b"b"]
    s3.put(f"a/{CONFIG}", b"a")

    def replace_while_sending(request):
        def halves(old):
            yield old * 500
            s3.put(f"a/{CONFIG}", fills[0])
            put_fake(s3, "a", fills.pop(0))
            yield old * 500

        if request.path.endswith(WEIGHTS) and fills:
            return Response(halves(b"a"), headers={"Content-Length": "1000"})
        return None

    s3.interfere = replace_while_sending
    copy = fetch(url)
    assert {file.name: file.read_bytes() for file in copy.path.iterdir()} == {CONFIG: b"b", WEIGHTS: b"b" * 1000}
    put_fake(s3, "a", b"c")
    fills += [b"d", b"e", b"f"]
    with pytest.raises(StoreError, match="changed during each of 3 downloads"):
        fetch(url)
    assert bytes_in(downloads) == 1001


def test_an_upload_under_way_is_waited_for(s3, monkeypatch):
    url = put_fake(s3, "a", b"a")
    s3.put(f"a/{CONFIG}", b"b")
    rest = [lambda: put_fake(s3, "a", b"b")]
    monkeypatch.setattr(remote, "QUIET_SECONDS", 600)
    monkeypatch.setattr(remote, "time", SimpleNamespace(time=time.time, sleep=lambda _: rest and rest.pop()()))
    copy = fetch(url)
    assert {file.read_bytes()[:1] for file in copy.path.iterdir()} == {b"b"}


@pytest.mark.thorough
def test_changes_are_found_in_the_background(zoo, llm, s3, monkeypatch, caplog):
    monkeypatch.setenv("MANYLORA_STORE_RECHECK", "0.02")
    monkeypatch.setattr(rechecks, "ENTRIES_PER_ROUND", 1)
    for name in "ab":
        s3.upload(zoo.adapters["one"], f"all/{name}")
    with zoo.engine(adapters=f"{s3.root}/all") as engine:
        assert version(engine, "a") == version(engine, "b") == version(llm, "one")
        s3.put(f"all/b/{WEIGHTS}", b"cut short")
        wait_until(lambda: "goes on serving" in caplog.text)
        s3.fail("", 403, "AccessDenied")
        wait_until(lambda: "denied access" in caplog.text)
        assert (version(engine, "b"), engine.adapters) == (version(llm, "one"), ["a", "b"])
        s3.upload(zoo.adapters["five"], "all/b")
        s3.upload(zoo.adapters["three"], "all/c")
        s3.delete("all/a/")
        waiting = engine.stream([PROMPT], sampled(), "a")
        s3.reset()
        wait_until(lambda: engine.adapters == ["b", "c"] and version(engine, "b") == version(llm, "five"))
        with pytest.raises(UnknownAdapterError):
            version(engine, "a")
        assert {piece.adapter_version for piece in waiting} == {version(llm, "one")}
    wait_until(lambda: not any(thread.name == "manylora-rechecks" for thread in threading.enumerate()))


def complete(server, model):
    return client.post(f"{server.url}/v1/completions", json={"model": model, "prompt": PROMPT, "max_tokens": 1})


def load(server, url):
    body = {"lora_name": "new", "lora_path": url, "load_inplace": True}
    return client.post(f"{server.url}/v1/load_lora_adapter", json=body)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (403, "AccessDenied", "denied access"),
        pytest.param(503, "ServiceUnavailable", "503", marks=pytest.mark.thorough),
    ],
)
def test_a_failing_store_fails_only_the_requests_that_need_it(zoo, s3, downloads, caplog, status, code, cause):
    url = s3.upload(zoo.folder, "all")
    with zoo.engine(adapters=url) as engine, serving(engine, adapter_urls=(url,)) as server:
        for part in ("all/five", f"five/{WEIGHTS}"):  # its listing, and its download
            s3.fail(part, status, code)
            for response in (complete(server, "five"), load(server, f"{url}/five")):
                assert (response.status_code, cause in response.text) == (503, True)
                assert "dummy" not in response.text + caplog.text
        assert bytes_in(downloads) == 0
        assert [complete(server, name).status_code for name in ("one", "tiny", "absent")] == [200, 200, 404]
        s3.reset()
        assert complete(server, "five").status_code == 200


def test_a_stall_ends_at_the_timeout(s3, downloads, monkeypatch):
    url = put_fake(s3, "a")
    listing = remote.list_needed(Place.at(url), adapter_files)
    monkeypatch.setattr(remote, "list_needed", lambda *_: listing)
    monkeypatch.setenv("MANYLORA_STORE_TIMEOUT", "0.1")

    def trickle():
        for _ in range(1000):
            time.sleep(0.01)
            yield b"a"

    with s3.stalling(WEIGHTS), pytest.raises(StoreError, match=r"MANYLORA_STORE_TIMEOUT, which is 0\.1 s"):
        fetch(url)
    s3.interfere = lambda _: Response(trickle(), headers={"Content-Length": "1000"})
    with pytest.raises(StoreError, match="MANYLORA_STORE_TIMEOUT"):
        fetch(url)
    assert bytes_in(downloads) == 0


@pytest.mark.thorough
def test_a_stalled_listing_gets_503(zoo, s3, monkeypatch):
    with zoo.engine(adapters=s3.upload(zoo.folder, "all")) as engine, serving(engine) as server:
        assert complete(server, "one").status_code == 200
        monkeypatch.setenv("MANYLORA_STORE_TIMEOUT", "0.1")
        with s3.stalling(""):
            assert [complete(server, name).status_code for name in ("five", "one", "tiny")] == [503, 200, 200]
            assert len(client.get(f"{server.url}/v1/models").json()["data"]) == len(zoo.adapters)


@pytest.mark.thorough
def test_stalled_names_use_up_no_threads_locks_or_connections(zoo, llm, s3, monkeypatch):
    url, count = s3.upload(zoo.folder, "all"), 70  # more than the pool's threads, and than the registry's locks
    for number in range(count):
        s3.upload(zoo.adapters["early"], f"all/slow{number}")
    monkeypatch.setenv("MANYLORA_STORE_TIMEOUT", "600")

    async def main():
        async with AsyncLLM(zoo.model, url, launcher="threads") as engine:
            await engine.generate([PROMPT], sampled(1), "one")
            with s3.stalling("slow") as stalled:
                slow = [
                    asyncio.create_task(engine.generate([PROMPT], sampled(1), f"slow{n // 2}"))
                    for n in range(2 * count)
                ]
                await asyncio.to_thread(wait_until, lambda: len(stalled) >= count)
                results = await engine.generate([PROMPT] * 2, sampled(1), ["one", "five"])
                assert [each.adapter_version for each in results] == [version(llm, "one"), version(llm, "five")]
                assert not any(task.done() for task in slow)
            assert {each.adapter_version for (each,) in await asyncio.gather(*slow)} == {version(llm, "early")}

    asyncio.run(main())


@pytest.mark.thorough
def test_a_crowd_shares_one_download(zoo, s3):
    with zoo.engine(adapters=s3.upload(zoo.folder, "all")) as engine, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: version(engine, "one"), range(8)))) == 1
    assert s3.downloads() == [f"all/one/{CONFIG}", f"all/one/{WEIGHTS}"]


def test_the_cache_evicts_the_least_recently_used_copy_and_none_in_use(s3, downloads, monkeypatch):
    monkeypatch.setenv("MANYLORA_DOWNLOAD_BYTES", "3000")
    urls = {name: put_fake(s3, name, name.encode()) for name in "abcd"}
    held = [fetch(urls["a"])]
    for name in "bcbd":
        fetch(urls[name])
    held += [fetch(urls[name]) for name in "bd"]
    assert (s3.downloads(), bytes_in(downloads)) == ([f"{name}/{WEIGHTS}" for name in "abcd"], 3000)
    with pytest.raises(NoRoomError, match="MANYLORA_DOWNLOAD_BYTES"):
        fetch(urls["c"])
    assert [(copy.path / WEIGHTS).read_bytes()[:1] for copy in held] == [b"a", b"b", b"d"]

    (held[0].path / WEIGHTS).unlink()  # as a cleaner of temporary folders would
    assert (fetch(urls["a"]).path / WEIGHTS).read_bytes() == b"a" * 1000
    for variable, value, cause in (
        ("BYTES", "999", "has 1,000 bytes"),
        ("BYTES", "1 GB", "expected a number"),
        ("DIR", str(held[1].path / WEIGHTS), "the folder for downloads is unusable"),
    ):
        monkeypatch.setenv(f"MANYLORA_DOWNLOAD_{variable}", value)
        with pytest.raises(ManyLoraError, match=cause):
            fetch(urls["c"])
        monkeypatch.delenv(f"MANYLORA_DOWNLOAD_{variable}")


HOLD = """
import sys
from manylora.storage import remote, stores
copy = remote.fetch(stores.Place.at(sys.argv[1]), list)
print(copy.path, flush=True)
input()
"""


@pytest.mark.thorough
def test_another_process_keeps_its_copy_until_it_dies(s3, downloads, monkeypatch):
    monkeypatch.setenv("MANYLORA_DOWNLOAD_BYTES", "1000")
    first, second = put_fake(s3, "a", b"a"), put_fake(s3, "b", b"b")
    with subprocess.Popen([sys.executable, "-c", HOLD, first], stdin=-1, stdout=-1, text=True) as other:
        assert other.stdout.readline().strip() == str(fetch(first).path)
        with pytest.raises(NoRoomError):
            fetch(second)
        other.kill()
    assert (fetch(second).path / WEIGHTS).read_bytes() == b"b" * 1000
    assert (s3.downloads(), bytes_in(downloads)) == ([f"a/{WEIGHTS}", f"b/{WEIGHTS}"], 1000)


@pytest.mark.thorough
def test_a_folder_larger_than_the_cache_is_served(zoo, llm, s3, downloads, monkeypatch):
    limit = bytes_in(zoo.adapters["wide"]) + bytes_in(zoo.adapters["one"]) + bytes_in(zoo.adapters["early"])
    monkeypatch.setenv("MANYLORA_DOWNLOAD_BYTES", str(limit))
    no_descriptors = SimpleNamespace(getrlimit=lambda _: (0, 0), RLIMIT_NOFILE=0)
    monkeypatch.setattr("manylora.storage.identity.resource", no_descriptors)  # or an evicted file would stay readable
    with zoo.engine(adapters=s3.upload(zoo.folder, "all")) as engine:
        mix = {"one": 1, "early": 2}
        waiting = engine.stream([PROMPT], sampled(), mix)  # no rank has read it yet
        for name in [*engine.adapters, "late"]:
            assert version(engine, name) == version(llm, name)
            assert bytes_in(downloads) <= limit
        expected = llm.generate([PROMPT], sampled(), mix)[0].outputs[0].token_ids
        assert [piece.token_ids[0] for piece in waiting] == expected
    del engine, waiting
    gc.collect()
    assert not list(downloads.glob("users/*/*-*"))


def test_a_client_may_name_only_urls_under_a_prefix(zoo, llm, s3):
    prefix = f"{s3.root}/ok"
    for key in ("ok/one", "ok-not/one"):
        s3.upload(zoo.adapters["one"], key)
    tails = [
        "-not/one",
        "/../ok-not/one",
        "/./one",
        "//one",
        "/%2e%2e/ok-not",
        "/o*",
        "/[o]ne",
        "/one?versionId=secret",
    ]
    tails += ["/one#x", "/..\\ok-not", f"/one::{prefix}-not", "/one\n", "/one@main", "/" + "a" * 5000]
    others = [f"simplecache::{prefix}/one", prefix.replace("//", "//key:secret@"), s3.root, f"file://{zoo.folder}/one"]
    with zoo.engine(adapters=None) as engine, serving(engine, adapter_urls=(prefix,)) as server:
        for url in [prefix + tail for tail in tails] + others + [str(zoo.adapters["one"]), "one"]:
            response = load(server, url)
            assert (response.status_code, "secret" in response.text) == (403, False), url
        assert s3.log == []
        assert load(server, f"{prefix}/absent").status_code == 400
        assert load(server, f"{prefix}/one/").json()["adapter_version"] == version(llm, "one")
    assert not lies_under("http://127.0.0.1:8000/a", "http://127.0.0.1:80")
    for bad in ("s3://", "s3://key:secret@a/b", "s3://a/*", "s3://a/b?secret", "zip::s3://a", "file:///a", "s3://a/.."):
        with pytest.raises(ManyLoraError, match="--allow-adapters-from") as refusal:
            Settings(model_name="tiny", adapter_urls=(bad,))
        assert "secret" not in str(refusal.value)


@pytest.mark.thorough
def test_the_file_commands_take_urls(zoo, llm, s3, run, tmp_path):
    url = s3.upload(zoo.adapters["five"], "five")
    status, printed, _ = run("inspect", url, "--base", zoo.model, "--json")
    assert (status, json.loads(printed)["path"], json.loads(printed)["fits"]) == (0, url, True)
    assert run("convert", "-i", url, "-o", tmp_path / "a.gguf", "--to", "gguf", "--base", zoo.model)[0] == 0
    for name, source in (("remote", f"{url}:1"), ("local", zoo.adapters["five"])):
        assert run("merge", zoo.model, source, "-o", tmp_path / name)[0] == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("remote", "local")}) == 1
    for name in ("a.gguf", "b.gguf"):
        s3.put(f"all/{name}", (tmp_path / "a.gguf").read_bytes())
    with zoo.engine(adapters=f"{s3.root}/all") as engine:
        assert_serves(engine, zoo.model, {"a.gguf": zoo.adapters["five"]})
    assert "all/b.gguf" not in s3.downloads()


@pytest.mark.thorough
def test_a_web_server_and_credentials_in_a_url(zoo, llm, downloads, tmp_path, run):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if "down" in self.path else super().send_head()

        def log_message(self, *_):
            pass

    site = tmp_path / "site"
    shutil.copytree(zoo.adapters["one"], site / "all" / "a b")
    tools.convert(zoo.adapters["five"], site / "five.gguf", "gguf", base=zoo.model)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://me:secret@127.0.0.1:{web.server_port}"
        with zoo.engine(adapters=f"{root}/all") as engine:
            engine.add_adapter("signed", f"{root}/five.gguf?signature=secret")
            assert engine.adapters == ["a b", "signed"]
            assert_serves(engine, zoo.model, {"a b": zoo.adapters["one"], "signed": zoo.adapters["five"]})
            for tail, kind in (
                ("down", StoreError),
                ("down.gguf?a=secret", StoreError),
                ("absent.gguf", ManyLoraError),
            ):
                with pytest.raises(ManyLoraError) as failure:
                    engine.add_adapter("a", f"{root}/{tail}")
                assert (failure.type, "secret" in str(failure.value)) == (kind, False)
        for command in (
            ("inspect", f"{root}/all/a b"),
            ("generate", zoo.model, "a", "--adapter", f"{root}/a?b=secret"),
        ):
            shown = "".join(run(*command)[1:])
            assert ("***@127.0.0.1" in shown, "secret" in shown) == (True, False)
        web.shutdown()
    assert without_credentials("s3://key:a/b@c@bucket/x") == "s3://***@bucket/x"


def test_a_store_without_digests_is_cached_by_the_bytes_themselves(downloads, tmp_path):
    store, copies = fsspec.filesystem("memory"), []
    for key, data in (("a", b"one"), ("b", b"one"), ("a", b"two")):
        store.pipe(f"{tmp_path}/{key}/{WEIGHTS}", data)
        copies.append(fetch(f"memory://{tmp_path}/{key}"))
    assert [(copy.path / WEIGHTS).read_bytes() for copy in copies] == [b"one", b"one", b"two"]
    assert bytes_in(downloads) == 6
