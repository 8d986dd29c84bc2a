"""Tells from a checkpoint's files whether its channels were rescaled."""

import re
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Rescaling
from manylora.protocol.fields import Fields
from manylora.storage.files import MAX_JSON_BYTES, reading

_RECIPE_FILE = "recipe.yaml"  # llm-compressor's list of the modifiers that it has applied
_MODIFIER = re.compile(r"\b(\w{1,64})Modifier\b")
_RESCALING = ("AWQ", "SmoothQuant", "LogarithmicEqualization")
_ROTATING = ("SpinQuant", "QuIP")
_HARMLESS = {"Quantization", "GPTQ", "AutoRound", "SparseGPT", "WandaPruning", "MagnitudePruning", "ConstantPruning"}
_MARK = "rescaled_channels"  # our own field of config.json, for a rescaled model that is no longer quantised


def rescaling_of(folder: Path, config: Fields, by_method: Rescaling | None) -> Rescaling | None:
    """Returns None if there is no reason to suspect it. `by_method` is what the method of quantisation implies."""
    modifiers = _modifiers(recipe := folder / _RECIPE_FILE)
    if rotating := next((name for name in _ROTATING if name in modifiers), None):
        raise ManyLoraError(f"{recipe} has {rotating}Modifier, whose rotations manylora does not apply")
    if rescaling := next((name for name in _RESCALING if name in modifiers), None):
        return Rescaling(f"its {_RECIPE_FILE} has {rescaling}Modifier")
    if by_method and by_method.is_certain:
        return by_method
    if (mark := config.section(_MARK)).values:
        return Rescaling(str(mark.get("evidence")), mark.flag("is_certain", True))
    return None if modifiers and modifiers <= _HARMLESS else by_method


def as_config_fields(rescaling: Rescaling | None) -> dict[str, Any]:
    """Returns the fields by which a model that is written keeps what is known about its source."""
    if not rescaling:
        return {}
    evidence = "it was made from a model that " + ("was rescaled" if rescaling.is_certain else "may have been rescaled")
    return {_MARK: {"evidence": evidence, "is_certain": rescaling.is_certain}}


def _modifiers(recipe: Path) -> set[str]:
    if not recipe.is_file():
        return set()
    with reading(recipe), recipe.open(errors="replace") as file:
        return set(_MODIFIER.findall(re.sub(r"(?m)^\s*#.*", "", file.read(MAX_JSON_BYTES))))
