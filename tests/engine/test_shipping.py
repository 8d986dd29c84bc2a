"""Ranks that cannot see the files. test_hosts_ray.py hides them for real."""

import os
import queue
import shutil
import socket
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import prompts, sampled

from manylora import ManyLoraError
from manylora.cluster.deploy.shipping import Shipper
from manylora.protocol.wire import Channel
from manylora.storage.identity import File
from manylora.worker.comm import shipping


@pytest.fixture
def hidden(monkeypatch):
    """The bytes of every parcel."""
    sizes, read = [], Shipper._read
    monkeypatch.setattr(shipping, "is_here", lambda _: False)
    monkeypatch.setattr(shipping, "PARCEL_BYTES", 5000)
    monkeypatch.setattr(Shipper, "_read", lambda *args: (data := read(*args), sizes.append(len(data)))[0])
    return sizes


def opened(path):
    with path.open("rb") as file:
        return File.opened_as(path, file.fileno())


def test_ranks_are_sent_their_own_slices(zoo, hidden):
    with zoo.engine(pp=3):
        stored = sum(file.stat().st_size for file in zoo.model.glob("*.safetensors"))
        assert 0.9 * stored < sum(hidden) < 1.2 * stored  # both ends hold the tied embedding
        assert max(hidden) == 5000
    with zoo.engine(tp=2, pp=2) as llm:
        zoo.check(llm)


def test_an_adapter_that_changed_or_is_slow_harms_no_other_request(zoo, hidden, monkeypatch, tmp_path):
    asked, released, read = threading.Event(), threading.Event(), File.read_into
    weights = zoo.copy("one", tmp_path) / "adapter_model.safetensors"

    def slowly(self, pieces):
        asked.set()
        released.wait(60)
        read(self, pieces)

    def answer():
        with pytest.raises(ManyLoraError, match=r"adapter 'one'.* has changed since it was opened"):
            llm.generate(prompts(5), sampled(), "one")

    with zoo.engine(adapters=tmp_path, pp=2) as llm:
        expected = llm.generate(prompts(5), sampled())[0].outputs
        monkeypatch.setattr(File, "read_into", slowly)
        (waiting := threading.Thread(target=answer)).start()
        assert asked.wait(60)
        assert llm.generate(prompts(5), sampled())[0].outputs == expected
        assert waiting.is_alive()
        os.utime(weights, (1, 1))
        released.set()
        waiting.join()


def read_on_a_rank(file, **options):
    """What a rank reads of the whole file, if the front end answers every fetch with question marks."""
    target = bytearray(file.size)
    reachable = shipping.ReachableFile(file, lambda _: shipping.Parcel(b"?" * file.size), **options)
    reachable.read_into([(memoryview(target), 0)])
    return target


def test_a_rank_reads_only_the_named_version_of_a_file_itself(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    file = opened(path)
    assert read_on_a_rank(file) == b"old"
    for contents, of_a_model in ((b"old", b"old"), (b"new", b"???")):  # as on a node with a copy of its own
        (copy := tmp_path / "copy").write_bytes(contents)
        shutil.copystat(path, copy)
        copy.replace(path)
        assert (read_on_a_rank(file), read_on_a_rank(file, may_be_a_copy=True)) == (b"???", of_a_model)
    path.unlink()
    assert read_on_a_rank(file, may_be_a_copy=True) == b"???"


def overwrite(weights, other):
    shutil.copy2(other, weights)


def rename_over(weights, other):
    other.replace(weights)


def overwrite_and_delete(weights, other):
    overwrite(weights, other)
    weights.unlink()


def only_touch_the_inode(weights, other):
    weights.chmod(0o400)
    other.with_name("link").hardlink_to(weights)


@pytest.mark.parametrize(
    ("change", "keeps_open", "goes_on"),
    [
        (overwrite, True, False),
        (overwrite_and_delete, True, False),
        (rename_over, True, True),
        (rename_over, False, False),
        (only_touch_the_inode, True, True),
        (only_touch_the_inode, False, True),
    ],
)
def test_a_versions_bytes_never_change(zoo, tmp_path, monkeypatch, change, keeps_open, goes_on):
    """The other file has the same size and time, and differs in one number, which no sample would find."""
    weights, other = zoo.copy("wide", tmp_path) / "adapter_model.safetensors", tmp_path / "other"
    shutil.copy(weights, other)
    with other.open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(struct.pack("f", 9))
    shutil.copystat(weights, other)
    assert opened(weights).sample == opened(other).sample
    if not keeps_open:
        monkeypatch.setattr("resource.getrlimit", lambda _: (0, 0))
    size = weights.stat().st_size
    with zoo.engine(
        adapters={"own": weights.parent, "next": zoo.adapters["wide"]}, adapter_cache_bytes=2 * size
    ) as llm:
        expected = llm.generate(prompts(9), sampled(), "own")
        llm.generate(prompts(9), sampled(), "next")
        evictions = llm._engine.stats().adapter_evictions
        change(weights, other)
        if goes_on:
            assert llm.generate(prompts(9), sampled(), "own") == expected
        else:
            with pytest.raises(ManyLoraError, match="has changed since it was opened"):
                llm.generate(prompts(9), sampled(), "own")
        assert llm._engine.stats().adapter_evictions == evictions + 1


def test_a_file_that_no_command_named_is_not_sent(tmp_path):
    (path := tmp_path / "notes").write_text("private")
    fetches = queue.SimpleQueue()
    fetches.put(shipping.Fetch(opened(path), ((0, 7),)))
    fetches.put(None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Shipper().serve(Channel(ours), fetches)
        parcel = Channel(theirs).receive()
    assert not parcel.data
    assert "no model's or adapter's file" in parcel.error


@given(st.lists(st.tuples(st.integers(0, 20_000), st.integers(0, 12_000)), max_size=6))
def test_any_ranges_arrive_in_place(hidden, tmp_path, ranges):
    (path := tmp_path / "weights").write_bytes(data := os.urandom(32_000))
    shipper, targets = Shipper(), [bytearray(length) for _, length in ranges]
    shipper.note(file := opened(path))
    reachable = shipping.ReachableFile(file, lambda fetch: shipping.Parcel(shipper._read(fetch)))
    reachable.read_into((memoryview(target), offset) for target, (offset, _) in zip(targets, ranges, strict=True))
    assert targets == [data[offset : offset + length] for offset, length in ranges]
