"""Finds a model's or an adapter's files, locally or on the hub, and reads JSON."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from manylora.errors import ManyLoraError, show
from manylora.protocol.fields import Fields

MAX_JSON_BYTES = 64 << 20
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = (  # a group is downloaded only if the repository has no file of the groups before it
    ["model*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "adapter_model.bin", "pytorch_adapter.bin"],
    ["consolidated.*.pth", "*.nemo", "model.lora_*.npy", "params.p"],
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".p", ".ckpt", ".nemo", ".gguf", ".npy")

Source = str | os.PathLike[str]


@contextmanager
def reading(path: Source) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ManyLoraError(f"{path} is missing") from None
    except OSError as error:
        raise ManyLoraError(f"cannot read {path}: {error.strerror or error}") from None


def find_path(source: Source, what: str, revision: str | None = None, patterns: list[str] = _HUB_FILES) -> Path:
    """Returns the path of a local file or folder, or downloads a hub id and returns its folder."""
    if not isinstance(source, str | os.PathLike) or not str(source) or "\0" in str(source):
        raise ManyLoraError(f"the {what} is {show(source)}; expected a path or a hub id")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with reading(path):
        if path.is_dir():
            return path.resolve()  # ranks run in other directories, and a link may be pointed elsewhere later
        if path.is_file():
            return path.parent.resolve() / path.name  # not resolved: in the hub's cache, its config is beside the link
        if path.exists():
            raise ManyLoraError(f"the {what} {path} is neither a plain file nor a folder")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or path.suffix in WEIGHT_SUFFIXES:
        raise ManyLoraError(f"the {what} {path} does not exist")

    from huggingface_hub import snapshot_download

    try:
        skipped = ["*/*", "consolidated*"]  # copies of the same weights in other formats
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=skipped))
        for had, others in itertools.pairwise(_WEIGHTS if patterns is _HUB_FILES else ()):
            if any(any(folder.glob(name)) for name in had):
                break
            snapshot_download(source, revision=revision, allow_patterns=others, ignore_patterns=["*/*"])
        return folder
    except Exception as error:  # the client lets through the errors of whichever HTTP library it uses
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ManyLoraError(
            f"the {what} {show(source)} is not a folder here, and the hub did not supply it: {cause}"
        ) from None


def read_json(path: Path) -> Fields:
    with reading(path), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise ManyLoraError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, which is too large for a config")
        return parse_json(file.read(), str(path))


def parse_json(data: bytes, path: str) -> Fields:
    refuse_pointer(data, path)
    try:
        values = json.loads(data)  # from bytes, which takes care of a byte order mark and of UTF-16
    except (ValueError, RecursionError) as error:
        raise ManyLoraError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ManyLoraError(f"{path} holds {show(values)}; expected a JSON object")
    return Fields(values, path)


def refuse_pointer(head: bytes, path: Source) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ManyLoraError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
