"""Opens tokenizers, also those without transformers' settings: SentencePiece, tiktoken ranks, GPT-2's two files."""

import base64
import codecs
import json
import re
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError
from manylora.formats.tokenizer_files import SETTINGS_FILE, TOKENIZER_PATTERNS, TokenizerFiles, read_tokenizer_files
from manylora.storage.archives import Member
from manylora.storage.files import Source, find_path, parse_json, read_json

MODEL_FILE = "tokenizer.model"
_RANKS = re.compile(rb"\s*[A-Za-z0-9+/=]+ \d+\r?\n")
# Llama 3 has 256 special tokens after its tiktoken ranks. Those that are not named here are reserved.
_SPECIAL_COUNT = 256
_SPECIAL = {0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id"}
_SPECIAL |= {7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag"}
_ENDS = (1, 8, 9)


def holds_tokenizer(source: Source) -> bool:
    """Whether the source has a tokenizer. Having none is an error only once text is used."""
    path = find_path(source, "tokenizer", None, TOKENIZER_PATTERNS)
    return path.is_file() or read_tokenizer_files(path) is not None


def open_tokenizer(source: Source) -> TokenizerFiles:
    """Opens the tokenizer that the user names: a hub id, a folder, or a file in a folder."""
    path = find_path(source, "tokenizer", None, TOKENIZER_PATTERNS)
    if path.is_file() and path.suffix != ".json":
        return bare_tokenizer(path)
    folder = path if path.is_dir() else path.parent
    if (files := read_tokenizer_files(folder)) is None:
        raise ManyLoraError(f"{folder} holds no tokenizer")
    if (folder / "config.json").exists():  # it implies the tokenizer's class if no other file names one
        return TokenizerFiles(folder, files.contents, json.dumps(read_json(folder / "config.json").values).encode())
    return bare_tokenizer(folder / MODEL_FILE) if files.contents.keys() == {MODEL_FILE} else files


def bare_tokenizer(file: Path) -> TokenizerFiles:
    return from_model_file(file, Member.whole(file).read(), adds_bos=True)


def from_model_file(origin: Path, data: bytes, *, adds_bos: bool) -> TokenizerFiles:
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": adds_bos}
    if holds_ranks(data):
        settings |= {"bos_token": f"<|{_SPECIAL[0]}|>", "eos_token": f"<|{_SPECIAL[1]}|>"}
    else:
        model = _sentencepiece(data, origin)
        ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        settings |= {name: model.id_to_piece(token) for name, token in ids.items() if token >= 0}
        settings["add_bos_token"] &= "bos_token" in settings
    return TokenizerFiles(origin, {MODEL_FILE: data, SETTINGS_FILE: json.dumps(settings).encode()})


def from_gpt2_files(origin: Path, vocabulary: bytes, merges: bytes) -> TokenizerFiles:
    settings = json.dumps({"tokenizer_class": "GPT2Tokenizer"}).encode()
    return TokenizerFiles(origin, {"vocab.json": vocabulary, "merges.txt": merges, SETTINGS_FILE: settings})


def holds_ranks(data: bytes) -> bool:
    return bool(_RANKS.match(data.removeprefix(codecs.BOM_UTF8)))


def _sentencepiece(data: bytes, origin: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor()
        model.LoadFromSerializedProto(data)
    except Exception:  # the kind of error depends on sentencepiece's release
        raise ManyLoraError(f"the tokenizer in {origin} is neither a SentencePiece model nor tiktoken ranks") from None
    return model


def _ranks(data: bytes) -> dict[bytes, int]:
    words = data.removeprefix(codecs.BOM_UTF8).split()
    return {base64.b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}


def loadable(files: TokenizerFiles) -> dict[str, bytes]:
    """Adds a tokenizer.json for tiktoken ranks, for which transformers needs tiktoken and knows no special tokens."""
    if "tokenizer.json" in files.contents or not holds_ranks(data := files.contents.get(MODEL_FILE, b"")):
        return files.contents
    from tokenizers.processors import TemplateProcessing
    from transformers.convert_slow_tokenizer import TikTokenConverter

    special = [f"<|{_SPECIAL.get(index, f'reserved_special_token_{index}')}|>" for index in range(_SPECIAL_COUNT)]
    try:
        ranks, converter = _ranks(data), TikTokenConverter(extra_special_tokens=special)
    except ValueError as error:
        raise ManyLoraError(f"the tiktoken ranks in {files.folder} are damaged: {error}") from None
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer = converter.converted()
    tokenizer.post_processor = TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], len(ranks))])
    return files.contents | {"tokenizer.json": tokenizer.to_str().encode()}


def _vocabulary(files: TokenizerFiles) -> tuple[int, list[int], list[int]]:
    """Returns the number of tokens, and the ids that begin and end a text, without loading transformers."""
    contents = files.contents
    if "tokenizer.json" not in contents and MODEL_FILE in contents and holds_ranks(contents[MODEL_FILE]):
        count = len(contents[MODEL_FILE].split()) // 2
        return count + _SPECIAL_COUNT, [count], [count + end for end in _ENDS]

    def parsed(name: str) -> Any:
        return parse_json(contents.get(name, b"{}"), f"{files.folder}: {name}").values

    try:
        whole, settings, defaults = parsed("tokenizer.json"), parsed(SETTINGS_FILE), ["<|endoftext|>"] * 2
        tokens = whole.get("model", {}).get("vocab") or parsed("vocab.json")
        if not tokens:
            model = _sentencepiece(contents.get(MODEL_FILE) or contents.get("spiece.model", b""), files.folder)
            tokens, defaults = [[model.id_to_piece(token)] for token in range(len(model))], ["<s>", "</s>"]
        ids = dict(tokens) if isinstance(tokens, dict) else {piece[0]: index for index, piece in enumerate(tokens)}
        ids |= parsed("added_tokens.json") | {each["content"]: each["id"] for each in whole.get("added_tokens", [])}
        ids |= {each["content"]: int(token) for token, each in settings.get("added_tokens_decoder", {}).items()}
        named = [settings.get(key, default) for key, default in zip(("bos_token", "eos_token"), defaults, strict=True)]
        texts = [each["content"] if isinstance(each, dict) else each for each in named]
        begin, end = ([int(ids[text])] if text in ids else [] for text in texts)
        return max(ids.values()) + 1, begin, end
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ManyLoraError(f"the tokenizer in {files.folder} is damaged: {error!r}") from None


def count_tokens(files: TokenizerFiles) -> int:
    return _vocabulary(files)[0]


def special_ids(files: TokenizerFiles | None) -> dict[str, Any]:
    """Returns the ids that begin and end a text, as fields of transformers' config."""
    _, begin, end = _vocabulary(files) if files else (0, [], [])
    return ({"bos_token_id": begin[0]} if begin else {}) | ({"eos_token_id": end} if end else {})
