"""Says in plain words what a file or a folder is, and what to do with it."""

import math
import re
import shlex
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, ManyLoraWarning, some
from manylora.formats.beside import CHECKPOINT, OTHER_FOLDER, kind_of
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint, FileUse
from manylora.formats.described import Described, UnrecordedError
from manylora.formats.detect import RESULTS, NothingToOpenError, find_source, open_path
from manylora.formats.folder import with_run
from manylora.formats.peft.survey import UNGATED_NAMES
from manylora.formats.rescaled.binding import Binder
from manylora.formats.runs import served_folder
from manylora.formats.stored import Entry, Stored
from manylora.formats.trtllm import reader as trtllm
from manylora.model.spec import ModelSpec
from manylora.storage.files import Source, reading
from manylora.storage.quantised import Quantised, source_of
from manylora.storage.selection import WEIGHT_SUFFIXES
from manylora.storage.writing import size_of
from manylora.tools.base import open_base
from manylora.tools.findings import FileInfo, Inspection, ModuleInfo

MAX_LISTED = 200
_MODEL_FORMATS = {"hf": "Hugging Face's format", "meta": "Meta's format", "nemo": "NeMo's format"}
_MODEL_FORMATS["fairseq"] = "fairseq's format, with its language adapters"


def inspect(path: Source, base: Source | None = None) -> Inspection:
    """Describes a file or folder. Reads its headers, and only the weights that a check against `base` needs."""
    found, facts = find_source(path, "path")
    model = open_base(base) if base else None
    with reading(found):
        if (served := served_folder(found)) != found and (run := _run(found, served, facts, model, base)):
            return run
        has_checkpoints = any(found.glob("checkpoint-*"))
        try:
            own = _describe(found, facts, model, base)
        except ManyLoraError as error:
            if isinstance(error, NothingToOpenError) or has_checkpoints:  # checkpoints may still be usable
                return _with_files(found, facts, None, model, base)
            raise
        is_training = own.format in ("raw", "trainer") or has_checkpoints or any(found.glob("trainer_*"))
        return _with_files(found, facts, own, model, base) if found.is_dir() and is_training else own


def _run(
    folder: Path, served: Path, facts: Described, model: Checkpoint | None, base: Source | None
) -> Inspection | None:
    """Describes a training run's output by the checkpoint that is served. Returns None if that is unusable."""
    inside = served.relative_to(folder)
    own = replace(facts, path=Path(facts, inside))
    try:
        opened = open_path(served, own)
    except ManyLoraError:
        return None
    if not isinstance(opened, Stored):
        return None
    last = _adapter(served, own, with_run(opened, Candidate(folder, facts), served), model, base)
    return _with_files(folder, facts, None, model, base, {inside.parts[0]: last})


def _describe(path: Path, facts: Described, model: Checkpoint | None, base: Source | None) -> Inspection:
    try:
        opened = open_path(path, facts)
    except UnrecordedError as error:  # Meta's rope factor is missing, and no reported fact depends on it
        found = _describe(path, replace(facts, rope_factor=8), model, base)
        command = str(found.next_command).replace("--rope-factor 8", error.flags)
        return replace(found, problem=str(error), next_command=command)
    return _adapter(path, facts, opened, model, base) if isinstance(opened, Stored) else _model(path, facts, opened)


def stated_flags(facts: Described) -> list[str]:
    """Returns the facts that the user stated, as flags for the next command."""
    stated = {f"--{name.replace('_', '-')}": value for name, value in vars(facts).items() if value and name != "path"}
    return [word for flag, value in stated.items() for word in ([flag] if value is True else [flag, str(value)])]


def runnable(base: Source | None) -> str:
    """Returns the model for the next command to name: the folder, if the base was given as its config.json."""
    return str(Path(base).parent if base and Path(base).name == "config.json" else base or "MODEL")


def _model(path: Path, facts: Described, model: Checkpoint) -> Inspection:
    spec = model.spec
    count = sum(math.prod(t.shape) for key, t in model.tensors.items() if key[1] != "head" or not spec.tied_head)
    has_tokenizer = bool(model.tokenizer_files())
    flags = [] if has_tokenizer else ["--tokenizer", model.tokenizer_name or "TOKENIZER"]
    sizes = (
        f"It has {count:,} parameters: {spec.num_layers} layers of width {spec.hidden_size}, {spec.num_heads} "
        f"attention heads with {spec.num_kv_heads} for keys and values, {spec.vocab_size:,} tokens and "
        f"{spec.max_positions:,} positions."
    )
    notes = [sizes, *_layer_notes(spec), *_quantisation_notes(model), *model.notes]
    notes += [f"manylora does not load its {part}." for part in model.unserved]
    return Inspection(
        path=str(facts),
        kind="model",
        format=model.format,
        description=f"a whole {spec.family} model in {_MODEL_FORMATS.get(model.format, model.format)}",
        size=size_of(path),
        dtype=model.dtype,
        quantization=model.quantisation,
        rescaled=(model.rescaling.is_certain or None) if model.rescaling else False,
        notes=(*notes, *([] if has_tokenizer else ["It has no tokenizer."])),
        next_command=shlex.join(["manylora", "generate", str(facts), "Hello", *stated_flags(facts), *flags]),
    )


def _layer_notes(spec: ModelSpec) -> list[str]:
    notes = []
    if count := sum(layer.mlp == "experts" for layer in spec.layers):
        shared = ", and a shared one" if spec.shared_ffn_size else ""
        notes.append(
            f"{count} layers have {spec.num_experts} experts each. A token uses {spec.experts_per_token}{shared}."
        )
    if count := sum(layer.mixer == "delta_net" for layer in spec.layers):
        notes.append(f"{count} layers have a gated delta net in place of attention.")
    if windows := [layer.window for layer in spec.layers if layer.window]:
        notes.append(f"{len(windows)} layers attend only to the last {max(windows):,} tokens.")
    return notes


def _quantisation_notes(model: Checkpoint) -> list[str]:
    notes = []
    if model.quantisation:
        sources = {source for tensor in model.tensors.values() if (source := source_of(tensor))}
        kinds = [f"{count} matrices in {form}" for form, count in sorted(Counter(map(_form, sources)).items())]
        notes.append(f"It is quantised ({model.quantisation}), with {', and '.join(kinds)}.")
    if model.kv_scales:
        notes.append("It has scales for an FP8 KV cache, which --kv-cache-dtype fp8 uses.")
    if rescaling := model.rescaling:
        notes.append(
            f"Its channels {'are' if rescaling.is_certain else 'may be'} rescaled: {rescaling.evidence}. "
            "--original-model corrects adapters that were trained on the unquantised model."
        )
    return notes


def _form(source: Quantised) -> str:
    groups = source.group_of(range(source.shape[1]))
    size = int(groups.bincount().max())
    codes = {"table4": "4-bit floats", "fp8": "FP8"}.get(source.format.codes, source.format.codes)
    shuffled = "shuffled " if (groups.diff() < 0).any() else ""
    return codes if size == len(groups) else f"{codes} with {shuffled}groups of {size}"


def _adapter(path: Path, facts: Described, stored: Stored, model: Checkpoint | None, base: Source | None) -> Inspection:
    fits, problem, flags, changes = None, None, stated_flags(facts), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ManyLoraWarning)
        try:
            if stored.as_peft and not model:
                stored.as_peft(None)
            changes = Binder(model).bind(stored.base_name, stored.bind).changes if model else None
            fits = True if changes else None
        except UnrecordedError as error:
            problem, flags = str(error), flags + error.flags.split()
        except ManyLoraError as error:
            fits, problem = False if model else None, str(error)
        notes = [*stored.notes, *(f"{each.message}." for each in caught if each.category is ManyLoraWarning)]
        uses = stored.files(model if fits else None, changes) if stored.files else []
    if model and not (stored.records_scale or facts.alpha):  # whether it fits does not depend on alpha
        trial = _describe(path, replace(facts, alpha=1), model, base)
        fits, problem = trial.fits, trial.problem or problem
    source, named = str(facts), runnable(base or stored.base_name)
    command = ["generate", named, "Hello", "--adapter", f"tuned={source}", *flags]
    if stored.format in ("raw", "trainer"):
        command = ["merge", named, source, "-o", "merged", *flags]
    elif fits is False:
        command = ["inspect", source, "--base", stored.base_name or "ANOTHER_MODEL"]
    return Inspection(
        path=source,
        kind="adapter",
        format=stored.format,
        description=stored.description,
        size=size_of(path),
        dtype=stored.dtype,
        modules=_modules(stored, model),
        other_tensors=stored.others,
        trained_on=stored.base_name,
        fits=fits,
        problem=problem,
        files=_files(uses),
        notes=(*notes, f"{problem}.") if fits and problem else tuple(notes),
        next_command=shlex.join(["manylora", *command]),
    )


def _files(uses: list[FileUse]) -> tuple[FileInfo, ...]:
    """Describes an adapter's files. If there are too many, some that cannot matter are left out."""
    kept = sorted(uses, key=lambda use: use.action == "unneeded")[:MAX_LISTED]
    return tuple(
        FileInfo(name=use.name.rstrip("/"), description=use.description, size=_size(use), action=use.action)
        for use in sorted(kept, key=lambda use: _natural(use.name))
    )


def _size(use: FileUse) -> int:
    return size_of(path) if (path := use.folder / use.name).exists() else 0  # a link may lead nowhere


def _modules(stored: Stored, model: Checkpoint | None) -> tuple[ModuleInfo, ...]:
    groups: dict[tuple[str, int | None], list[Entry]] = {}
    for entry in stored.entries:
        is_gated = model.spec.gated if model else entry.name not in UNGATED_NAMES
        id_ = trtllm.module_id(entry.module[1], is_gated=is_gated)
        if stored.format == "trtllm":
            id_ = [theirs for theirs, _ in trtllm.MODULES].index(entry.name)
        groups.setdefault((entry.name, id_), []).append(entry)
    by_id = sorted(groups.items(), key=lambda item: math.inf if item[0][1] is None else item[0][1])
    return tuple(
        ModuleInfo(
            name=name,
            trtllm_id=id_,
            trtllm_name=None if id_ is None else trtllm.MODULES[id_][0],
            layers=sorted({entry.module[0] for entry in entries if entry.module[0] is not None}),
            ranks=sorted({entry.rank for entry in entries}),
            scales=sorted({entry.scale for entry in entries if entry.scale is not None}),
        )
        for (name, id_), entries in by_id
    )


def _with_files(
    folder: Path,
    facts: Described,
    own: Inspection | None,
    model: Checkpoint | None,
    base: Source | None,
    served: dict[str, Inspection] | None = None,
) -> Inspection:
    """Lists a folder's entries, and marks the one to use: the run's final result, or else its latest checkpoint.

    `served` has the checkpoint that the folder is served from, under its entry's name.
    """
    visible = (entry for entry in folder.iterdir() if entry.name[0] != ".")
    entries = sorted(visible, key=lambda entry: _natural(entry.name))
    files, usable = [], dict(served or {})
    for entry in dict.fromkeys([*entries[:MAX_LISTED], *(folder / name for name in usable)]):
        kind, text = kind_of(entry.name + "/" * entry.is_dir())
        is_result = kind in ("adapter", "weights") or text in (OTHER_FOLDER, CHECKPOINT)
        if entry.name in usable:
            text = usable[entry.name].description
        elif is_result and (entry.is_dir() or entry.suffix in WEIGHT_SUFFIXES):
            try:
                usable[entry.name] = _describe(entry, replace(facts, path=Path(facts, entry.name)), model, base)
                text = usable[entry.name].description
            except ManyLoraError as error:
                text = OTHER_FOLDER if isinstance(error, NothingToOpenError) else f"unusable: {error}"
        files.append(FileInfo(name=entry.name, description=text, size=size_of(entry)))
    if not own and not usable:
        cause = next((f"; one is {file.description}" for file in files if file.description.startswith("unusable")), "")
        raise ManyLoraError(f"{folder} holds no model and no adapter, only {some((f.name for f in files), 4)}{cause}")
    checkpoints = list(served or ()) or [
        name for name in usable if re.fullmatch(r"(checkpoint|params)-\d+(\.p)?", name)
    ]
    finals = [name for name in (*RESULTS, "model.safetensors", "pytorch_model.bin") if name in usable]
    chosen = finals[0] if finals else checkpoints[-1] if checkpoints and not own else None
    # An adapter that lies in this folder itself has accounted for its files.
    here = usable[chosen] if chosen and (folder / chosen).is_file() else None if chosen else own
    known = {file.name: file for file in files}
    for told in here.files if here else ():
        is_result = told.name == chosen or (told.name in usable and told.action == "unneeded")
        known[told.name] = replace(known[told.name], action=told.action) if is_result else told
    if chosen:
        known[chosen] = replace(known[chosen], use=True)
    listed = tuple(sorted(known.values(), key=lambda file: _natural(file.name)))
    is_cut = len(entries) > MAX_LISTED
    notes = (f"Only the first {MAX_LISTED} of {len(entries):,} entries are listed.",) if is_cut else ()
    if best := usable[chosen] if chosen else own:
        what = f"a training run's output, with {best.description}" if checkpoints else best.description
        all_notes = best.notes + notes
        return replace(best, path=str(facts), description=what, size=size_of(folder), files=listed, notes=all_notes)
    adapters = [each for each in usable.values() if each.kind == "adapter"]
    kinds = Counter(each.kind for each in usable.values())
    counts = [f"{count} {kind}{'s' if count > 1 else ''}" for kind, count in sorted(kinds.items())]
    misfit = next((each for each in adapters if each.fits is False), None)
    command = ["manylora", "serve", runnable(base), "--adapters", str(facts)]
    return Inspection(
        path=str(facts),
        kind="folder",
        description=f"a folder of {' and '.join(counts)}",
        size=size_of(folder),
        fits=False if misfit else True if adapters and all(each.fits for each in adapters) else None,
        problem=next((each.problem for each in (misfit, *adapters) if each and each.problem), None),
        files=listed,
        notes=notes,
        next_command=shlex.join(command) if adapters else next(iter(usable.values())).next_command,
    )


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
