"""Converts an adapter or a model to another format, and checks the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from manylora.errors import ManyLoraError, some
from manylora.formats.canonical import Changes, Checkpoint, Lora
from manylora.formats.described import Described
from manylora.formats.detect import find_source, open_path, open_stored
from manylora.formats.gguf import writer as gguf_writer
from manylora.formats.gguf.reader import require_architecture
from manylora.formats.peft import reader as peft
from manylora.formats.peft import writer as peft_writer
from manylora.formats.peft.keys import tower_of
from manylora.formats.peft.survey import END_NAMES
from manylora.formats.rescaled.binding import Binder
from manylora.formats.runs import choose_checkpoint
from manylora.formats.sites import sites_of
from manylora.formats.stored import PeftState, Stored
from manylora.formats.trtllm import writer as trtllm_writer
from manylora.formats.trtllm.reader import require_known_modules
from manylora.protocol.fields import choice
from manylora.storage.containers import open_tensors
from manylora.storage.files import Source
from manylora.storage.tensors import LazyTensor
from manylora.storage.writing import OnProgress, Progress, Streamed, size_of
from manylora.tools.base import open_base
from manylora.tools.carrying import carry
from manylora.tools.checks import Differences, compare_loras, count_values
from manylora.tools.merging import MODEL_FORMATS, write_model
from manylora.tools.output import Written, free_target, staged, storage_dtype

ADAPTER_FORMATS = ("peft", "trtllm", "gguf")


@dataclass(frozen=True)
class _Export:
    write: Callable[[Path, Progress], None]
    compare: Callable[[Path, Progress], Differences]
    values: int
    notes: tuple[str, ...] = ()


def convert(
    source: Source,
    output: Source,
    to: str,
    *,
    base: Source | None = None,
    storage_type: str | None = None,
    drop: str | Sequence[str] = (),
    shards: int | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Written:
    """Writes an adapter as peft, trtllm or gguf, or a model as hf or meta. By default it keeps the source's type."""
    choice("the format", to, [*ADAPTER_FORMATS, *MODEL_FORMATS])
    dtype = storage_dtype(storage_type)
    words = drop.split(",") if isinstance(drop, str) else drop
    words = [str(word).strip() for word in words if str(word).strip()]
    path, facts = find_source(source, "source")
    target = free_target(output, [path, base], force=force, file_name="adapter.gguf" if to == "gguf" else None)
    if to in MODEL_FORMATS:
        if isinstance(opened := open_path(path, facts, prefers_model=True), Stored):
            raise ManyLoraError(
                f"{path} is an adapter, and {to} is a format for whole models. Convert it to peft, trtllm or gguf, "
                f"or fold it into its base: manylora merge MODEL {source} -o {output} --to {to}"
            )
        if words or base:
            raise ManyLoraError(f"--base and --drop are for adapters, and {path} is a whole model")
        return write_model(opened, None, target, to, dtype, shards, force, on_progress)
    if shards is not None:
        raise ManyLoraError(f"--shards is for whole models, and {to} is a format for adapters")

    path = choose_checkpoint(path)
    stored, model = open_stored(replace(facts, path=path)), open_base(base) if base else None
    qkv_order = None if stored.format == "trtllm" else facts.qkv_order  # there, the order describes the input
    export = _prepare(stored, path, model, to, dtype, words, qkv_order)
    progress = Progress(2 * export.values, on_progress)
    with staged(target, 2 * export.values, force=force, is_file=to == "gguf") as place:
        export.write(place, progress)
        differences = export.compare(place, progress)
        keeps_text = to == "peft" and not END_NAMES.keys() & words  # a tokenizer may have tokens that were dropped
        left_behind = carry(stored.files(model, None), place if keeps_text else None) if stored.files else ()
        size = size_of(place)
    progress.finish()
    notes = export.notes + left_behind
    if stored.format == "trainer" and not (model and model.tensors):
        notes += ("Only LoRA's tensors were taken. With --base, any others that were trained are found too.",)
    return Written(
        path=target,
        format=to,
        dtype=dtype or stored.dtype,
        size=size,
        largest_difference=differences.largest,
        rounding_loss=differences.loss,
        relative_to="the adapter",
        notes=notes,
    )


def _prepare(
    stored: Stored, path: Path, model: Checkpoint | None, to: str, dtype: str | None, drop: list[str], order: str | None
) -> _Export:
    """Chooses how to write and check an adapter. Dropping goes through PEFT's keys, which can hold any LoRA."""
    if stored.format == "adapterhub":
        raise ManyLoraError(f"{path} holds bottleneck layers, which {to} cannot hold; serve the adapter as it is")
    model = model or (stored.outline() if stored.outline else None)
    changes = None
    if stored.as_peft and (model or not (to == "gguf" or order)):
        state = stored.as_peft(model)
    elif model:
        changes, dtype = stored.bind(model).changes, dtype or stored.dtype
        if to != "peft" and not drop:
            return _to_factors(to, changes, model, dtype, order, stored.base_name)
        state = peft_writer.state_of(changes, model, str(path))
    else:
        raise ManyLoraError(f"converting {path} to {to} needs the base model's sizes; give --base")
    state = peft_writer.without(state, drop) if drop else state
    towers = [(tensor, tower) for name, tensor in state.tensors.items() if (tower := tower_of(name))]
    if towers and (model or to != "peft"):
        raise ManyLoraError(
            f"an adapter for the text model cannot hold {some((tensor.name for tensor, _ in towers), 2)}. To leave out "
            f"what is for images or sound, give --drop {','.join(sorted({tower for _, tower in towers}))}"
        )
    if drop or not changes:
        changes = peft.make_adapter(state.tensors, state.config, model).changes if model else None
    if to == "peft":
        return _to_peft(peft_writer.as_saved(state, model), changes, model, dtype)
    if model and changes:
        return _to_factors(to, changes, model, dtype or stored.dtype, order, stored.base_name)
    return _to_trtllm_without_base(state, dtype or stored.dtype)


def _to_peft(state: PeftState, changes: Changes | None, model: Checkpoint | None, dtype: str | None) -> _Export:
    def write(folder: Path, progress: Progress) -> None:
        peft_writer.write_peft(folder, state, dtype, progress)

    def compare(folder: Path, progress: Progress) -> Differences:
        differences, written, stored = Differences(), open_tensors(folder / peft.WEIGHTS_FILE), open_stored(folder)
        for name, tensor in state.tensors.items():
            both = (Streamed.copying(each, None).bands() for each in (written[name], tensor))
            for found, exact in zip(*both, strict=True):
                differences.add_close(found, exact.float(), name)
                progress.advance(found.numel())
        if model and changes:  # binding the result also checks its config
            compare_loras(changes.all_loras(), stored.bind(model).changes.all_loras(), progress)
        return differences

    return _Export(write, compare, sum(math.prod(tensor.shape) for tensor in state.tensors.values()))


def _to_factors(
    to: str, changes: Changes, model: Checkpoint, dtype: str, qkv_order: str | None, base_name: str | None
) -> _Export:
    spec = model.spec
    if to == "gguf":
        require_architecture(spec)
    elif spec.encoder_layers:
        raise ManyLoraError("an encoder-decoder model's adapter can be written only for peft")
    else:
        require_known_modules(spec)
    loras = changes.all_loras()
    paths = {module: site.path for site in sites_of(spec).values() for module in site.modules}
    lost = [(rows.values, paths[None, rows.module].rpartition(".")[2]) for rows in changes.rows]
    lost += [(each.values, paths[each.key[:2]].rpartition(".")[2]) for each in changes.replacements]
    lost += [(offset.terms[0][0], "bias") for offset in changes.offsets]
    for lora in loras:
        if not (gguf_writer.can_hold(lora.module, spec) if to == "gguf" else trtllm_writer.can_hold(lora.module)):
            lost.append((lora.terms[0].a, paths[lora.module].rpartition(".")[2]))
        elif lora.magnitude and to == "gguf":
            lost.append((lora.magnitude, "lora_magnitude_vector"))
    _refuse_loss(to, lost, loras)
    if any(lora.magnitude for lora in loras):  # DoRA's gains are worked out from the base's weights
        Binder(model).check(base_name, "Give the model that the adapter was trained on as --base")
    if changes.vocab_size != spec.vocab_size:
        raise ManyLoraError(f"{to} cannot hold the adapter's smaller vocabulary; give --drop embed_tokens,lm_head")

    def write(place: Path, progress: Progress) -> None:
        if to == "gguf":
            gguf_writer.write_gguf(place, loras, spec, dtype, progress)
        else:
            rows = trtllm_writer.rows_with_base(loras, model, qkv_order)
            trtllm_writer.write_trtllm(place, rows, dtype, progress)

    def compare(place: Path, progress: Progress) -> Differences:
        stored = open_stored(Described(place, qkv_order=qkv_order, dora_values="normalized"))
        return compare_loras(loras, stored.bind(model).changes.all_loras(), progress)

    return _Export(write, compare, sum(map(count_values, loras)))


def _to_trtllm_without_base(state: PeftState, dtype: str) -> _Export:
    loras, others = trtllm_writer.loras_without_base(state)
    _refuse_loss("trtllm", [(tensor, peft_writer.drop_word(tensor.name)) for tensor in others], loras)
    names = {lora.module[1] for lora in loras}
    notes = []
    if "attn_qkv" in names:
        notes.append("attn_qkv keeps the source's order of rows. With --base it is put in TensorRT-LLM's.")
    if "mlp_gate" in names and "mlp_h_to_4h" not in names:
        notes.append("up_proj was taken for a gated MLP's. For Nemotron in TensorRT-LLM, give --base.")

    def write(folder: Path, progress: Progress) -> None:
        trtllm_writer.write_trtllm(folder, trtllm_writer.rows_without_base(loras), dtype, progress)

    def compare(folder: Path, progress: Progress) -> Differences:
        return compare_loras(loras, trtllm_writer.read_without_base(folder, loras), progress)

    return _Export(write, compare, sum(map(count_values, loras)), tuple(notes))


def _refuse_loss(to: str, lost: list[tuple[LazyTensor, str]], loras: Sequence[Lora]) -> None:
    """Refuses an export that would lose tensors. `lost` pairs each with the word by which --drop selects it."""
    if lost:
        names, words = dict.fromkeys(tensor.name for tensor, _ in lost), sorted({word for _, word in lost})
        raise ManyLoraError(
            f"{to} cannot hold {some(names, 4)}. manylora can serve or merge the adapter as it is. To convert it all "
            f"the same, give --drop {','.join(words)}, which changes its answers"
        )
    if not loras:
        raise ManyLoraError(f"the adapter has no LoRA factors, which are all that {to} holds")
