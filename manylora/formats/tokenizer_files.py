"""Copies a folder's tokenizer and chat template into memory, because the folder may later change or vanish."""

import hashlib
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.storage.files import Source, reading

MAX_FILE_BYTES = 256 << 20
TEMPLATE_FILE = "chat_template.jinja"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_SETTINGS = ("tokenizer_config.json", "merges.txt", "added_tokens.json", "special_tokens_map.json", TEMPLATE_FILE)
TOKENIZER_PATTERNS = ["config.json", *_VOCABULARIES, *_SETTINGS]


@dataclass(frozen=True, eq=False)
class TokenizerFiles:
    """A tokenizer's files by name. Identical ones share an object, since trainers save a copy with each adapter."""

    folder: Path
    contents: dict[str, bytes]
    model_config: bytes | None = None  # config.json of the model that the tokenizer was taken from


_known: weakref.WeakValueDictionary[bytes, TokenizerFiles] = weakref.WeakValueDictionary()


def _read(file: Path) -> bytes:
    with reading(file):
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ManyLoraError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a tokenizer")
        return file.read_bytes()


def read_tokenizer_files(folder: Path | None) -> TokenizerFiles | None:
    """Returns the folder's tokenizer files, or None if it has no vocabulary."""
    if folder is None or not any((folder / name).exists() for name in _VOCABULARIES):
        return None
    contents = {name: _read(folder / name) for name in (*_VOCABULARIES, *_SETTINGS) if (folder / name).exists()}
    digest = b"".join(name.encode() + hashlib.sha256(data).digest() for name, data in contents.items())
    return _known.setdefault(digest, TokenizerFiles(folder, contents))


def read_chat_template(source: Source) -> str:
    """Returns a chat template, given either its Jinja source or the path of a file that holds it."""
    if isinstance(source, str) and ("{{" in source or "{%" in source):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ManyLoraError(f"chat_template is {show(source)}; expected a Jinja template, or the path of one")
    try:
        return _read(Path(source)).decode("utf-8-sig")
    except ValueError as error:
        raise ManyLoraError(f"cannot read the chat template {source}: {error}; save it as UTF-8") from None
