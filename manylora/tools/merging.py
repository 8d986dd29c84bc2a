"""Writes a whole model, with or without adapters folded in, and checks the result."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from manylora.adapters.mixing import mix
from manylora.errors import ManyLoraError, show, some, warn
from manylora.formats.canonical import Adapter, Changes, Checkpoint
from manylora.formats.described import Described
from manylora.formats.detect import open_model
from manylora.formats.hf.generation import generation_options
from manylora.formats.hf.writer import HfWriter
from manylora.formats.merged import Merged
from manylora.formats.meta.writer import MetaWriter
from manylora.formats.rescaled.binding import Binder
from manylora.formats.tokenizer_files import TEMPLATE_FILE
from manylora.formats.vocabularies import MODEL_FILE, loadable
from manylora.frontend.text import Tokenizer, Tokenizers
from manylora.protocol.fields import choice, flag, integer, number
from manylora.storage.files import Source, read_json
from manylora.storage.writing import OnProgress, Progress, size_of, write_json
from manylora.tools.checks import compare_models
from manylora.tools.output import Written, free_target, staged, storage_dtype

MODEL_FORMATS: dict[str, type[HfWriter | MetaWriter]] = {"hf": HfWriter, "meta": MetaWriter}
_NOTABLE_LOSS = 0.1

Weighted = Source | tuple[Source, float]


def merge(
    model: Source,
    adapters: Weighted | Sequence[Weighted] | Mapping[Source, float],
    output: Source,
    *,
    to: str = "hf",
    storage_type: str | None = None,
    shards: int | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
    original_model: Source | None = None,
    allow_rescaled_base: bool = False,
) -> Written:
    """Folds adapters into a model, and writes it. Each adapter is a source, or a pair of a source and a weight."""
    weighted = _weighted(adapters)
    choice("the format", to, MODEL_FORMATS)
    dtype, target = storage_dtype(storage_type), free_target(output, [], force=force)
    base = open_model(model)
    binder = Binder(base, original_model, allow_rescaled_base=flag("allow_rescaled_base", allow_rescaled_base))
    parts = [(str(source), binder.open(source), weight) for source, weight in weighted]
    free_target(output, [model, base.folder, original_model, *(source for source, _ in weighted)], force=force)
    adapter = parts[0][1] if len(parts) == 1 and parts[0][2] == 1 else mix(parts, base.spec.vocab_size)
    known = {Path(name).name.lower() for name in binder.names}
    notes = [
        f"{name} was trained on {show(own.base_name)}; check that this is the same model."
        for name, own, _ in parts
        if own.base_name and Path(own.base_name).name.lower() not in known
    ]
    return write_model(base, adapter, target, to, dtype, shards, force, on_progress, notes)


def _weighted(adapters: Any) -> list[tuple[Source, float]]:
    adapters = list(adapters.items()) if isinstance(adapters, Mapping) else adapters
    if not isinstance(adapters, list | tuple) or (len(adapters) == 2 and isinstance(adapters[1], int | float)):
        adapters = [adapters]
    if not adapters:
        raise ManyLoraError("there is no adapter to merge; `convert` writes a model by itself")
    pairs = [each if isinstance(each, list | tuple) and len(each) == 2 else (each, 1) for each in adapters]
    return [(source, number(f"the weight of {source}", weight, -1e6, 1e6)) for source, weight in pairs]


def write_model(
    model: Checkpoint,
    adapter: Adapter | None,
    target: Path,
    to: str,
    dtype: str | None,
    shards: int | None,
    force: bool,
    on_progress: OnProgress | None,
    notes: Sequence[str] = (),
) -> Written:
    if model.quantisation:  # never requantised, since rounding to so few bits could swamp an adapter
        dtype = dtype or ("bfloat16" if model.dtype == "float32" else model.dtype)
        notes = [*notes, f"The source is quantised ({model.quantisation}); the output is not."]
    if model.rescaling and model.rescaling.is_certain:
        notes = [*notes, "The output keeps the source's rescaled channels, so adapters for the original do not fit it."]
    merged = Merged(model, adapter.changes if adapter else Changes(vocab_size=model.spec.vocab_size), dtype)
    writer = MODEL_FORMATS[to](merged, dtype or model.dtype, None if shards is None else integer("shards", shards))
    progress = Progress(2 * sum(math.prod(merged.shape(key)) for key in merged.keys), on_progress)
    notes = [*(model.notes if model.format != to else ()), *notes]
    if to != "hf":
        notes += [f"The output goes without the source's {part}." for part in model.unserved]
    if merged.spec.vocab_size != model.spec.vocab_size:
        notes.append(f"The vocabulary went from {model.spec.vocab_size:,} to {merged.spec.vocab_size:,} tokens.")
    if merged.spec.tied_head != model.spec.tied_head:
        notes.append("The head is no longer tied to the embedding, since they now differ.")
    with staged(target, writer.size, force=force) as folder:
        notes += writer.write(folder, progress) + _write_text_files(folder, model, adapter, to)
        differences = compare_models(merged, open_model(Described(folder)), progress, of_update=adapter is not None)
        size = size_of(folder)
    progress.finish()
    if differences.loss > _NOTABLE_LOSS:
        warn(
            f"rounding to {dtype or model.dtype} adds an error of {differences.loss:.0%} of the adapter's change; "
            "--storage-type float32 keeps it, and so does serving the adapter unmerged"
        )
    return Written(
        path=target,
        format=to,
        dtype=dtype or model.dtype,
        size=size,
        largest_difference=differences.largest,
        rounding_loss=differences.loss,
        relative_to="the adapter's change" if adapter else "the weights",
        notes=tuple(notes),
    )


def _write_text_files(folder: Path, model: Checkpoint, adapter: Adapter | None, to: str) -> list[str]:
    """Writes the tokenizer, the chat template and the end tokens with which the adapter would be served."""
    tokenizers, notes = Tokenizers(model, None, None), []
    files, base = tokenizers.files(adapter), tokenizers.files(None)
    if files is not base and isinstance(problem := tokenizers.find(adapter), ManyLoraError):
        raise problem
    if (ends := tokenizers.end_tokens(adapter)) != model.eos_token_ids:
        if to == "hf":
            file = folder / "generation_config.json"  # without one, the model's defaults are among its config's fields
            values = read_json(file).values if file.exists() else generation_options(model.generation)
            write_json(file, {**values, "eos_token_id": list(ends)})
        else:
            notes.append(f"The adapter's answers end at the tokens {some(ends)}, which Meta's format cannot record.")
    template = tokenizers.chat_template(adapter)
    contents = {TEMPLATE_FILE: template.encode()} if template and template != (files and files.chat_template) else {}
    if files:
        contents = (files.contents if to == "meta" else loadable(files)) | contents
    if to == "hf" and files and files is model.tokenizer and "tokenizer.json" not in contents:  # most programs need it
        contents["tokenizer.json"] = Tokenizer(files, b"{}").backend.backend_tokenizer.to_str().encode()
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    if not files:
        return [*notes, f"The model has no tokenizer to bring. --tokenizer {model.tokenizer_name or 'NAME'} adds one."]
    if to == "meta" and MODEL_FILE not in contents:
        notes.append(f"Meta's code needs a {MODEL_FILE}, which the source lacks.")
    if adapter and not adapter.tokenizer and adapter.changes.vocab_size > model.spec.vocab_size:
        notes.append("The adapter has no tokenizer for its new tokens, so the base's was brought.")
    if files is not base and isinstance(own := tokenizers.find(adapter), Tokenizer) and own.drops_end:
        notes.append("The adapter's tokenizer ends every text (add_eos_token). Turn that off to prompt it elsewhere.")
    return notes
