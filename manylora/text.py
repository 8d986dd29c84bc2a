"""Text to tokens and back."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError, show
from manylora.formats.files import Source, reading

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_SETTINGS_FILES = ("tokenizer_config.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_PATTERNS = ["config.json", *_VOCABULARY_FILES, *_SETTINGS_FILES, _TEMPLATE_FILE]
_UNFINISHED = "\ufffd"  # what a decoder makes of the first bytes of a character
_CONTEXT_TOKENS = 4  # decoders drop a text's leading space, so a token is decoded after some that came before it


class Tokenizer:
    def __init__(self, folder: Path | None) -> None:
        if folder is None or not any((folder / name).exists() for name in _VOCABULARY_FILES):
            raise ManyLoraError(f"{folder} holds no tokenizer; name one with tokenizer=..., or give token ids")
        from transformers import AutoTokenizer

        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise ManyLoraError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        self._decode = getattr(self._inner, "backend_tokenizer", self._inner).decode  # without the slow wrapper
        self.eos_token_id: int | None = self._inner.eos_token_id
        self._lock = threading.Lock()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ManyLoraError(f"the text is not valid Unicode at character {error.start}") from None
        with self._lock:
            return list(self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._decode(tokens, skip_special_tokens=True))

    @property
    def chat_template(self) -> Any:
        return self._inner.chat_template

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], template: str | None) -> list[int]:
        try:
            text = self._inner.apply_chat_template(
                list(messages), chat_template=template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, run in Jinja's sandbox, and may raise anything
            raise ManyLoraError(f"the chat template refused {show(messages)}: {error}") from None
        return self.encode(text, add_special_tokens=False)


class Tokenizers:
    """The model's tokenizer, and those that adapters bring. Each is loaded on first use, and identical ones once."""

    def __init__(self, model_folder: Path | None, chat_template: str | None, *, adapters_bring_their_own: bool) -> None:
        self._model_folder, self._chat_template = model_folder, chat_template
        self._adapters_bring_their_own = adapters_bring_their_own
        self._by_digest: dict[bytes, Tokenizer | ManyLoraError] = {}
        self._digest = functools.lru_cache(4096)(lambda folder, version: _digest(folder))
        self._lock = threading.Lock()

    def find(self, adapter_folder: Path | None, version: int) -> Tokenizer | ManyLoraError:
        """The error is for the caller to raise, and only if it needs text."""
        with self._lock:
            folder = self._model_folder
            if adapter_folder and self._adapters_bring_their_own and self._digest(adapter_folder, version):
                folder = adapter_folder
            digest = self._digest(folder, version if folder is adapter_folder else 0)
            if digest not in self._by_digest:
                try:
                    self._by_digest[digest] = Tokenizer(folder)
                except ManyLoraError as error:
                    self._by_digest[digest] = error
            return self._by_digest[digest]

    def has_chat_template(self) -> bool:
        return bool(self._chat_template or (isinstance(model := self.find(None, 0), Tokenizer) and model.chat_template))

    def chat_template(self, adapter_folder: Path | None, tokenizer: Tokenizer) -> str | None:
        """The user's, else the adapter's, else the model's. None means the tokenizer's own."""
        if self._chat_template:
            return self._chat_template
        if adapter_folder and (file := adapter_folder / _TEMPLATE_FILE).exists():
            return read_chat_template(file)
        if tokenizer.chat_template:
            return None
        model = self.find(None, 0)
        if isinstance(model, Tokenizer) and isinstance(model.chat_template, str):
            return model.chat_template
        raise ManyLoraError("the tokenizer has no chat template; give one with chat_template=..., or use generate")


def read_chat_template(source: Source) -> str:
    """Jinja source, or the path of a file that holds it."""
    if isinstance(source, str) and ("{{" in source or "{%" in source):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ManyLoraError(f"chat_template is {show(source)}; expected a Jinja template, or the path of one")
    try:
        with reading(source):
            return Path(source).read_text("utf-8-sig")
    except ValueError as error:
        raise ManyLoraError(f"cannot read the chat template {source}: {error}; save it as UTF-8") from None


def _digest(folder: Path | None) -> bytes:
    """Empty where the folder has no vocabulary of its own."""
    if folder is None or not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return b""
    digest = hashlib.sha256()
    for name in (*_VOCABULARY_FILES, *_SETTINGS_FILES, _TEMPLATE_FILE):
        if (file := folder / name).exists():
            with reading(file):
                digest.update(name.encode() + file.read_bytes())
    return digest.digest()


class TextStream:
    """An answer's text, a token at a time. It holds back half a character, and what may become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        self._context = prompt[-_CONTEXT_TOKENS:]
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens' text that have been handled
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: list[int], *, is_last: bool, may_stop: bool = True) -> str:
        """The text that is now certain."""
        new = self._decode_more(tokens, is_last)
        text = self._held + new
        # The stop string that ends first wins, and it must end in the new text.
        starts = [(text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stop if may_stop]
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            self.has_stopped = True
            return text[: min(found)[1]]
        longest = 0 if is_last else min(len(text), max(map(len, self._stop), default=0))
        held = next((n for n in range(longest, 0, -1) if any(stop.startswith(text[-n:]) for stop in self._stop)), 0)
        self._held = text[len(text) - held :]
        return text[: len(text) - held]

    def _decode_more(self, tokens: list[int], is_last: bool) -> str:
        self._pending += tokens
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        certain = text if is_last else text.rstrip(_UNFINISHED)
        new, self._given = certain[self._given :], max(self._given, len(certain))
        if text and certain == text:
            self._context, self._pending, self._given = self._pending, [], 0
        return new
