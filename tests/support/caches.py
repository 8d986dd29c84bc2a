"""Folders in pytest's cache, which xdist's workers and later runs share. `pytest --cache-clear` empties them."""

import fcntl
import hashlib
import shutil
import sys
from importlib import metadata
from pathlib import Path

_WRITERS = ("torch", "transformers", "peft", "tokenizers", "safetensors")


def keyed_folder(cache, name, sources, packages):
    """Returns a folder whose name changes with any of the source files, and with any package's version."""
    digest = hashlib.sha256(repr([sys.version, *map(metadata.version, packages)]).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return cache.mkdir(f"{name}-{digest.hexdigest()[:16]}")


def copy_or_make(cache, name, make, target):
    """Fills `target` with the files that `make(folder)` writes, calling it only if the cache lacks them.

    The key covers every helper in this folder, so `make` must be defined here, and depend only on `name`.
    """
    folder = keyed_folder(cache, name, Path(__file__).parent.glob("*.py"), _WRITERS)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "whole").exists():
            shutil.rmtree(folder / "partial", ignore_errors=True)  # of a run that was killed
            make(folder / "partial")
            (folder / "partial").rename(folder / "whole")
    shutil.copytree(folder / "whole", target, dirs_exist_ok=True)
    for config in target.rglob("adapter_config.json"):  # PEFT records where the base model was
        config.write_text(config.read_text().replace(str(folder / "partial"), str(target)))
