"""Adding, replacing, evicting and removing adapters while requests run."""

import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from tiny import TOLERANCE, assert_matches, assert_serves, load_base, prompts, sampled

from manylora import ManyLoraError
from manylora.adapters import folder, registry
from manylora.cluster.deploy import startup
from manylora.formats.rescaled.binding import Binder
from manylora.worker import rank
from manylora.worker.adapters import tables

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
        assert engine._engine.stats().adapter_bytes_used == 0


def test_a_folder_is_read_on_first_use(zoo, llm, tmp_path):
    (tmp_path / "broken").mkdir()
    with zoo.engine(adapters=tmp_path) as engine:
        zoo.copy("one", tmp_path)
        assert engine.adapters == ["broken", "one"]
        assert tokens(engine, "one") == tokens(llm, "one")
        with pytest.raises(ManyLoraError, match=r"adapter 'broken': .*is empty"):
            tokens(engine, "broken")
        engine.remove_adapter("one")
        assert engine.adapters == ["broken"]


def test_room_for_one_adapter(zoo, tmp_path):
    for name in "abc":
        shutil.copytree(zoo.adapters["wide"], tmp_path / name)
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=WIDE_BYTES) as llm:
        assert_serves(llm, zoo.model, dict.fromkeys("abc", zoo.adapters["wide"]) | {None: None})
        assert llm._engine.stats().adapter_bytes_used == WIDE_BYTES
        assert_serves(llm, zoo.model, {None: None})  # with the room exactly full
    with zoo.engine(host_cache_bytes=WIDE_BYTES - 1) as llm:
        with pytest.raises(ManyLoraError, match=f"needs {WIDE_BYTES} bytes.*is {WIDE_BYTES - 1}"):
            tokens(llm, "wide")
        assert_serves(llm, zoo.model, {"one": zoo.adapters["one"]})


def test_files_that_change_after_an_eviction_never_mix_with_old_kv(zoo, llm, tmp_path):
    zoo.copy("wide", tmp_path), zoo.copy("one", tmp_path)
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=WIDE_BYTES) as engine:
        tokens(engine, "one"), tokens(engine, "wide")
        shutil.copytree(zoo.adapters["five"], tmp_path / "one", dirs_exist_ok=True)
        assert tokens(engine, "one") == tokens(llm, "five")
        engine.add_adapter("added", tmp_path / "one")
        tokens(engine, "wide")
        shutil.copytree(zoo.adapters["one"], tmp_path / "one", dirs_exist_ok=True)
        with pytest.raises(ManyLoraError, match="has changed since it was opened"):
            tokens(engine, "added")


def test_an_overwritten_entry_is_a_new_version_and_half_of_one_never_serves(zoo, llm, tmp_path, caplog):
    def answer(engine, name):
        (result,) = engine.generate([PROMPT], sampled(), name)
        return result.adapter_version, result.outputs

    entry, weights = zoo.copy("one", tmp_path), (zoo.adapters["five"] / WEIGHTS).read_bytes()
    with zoo.engine(adapters=tmp_path) as engine, ThreadPoolExecutor() as pool:
        assert answer(engine, "one") == answer(llm, "one") != answer(llm, "five")
        shutil.copy(zoo.adapters["five"] / "adapter_config.json", entry)
        (entry / WEIGHTS).write_bytes(weights[:-100])
        assert answer(engine, "one") == answer(llm, "one")
        assert "goes on serving" in caplog.text
        shutil.copytree(entry, tmp_path / "new")
        with pytest.raises(ManyLoraError, match="truncated"):
            answer(engine, "new")
        (entry / WEIGHTS).write_bytes(weights)
        assert set(pool.map(lambda _: answer(engine, "one")[0], range(4))) == {answer(llm, "five")[0]}
        assert answer(engine, "one") == answer(llm, "five")
        stats = engine._engine.stats()
        assert (stats.adapter_loads, stats.adapter_bytes_used) == (2, engine._engine._registry.find("one").size.bytes)


def test_a_deleted_entry_is_gone_for_new_requests(zoo, llm, tmp_path):
    entry = zoo.copy("one", tmp_path)
    with zoo.engine(adapters=tmp_path, max_batch_size=1) as engine:
        running = engine.stream([PROMPT] * 2, sampled(40), "one")  # the second is still queued
        pieces = [next(running)]
        shutil.rmtree(entry)
        assert engine.adapters == []
        for adapter in ("one", {"one": 0.5}):
            with pytest.raises(ManyLoraError, match="no adapter named 'one'"):
                tokens(engine, adapter)
        assert [piece.token_ids[0] for piece in (*pieces, *running)] == tokens(llm, "one", 40) * 2
        tokens(engine, None)
        assert engine._engine.stats().adapter_bytes_used == 0
        shutil.copytree(zoo.adapters["five"], entry)
        assert tokens(engine, "one") == tokens(llm, "five")


def test_a_training_runs_entry_follows_its_newest_checkpoint(zoo, llm, tmp_path, monkeypatch):
    def save(name, step):
        return shutil.copytree(zoo.adapters[name], tmp_path / "run" / f"checkpoint-{step}") / "trainer_state.json"

    monkeypatch.setattr(folder, "QUIET_SECONDS", 0)
    save("one", 90).touch()
    with zoo.engine(adapters=tmp_path) as engine:
        assert tokens(engine, "run") == tokens(llm, "one")
        state = save("five", 100)
        grow(tmp_path / "run" / "log")
        assert (tokens(engine, "run"), engine._engine.stats().adapter_loads) == (tokens(llm, "one"), 1)
        state.touch()
        assert tokens(engine, "run") == tokens(llm, "five")
        shutil.copytree(zoo.adapters["three"], tmp_path / "run", dirs_exist_ok=True)
        assert tokens(engine, "run") == tokens(llm, "three")


def test_an_entry_that_keeps_changing_is_not_read(zoo, tmp_path, monkeypatch):
    entry = zoo.copy("one", tmp_path)
    monkeypatch.setattr(folder, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(folder, "QUIET_SECONDS", 60)
    monkeypatch.setattr(folder, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: grow(entry / "log")}))
    with zoo.engine(adapters=tmp_path) as engine, pytest.raises(ManyLoraError, match="still being written"):
        tokens(engine, "one")


def grow(file):
    with file.open("a") as handle:
        handle.write(".")


def test_entries_that_no_rank_holds_are_forgotten(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_REMEMBERED", 2)
    for number in range(12):
        (tmp_path / str(number)).symlink_to(zoo.adapters["early"])
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=40_000) as engine:
        assert len({tuple(tokens(engine, name, 2)) for name in [*engine.adapters, "0"]}) == 1
        assert len(engine._engine._registry._from_folder) <= 6


def test_tensors_from_a_training_loop(zoo, llm):
    trained = PeftModel.from_pretrained(load_base(zoo.model), zoo.adapters["patterns"], is_trainable=True)
    tensors, config = get_peft_model_state_dict(trained), trained.peft_config["default"]
    (from_files,) = llm.generate([PROMPT], sampled(), "patterns")
    with zoo.engine(tp=2, pp=2, adapter_cache_bytes=WIDE_BYTES // 2) as engine:
        assert engine.add_adapter("live", tensors, config=config) == from_files.adapter_version
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        running = engine.stream([PROMPT], sampled(60), "live")
        pieces = [next(running)]
        versions = {from_files.adapter_version}
        for _ in range(8):
            next(iter(tensors.values())).data += 0.01
            versions.add(latest := engine.add_adapter("live", tensors, config=config.to_dict()))
        broken = tensors | {next(iter(tensors)): torch.full_like(next(iter(tensors.values())), torch.nan)}
        for source, own, cause in [(broken, config, "NaN"), (tensors, None, "config"), ({"a": 1}, config, "dense")]:
            with pytest.raises(ManyLoraError, match=cause):
                engine.add_adapter("live", source, config=own)
        pieces += running
        assert [piece.token_ids[0] for piece in pieces] == tokens(llm, "patterns", 60)
        assert ({piece.adapter_version for piece in pieces}, len(versions)) == ({from_files.adapter_version}, 9)

        (result,) = engine.generate([PROMPT], sampled(), "live")
        with torch.no_grad():
            expected = trained.eval()(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).tolist()
        assert result.outputs[0].logprobs[0] == pytest.approx(expected[result.outputs[0].token_ids[0]], abs=TOLERANCE)
        assert result.adapter_version == latest
        gc.collect()
        assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors + 2


def test_a_gpu_rank_brings_an_adapter_back_from_host_memory(zoo, llm, tmp_path, monkeypatch):
    compute_budgets = startup.compute_budgets
    monkeypatch.setattr(
        startup, "compute_budgets", lambda *args: replace(compute_budgets(*args), host_bytes=WIDE_BYTES + 25_000)
    )
    named = {name: zoo.copy(name, tmp_path) for name in ("five", "one", "wide")}
    with zoo.engine(adapters=None, adapter_cache_bytes=WIDE_BYTES) as engine:
        for name, source in named.items():
            engine.add_adapter(name, source)
            (source / WEIGHTS).write_bytes(b"")
        assert [tokens(engine, name) for name in ("one", "wide")] == [tokens(llm, name) for name in ("one", "wide")]
        with pytest.raises(ManyLoraError, match="has changed"):  # the budget had no room left for it
            tokens(engine, "five")


def test_a_version_outlives_its_files_deletion_and_replacement_across_an_eviction(zoo, llm, tmp_path):
    entry, added = zoo.copy("five", tmp_path / "folder"), zoo.copy("one", tmp_path)
    with zoo.engine(adapters=entry.parent, adapter_cache_bytes=WIDE_BYTES) as engine:
        engine.add_adapter("a", added)
        waiting = engine.stream([PROMPT], sampled(), "five")  # it has its version, and has yet to be submitted
        shutil.rmtree(added)
        Path(shutil.copy(zoo.adapters["three"] / WEIGHTS, tmp_path)).replace(entry / WEIGHTS)
        engine.add_adapter("wide", zoo.adapters["wide"])
        assert tokens(engine, "a") == tokens(llm, "one")
        assert [piece.token_ids[0] for piece in waiting] == tokens(llm, "five")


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
    opening, disk, open_adapter = threading.Event(), threading.Event(), Binder.open
    with zoo.engine() as llm, ThreadPoolExecutor() as pool:
        expected = tokens(llm, "one")
        monkeypatch.setattr(Binder, "open", lambda *args: opening.set() or (disk.wait(60) and open_adapter(*args)))
        cold = pool.submit(tokens, llm, "five")
        opening.wait(60)
        assert (tokens(llm, "one"), cold.done()) == (expected, False)
        disk.set()


def test_good_and_truncated_loads_leave_running_answers_as_they_are(zoo, llm, tmp_path):
    (cut := zoo.copy("five", tmp_path) / WEIGHTS).write_bytes(cut.read_bytes()[:-9])
    with zoo.engine(pp=2) as engine:
        running = engine.stream([PROMPT], sampled(120), "one")
        pieces = [next(running)]
        engine.add_adapter("good", zoo.adapters["wide"])
        with pytest.raises(ManyLoraError, match="truncated"):
            engine.add_adapter("one", cut.parent)
        assert [piece.token_ids[0] for piece in (*pieces, *running)] == tokens(llm, "one", 120)


def test_the_tables_grow_under_recorded_steps(zoo, monkeypatch):
    monkeypatch.setattr(tables, "FIRST_SLOTS", 1)
    with zoo.engine() as llm:
        for name, source in zoo.adapters.items():
            assert_serves(llm, zoo.model, {name: source})


def test_memory_returns_on_every_rank(zoo, monkeypatch):
    alive, read_slice = weakref.WeakValueDictionary(), rank.read_slice

    def watched(*arguments):
        adapter = read_slice(*arguments)
        alive[object()] = adapter.memory
        return adapter

    monkeypatch.setattr(rank, "read_slice", watched)
    with zoo.engine(adapters=None, tp=2, pp=2) as llm:
        for _ in range(100):
            llm.add_adapter("a", zoo.adapters["three"])
            tokens(llm, "a", 2)
            llm.remove_adapter("a")
        llm.add_adapter("a", zoo.adapters["three"])
        assert len(alive) == 4


def test_threads_share_an_engine(zoo, llm):
    names = list(zoo.adapters) * 3
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda name: tokens(llm, name), names)) == [tokens(llm, name) for name in names]
