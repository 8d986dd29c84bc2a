"""Drafts with no model: what followed a sequence's last tokens before, in its own text or in an earlier answer."""

from array import array

import numpy as np

from manylora.cluster.decoding.speculation import Guess
from manylora.cluster.scheduling.blocks import Tokens
from manylora.cluster.scheduling.sequence import Sequence

_SEARCHED_TOKENS = 1 << 16  # at the end of a sequence
_HISTORY_TOKENS = 1 << 19  # each takes 28 bytes, so the history has 14 MiB
_TABLE_BITS = 21
_KEY_LENGTHS = (2, 4, 8)  # of the runs under which the history files a position
_END = -1  # follows each answer in the history
_MULTIPLIER, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1


class NgramDrafter:
    def __init__(self, shortest: int, longest: int) -> None:
        """It compares between `shortest` and `longest` tokens, and takes the latest of the longest matches."""
        self._shortest = shortest
        self._longest = longest
        self._history = _History()

    def guess(self, sequence: Sequence, limit: int) -> Guess:
        tokens = sequence.tokens[-_SEARCHED_TOKENS:]
        own = self._in_own_text(sequence.group.source + tokens, limit)
        if own.evidence >= min(self._longest, _KEY_LENGTHS[-1]):
            return own
        earlier = self._history.find(_owner(sequence), tokens[-self._longest :], limit)
        return earlier if earlier.evidence > max(own.evidence, self._shortest - 1) else own

    def remember(self, sequence: Sequence) -> None:
        first = max(0, sequence.sampling.prompt_length - _KEY_LENGTHS[-1])  # so that an answer's start is found too
        self._history.add(_owner(sequence), sequence.tokens[first:][-_SEARCHED_TOKENS:])

    def _in_own_text(self, tokens: Tokens, limit: int) -> Guess:
        data, size = tokens.tobytes(), tokens.itemsize
        length, matched, after, end = self._shortest, 0, 0, len(data) - size
        while length < len(tokens) and (found := data.rfind(data[-length * size :], 0, end)) >= 0:
            end = found + length * size
            if found % size:  # it straddles two tokens
                end -= 1
                continue
            matched, after = length, end // size
            if length == self._longest:
                break
            length = min(2 * length, self._longest)
        # A match near the end is a loop, which goes on as it began.
        following = tokens[after : after + limit] if matched else ()
        return Guess(tuple(following[i % len(following)] for i in range(limit if following else 0)), matched)


def _owner(sequence: Sequence) -> int:
    """Returns the key under which answers are shared: the tenant, the salt and the adapter's name.

    A new version with another vocabulary gets another key, since it may have no embedding for the old one's tokens.
    """
    adapter = sequence.group.adapter
    return hash((sequence.group.owner.salt, adapter and (adapter.name, adapter.vocab_size))) & _WORD


class _History:
    """The latest answers, in a ring. A hash table, which forgets on collisions, has where each run last ended."""

    def __init__(self) -> None:
        self._tokens = array("i", [_END]) * _HISTORY_TOKENS
        self._owners = np.zeros(_HISTORY_TOKENS, np.uint64)
        self._table = np.zeros(1 << _TABLE_BITS, np.int32)
        self._next = 0

    def add(self, owner: int, tokens: Tokens) -> None:
        start = self._next if self._next + len(tokens) < _HISTORY_TOKENS else 0
        self._next = start + len(tokens) + 1
        self._tokens[start : self._next] = tokens + array("i", [_END])
        self._owners[start : self._next] = owner
        values, keys = np.array(tokens, np.uint64), np.full(len(tokens), owner, np.uint64)  # by the run's last token
        for length in range(1, min(_KEY_LENGTHS[-1], len(tokens)) + 1):
            keys[length - 1 :] = (keys[length - 1 :] + values[: len(values) - length + 1]) * np.uint64(_MULTIPLIER)
            if length in _KEY_LENGTHS:
                self._table[keys[length - 1 :] >> np.uint64(64 - _TABLE_BITS)] = np.arange(start + length, self._next)

    def find(self, owner: int, tail: Tokens, limit: int) -> Guess:
        key, matched, after = owner, 0, 0
        for length, token in enumerate(tail[: -_KEY_LENGTHS[-1] - 1 : -1], 1):
            key = (key + token) * _MULTIPLIER & _WORD
            if length in _KEY_LENGTHS:
                end = int(self._table[key >> 64 - _TABLE_BITS])
                if self._tokens[end - length : end] != tail[-length:] or self._owners[end - 1] != owner:
                    break
                matched, after = length, end
        following = self._tokens[after : after + limit].tolist() if matched else []
        following = following[: following.index(_END)] if _END in following else following
        return Guess(tuple(following), matched if following else 0)
