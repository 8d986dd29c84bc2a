"""Opens a model or an adapter in any format. A file is recognised by its first bytes, a folder by its files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from manylora.errors import ManyLoraError, some, warn
from manylora.formats import adapterhub, fairseq, mlx, raw, torchtune
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.described import Described, described
from manylora.formats.folder import with_folder, with_run
from manylora.formats.gguf import reader as gguf
from manylora.formats.hf import reader as hf
from manylora.formats.meta import reader as meta
from manylora.formats.needed_files import adapter_files, model_or_adapter_files
from manylora.formats.nemo import reader as nemo
from manylora.formats.peft import reader as peft
from manylora.formats.peft.alpha import open_with_stated_alpha
from manylora.formats.runs import CHECKPOINT, TRAINER_SETTINGS_FILE, VERL_FOLDER, choose_checkpoint
from manylora.formats.stored import Stored
from manylora.formats.trtllm import reader as trtllm
from manylora.formats.vocabularies import holds_tokenizer, open_tokenizer
from manylora.storage.containers import ZIP_MAGIC, is_safetensors
from manylora.storage.files import Source, find_path, reading
from manylora.storage.selection import WEIGHT_SUFFIXES, Select, model_files

# Files that say what a folder holds. As in _FORMATS, one of _CONFIGS outranks NeMo's and TensorRT-LLM's files.
_CONFIGS = (peft.CONFIG_FILE, hf.CONFIG_FILE, meta.PARAMS_FILE)
_MARKS = (*_CONFIGS, *nemo.CONFIG_FILES, trtllm.CONFIG_FILE, trtllm.WEIGHTS_FILE)
RESULTS = ("params.p", "params-last.p", peft.WEIGHTS_FILE, "adapter_model.bin")  # of a training run, best first
_PICKLE_MAGIC = b"\x80"
_ADAPTER_SUFFIXES = (".gguf", ".nemo", ".p")
_VERL_SHARDS = f"holds verl's shards; `python -m verl.model_merger merge` makes a {VERL_FOLDER} folder of them"


def open_model(source: Source, revision: str | None = None, tokenizer: Source | None = None) -> Checkpoint:
    """Opens a whole model. The user's `tokenizer` shows where vocabulary padding starts and which token ends a text."""
    path, facts = find_source(source, "model", revision, model_files)
    facts = replace(facts, tokenizer=tokenizer) if tokenizer and holds_tokenizer(tokenizer) else facts
    opened = open_path(path, facts, prefers_model=True)
    if isinstance(opened, Stored):
        raise ManyLoraError(f"{path} holds an adapter, not a model; give its base as the model")
    if (path / VERL_FOLDER / peft.CONFIG_FILE).exists():
        warn(f"{path} also holds an adapter in {VERL_FOLDER}, which verl does not merge; add that folder to apply it")
    return opened


def open_adapter(source: Source, model: Checkpoint) -> Adapter:
    return open_stored(source).bind(model)


def open_stored(source: Source) -> Stored:
    given, facts = find_source(source, "adapter", needed=adapter_files)
    path = choose_checkpoint(given)
    if isinstance(opened := open_path(path, facts), Checkpoint):
        advice = f"; give {path / VERL_FOLDER}" if (path / VERL_FOLDER).exists() else ""
        raise ManyLoraError(f"{path} holds a whole model, not an adapter{advice}")
    if facts.alpha is not None and opened.records_scale:
        warn(f"{path} records its own scale, so the alpha that was given is not used")
    return opened if path == given else with_run(opened, Candidate(given, facts), path)


def can_be_adapter(entry: Source) -> bool:
    """Whether an entry in a folder of adapters may be an adapter. Opens no file, and never raises."""
    return os.path.isdir(entry) or (is_adapter_file(os.fspath(entry)) and os.path.isfile(entry))  # noqa: PTH112, PTH113


def is_adapter_file(name: str) -> bool:
    """Whether a file of this name counts as an entry in a folder of adapters."""
    return name.endswith(_ADAPTER_SUFFIXES)


def is_one_adapter(folder: Source) -> bool:
    """Whether a folder is itself an adapter, and not a folder of adapters. Opens no file."""
    return holds_one_adapter([name for name in _MARKS if Candidate(Path(folder), described(folder)).has(name)])


def holds_one_adapter(names: list[str]) -> bool:
    """The same, given the names of the folder's files."""
    marks = set(names) & set(_MARKS)
    return peft.CONFIG_FILE in marks or (bool(marks) and marks.isdisjoint(_CONFIGS))


def find_source(
    source: Source, what: str, revision: str | None = None, needed: Select = model_or_adapter_files
) -> tuple[Path, Described]:
    """Returns the local path of a source, and the facts stated with it. Of a remote one, downloads what is `needed`."""
    location = source.path if isinstance(source, Described) else source
    return find_path(location, what, revision, needed), described(source)


def open_path(path: Path, facts: Described, *, prefers_model: bool = False) -> Checkpoint | Stored:
    """Opens a local file or folder. With `prefers_model`, a folder that holds both kinds is read as the model."""
    with reading(path):
        opened = _open(Candidate(path, facts, prefers_model))
    if isinstance(opened, Checkpoint) and facts.tokenizer and not opened.tokenizer:
        return replace(opened, tokenizer=open_tokenizer(facts.tokenizer))
    return opened


def _open(candidate: Candidate) -> Checkpoint | Stored:
    read = next(read for recognises, read in _FORMATS if recognises(candidate))
    opened = read(candidate)
    return with_folder(opened, candidate) if isinstance(opened, Stored) and not opened.files else opened


def _lone_file(folder: Path) -> Path:
    """Returns a training run's result file, or else the folder's only file of weights."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    weights = [entry for entry in entries if entry.is_dir() or entry.suffix in WEIGHT_SUFFIXES]
    if any(entry.name.startswith("model_world_size_") for entry in entries):
        raise NothingToOpenError(f"{folder} {_VERL_SHARDS}")
    results = [folder / name for name in RESULTS] + (weights if len(weights) == 1 else [])
    if found := next((file for file in results if file.is_file()), None):
        return found
    if not entries:
        raise ManyLoraError(f"{folder} is empty; expected a model or an adapter")
    if shard := next(folder.glob("global_step_*/actor/model_world_size_*"), None):
        raise NothingToOpenError(f"{shard.parent} {_VERL_SHARDS}")
    if unfinished := [entry.name for entry in entries if CHECKPOINT.fullmatch(entry.name)]:
        raise NothingToOpenError(
            f"{folder} is a training run's output, not one model or adapter: it has no final result. Give one of its "
            f"checkpoints that is completely written; it holds {some(unfinished, 4)}"
        )
    raise NothingToOpenError(
        f"{folder} is not one model or adapter: it holds {some((entry.name for entry in entries), 4)}. "
        "`manylora inspect` says what each of them is"
    )


class NothingToOpenError(ManyLoraError):
    """The folder is not one model or adapter, though some of its entries may be."""


def _is_torchtune_folder(candidate: Candidate) -> bool:
    """Whether it holds torchtune's own file, and is not to be read as the merged model that may lie beside that."""
    file = Candidate(candidate.path / torchtune.OWN_FILE, candidate.facts)
    return candidate.has(torchtune.OWN_FILE) and not candidate.prefers_model and torchtune.is_own_file(file)


def _holds_no_tensors(candidate: Candidate) -> bool:
    return not candidate.head.startswith((ZIP_MAGIC, _PICKLE_MAGIC)) and not is_safetensors(candidate.head)


def _refuse_unknown(candidate: Candidate) -> NoReturn:
    path, start = candidate.path, candidate.head[:12]
    if path.suffix in WEIGHT_SUFFIXES:
        raise ManyLoraError(f"{path} is truncated or is in no format that manylora reads: it starts {start!r}")
    raise ManyLoraError(f"{path} is a file, but not of weights; expected those, or the folder that holds them")


def _refuse_settings(candidate: Candidate) -> NoReturn:
    raise ManyLoraError(f"{candidate.path} holds a Trainer's settings, not weights")


# Pairs of a recogniser and a reader. The first row that recognises a path reads it, so a format that shares a file name
# with a commoner one goes above that one.
_FORMATS: tuple[tuple[Callable[[Candidate], bool], Callable[[Candidate], Checkpoint | Stored]], ...] = (
    # A folder with a config.
    (adapterhub.recognises, adapterhub.open_adapterhub),
    (torchtune.is_export, torchtune.open_export),  # also its file
    (peft.has_config_and_weights, open_with_stated_alpha),
    (mlx.is_folder, mlx.open_mlx),
    (_is_torchtune_folder, lambda each: torchtune.open_own_file(Candidate(each.path / torchtune.OWN_FILE, each.facts))),
    (raw.is_trainer_folder_with_config, raw.open_raw),
    (peft.has_config, peft.open_peft),
    (hf.has_config, hf.open_hf),
    (meta.has_params, meta.open_meta),
    (nemo.has_config, nemo.open_nemo),
    (trtllm.has_arrays, trtllm.open_trtllm),
    (fairseq.recognises, fairseq.open_fairseq),
    # A folder with only weights. The readers of hf and meta name the config that is missing.
    (raw.is_trainer_folder, raw.open_raw),
    (lambda each: hf.has_weights(each.path), hf.open_hf),
    (meta.has_shards, meta.open_meta),
    (lambda each: each.is_folder, lambda each: _open(Candidate(_lone_file(each.path), each.facts))),
    # A file, by its first bytes. No folder gets this far.
    (gguf.recognises, gguf.open_gguf),
    (lambda each: trtllm.is_array(each) and each.path.name in _MARKS, trtllm.open_trtllm),
    (nemo.is_archive, nemo.open_nemo),
    (_holds_no_tensors, _refuse_unknown),
    # A pickle or a safetensors file, by its name and the files beside it.
    (lambda each: each.path.name == TRAINER_SETTINGS_FILE, _refuse_settings),
    (meta.is_shard, meta.open_meta),
    (lambda each: nemo.is_weights_file(each) and not each.lies_beside(*_CONFIGS), nemo.open_nemo),
    (peft.is_weights_file, open_with_stated_alpha),
    (mlx.is_weights_file, mlx.open_mlx),
    (torchtune.is_own_file, torchtune.open_own_file),
    (hf.is_weights_file, hf.open_hf),
    (lambda _: True, raw.open_raw),
)
