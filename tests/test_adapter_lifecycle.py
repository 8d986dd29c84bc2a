"""Adding, replacing, evicting and removing adapters while requests run."""

import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import assert_matches, assert_serves, prompts, sampled

from manylora import ManyLoraError
from manylora.cluster import registry
from manylora.worker import rank, tables

(PROMPT,) = prompts(40)
WEIGHTS = "adapter_model.safetensors"
WIDE_BYTES = 5 * 131 * 4 * (7 * 64 + 2 * 112 + 2 * 48 + 3 * 96)


def tokens(llm, adapter, count=12):
    return llm.generate([PROMPT], sampled(count), adapter)[0].outputs[0].token_ids


@pytest.mark.parametrize("pp", [1, 3])
def test_a_request_ends_on_its_own_version_and_the_next_meets_no_old_kv(zoo, llm, pp):
    with zoo.engine(adapters={"a": zoo.adapters["one"]}, pp=pp, max_batch_size=1) as engine:
        running = engine.stream([PROMPT] * 2, sampled(150), "a")  # the second is still queued
        streamed = list(next(running).token_ids)
        engine.add_adapter("a", zoo.adapters["five"])
        (after,) = engine.generate([PROMPT], sampled(), "a")
        engine.remove_adapter("a")
        assert streamed + [piece.token_ids[0] for piece in running] == tokens(llm, "one", 150) * 2
        assert after.num_cached_tokens == 0
        assert_matches(after, zoo.model, zoo.adapters["five"])
        for call in (lambda: tokens(engine, "a"), lambda: engine.remove_adapter("a")):
            with pytest.raises(ManyLoraError, match="no adapter named 'a'"):
                call()
        tokens(engine, None)
        assert engine._engine.controller.residency.used_bytes == 0


def test_a_folder_is_read_on_first_use(zoo, llm, tmp_path):
    (tmp_path / "broken").mkdir()
    with zoo.engine(adapters=tmp_path) as engine:
        zoo.copy("one", tmp_path)
        assert engine.adapters == ["broken", "one"]
        assert tokens(engine, "one") == tokens(llm, "one")
        with pytest.raises(ManyLoraError, match=r"adapter 'broken': .*adapter_config\.json is missing"):
            tokens(engine, "broken")
        engine.remove_adapter("one")
        assert engine.adapters == ["broken"]


def test_room_for_one_adapter(zoo, tmp_path):
    for name in "abc":
        shutil.copytree(zoo.adapters["wide"], tmp_path / name)
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=WIDE_BYTES) as llm:
        assert_serves(llm, zoo.model, dict.fromkeys("abc", zoo.adapters["wide"]) | {None: None})
        assert llm._engine.controller.residency.used_bytes == WIDE_BYTES
    with zoo.engine(host_cache_bytes=WIDE_BYTES - 1) as llm:
        with pytest.raises(ManyLoraError, match=f"needs {WIDE_BYTES} bytes.*is {WIDE_BYTES - 1}"):
            tokens(llm, "wide")
        assert_serves(llm, zoo.model, {"one": zoo.adapters["one"]})


def test_files_that_change_after_an_eviction_never_mix_with_old_kv(zoo, llm, tmp_path):
    zoo.copy("wide", tmp_path), zoo.copy("one", tmp_path)
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=WIDE_BYTES) as engine:
        tokens(engine, "one"), tokens(engine, "wide")
        shutil.copytree(zoo.adapters["five"], tmp_path / "one", dirs_exist_ok=True)
        with pytest.raises(ManyLoraError, match="has changed since it was opened"):
            tokens(engine, "one")
        assert tokens(engine, "one") == tokens(llm, "five")


def test_an_added_adapter_outlives_its_files(zoo, llm, tmp_path):
    with zoo.engine(adapters={"a": zoo.copy("one", tmp_path)}) as engine:
        shutil.rmtree(tmp_path / "one")
        assert tokens(engine, "a") == tokens(llm, "one")


def test_running_requests_do_not_wait_for_a_disk(zoo, llm, monkeypatch):
    expected, disk, read_slice = tokens(llm, "one"), threading.Event(), rank.read_slice
    with zoo.engine(pp=2) as engine, ThreadPoolExecutor() as pool:
        tokens(engine, "one")
        monkeypatch.setattr(rank, "read_slice", lambda *arguments: disk.wait(60) and read_slice(*arguments))
        cold = pool.submit(tokens, engine, "five")
        for _ in range(3):
            assert tokens(engine, "one") == expected
        assert not cold.done()
        disk.set()
        assert cold.result() == tokens(llm, "five")


def test_an_adapter_that_is_slow_to_open_holds_up_no_other(zoo, monkeypatch):
    opening, disk, open_adapter = threading.Event(), threading.Event(), registry.open_adapter
    with zoo.engine() as llm, ThreadPoolExecutor() as pool:
        expected = tokens(llm, "one")
        monkeypatch.setattr(
            registry, "open_adapter", lambda *args: opening.set() or (disk.wait(60) and open_adapter(*args))
        )
        cold = pool.submit(tokens, llm, "five")
        opening.wait(60)
        assert (tokens(llm, "one"), cold.done()) == (expected, False)
        disk.set()


def test_the_tables_grow_under_recorded_steps(zoo, monkeypatch):
    monkeypatch.setattr(tables, "FIRST_SLOTS", 1)
    with zoo.engine() as llm:
        for name, folder in zoo.adapters.items():
            assert_serves(llm, zoo.model, {name: folder})


def test_memory_returns_on_every_rank(zoo, monkeypatch):
    alive, read_slice = weakref.WeakValueDictionary(), rank.read_slice

    def watched(*arguments):
        adapter = read_slice(*arguments)
        alive[object()] = adapter.memory
        return adapter

    monkeypatch.setattr(rank, "read_slice", watched)
    with zoo.engine(adapters=None, tp=2, pp=2) as llm:
        for _ in range(30):
            llm.add_adapter("a", zoo.adapters["three"])
            tokens(llm, "a", 2)
            llm.remove_adapter("a")
        llm.add_adapter("a", zoo.adapters["three"])
        assert len(alive) == 4


def test_threads_share_an_engine(zoo, llm):
    names = list(zoo.adapters) * 3
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda name: tokens(llm, name), names)) == [tokens(llm, name) for name in names]
