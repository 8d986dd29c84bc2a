"""Reads bottleneck adapters as AdapterHub's `adapters` library saves them."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from manylora.errors import ManyLoraError, show, some
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Bottleneck, Changes, Checkpoint, Offset
from manylora.formats.derived import changed_rows
from manylora.formats.peft import reader as peft
from manylora.formats.sites import unwrapped
from manylora.formats.stored import FOR_THIS_MODEL, Stored
from manylora.model.families.family import activation_named
from manylora.model.spec import ENCODER, ModelSpec, Module
from manylora.protocol.fields import Fields, integer, number
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.tensors import LazyTensor, commonest_type

_WEIGHT_FILES = ("adapter.safetensors", "pytorch_adapter.bin")
_SITES = {"attention": "mh_adapter", "cross": "cross_adapter", "mlp": "output_adapter"}
_APPLIED = {*_SITES.values(), "original_ln_before", "non_linearity", "scaling", "leave_out", "inv_adapter"}
_REQUIRED = {"original_ln_after": True, "residual_before_ln": True}
# These options give sizes that the tensors also show, or matter only in training or together with a refused option.
_WITHOUT_EFFECT = re.compile(
    r"(inv_adapter_)?reduction_factor|init_weights(_seed)?|dropout|stochastic_depth|adapter_residual_before_ln"
    r"|(?!phm_layer).*phm.*|hypercomplex_nonlinearity"
)
_OLD_NAMES = re.compile(r"(layer|attention)_text_(lang|task)_adapters")


def recognises(candidate: Candidate) -> bool:
    """Reads the config to decide, because PEFT gives its own config the same file name."""
    if not peft.has_config(candidate) or not (file := candidate.path / peft.CONFIG_FILE).is_file():
        return False
    values = read_json(file).values
    return isinstance(values.get("config"), dict) and "peft_type" not in values


def open_adapterhub(candidate: Candidate) -> Stored:
    folder = candidate.folder
    file = _first_of(folder, *_WEIGHT_FILES)
    tensors = open_tensors(file) if file.exists() else {}
    return Stored(
        format="adapterhub",
        description="a bottleneck adapter from AdapterHub's library",
        dtype=commonest_type(tensors.values()),
        entries=[],
        others=tuple(tensors),
        base_name=str(read_json(folder / peft.CONFIG_FILE).get("model_name", "")) or None,
        notes=("It is not a LoRA: it can be served, but not converted or merged.",),
        bind=lambda model: _bind(folder, model),
    )


def _bind(folder: Path, model: Checkpoint) -> Adapter:
    about, spec = read_json(folder / peft.CONFIG_FILE), model.spec
    config, name = about.section("config"), str(about.get("name"))
    _check_options(about, config, spec)
    file = _first_of(folder, *_WEIGHT_FILES)
    left = {
        _OLD_NAMES.sub("adapters", unwrapped(key)).replace("invertible_lang_", "invertible_"): tensor
        for key, tensor in open_tensors(file).items()
    }
    function = str(config.get("non_linearity")).lower()
    if about.get("version") is None:
        function = {"gelu": "gelu_new", "gelu_orig": "gelu"}.get(function, function)
    activation = activation_named(config.label("non_linearity"), function)

    def take(module: Module, down: str, up: str, width: int, scale: float = 1) -> Bottleneck:
        keys = [f"{path}.{kind}" for path in (down, up) for kind in ("weight", "bias")]
        if missing := [key for key in keys if key not in left]:
            raise ManyLoraError(f"{file} lacks {some(missing)}, which its config calls for on this model")
        return bottleneck_of(module, [left.pop(key) for key in keys], width, activation, scale)

    skipped = [integer(config.label("leave_out"), layer, 0) for layer in config.listed("leave_out")]
    reads = "sum" if config.flag("original_ln_before", False) else "output"
    scale, bottlenecks = number(config.label("scaling"), config.get("scaling", 1)), []
    for layer in range(spec.num_layers):
        for site, option in _SITES.items():
            if config.flag(option, False) and layer not in skipped and (path := _module_path(spec, layer, site)):
                down, up = (f"{path}.adapters.{name}.adapter_{part}" for part in ("down.0", "up"))
                bottlenecks.append(take((layer, f"{site}_{reads}.0"), down, up, spec.hidden_size, scale))
    # Only the library's own model classes apply an invertible adapter's inverse. Their heads lack BART's bias.
    is_own_class = str(about.get("model_class")).endswith(("AdapterModel", "ModelWithHeads"))
    if config.get("inv_adapter") is not None:
        config.choice("inv_adapter", None, ["nice"])
        paths = [f"encoder.invertible_adapters.{name}.{part}" for part in "FG"]
        halves = [take((None, ""), f"{path}.0", f"{path}.2", spec.hidden_size // 2) for path in paths]
        bottlenecks += _couplings(halves, with_inverse=is_own_class)
    if left:
        raise ManyLoraError(f"{next(iter(left.values())).label} has no place in this model under the adapter's config")
    if not bottlenecks:
        raise ManyLoraError(f"{file} holds no tensors, so the adapter would do nothing; save it again")
    changes = Changes(vocab_size=spec.vocab_size, bottlenecks=tuple(bottlenecks))
    if has_head := (folder / "head_config.json").exists():
        changes = _with_head(changes, folder, model)
    return Adapter(changes=changes, has_head=has_head, base_name=str(about.get("model_name", "")) or None)


def bottleneck_of(module: Module, tensors: list[LazyTensor], width: int, activation: str, scale: float) -> Bottleneck:
    """Builds a bottleneck from four tensors: the down projection's weight and bias, then the up projection's."""
    size = max(tensors[0].shape[0], 1) if tensors[0].shape else 1
    shapes = (size, width), (size,), (width, size), (width,)
    for tensor, shape in zip(tensors, shapes, strict=True):
        tensor.require(shape, FOR_THIS_MODEL)
    down, down_bias, up, up_bias = tensors
    return Bottleneck(
        module=module, down=down, down_bias=down_bias, activation=activation, up=up, up_bias=up_bias, scale=scale
    )


def _check_options(about: Fields, config: Fields, spec: ModelSpec) -> None:
    if not spec.encoder_layers:
        raise ManyLoraError(f"{about.origin} is of an AdapterHub adapter; those are served on T5, BART and mBART only")
    families = ("t5", "mt5") if spec.position_buckets else (spec.family,)
    if about.get("model_type", spec.family) not in families:
        raise about.refuse("model_type", f"the model is {spec.family}")
    for key, value in config.values.items():
        is_default = value == _REQUIRED[key] if key in _REQUIRED else not value
        if not (is_default or key in _APPLIED or _WITHOUT_EFFECT.fullmatch(key)):
            raise config.refuse(key, "manylora does not apply this option, so it cannot serve the adapter exactly")


def _first_of(folder: Path, *names: str) -> Path:
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def _module_path(spec: ModelSpec, layer: int, site: str) -> str | None:
    in_encoder = layer < spec.encoder_layers
    side, number = ("encoder", layer) if in_encoder else ("decoder", layer - spec.encoder_layers)
    sites = [each for each in _SITES if each != "cross" or not in_encoder]
    if site not in sites:
        return None
    if spec.position_buckets:
        return f"{side}.block.{number}.layer.{sites.index(site)}"
    holder = {"attention": "attention", "cross": "cross_attention", "mlp": "output"}[site]
    return f"{side}.layers.{number}.{holder}_adapters"


def _couplings(halves: list[Bottleneck], *, with_inverse: bool) -> list[Bottleneck]:
    """Pads an invertible adapter's F and G to full width. F reads half 2 and adds to half 1; G does the reverse."""

    def widened(tensor: LazyTensor, axis: int, *, is_first: bool) -> LazyTensor:
        parts = [values := tensor.read(), torch.zeros_like(values)]
        return LazyTensor.holding(tensor.name, tensor.source.path, torch.cat(parts if is_first else parts[::-1], axis))

    forward = [
        replace(
            half,
            module=(None, f"{ENCODER}coupling.{index}"),
            down=widened(half.down, 1, is_first=index == 1),
            up=widened(half.up, 0, is_first=index == 0),
            up_bias=widened(half.up_bias, 0, is_first=index == 0),
        )
        for index, half in enumerate(halves)
    ]
    inverse = [replace(each, module=(None, f"uncoupling.{i}"), scale=-1) for i, each in enumerate(forward[::-1])]
    return forward + inverse if with_inverse else forward


def _with_head(changes: Changes, folder: Path, model: Checkpoint) -> Changes:
    """Adds what differs between the saved head and the model's. The library saves the head even if it is untrained."""
    spec, config = model.spec, read_json(folder / "head_config.json").section("config")
    if config.values:
        config.choice("head_type", None, ["seq2seq_lm"])
    file = _first_of(folder, "model_head.safetensors", "pytorch_model_head.bin")
    left = {re.sub(r"^heads\..+\.0\.", "lm_head.", key): tensor for key, tensor in open_tensors(file).items()}
    weight, bias, logits_bias = (left.pop(key, None) for key in ("lm_head.weight", "lm_head.bias", "final_logits_bias"))
    if left or not weight:
        found = f"holds {show(next(iter(left.values())).name)}" if left else "lacks the head's weight"
        raise ManyLoraError(f"{file} {found}; expected one linear layer to the vocabulary")
    weight.require((spec.vocab_size, spec.hidden_size), FOR_THIS_MODEL)
    rows = changed_rows("head", weight, model.tensors[None, "head", "weight"], has_lora=False)
    if rows and spec.tied_head:
        raise ManyLoraError(f"{weight.label} differs from the model's, and would replace its tied embedding too")
    own = logits_bias.require((1, spec.vocab_size), FOR_THIS_MODEL).item(0) if logits_bias else bias
    terms = [(own.require((spec.vocab_size,), FOR_THIS_MODEL), 1.0)] if own else []
    if base := model.tensors.get((None, "head", "bias")):
        terms.append((base, -1.0))
    is_changed = terms and torch.stack([tensor.read().float() * sign for tensor, sign in terms]).sum(0).any()
    if rows and is_changed:  # a head with an offset needs its whole table, not a patch of rows
        rows = changed_rows("head", weight, model.tensors[None, "head", "weight"], has_lora=True)
    return replace(changes, rows=tuple(rows), offsets=(Offset((None, "head"), tuple(terms)),) if is_changed else ())
