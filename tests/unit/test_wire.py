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


@given(st.binary(max_size=30), st.integers(0, 40))
def test_other_bytes_never_build_an_unknown_object(junk, length):
    for data in (struct.pack("<I", length) + junk, encode({"@": "Popen", "args": junk})):
        left, right = socket.socketpair()
        with left, right:
            left.sendall(data)
            left.shutdown(socket.SHUT_WR)
            try:
                message = Channel(right).receive()
            except ConnectionError:
                message = None
        assert type(message).__module__.startswith(("builtins", "msgpack"))
