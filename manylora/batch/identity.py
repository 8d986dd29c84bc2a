"""Identifies models and adapters by their contents, so that a job can resume after a move but not after retraining.

Job files store these fingerprints. Computing them in another way needs a new JOB_FORMAT.
"""

import hashlib
import os
from pathlib import Path

from manylora.errors import ManyLoraError, StoreError
from manylora.formats.needed_files import adapter_files
from manylora.formats.runs import served_folder
from manylora.storage.files import reading
from manylora.storage.remote import fetch, list_needed
from manylora.storage.stores import Place
from manylora.storage.urls import is_url

_WEIGHTS = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".npy", ".gguf", ".nemo")
_SETTINGS = ("config.json", "config.ini", "config.yaml", "params.json", "tokenizer.json", "tokenizer.model", ".jinja")
_PARTS = (".", "encoder", "decoder")  # other subfolders, such as a trainer's checkpoints, come and go
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def fingerprint(source: str | Place) -> str:
    """Returns a digest of a file or a folder, here or at a URL. A hub id is returned as it is."""
    if isinstance(source, Place) or is_url(source):
        return _remote_fingerprint(source if isinstance(source, Place) else Place.at(source))
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        return source
    digest = hashlib.sha256()
    with reading(path):
        inside = (file for part in _PARTS if (path / part).is_dir() for file in (path / part).iterdir())
        files = sorted(file for file in inside if file.name.endswith(_WEIGHTS + _SETTINGS) and file.name[0] != ".")
        for file in filter(Path.is_file, files or [path]):
            digest.update(_sample(file))
    return digest.hexdigest()[:16]


def checkpoint_fingerprint(source: str | Place) -> str | None:
    """Returns a digest of the checkpoint that a local training run's output is served from, if it is one."""
    if isinstance(source, Place) or not os.path.isdir(path := os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return None
    with reading(path):
        served = served_folder(Path(path))
    return None if served == Path(path) else fingerprint(str(served))


def _remote_fingerprint(place: Place) -> str:
    """Downloads the files only if the store gives no digests of them."""
    try:
        if not (listing := list_needed(place, adapter_files)):
            return place.url
        return listing.digest or (copy.claim.digest if (copy := fetch(place, adapter_files)) else place.url)
    except StoreError:
        raise
    except ManyLoraError:  # it is no adapter, which the lines that name it will say
        return place.url


def _sample(path: Path) -> bytes:
    """Reads a few evenly spaced pages of a large file. That is enough, since training changes nearly every weight."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _SAMPLES * _SAMPLE_BYTES:
            return file.read()
        offsets = ((size - _SAMPLE_BYTES) * index // (_SAMPLES - 1) for index in range(_SAMPLES))
        return size.to_bytes(8) + b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
