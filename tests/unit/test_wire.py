import itertools
import socket
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylora.protocol.commands import OpenRow, Sampling
from manylora.protocol.wire import Channel, encode


@pytest.fixture
def ends():
    channels = [Channel(end) for end in socket.socketpair()]
    yield channels
    for channel in channels:
        channel.close()


def test_records_arrive_whole(ends):
    sampling = Sampling(prompt_length=3, seed=2**64 - 1, logit_bias={7: float("-inf")}, stop_token_ids=(1, 2))
    ends[0].send(OpenRow(1, -1, sampling, np.arange(6, dtype=np.int32).reshape(3, 2).T))
    row = ends[1].receive()
    assert (row.sampling, row.history.tolist()) == (sampling, [[0, 2, 4], [1, 3, 5]])


def test_a_peer_that_reads_nothing_times_out(ends):
    with pytest.raises(TimeoutError):
        ends[0].send_within(bytes(1 << 24), 0.05)


def receive(data):
    left, right = socket.socketpair()
    with left, right:
        left.sendall(data)
        left.shutdown(socket.SHUT_WR)
        return Channel(right).receive()


@pytest.mark.parametrize(
    "message",
    [
        {"@": "Popen", "args": "true"},
        {"@": "OpenRow", "surprise": 1},
        {"@": "array", "dtype": "|O", "shape": [1], "data": bytes(8)},
        {"@": "array", "dtype": "<i4", "shape": [3], "data": bytes(8)},
    ],
    ids=str,
)
def test_only_registered_records_and_plain_arrays_are_built(message):
    with pytest.raises(ConnectionError, match="unreadable message"):
        receive(encode(message))


@given(st.data())
def test_a_message_that_is_cut_short_or_has_more_behind_it_is_refused(data):
    whole = encode(Sampling(prompt_length=3))
    end, junk = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.binary(min_size=1))
    for damaged in (whole[:end], framed(whole[4:end]), framed(whole[4:] + junk)):
        with pytest.raises(ConnectionError):
            receive(damaged)


def framed(body):
    return struct.pack("<I", len(body)) + body


@given(st.lists(st.integers(1, 300), min_size=1))
def test_messages_arrive_whole_however_their_bytes_are_split(sizes):
    sent = [Sampling(prompt_length=length) for length in range(4)]
    data, received = b"".join(map(encode, sent)), []
    left, right = socket.socketpair()
    with left, right:
        channel = Channel(right)
        for size in itertools.cycle(sizes):
            if not data:
                break
            left.sendall(data[:size])
            data = data[size:]
            received += channel.receive_available()
    assert received == sent


def test_any_text_arrives_as_it_was_sent():
    assert receive(encode(text := "é \ud800 \udcff")) == text
