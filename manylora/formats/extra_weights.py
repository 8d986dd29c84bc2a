"""Reads the files of weights that lie beside an adapter's own, and picks the tensors that training changed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from manylora.errors import ManyLoraError, some
from manylora.formats.canonical import Checkpoint
from manylora.formats.derived import is_copy
from manylora.formats.peft.keys import split_key
from manylora.formats.sites import Site, sites_of, unwrapped
from manylora.model.families import FAMILIES
from manylora.storage.containers import open_tensors
from manylora.storage.selection import WEIGHT_SUFFIXES
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor

MAX_OPENED = 16  # further files are named without a look inside
# Names that say "trained with this adapter", such as LongLoRA's trainable_params.bin and LLaVA's
# non_lora_trainables.bin. A file of any other name may as well be a backup, so it is never applied.
_TRAINED = re.compile(r"(trainable|non_lora|extra)_(params|parameters|weights|trainables|state_dict)")
_PART = re.compile(r"((new|extra|trained|input|output)_)?(embed_tokens|embeddings?|lm_head|norms?)")
_BOOKKEEPING = re.compile(r".*(\.original_module\.|\.inv_freq$|\.attn\.(masked_)?bias$|\.SCB$|\.weight\.).*")
_SAMPLED_ROWS = 8  # of a layer's matrix, since training moves all its rows


@dataclass
class Extra:
    """What one file holds that neither the base nor the adapter's own file does."""

    applied: dict[str, LazyTensor] = field(default_factory=dict)  # by PEFT's key
    problem: str | None = None  # what is left out, as the end of a sentence about the file


def is_trained(name: str) -> bool:
    """Whether a file of this name holds parts of the model that were trained beside the adapter."""
    stem = name.rpartition(".")[0]
    return name.endswith(WEIGHT_SUFFIXES) and bool(_TRAINED.fullmatch(stem) or _PART.fullmatch(stem))


def read_extras(
    files: Sequence[Path], own: dict[str, LazyTensor], model: Checkpoint, *, skips_adapters: bool
) -> dict[Path, Extra]:
    """Sorts each file's tensors. `own` has the adapter's, under PEFT's keys; those win, as trainers load them last.

    With `skips_adapters`, a file with LoRA factors is taken for another adapter's.
    """
    held = {split_key(unwrapped(name)): tensor for name, tensor in own.items()}
    extras = {}
    for count, file in enumerate(sorted(files, key=lambda file: not is_trained(file.name))):
        if count < MAX_OPENED or is_trained(file.name):
            extras[file] = _read(file, held, model, skips_adapters=skips_adapters)
        else:
            extras[file] = Extra(problem="holds more weights")
    if not model.spec.tied_head:
        _fit_embedding(extras, held, model)
    return extras


def _read(file: Path, held: dict[tuple[str, str], LazyTensor], model: Checkpoint, *, skips_adapters: bool) -> Extra:
    try:
        tensors = open_tensors(file)
    except ManyLoraError as error:
        if _TRAINED.fullmatch(file.stem):
            raise ManyLoraError(f"{error}. The adapter would answer wrongly without these trained weights") from None
        return Extra(problem="may hold more weights, but is not a readable file of tensors")
    if skips_adapters and not is_trained(file.name) and any(".lora_" in name for name in tensors):
        return Extra()
    sites, extra, left = sites_of(model.spec), Extra(), []
    for name, tensor in tensors.items():
        if _BOOKKEEPING.fullmatch(name) or (tensor.dtype not in FLOAT_TYPES and not is_trained(file.name)):
            continue
        # One module's state, saved by itself, has the module's name only in the file's.
        path, role = split_key(unwrapped(f"{file.stem}.{name or 'weight'}" if "." not in name else name))
        kind = "weight" if role == "trained weight" else role
        if known := (kind == "weight" and held.get((path, "trained weight"))) or held.get((path, kind)):
            is_readable = len(known.shape) in (1, 2) and {known.dtype, tensor.dtype} <= set(FLOAT_TYPES)
            if not (is_readable and known.shape == tensor.shape and is_copy(tensor, known, tensor.shape[0])):
                left.append(name)
        elif not (site := sites.get(path)) or kind not in ("weight", "bias"):
            left.append(name or file.stem)
        elif not _is_in_base(tensor, site, kind, model):
            if is_trained(file.name):  # PEFT's reader then applies it, or refuses it by name
                wrapper = "base_layer." if (path, "A") in held else ""
                held[path, kind] = extra.applied[f"base_model.model.{site.path}.{wrapper}{kind}"] = tensor
            else:
                left.append(name)
    extra.problem = f"holds {some(left, 2)}" if left else None
    return extra


def _is_in_base(tensor: LazyTensor, site: Site, kind: str, model: Checkpoint) -> bool:
    is_matrix = site.layer is not None and kind == "weight" and bool(site.columns)
    values = tensor.transposed() if is_matrix and FAMILIES[model.spec.family].transposed else tensor
    if (site.layer, site.name, kind) not in model.tensors or tensor.dtype not in FLOAT_TYPES:
        return False
    return values.shape == (site.shape if kind == "weight" else site.shape[:1]) and all(
        is_copy(part, model.tensors[*module, kind], _SAMPLED_ROWS if is_matrix else part.shape[0])
        for module, part in site.unfuse(values)
    )


def _fit_embedding(extras: dict[Path, Extra], held: dict[tuple[str, str], LazyTensor], model: Checkpoint) -> None:
    """Cuts off an embedding's new tokens if no head was saved for them. LongLoRA adds a padding token in that way."""
    size = model.spec.vocab_size
    paths = {site.name: path for path, site in sites_of(model.spec).items() if site.layer is None}
    table = held.get((paths["embedding"], "weight"))
    if not table or table.shape[:1] <= (size,) or any(path == paths["head"] for path, _ in held):
        return
    for extra in extras.values():
        for key in [key for key, tensor in extra.applied.items() if tensor is table]:
            extra.applied[key] = table.rows(0, size)
            rows = f"embeddings from token {size} on, for which no head was saved"
            extra.problem = f"{extra.problem} and {rows}" if extra.problem else f"holds {rows}"
