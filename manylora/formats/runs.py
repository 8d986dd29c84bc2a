"""Chooses the checkpoint that a training run's output is served from, when the run left no final adapter."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from manylora.errors import is_muted, some
from manylora.formats import torchtune
from manylora.formats.beside import can_matter, kind_of
from manylora.formats.hf import reader as hf
from manylora.formats.peft import reader as peft
from manylora.storage.files import reading
from manylora.storage.selection import WEIGHT_SUFFIXES

# A checkpoint of transformers' Trainer, of torchtune or of verl.
CHECKPOINT = re.compile(r"(checkpoint-|epoch_|step_|global_step_)(?P<step>[0-9]{1,18})")
VERL_FOLDER = "lora_adapter"
TRAINER_SETTINGS_FILE = "training_args.bin"
_STATE_FILE = "trainer_state.json"
_IN_CHECKPOINT = re.compile(rf"(?P<folder>{CHECKPOINT.pattern}(/actor/{VERL_FOLDER})?)/(?P<file>[^/]+)")
_log = logging.getLogger("manylora")


def served_folder(path: Path) -> Path:
    """Returns the last checkpoint of a training run that has no final result, and any other path as it is."""
    entries = list(path.iterdir()) if path.is_dir() else []
    checkpoints = [entry for entry in entries if CHECKPOINT.fullmatch(entry.name)]
    if not checkpoints:
        return path
    places = [place for entry in checkpoints for place in (entry, entry / "actor" / VERL_FOLDER)]
    files = [*entries, *(file for place in places for file in place.glob("*"))]
    return path / (last_checkpoint(file.relative_to(path).as_posix() for file in files) or "")


def choose_checkpoint(path: Path) -> Path:
    """Like `served_folder`, but logs the choice, and any later checkpoint that was passed over."""
    with reading(path):
        if (served := served_folder(path)) == path or is_muted():
            return served
        steps = {each.name: int(found["step"]) for each in path.iterdir() if (found := CHECKPOINT.fullmatch(each.name))}
    chosen = served.relative_to(path)
    later = sorted(name for name, step in steps.items() if step > steps.get(chosen.parts[0], step))
    skipped = f"; {some(later)} is not completely written" if later else ""
    _log.warning("%s has no final adapter, so its last checkpoint is used: %s%s", path, chosen, skipped)
    return served


def last_checkpoint(names: Iterable[str]) -> str | None:
    """Returns the subfolder that a training run's output is served from, given the relative paths of its files.

    That is the finished checkpoint of the highest step. Returns None if there is none, or if the folder itself holds
    weights. The paths use "/", and the result may have several parts, as verl's "global_step_9/actor/lora_adapter".
    """
    held: dict[tuple[int, str], set[str]] = {}
    for name in names:
        if "/" not in name and name.endswith(WEIGHT_SUFFIXES) and can_matter(name):
            return None
        if found := _IN_CHECKPOINT.fullmatch(name):
            held.setdefault((int(found["step"]), found["folder"]), set()).add(found["file"])
    saved = [checkpoint for checkpoint, files in held.items() if _holds_adapter(files)]
    # A Trainer writes its state last. If no checkpoint has that file, the run is another trainer's or was tidied.
    finished = [checkpoint for checkpoint in saved if _STATE_FILE in held[checkpoint]] or saved
    return max(finished)[1] if finished else None


def left_in_run(names: Iterable[str], in_checkpoint: Collection[str]) -> list[str]:
    """Returns the configs and tokenizer files in a run's own folder of which its checkpoint has no version."""
    return [name for name in names if kind_of(name)[0] in ("config", "tokenizer") and name not in in_checkpoint]


def _holds_adapter(files: set[str]) -> bool:
    """Whether a checkpoint has PEFT's weights and the config that is written after them, or other trained weights."""
    if files & {peft.WEIGHTS_FILE, "adapter_model.bin"}:
        return peft.CONFIG_FILE in files
    whole = (re.fullmatch(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?", file) for file in files)
    # torchtune copies the base's config last, and for some families it exports nothing for PEFT.
    return any(whole) or {torchtune.OWN_FILE, hf.CONFIG_FILE} <= files
