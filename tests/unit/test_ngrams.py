import random
from array import array
from types import SimpleNamespace

from manylora.cluster.decoding import ngrams
from manylora.cluster.decoding.ngrams import NgramDrafter


def sequence(tokens, salt=b"", source=()):
    group = SimpleNamespace(owner=SimpleNamespace(salt=salt), adapter=None, source=array("i", source))
    return SimpleNamespace(tokens=array("i", tokens), group=group, sampling=SimpleNamespace(prompt_length=0))


def test_the_latest_of_the_longest_matches_is_continued():
    guess = NgramDrafter(1, 4).guess
    assert guess(sequence([1, 2, 3, 4, 5, 9, 2, 7, 1, 2]), 3) == ((3, 4, 5), 2)
    assert guess(sequence([2, 3, 4, 2, 7, 1, 2]), 2) == ((7, 1), 1)
    assert guess(sequence([8, 1, 2, 1, 2]), 5) == ((1, 2, 1, 2, 1), 2)
    assert guess(sequence([0, 5, 6], source=[5, 6, 7, 8]), 2) == ((7, 8), 2)
    assert guess(sequence([256, 0, 7, 1]), 2) == ((), 0)  # the bytes of 1 lie across the first two tokens
    assert NgramDrafter(3, 4).guess(sequence([1, 2, 3, 1, 2]), 2) == ((), 0)


def test_the_history_is_bounded_and_never_leads_into_another_salts_answer(monkeypatch):
    monkeypatch.setattr(ngrams, "_HISTORY_TOKENS", 200)
    monkeypatch.setattr(ngrams, "_TABLE_BITS", 9)
    rng, drafter, found = random.Random(0), NgramDrafter(2, 16), 0
    for _ in range(2000):
        salt = rng.randrange(3)  # all have tokens 0 to 2, and each has two of its own
        tokens = rng.choices([0, 1, 2, 10 + salt, 20 + salt], k=rng.randint(1, 40))
        guess = drafter._history.find(ngrams._owner(own := sequence(tokens, bytes([salt]))), own.tokens, 8)
        assert set(guess.tokens) <= {0, 1, 2, 10 + salt, 20 + salt}
        found += bool(guess.tokens)
        drafter.remember(own)
    assert found > 500
    assert len(drafter._history._tokens) == 200
