"""Log-probabilities in OpenAI's two shapes, which name a token by its text."""

import codecs
import re
from collections.abc import Iterable, Sequence
from typing import Any

from manylora.frontend.text import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}

Row = tuple[int, float | None, dict[int, float]]  # a token, its log-probability, and the top alternatives


class Spelling:
    """Gives a token's text and bytes. Part of a character reads `bytes:\\xe7`, and an unknown token `token_id:7`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, tuple[str, bytes]] = {}

    def __call__(self, token: int) -> tuple[str, bytes]:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> tuple[str, bytes]:
        if self.tokenizer is None or (piece := self.tokenizer.backend.convert_ids_to_tokens(token)) is None:
            return f"token_id:{token}", b""
        decode = self.tokenizer.decode
        text = decode([token, token])[len(decode([token])) :]  # decoded alone, a token may lose its leading space
        if "\ufffd" in text and re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            data = bytes.fromhex(piece[3:5])
        elif "\ufffd" in text and all(character in _BYTE_OF for character in piece):
            data = bytes(_BYTE_OF[character] for character in piece)
        else:
            return text or piece, text.encode()  # a special token adds nothing to the text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def rows(tokens: list[int], logprobs: Sequence[float | None], top: Sequence[dict[int, float]] | None) -> list[Row]:
    return list(zip(tokens, logprobs, top or [{}] * len(tokens), strict=True))


def _ranked(top: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(top.items(), key=lambda item: -item[1])


def chat_logprobs(spell: Spelling, tokens: Iterable[Row]) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        text, data = spell(token)
        return {"token": text, "logprob": max(logprob or 0.0, _LOWEST), "bytes": list(data) or None}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in _ranked(top)]}
        for token, logprob, top in tokens
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(spell: Spelling, scored: Iterable[dict[int, float] | None], top: int) -> list[Any]:
    """vLLM's shape. A prompt's own token has no rank if it is not among the top ones."""

    def entries(values: dict[int, float]) -> dict[str, Any]:
        return {
            str(token): {
                "logprob": max(value, _LOWEST),
                "rank": rank if rank <= top else None,
                "decoded_token": spell(token)[0],
            }
            for rank, (token, value) in enumerate(_ranked(values), 1)
        }

    return [each and entries(each) for each in scored]


class TextLogprobs:
    """Formats one answer's log-probabilities for /v1/completions, chunk by chunk. `offset` counts its characters."""

    def __init__(self, spell: Spelling) -> None:
        self._spell, self._decoder, self.offset = spell, codecs.getincrementaldecoder("utf-8")("replace"), 0

    def __call__(self, tokens: Iterable[Row]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in tokens:
            text, data = self._spell(token)
            named: dict[str, float] = {}
            for other, value in _ranked(top if logprob is None else top | {token: logprob}):
                named.setdefault(self._spell(other)[0], max(value, _LOWEST))
            values = (text, logprob and max(logprob, _LOWEST), named or None, self.offset)
            for column, cell in zip(columns.values(), values, strict=True):
                column.append(cell)
            self.offset += len(self._decoder.decode(data))
        return columns
