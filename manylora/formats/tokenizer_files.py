"""Copies a folder's tokenizer and chat template into memory, because the folder may later change or vanish."""

import functools
import json
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError, show
from manylora.storage.files import Source, parse_json, reading

MAX_FILE_BYTES = 256 << 20
TEMPLATE_FILE, SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"
_ADDED_FILE, _SPECIAL_FILE = "added_tokens.json", "special_tokens_map.json"
SETTINGS_FILES = (SETTINGS_FILE, _ADDED_FILE, _SPECIAL_FILE)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_FOR_TRANSLATION = ("sentencepiece.bpe.model", "source.spm", "target.spm", "target_vocab.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_FOR_TRANSLATION, *SETTINGS_FILES, TEMPLATE_FILE)
TOKENIZER_PATTERNS = ["config.json", *TOKENIZER_FILES]
_NOT_FOR_ENCODING = ("chat_template", "padding_side", "truncation_side", "model_max_length")


@dataclass(eq=False)
class _Shared:
    """Holds a file's bytes, which cannot have a weak reference themselves."""

    data: bytes


@dataclass(frozen=True, eq=False)
class TokenizerFiles:
    """A tokenizer's files by name. Identical ones share an object, since trainers save a copy with each adapter."""

    folder: Path
    contents: dict[str, bytes]
    model_config: bytes | None = None  # config.json of the model that the tokenizer was taken from
    _holders: tuple[_Shared, ...] = field(default=(), repr=False)

    def settings(self) -> Mapping[str, Any]:
        """Parses tokenizer_config.json. A damaged one counts as empty here, and is reported when it is loaded."""
        with suppress(ManyLoraError):
            return parse_json(self.contents.get(SETTINGS_FILE, b"{}"), SETTINGS_FILE).values
        return {}

    @functools.cached_property
    def chat_template(self) -> str | None:
        if TEMPLATE_FILE in self.contents:
            return self.contents[TEMPLATE_FILE].decode("utf-8-sig", "replace")
        return templates_in(self.settings()).get("default")

    @functools.cached_property
    def tool_template(self) -> str | None:
        return templates_in(self.settings()).get("tool_use")

    @property
    def plain(self) -> "TokenizerFiles":
        """These files without the chat template. Tokenizers that differ only in that share this object."""
        return self._stripped or self

    @functools.cached_property
    def _stripped(self) -> "TokenizerFiles | None":
        """None stands for these files themselves, because a reference to itself would delay freeing them."""
        contents = {name: data for name, data in self.contents.items() if name != TEMPLATE_FILE}
        if settings := self.settings():
            kept = {key: value for key, value in settings.items() if key not in _NOT_FOR_ENCODING}
            contents[SETTINGS_FILE] = json.dumps(kept).encode()
        return None if (files := _shared(self.folder, contents, self.model_config)) is self else files


_known_bytes = weakref.WeakValueDictionary[bytes, _Shared]()
_known_files = weakref.WeakValueDictionary[object, TokenizerFiles]()


def _shared(folder: Path, contents: dict[str, bytes], model_config: bytes | None = None) -> TokenizerFiles:
    """Returns files with these contents, reusing each file's bytes, or the whole object, if they are in memory."""
    holders = tuple(_known_bytes.setdefault(data, _Shared(data)) for data in contents.values())
    contents = {name: holder.data for name, holder in zip(contents, holders, strict=True)}
    key = frozenset(contents.items()), model_config
    return _known_files.setdefault(key, TokenizerFiles(folder, contents, model_config, holders))


def _read(file: Path) -> bytes:
    with reading(file):
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ManyLoraError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a tokenizer")
        return file.read_bytes()


def files_to_read(folder: Path) -> list[str]:
    """Returns the names of the folder's tokenizer files. A translation model's own add nothing to tokenizer.json."""
    names = [name for name in TOKENIZER_FILES if (folder / name).exists()]
    return [name for name in names if name not in _FOR_TRANSLATION or "tokenizer.json" not in names]


def read_tokenizer_files(folder: Path | None) -> TokenizerFiles | None:
    """Returns the folder's tokenizer files, or None if it has no vocabulary."""
    if folder is None or not any((folder / name).exists() for name in _VOCABULARIES):
        return None
    return _shared(folder, {name: _read(folder / name) for name in files_to_read(folder)})


def read_model_tokenizer(folder: Path | None) -> TokenizerFiles | None:
    """Like `read_tokenizer_files`. If those have no chat template, a multimodal model's processor may have one."""
    files = read_tokenizer_files(folder)
    if not folder or not files or not (file := folder / "chat_template.json").exists() or files.chat_template:
        return files
    template = templates_in(parse_json(_read(file), str(file)).values).get("default")
    return _shared(folder, files.contents | {TEMPLATE_FILE: template.encode()}) if template else files


def with_settings_from(folder: Path, base: TokenizerFiles) -> TokenizerFiles:
    """Returns the base's vocabulary, with the settings that `folder` holds in place of the base's."""

    def parsed(contents: Mapping[str, bytes], name: str) -> dict[str, Any]:
        return dict(parse_json(contents.get(name, b"{}"), name).values)

    own = {name: _read(folder / name) for name in SETTINGS_FILES if (folder / name).exists()}
    # All go into one file, because transformers skips the two older files if the settings list the added tokens.
    settings: dict[str, Any] = {}
    for contents in (base.contents, own):
        settings |= (listed := parsed(contents, SETTINGS_FILE))
        if "added_tokens_decoder" not in listed:
            for key, token in parsed(contents, _SPECIAL_FILE).items():
                settings[key] = [*map(_text_of, token)] if isinstance(token, list) else _text_of(token)
    added = parsed(base.contents, _ADDED_FILE) | parsed(own, _ADDED_FILE)
    if isinstance(by_id := settings.get("added_tokens_decoder"), dict):
        settings["added_tokens_decoder"] = {str(token): {"content": text} for text, token in added.items()} | by_id
    settings.pop("chat_template", None)
    contents = {name: data for name, data in base.plain.contents.items() if name not in SETTINGS_FILES}
    contents |= {SETTINGS_FILE: json.dumps(settings).encode(), _ADDED_FILE: json.dumps(added).encode()}
    return _shared(folder, contents, base.model_config)


def _text_of(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def templates_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates of tokenizer_config.json or chat_template.json, by name."""
    found = settings.get("chat_template")
    if isinstance(found, list):
        found = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: text for name, text in named.items() if isinstance(text, str)}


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
