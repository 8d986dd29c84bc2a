"""Text to tokens and back."""

import codecs
import contextlib
import functools
import json
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError, show, warn
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.tokenizer_files import TokenizerFiles, read_chat_template, read_tokenizer_files
from manylora.formats.vocabularies import holds_tokenizer, loadable, open_tokenizer
from manylora.protocol.processes import collector_paused
from manylora.storage.files import Source, read_json

_UNFINISHED = "\ufffd"  # what a decoder makes of the first bytes of a character
CONTEXT_TOKENS = 4  # decoders drop a text's leading space, so a token is decoded after some that came before it


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    load = functools.partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False, local_files_only=True)
    # A model's own config class takes seconds to import, and matters only where the tokenizer names no class.
    with contextlib.suppress(Exception):
        settings, model = (read_json(folder / name) for name in ("tokenizer_config.json", "config.json"))
        if settings.get("tokenizer_class") and not settings.get("auto_map"):
            return load(config=PreTrainedConfig(**{key: model.get(key, "") for key in ("model_type", "model_name")}))
    return load()


class Tokenizer:
    def __init__(self, files: TokenizerFiles, model_config: bytes) -> None:
        """`model_config` names the tokenizer's class where the tokenizer's own files do not."""
        try:
            with collector_paused(), tempfile.TemporaryDirectory() as folder:
                for name, data in (loadable(files) | {"config.json": files.model_config or model_config}).items():
                    Path(folder, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
                self._inner = _load(Path(folder))
        except Exception as error:  # the tokenizers library raises plain Exceptions
            cause = " ".join(str(error).split())
            raise ManyLoraError(f"cannot load the tokenizer in {files.folder}: {cause}") from None
        self._decode = getattr(self._inner, "backend_tokenizer", self._inner).decode  # without the slow wrapper
        self._texts: dict[int, str] = {}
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
        if len(tokens) != 1:
            return str(self._decode(tokens, skip_special_tokens=True))
        if (text := self._texts.get(tokens[0])) is None:  # a stream asks for each token's own text
            text = self._texts[tokens[0]] = self._decode(tokens, skip_special_tokens=True)
        return text

    @property
    def backend(self) -> Any:
        """The tokenizer object of transformers."""
        return self._inner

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
    """The model's tokenizer, and those that adapters bring. Each is loaded on first use."""

    def __init__(self, model: Checkpoint, chosen: Source | None, chat_template: Source | None) -> None:
        """`chosen` is a tokenizer that the user has named. It replaces the model's and every adapter's."""
        folder, self._model = model.folder if chosen is None else None, model
        self._files, self._chosen = model.tokenizer or read_tokenizer_files(folder), chosen
        if chosen is not None:
            self._files = open_tokenizer(chosen) if holds_tokenizer(chosen) else None
        self._chat_template = None if chat_template is None else read_chat_template(chat_template)
        has_config = folder is not None and (folder / "config.json").exists()
        self._config = json.dumps(read_json(folder / "config.json").values if folder and has_config else {}).encode()
        self._loaded: weakref.WeakKeyDictionary[TokenizerFiles, Tokenizer | str] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def find(self, adapter: Adapter | None) -> Tokenizer | ManyLoraError:
        """The adapter's tokenizer, else the model's. An error is returned, for callers that need text to raise."""
        files = (adapter.tokenizer if adapter and self._chosen is None else None) or self._files
        if files is None:
            model = self._model
            place = self._chosen or model.folder or model.names[0]
            hint = f" (it was trained with {show(model.tokenizer_name)})" if model.tokenizer_name else ""
            return ManyLoraError(
                f"{place} holds no tokenizer{hint}; name one with --tokenizer (in Python, "
                "tokenizer=...), or give token ids"
            )
        if files not in self._loaded:
            with self._lock:
                try:
                    self._loaded[files] = self._loaded.get(files) or Tokenizer(files, self._config)
                except ManyLoraError as error:
                    self._loaded[files] = str(error)
                    warn(f"{error}. Token ids still work, but answers will have no text")
        found = self._loaded[files]
        return ManyLoraError(found) if isinstance(found, str) else found

    def has_chat_template(self) -> bool:
        return bool(self._chat_template or (isinstance(model := self.find(None), Tokenizer) and model.chat_template))

    def chat_template(self, adapter: Adapter | None, tokenizer: Tokenizer) -> str | None:
        """The user's template, else the adapter's, else the model's. None means the tokenizer's own."""
        if (chosen := self._chat_template or (adapter.chat_template if adapter else None)) or tokenizer.chat_template:
            return chosen
        if isinstance(model := self.find(None), Tokenizer) and isinstance(model.chat_template, str):
            return model.chat_template
        raise ManyLoraError("the tokenizer has no chat template; give one with chat_template=..., or use generate")


class TextStream:
    """An answer's text, a token at a time. It holds back half a character, and what may become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        self._context = prompt[-CONTEXT_TOKENS:]
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._given = 0  # characters of the pending tokens' text that have been handled
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: list[int], *, is_last: bool, may_stop: bool = True) -> str:
        """Adds tokens, and returns the new text that is now certain."""
        new = self._decode_more(tokens, is_last)
        if not self._stop:
            return new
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
        whole = self._decode(self._context + self._pending + tokens)
        if len(tokens) > 1 and _UNFINISHED in whole:  # some decoders let a stray byte spoil the characters beside it
            first = "".join([self._decode_more([token], False) for token in tokens[:-1]])
            return first + self._decode_more(tokens[-1:], is_last)
        self._pending += tokens
        text = whole[len(self._decode(self._context)) :]
        certain = text if is_last else text.rstrip(_UNFINISHED)
        new, self._given = certain[self._given :], max(self._given, len(certain))
        if text and certain == text:
            self._context, self._pending, self._given = self._pending, [], 0
        return new
