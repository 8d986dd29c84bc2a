"""Carries the files beside an adapter into its converted copy, and names those that the copy goes without."""

import shutil
from pathlib import Path

from manylora.errors import some
from manylora.formats.accounting import warn_of_ignored
from manylora.formats.beside import kind_of
from manylora.formats.canonical import FileUse
from manylora.storage.files import reading


def carry(uses: list[FileUse], folder: Path | None) -> tuple[str, ...]:
    """Copies the tokenizer, the templates and the generation config into `folder`, if there is one. Returns notes."""
    left = []
    for use in uses:
        kind, source = kind_of(use.name)[0], use.folder / use.name
        is_text = kind == "tokenizer" or use.name == "generation_config.json"
        if folder and is_text and use.action != "ignored" and source.is_file():
            (folder / use.name).parent.mkdir(exist_ok=True)
            with reading(source):
                shutil.copyfile(source, folder / use.name)
        elif use.action == "unchecked" or (use.action in ("applied", "partial") and (is_text or kind == "config")):
            left.append(use.name)
    if uses:
        warn_of_ignored(uses, uses[0].folder)
    return (f"The output goes without {some(left)}, which may change its answers.",) if left else ()
