"""Opens a model or an adapter, whatever its format. A file is known by its first bytes, a folder by its files."""

import os
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, some, warn
from manylora.formats import adapterhub, fairseq, raw
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.described import Described, described
from manylora.formats.gguf import reader as gguf_reader
from manylora.formats.hf import reader as hf
from manylora.formats.meta import reader as meta
from manylora.formats.nemo import reader as nemo
from manylora.formats.nemo.config import CONFIG_FILE as NEMO_CONFIG_FILE
from manylora.formats.peft import reader as peft
from manylora.formats.stored import Stored
from manylora.formats.trtllm import reader as trtllm
from manylora.formats.vocabularies import holds_tokenizer, open_tokenizer
from manylora.storage.archives import GZIP_MAGIC, Member
from manylora.storage.containers import ZIP_MAGIC, is_safetensors, open_tensors
from manylora.storage.files import WEIGHT_SUFFIXES, Source, find_path, read_json, reading
from manylora.storage.tensors import commonest_type

# What a folder holds is told by the first of these that it has.
_MARKS = {
    peft.CONFIG_FILE: "peft",
    "config.json": "hf",
    meta.PARAMS_FILE: "meta",
    NEMO_CONFIG_FILE: "nemo",
    nemo.NEMO_2_FILE: "nemo",
    trtllm.CONFIG_FILE: "trtllm",
    trtllm.WEIGHTS_FILE: "trtllm",
}
RESULTS = ("params.p", "params-last.p", peft.WEIGHTS_FILE, "adapter_model.bin")
_ADAPTER_SUFFIXES = (".gguf", ".nemo", ".p")


def open_model(source: Source, revision: str | None = None, tokenizer: Source | None = None) -> Checkpoint:
    """`tokenizer` is the user's, which shows where a vocabulary's padding starts and which token ends a text."""
    path, facts = find_source(source, "model", revision)
    facts = replace(facts, tokenizer=tokenizer) if tokenizer and holds_tokenizer(tokenizer) else facts
    opened = open_path(path, facts, prefers_model=True)
    if isinstance(opened, Stored):
        raise ManyLoraError(f"{path} holds an adapter, not a model; give its base as the model")
    return opened


def open_adapter(source: Source, model: Checkpoint) -> Adapter:
    return open_stored(source).bind(model)


def open_stored(source: Source) -> Stored:
    path, facts = find_source(source, "adapter")
    if isinstance(opened := open_path(path, facts), Checkpoint):
        raise ManyLoraError(f"{path} holds a whole model, not an adapter")
    if facts.alpha is not None and opened.records_scale:
        warn(f"{path} records its own scale, so the alpha that was given is not used")
    return opened


def can_be_adapter(entry: Source) -> bool:
    """Of an entry in a folder of adapters. It opens no file, and never raises."""
    return os.path.isdir(entry) or (os.fspath(entry).endswith(_ADAPTER_SUFFIXES) and os.path.isfile(entry))  # noqa: PTH112, PTH113


def is_one_adapter(folder: Source) -> bool:
    """Rather than a folder of them."""
    return _mark(Path(folder)) in ("peft", "nemo", "trtllm")


def find_source(source: Source, what: str, revision: str | None = None) -> tuple[Path, Described]:
    return find_path(source.path if isinstance(source, Described) else source, what, revision), described(source)


def _mark(folder: Path) -> str | None:
    return next((kind for name, kind in _MARKS.items() if os.path.exists(folder / name)), None)  # noqa: PTH110


def open_path(path: Path, facts: Described, *, prefers_model: bool = False) -> Checkpoint | Stored:
    """`prefers_model` settles a folder that holds both."""
    with reading(path):
        opened = _open_folder(path, facts, prefers_model) if path.is_dir() else _open_file(path, facts)
    if isinstance(opened, Checkpoint) and facts.tokenizer and not opened.tokenizer:
        return replace(opened, tokenizer=open_tokenizer(facts.tokenizer))
    return opened


def _open_folder(folder: Path, facts: Described, prefers_model: bool) -> Checkpoint | Stored:
    kind, has_weights = _mark(folder), hf.has_weights(folder)
    if kind is None and fairseq.recognises(folder):
        return fairseq.open_model(folder)
    if prefers_model and kind == "peft" and (folder / "config.json").exists():
        kind = "hf"
    if kind == "peft" and adapterhub.recognises(folder):
        return _open_adapterhub(folder)
    if has_weights and kind in (None, "hf", "peft") and not (kind == "peft" and any(folder.glob("adapter_model.*"))):
        tensors = {tensor.name: tensor for tensor in hf.open_weights(folder)}
        if raw.holds_lora(tensors):  # a Trainer's, whichever config was put beside it
            return raw.open_raw(Path(next(iter(tensors.values())).source.path), tensors, facts)
        kind = "peft" if kind == "peft" else "hf"
    if kind == "hf" and not has_weights and (folder / meta.PARAMS_FILE).exists():
        kind = "meta"
    if kind is None and any(folder.glob(meta.SHARDS)):
        kind = "meta"
    match kind:
        case "peft":
            return peft.open_peft(folder)
        case "hf":
            return hf.open_hf(folder, facts)
        case "meta":
            return meta.open_meta(folder, facts)
        case "nemo":
            return nemo.open_nemo(folder, facts)
        case "trtllm":
            return trtllm.open_trtllm(folder, facts)
    return _open_file(_lone_file(folder), facts)


def _open_adapterhub(folder: Path) -> Stored:
    files = [file for name in ("adapter.safetensors", "pytorch_adapter.bin") if (file := folder / name).exists()]
    tensors = open_tensors(files[0]) if files else {}
    return Stored(
        format="adapterhub",
        description="a bottleneck adapter from AdapterHub's library",
        dtype=commonest_type(tensors.values()),
        entries=[],
        others=tuple(tensors),
        base_name=str(read_json(folder / peft.CONFIG_FILE).get("model_name", "")) or None,
        notes=("It is not a LoRA: it can be served, but not converted or merged.",),
        bind=lambda model: adapterhub.open_adapter(folder, model),
    )


def _lone_file(folder: Path) -> Path:
    """A training run's result, or else the only weights that the folder has."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    weights = [entry for entry in entries if entry.is_dir() or entry.suffix in WEIGHT_SUFFIXES]
    results = [folder / name for name in RESULTS] + weights * (len(weights) == 1)
    if found := next((file for file in results if file.is_file()), None):
        return found
    if not entries:
        raise ManyLoraError(f"{folder} is empty; expected a model or an adapter")
    raise NothingToOpenError(
        f"{folder} is not one model or adapter: it holds {some((entry.name for entry in entries), 4)}. "
        "`manylora inspect` says what each of them is"
    )


class NothingToOpenError(ManyLoraError):
    """A folder of other things, some of which may be models or adapters."""


def _open_file(path: Path, facts: Described) -> Checkpoint | Stored:
    head, folder = Member.whole(path).head(262), path.parent
    if head.startswith(gguf_reader.MAGIC):
        return gguf_reader.open_gguf(path)
    if head.startswith(b"\x93NUMPY") and path.name in _MARKS:
        return trtllm.open_trtllm(folder, facts)
    if head[257:] == b"ustar" or (head.startswith(GZIP_MAGIC) and not is_safetensors(head)):
        return nemo.open_nemo(path, facts)
    if not head.startswith((ZIP_MAGIC, b"\x80")) and not is_safetensors(head):
        if path.suffix in WEIGHT_SUFFIXES:
            raise ManyLoraError(f"{path} is truncated or is in no format that manylora reads: it starts {head[:12]!r}")
        raise ManyLoraError(f"{path} is a file, but not of weights; expected those, or the folder that holds them")
    if path.name == "training_args.bin":
        raise ManyLoraError(f"{path} holds a Trainer's settings, not weights")
    if path.match(meta.SHARDS):
        return meta.open_meta(folder, facts)
    if path.name == "model_weights.ckpt" and _mark(folder) == "nemo":
        return nemo.open_nemo(folder, facts)
    if path.stem == "adapter_model" and _mark(folder) == "peft":
        return peft.open_peft(folder, path)
    tensors = hf.open_weights_with(path) if path.match(hf.SHARDS) else open_tensors(path)
    if not raw.holds_lora(tensors) and (folder / "config.json").exists():
        hf.open_weights_with(path)  # or the folder's model would be read in its place
        return hf.open_hf(folder, facts)
    return raw.open_raw(path, tensors, facts)
