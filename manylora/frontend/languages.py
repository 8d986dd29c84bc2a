"""Finds a translation model's language codes in its tokenizer, and marks sources and targets with them."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from manylora.errors import ManyLoraError, show, some

_ADDED_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")  # NLLB's fra_Latn, and mBART's fr_XX
_SOURCE_CODE = re.compile(r">>([^<>]{1,40})<<")  # Marian's


class Languages:
    """NLLB, M2M100 and mBART mark a source with its own language. Marian marks it with the language to produce."""

    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is transformers' object. It is never changed, since requests share it."""
        self._is_marian = hasattr(tokenizer, "spm_target")
        if self._is_marian:
            codes = (_SOURCE_CODE.fullmatch(token) for token in tokenizer.encoder)
            self._tokens = {code[1]: tokenizer.encoder[code[0]] for code in codes if code}
        else:
            added = {str(text): token for token, text in tokenizer.added_tokens_decoder.items()}
            self._tokens = {code: token for code, token in added.items() if _ADDED_CODE.fullmatch(code)}
            self._tokens |= getattr(tokenizer, "lang_code_to_id", {})
        self.ids = frozenset(self._tokens.values())
        self.usual_target: str | None = getattr(tokenizer, "tgt_lang", None)
        # The languages of a Marian model that need no mark.
        self._fixed = {
            side: (getattr(tokenizer, f"{side}_lang", None) or "").replace("+", " ").split()
            for side in ("source", "target")
        }
        empty = [] if self._is_marian else tokenizer.encode("")
        self._place = next((place for place in (0, -1) if empty and empty[place] in self.ids), None)

    @property
    def mark_comes_last(self) -> bool:
        return self._place == -1

    def marked(self, tokens: list[int], side: str, code: str | None) -> list[int]:
        """Returns an encoded text with the mark of this language, in place of the one that the tokenizer gave it."""
        if code is None:
            return tokens
        if self._is_marian:
            _check(side, code, self._fixed[side])
            return tokens
        token = self._token(side, code)
        if self._place is None:
            raise ManyLoraError(f"{side}_language is {show(code)}, but the tokenizer marks no text with its language")
        return [token, *tokens[1:]] if self._place == 0 else [*tokens[:-1], token]

    def check_written_code(self, text: str) -> None:
        """Refuses an unknown `>>code<<` at the start of a source, which Marian's tokenizer would turn into <unk>."""
        if self._is_marian and self._tokens and (written := _SOURCE_CODE.match(text)):
            self._token("target", written[1])

    def directed(self, source: list[int], code: str | None) -> list[int]:
        """Returns the source with the mark that asks a Marian model for this language."""
        if code is None or not self._is_marian:
            return source
        if not self._tokens:
            _check("target", code, self._fixed["target"])
            return source
        token = self._token("target", code.removeprefix(">>").removesuffix("<<"))
        if source[0] in self.ids and source[0] != token:
            raise ManyLoraError(f"target_language is {show(code)}, but the prompt begins with another language's code")
        return source if source[0] == token else [token, *source]

    def first_token(self, code: str | None) -> int | None:
        """Returns the token with which the decoder begins a text in this language, if there is one."""
        return None if code is None or self._is_marian else self._token("target", code)

    def _token(self, side: str, code: str) -> int:
        _check(side, code, self._tokens)
        return int(self._tokens[code])


def _check(side: str, code: str, known: Collection[str]) -> None:
    if code in known:
        return
    if not known:
        raise ManyLoraError(f"{side}_language is {show(code)}, but the tokenizer has no language codes; leave it out")
    near = [each for each in known if each.lower().startswith(code.lower())] or difflib.get_close_matches(code, known)
    advice = f"; did you mean {some(near)}?" if near and len(known) > 1 else ""
    raise ManyLoraError(f"the {side} language {show(code)} is unknown; the model has {some(sorted(known))}{advice}")
