"""Reads mlx-lm's adapters: adapters.safetensors, beside an adapter_config.json that holds the training arguments."""

import re
from contextlib import suppress
from typing import Any

from manylora.errors import ManyLoraError, warn
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.peft.config import LoraConfig
from manylora.formats.peft.reader import CONFIG_FILE, bind_state, has_config
from manylora.formats.peft.survey import END_NAMES, SavedPair, entries_of, survey
from manylora.formats.sites import unwrapped
from manylora.formats.stored import PeftState, Stored
from manylora.protocol.fields import Fields, number
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.tensors import LazyTensor, commonest_type

WEIGHTS_FILE = "adapters.safetensors"
_ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_EXPERTS = re.compile(r"(?P<block>.+)\.(switch_mlp|experts)\.(?P<name>gate|up|down)_proj")
_MIXTRALS_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_BY_SHORT_NAME = re.compile(r"\.block_sparse_moe\.|\.mlp\.(experts\.|gate$)")
_MAX_EXPERTS = 4096


def is_folder(candidate: Candidate) -> bool:
    """Whether the folder has mlx-lm's config. A run writes it long before the weights."""
    if has_config(candidate) and not any(candidate.path.glob("adapter_model.*")):
        with suppress(ManyLoraError):  # PEFT's reader reports a damaged config
            return "lora_parameters" in read_json(candidate.path / CONFIG_FILE).values
    return False


def is_weights_file(candidate: Candidate) -> bool:
    """Whether it is the final file, or a checkpoint such as 0000100_adapters.safetensors."""
    return bool(re.fullmatch(rf"(\d+_)?{WEIGHTS_FILE}", candidate.path.name)) and not any(
        ".lora_A" in name for name in open_tensors(candidate.path)
    )


def open_mlx(candidate: Candidate) -> Stored:
    folder = candidate.folder
    config = _peft_config(read_json(folder / CONFIG_FILE))
    file = folder / WEIGHTS_FILE if candidate.is_folder else candidate.path
    tensors: dict[str, LazyTensor] = {}
    for key, tensor in open_tensors(file).items():
        tensors |= _renamed(key, tensor)
    if not tensors:
        raise ManyLoraError(f"{file} holds no tensors, so the adapter would do nothing; save it again")
    pairs, others = survey(tensors)

    def as_peft(model: Checkpoint | None) -> PeftState:
        own = dict(tensors)
        if embedding := next((pair for pair in pairs if pair.module[1] == "embedding"), None):
            if model is None:
                raise ManyLoraError(f"{embedding.a.label} also changes the head if that is tied to it; give --base")
            if model.spec.tied_head:  # mlx-lm then uses the adapted table as the head, which PEFT would not
                own["lm_head.lora_A.weight"] = embedding.b.transposed()
                own["lm_head.lora_B.weight"] = embedding.a.transposed()
        return PeftState(own, Fields({**config.fields.values, **_targets(survey(own)[0])}, config.fields.origin))

    return Stored(
        format="mlx",
        description=f"a {'DoRA' if config.is_dora else 'LoRA'} adapter from mlx-lm",
        dtype=commonest_type(tensors.values()),
        entries=entries_of(pairs, config.scale),
        others=tuple(tensor.name for tensor in others),
        base_name=config.base_name,
        bind=lambda model: bind_state(as_peft(model), model),
        as_peft=as_peft,
    )


def _peft_config(fields: Fields) -> LoraConfig:
    """Translates the fields that mlx-lm reads when it loads an adapter. All the others describe the training run."""
    kind = fields.get("fine_tune_type", "dora" if fields.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise fields.refuse("fine_tune_type", "expected lora or dora. `mlx_lm.fuse` makes a model of a full fine-tune")
    if fields.get(key := "unsloth_mlx_requires_unsloth_loader"):
        raise fields.refuse(key, "its modules' ranks or scales differ, which only Unsloth applies; export it for PEFT")
    lora = fields.section("lora_parameters")
    rank, scale = lora.integer("rank"), number(lora.label("scale"), lora.get("scale"))
    if not scale:
        raise lora.refuse("scale", "the adapter would do nothing")
    for key, value in lora.values.items():
        if value and key not in ("rank", "scale", "alpha", "dropout", "keys"):
            raise lora.refuse(key, "manylora does not apply this option, so it cannot serve the adapter exactly")
    if lora.get("alpha", rank) != rank and "fine_tune_type" not in fields.values:
        warn(
            f"{lora.label('alpha')} is ignored, as in today's mlx-lm. Releases of early 2024 multiplied the scale by "
            "alpha / rank; if one of those trained this adapter, put that product in scale"
        )
    values = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "use_dora": kind == "dora"}
    return LoraConfig(Fields(values | {"base_model_name_or_path": fields.get("model")}, fields.origin))


def _targets(pairs: list[SavedPair]) -> dict[str, Any]:
    """Returns the config's fields that select these modules. PEFT finds experts and routers only by short names."""
    sparse = {pair.path: pair.module[0] for pair in pairs if _BY_SHORT_NAME.search(pair.path)}
    names = {pair.path.rpartition(".")[2] if pair.path in sparse else pair.path for pair in pairs}
    layers = {layer for layer in sparse.values() if layer is not None}
    shared = {f"shared_expert.{name}" for name in names & {"gate_proj", "up_proj", "down_proj"}}
    unmeant = sorted(shared - {pair.path.partition(".mlp.")[2] for pair in pairs})
    fields = {"target_modules": sorted(names), "layers_to_transform": sorted(layers) or None}
    return fields | ({"exclude_modules": unmeant} if unmeant else {})


def _renamed(key: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
    """Returns a tensor under PEFT's key and in PEFT's orientation, or one tensor per expert."""
    path, _, role = re.sub(r"^model(?=\.(h|wte)\.)", "transformer", key).rpartition(".")  # GPT-2's name in PEFT
    if role not in _ROLES:
        return {key: tensor}  # PEFT's reader applies it, or refuses it by name
    if (stack := _EXPERTS.fullmatch(path)) and len(tensor.shape) == 3 and 0 < tensor.shape[0] <= _MAX_EXPERTS:
        is_mixtral = stack["block"].endswith(".block_sparse_moe")
        module = _MIXTRALS_NAMES[stack["name"]] if is_mixtral else f"{stack['name']}_proj"
        name = f"{module}.{_ROLES[role]}"  # a stack's factors are not transposed
        return {f"{stack['block']}.experts.{index}.{name}": tensor.item(index) for index in range(tensor.shape[0])}
    if END_NAMES.get(unwrapped(path)) == "embedding":
        if role == "m":
            raise ManyLoraError(
                f"{tensor.label} is DoRA with a magnitude for each token, which manylora does not apply"
            )
        return {f"{path}.lora_embedding_{role[-1].upper()}": tensor.transposed()}
    return {f"{path}.{_ROLES[role]}": tensor.transposed()}
