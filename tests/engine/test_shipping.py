"""Ranks that cannot see the files. test_hosts_ray.py hides them for real."""

import os
import queue
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import prompts, sampled

from manylora import ManyLoraError
from manylora.cluster.deploy.shipping import Shipper
from manylora.protocol.wire import Channel
from manylora.storage.tensors import File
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


def test_only_the_named_version_of_a_file_counts_as_here(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    file = opened(path)
    assert shipping.is_here(file)
    os.utime(path, (1, 1))
    assert not shipping.is_here(file)
    path.unlink()
    assert not shipping.is_here(file)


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
