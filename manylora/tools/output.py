"""Stages an output in a scratch folder, and moves it to its target only after it has been checked."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from manylora.errors import ManyLoraError, show
from manylora.formats.extra_weights import is_trained
from manylora.formats.hf.multimodal import PROCESSOR_FILES
from manylora.formats.quantised.choice import SETTINGS_FILES
from manylora.formats.tokenizer_files import TOKENIZER_FILES
from manylora.protocol.fields import choice
from manylora.storage.files import Source
from manylora.storage.tensors import FLOAT_TYPES
from manylora.storage.writing import in_units

_SHORT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # as TensorRT-LLM's older scripts spell them
# Files of an earlier output. They are deleted, since a loader would mistake them for part of the new one.
_OF_ADAPTERS = ("adapter_model.*", "adapter_config.json", "model.lora_*.npy")
_OF_MODELS = ("model*.safetensors*", "pytorch_model*.bin*", "consolidated.*.pth", *SETTINGS_FILES)
_MODEL_CONFIGS = ("config.json", "params.json")
_OF_TEXT = (*TOKENIZER_FILES, "chat_template.json", "additional_chat_templates/*.jinja", "generation_config.json")
_STALE = (*_OF_ADAPTERS, *_OF_MODELS, *_MODEL_CONFIGS, *_OF_TEXT, *PROCESSOR_FILES)
_CONFIGS = (*_MODEL_CONFIGS, "adapter_config.json", "model.lora_config.npy")


@dataclass(frozen=True, kw_only=True)
class Written:
    """What was written, and how it compared with its source when it was read back."""

    path: Path
    format: str
    dtype: str
    size: int  # in bytes
    largest_difference: float  # of a weight; for a LoRA's factors, of their output for a random input of length 1
    rounding_loss: float  # the norm of all differences, divided by the norm of what `relative_to` names
    relative_to: str
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        wrote = f"Wrote {self.path} ({self.format}, {self.dtype}, {in_units(self.size)})."
        checked = (
            f"Read back and compared with the source: largest difference {self.largest_difference:.3g}, "
            f"rounding loss {100 * self.rounding_loss:.3g}% of {self.relative_to}."
        )
        return "\n".join([wrote, checked, *self.notes])


def storage_dtype(name: str | None) -> str | None:
    return None if name is None else choice("the storage type", _SHORT_TYPES.get(str(name), name), FLOAT_TYPES[1:])


def free_target(target: Source, sources: Iterable[Source | None], *, force: bool, file_name: str | None = None) -> Path:
    """Returns the output's path, once it is known to be usable. In a folder, a one-file output is named `file_name`."""
    if not isinstance(target, str | os.PathLike) or not os.fspath(target) or "\0" in os.fspath(target):
        raise ManyLoraError(f"the output is {show(target)}; expected a path")
    with _writing(target):
        path = Path(os.path.realpath(os.path.expanduser(target)))  # noqa: PTH111
        if file_name and (path.is_dir() or os.fspath(target).endswith("/")):
            path /= file_name
        for source in (Path(os.path.realpath(os.path.expanduser(each))) for each in sources if each):  # noqa: PTH111
            if path == source or (path == source.parent and any(map(source.match, _STALE))):
                raise ManyLoraError(f"the output {path} would replace the input {source}; choose another place")
        if blocker := next((parent for parent in path.parents if parent.is_file()), None):
            raise ManyLoraError(f"{blocker} is a file, so it cannot hold the output; choose another place")
        if path.exists() and not (path.is_dir() or (file_name and path.is_file())):
            raise ManyLoraError(f"{path} exists and is not a {'file' if file_name else 'folder'}; choose another place")
        if path.exists() and not force and (path.is_file() or any(path.iterdir())):
            raise ManyLoraError(f"{path} already exists; choose another place, or replace its files with --force")
    return path


@contextmanager
def _writing(path: Source) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ManyLoraError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def staged(target: Path, size: int, *, force: bool, is_file: bool = False) -> Iterator[Path]:
    """Yields where to write. If the block fails, nothing is left, not even a new parent folder."""
    with _writing(target):
        home = next(place for place in (target, *target.parents) if place.is_dir())  # the target's file system
        if size > (free := shutil.disk_usage(home).free):
            raise ManyLoraError(f"{target} needs {in_units(size)}, but its disk has {in_units(free)} free")
        with tempfile.TemporaryDirectory(prefix=".manylora-partial-", dir=home) as scratch:
            place = Path(scratch, "output")
            if not is_file:
                place.mkdir()
            yield place
            for file in filter(Path.is_file, [place, *place.rglob("*")]):
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
            is_taken = any(each != Path(scratch) for each in target.iterdir()) if target.is_dir() else target.exists()
            if is_taken and not force:
                raise ManyLoraError(f"{target} was made meanwhile; choose another place, or use --force")
            if target.is_dir():
                _move_into(place, target)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                place.replace(target)


def _move_into(new: Path, folder: Path) -> None:
    """Replaces the model or adapter in `folder` file by file, since it may be a mount point or hold other files."""
    is_model, has_model = (any((place / name).exists() for name in _MODEL_CONFIGS) for place in (new, folder))
    patterns = _STALE if is_model else _OF_ADAPTERS if has_model else (*_OF_ADAPTERS, *_OF_TEXT)
    if not is_model and (trained := sorted(file for file in folder.iterdir() if is_trained(file.name))):
        raise ManyLoraError(f"{trained[0]} would be applied to the new adapter; remove it, or choose another place")
    stale = {file for pattern in patterns for file in folder.glob(pattern)}
    # The config is deleted first and moved in last, so that no loader accepts a half-replaced folder.
    for file in sorted(stale, key=lambda file: file.name not in _CONFIGS):
        with suppress(IsADirectoryError):
            file.unlink()
    for file in sorted(filter(Path.is_file, new.rglob("*")), key=lambda file: file.name in _CONFIGS):
        (target := folder / file.relative_to(new)).parent.mkdir(exist_ok=True)
        file.replace(target)
