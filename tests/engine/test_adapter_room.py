"""The default room for adapters follows the adapters at hand, and the engine says when that room limits the batch."""

import logging
import re
import warnings
from dataclasses import replace

import pytest
from tiny import prompts, sampled

from manylora.adapters import registry, survey
from manylora.errors import ManyLoraWarning
from manylora.formats.described import Described
from manylora.model.budgets import AdaptersAtHand, compute_budgets
from manylora.model.families import parse_config
from manylora.protocol.commands import Loaded
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options

GB = 10**9
# A rank of Llama-3-70B at TP 8, on a GPU of 80 GB.
SPEC = parse_config(Fields({"model_type": "llama", "max_position_embeddings": 8192}, "a test"))
RANK = Loaded(backend="triton", is_asynchronous=True, block_bytes=16 * 40960, free_bytes=56 * GB, warnings=())
ADAPTER = (180 * 10**6, 16)


def budgets(count, device="cuda", sizes=(ADAPTER,), rank=RANK, **options):
    at_hand = AdaptersAtHand(count, sizes if count else ())
    return compute_budgets(Options(**options), SPEC, device, [rank], ["here"], ["node"], at_hand)


def test_the_room_grows_to_a_batch_of_the_adapters_at_hand():
    usual = budgets(0)
    assert (usual.adapter_bytes, usual.num_adapters) == (pytest.approx(0.2 * 56 * GB, rel=0.01), 0)
    assert (budgets(5).adapter_bytes, budgets(5).num_adapters) == (usual.adapter_bytes, 62)
    assert budgets(100).num_adapters == 100
    assert budgets(10_000, max_batch_size=128).num_adapters == 144
    assert budgets(200, dp=2).num_adapters == 113
    assert budgets(10_000, adapter_cache_bytes=GB).num_adapters == 5
    assert budgets(1, sizes=((20 * GB, 16),)).num_adapters == 1


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_adapters_leave_kv_enough(device):
    many = budgets(10_000, device)
    assert many.adapter_bytes > budgets(0, device).adapter_bytes
    assert many.adapter_bytes + many.num_blocks * RANK.block_bytes <= 56 * GB * (1 if device == "cuda" else 0.7)
    assert many.kv_tokens >= (256 * 2048 if device == "cuda" else 0.349 * 56 * GB / 40960)

    # Here a request of full length is most of the KV's room.
    wide = replace(RANK, block_bytes=(40 if device == "cuda" else 21) * GB // 512, state_bytes=10**6)
    assert budgets(10_000, device, rank=wide, max_model_len=8192).max_model_len == 8192


@pytest.fixture
def crowd(zoo, tmp_path):
    """A folder of 3,000 entries, of which the first is broken."""
    entry = zoo.copy("wide", tmp_path)
    (folder := tmp_path / "crowd").mkdir()
    (folder / "0000").mkdir()
    for index in range(1, 3000):
        (folder / f"{index:04}").symlink_to(entry)
    return folder


def adapters_that_fit(llm):
    return int(re.search(r"for ([\d,]+) adapters", llm._engine.adapter_room)[1].replace(",", ""))


def test_start_up_sizes_a_large_folder_from_a_few_entries(zoo, crowd, monkeypatch, caplog):
    opened, open_stored = [], registry.open_stored
    monkeypatch.setattr(registry, "open_stored", lambda source: opened.append(source) or open_stored(source))
    monkeypatch.setattr(registry, "version_of", lambda _: pytest.fail("it read the weights"))
    monkeypatch.setattr("manylora.worker.rank.free_bytes", lambda *_: 10**8)
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.INFO, "manylora"):
        llm = zoo.engine(adapters=Described(crowd, alpha=3), max_batch_size=16)
    monkeypatch.undo()
    with llm:
        assert 2 <= len(opened) <= survey.SAMPLED_ENTRIES
        assert adapters_that_fit(llm) == 18
        assert "for 18 adapters" in caplog.text
        with pytest.warns(ManyLoraWarning, match="records its own scale"):  # on first use, and not at the start
            llm.generate(prompts(*[3] * 16), sampled(4), [f"{index:04}" for index in range(1, 17)])
        stats = llm._engine.stats()
        assert (stats.adapter_evictions, stats.adapter_limited_steps) == (0, 0)
        assert stats.adapter_bytes_used > 0.3 * 10**8


def test_with_no_adapters_at_hand_only_the_room_is_stated(zoo, tmp_path):
    for adapters in (None, tmp_path):
        with zoo.engine(adapters=adapters, adapter_cache_bytes="5MB") as llm:
            assert llm._engine.adapter_room == "5.0 MB on each rank"


@pytest.mark.thorough
def test_a_bucket_is_sized_like_a_folder_with_no_download(zoo, s3, downloads, monkeypatch):
    monkeypatch.setattr(survey, "_PATIENCE_SECONDS", 60)
    s3.upload(zoo.folder, "few")
    with zoo.engine(adapters=f"{s3.root}/few", adapter_cache_bytes="50MB") as remote:
        with zoo.engine(adapter_cache_bytes="50MB") as local:
            assert adapters_that_fit(remote) == adapters_that_fit(local)
        assert not list(downloads.rglob("*.safetensors"))


@pytest.mark.parametrize(("rows", "is_limited"), [(8, True), (2, False)])
def test_the_engine_says_when_room_for_adapters_limits_the_batch(zoo, llm, caplog, rows, is_limited):
    size = llm._engine._registry.find("wide").size.bytes
    adapters = {str(index): zoo.adapters["wide"] for index in range(6)}
    with zoo.engine(adapters=adapters, adapter_cache_bytes=2 * size, max_batch_size=rows) as engine:
        assert (engine._engine.stats().adapter_limited_steps, adapters_that_fit(engine)) == (0, 2)
        engine.generate(prompts(*[3] * 6), sampled(20), list(adapters))
        steps = engine._engine.stats().adapter_limited_steps
    assert (steps >= 20, caplog.text.count("limits the batch")) == (is_limited, is_limited)
