"""Loads a tokenizer with transformers, and tells whether two tokenizers treat every text alike."""

import codecs
import contextlib
import functools
import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint
from manylora.formats.tokenizer_files import SETTINGS_FILE, TokenizerFiles
from manylora.formats.vocabularies import loadable
from manylora.protocol.processes import collector_paused
from manylora.storage.files import read_json

_PROBE = "a 1"  # any text will do to see which tokens are put around one
_STAGES = ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")
_behaviours: dict[bytes, tuple[bytes, int | None]] = {}  # by a digest of the files, since loading them is slow


def load_tokenizer(files: TokenizerFiles, model_config: bytes) -> Any:
    """Returns transformers' tokenizer. `model_config` names its class where its own files do not."""
    try:
        with collector_paused(), tempfile.TemporaryDirectory() as folder:
            for name, data in (loadable(files) | {"config.json": files.model_config or model_config}).items():
                Path(folder, name).write_bytes(data.removeprefix(codecs.BOM_UTF8))
            return _load(Path(folder))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split())
        raise ManyLoraError(f"cannot load the tokenizer in {files.folder}: {cause}") from None


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Marian's tokenizer never calls it
    load = functools.partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=False, local_files_only=True)
    # A model's own config class takes seconds to import, and matters only where the tokenizer names no class.
    with contextlib.suppress(Exception):
        settings, model = (read_json(folder / name) for name in (SETTINGS_FILE, "config.json"))
        if settings.get("tokenizer_class") and not settings.get("auto_map"):
            return load(config=PreTrainedConfig(**{key: model.get(key, "") for key in ("model_type", "model_name")}))
    return load()


def for_targets(tokenizer: Any) -> Any:
    """Returns the tokenizer for a decoder's texts, which Marian cuts with a second SentencePiece model."""
    if not hasattr(tokenizer, "spm_target"):
        return tokenizer
    twin = object.__new__(type(tokenizer))  # `copy` would read the files again, and they are gone
    vars(twin).update(vars(tokenizer))
    twin._switch_to_target_mode()
    return twin


def decoder_of(tokenizer: Any) -> Callable[..., str]:
    """Returns a `decode` that skips unknown ids, and leaves spaces alone, since a stream cannot take one back."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return cast("Callable[..., str]", backend.decode)  # without the slow wrapper
    marks = frozenset(getattr(tokenizer, "lang_code_to_id", {}).values())  # M2M100's files may not call these special
    size = max(len(tokenizer) - 1, *tokenizer.added_tokens_decoder, *marks, 0) + 1

    def decode(tokens: list[int], *, skip_special_tokens: bool) -> str:
        known = [token for token in tokens if token < size and not (skip_special_tokens and token in marks)]
        return str(tokenizer.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False))

    return decode


def _around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before a text, and those that it puts after."""
    with contextlib.suppress(Exception):  # a vocabulary without an unknown token may be unable to spell the probe
        encoded = tokenizer(_PROBE, return_special_tokens_mask=True)
        tokens, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        return tokens[: is_added.index(0)], tokens[len(tokens) - is_added[::-1].index(0) :]
    return [], []


def appends_end(tokenizer: Any) -> bool:
    """Whether the tokenizer puts its end token after every text, as one saved with add_eos_token does."""
    return _around(tokenizer)[1] == [tokenizer.eos_token_id]


def behaviour_of(tokenizer: Any, *, keeps_end: bool) -> bytes:
    """Digests what a tokenizer does to text, however its files spell that. An appended end token may not count."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        whole = json.loads(backend.to_str())
        stages = [whole.get(stage) for stage in _STAGES]
    else:
        stages = [type(tokenizer).__name__, tokenizer.get_vocab(), sorted(tokenizer.all_special_tokens)]
    before, after = _around(tokenizer)
    ends = [before, after if keeps_end or not appends_end(tokenizer) else [], tokenizer.bos_token, tokenizer.eos_token]
    return hashlib.sha256(json.dumps([stages, ends, tokenizer.split_special_tokens]).encode()).digest()


def behaviour_and_end(files: TokenizerFiles, model: Checkpoint) -> tuple[bytes, int | None]:
    """Returns the behaviour and the end token of a tokenizer for this model, without keeping it loaded."""
    config, files = json.dumps(dict(model.config or {})).encode(), files.plain
    parts = (config, files.model_config or b"", *map(str.encode, files.contents), *files.contents.values())
    if (key := b"".join(hashlib.sha256(part).digest() for part in parts)) not in _behaviours:
        tokenizer = load_tokenizer(files, config)
        _behaviours[key] = behaviour_of(tokenizer, keeps_end=bool(model.spec.encoder_layers)), tokenizer.eos_token_id
    return _behaviours[key]
