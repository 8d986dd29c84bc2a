"""Maps transformers' tensor names to ours. A missing tensor and an unused one are both errors."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from manylora.errors import ManyLoraError, some
from manylora.formats.hf.stacks import StoredStack
from manylora.formats.sinusoids import sinusoid_table
from manylora.formats.sites import constants_of, sites_of, unwrapped
from manylora.model.families import FAMILIES
from manylora.model.spec import ModelSpec, TensorKey
from manylora.storage.quantised import source_of
from manylora.storage.tensors import LazyTensor

_BUFFER = re.compile(
    r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias|embed_positions\.(weights?|_float_tensor))|bias"
    r"|.*EncDecAttention\.relative_attention_bias\.weight"
)  # buffers that old files hold, and that follow from the config
_BY_CONFIG = "config.json calls for {}"


def _unstacked(tensor: LazyTensor, spec: ModelSpec) -> dict[str, LazyTensor]:
    """Returns the tensor by its unwrapped name, or one tensor per expert if transformers 5 saved a stack of them."""
    name = unwrapped(tensor.name)
    is_mixtral = spec.family == "mixtral"
    if not (stack := StoredStack.named(name, spec)) or stack.suffix not in ("", "_bias"):
        return {name.replace(".mlp.gate.", ".block_sparse_moe.gate.") if is_mixtral else name: tensor}
    kind, shape = "bias" if stack.suffix else "weight", stack.matrix_shape(spec)
    is_transposed = FAMILIES[spec.family].interleaves_experts and kind == "weight"
    own = shape[:1] if stack.suffix else shape[::-1] if is_transposed else shape
    tensor.require((spec.num_experts, *own), _BY_CONFIG)
    experts = [tensor.item(n).transposed() if is_transposed else tensor.item(n) for n in range(spec.num_experts)]
    return {f"{unwrapped(path)}.{kind}": rows for path, rows in stack.cut(spec, experts)}


def _name_shared(found: dict[str, LazyTensor], spec: ModelSpec) -> None:
    """Gives an encoder-decoder's shared embedding, and BART's head bias, the names that the spec expects."""
    sides = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    names = ["shared.weight", *sides, *["lm_head.weight"] * spec.tied_head]
    if spec.tied_head and "shared.weight" not in found and "lm_head.weight" in found:
        found.setdefault(sides[1], found["lm_head.weight"])  # Marian's encoder may have a table of its own
    if table := next((found[name] for name in names if name in found), None):
        found |= {name: found.get(name, table) for name in sides}
        found.pop("shared.weight", None)
        if spec.position_buckets:  # transformers 5 ties any T5 whose file has no head
            found.setdefault("lm_head.weight", table)
    if spec.sinusoids and spec.learned_positions:
        computed = LazyTensor.holding("positions", "the sinusoids", sinusoid_table(spec.sinusoids, spec))
        for side in ("encoder", "decoder"):
            found.setdefault(f"{side}.embed_positions.weight", computed)
    if "head" in spec.biased:
        bias = found.pop("final_logits_bias", None) or LazyTensor.holding("", "", torch.zeros(1, spec.vocab_size))
        found["lm_head.bias"] = bias.require((1, spec.vocab_size), _BY_CONFIG).item(0)


def name_tensors(folder: Path, spec: ModelSpec, in_files: list[LazyTensor]) -> dict[TensorKey, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for name, tensor in (item for stored in in_files for item in _unstacked(stored, spec).items()):
        if found.setdefault(name, tensor) is not tensor:
            raise ManyLoraError(f"{tensor.label} repeats {found[name].label}")
    expected, sites = spec.tensors(), sites_of(spec)
    if spec.encoder_layers:
        _name_shared(found, spec)
    if spec.tied_head:  # the table may be saved under either name; if both are saved, each is used as it is
        ends = [f"{path}.weight" for path, site in sites.items() if site.name in ("embedding", "head")]
        saved = [found[name] for name in ends if name in found]
        found = dict.fromkeys(ends, saved[0]) | found if saved else found

    wanted = {
        f"{path}.{kind}": (site, kind)
        for path, site in sites.items()
        for kind in ("weight", "bias")
        if (site.layer, site.name, kind) in expected
    }
    wanted |= {name: (site, "weight") for name, site in constants_of(spec).items()}
    if missing := [f"{site.path}.{kind}" for name, (site, kind) in wanted.items() if name not in found]:
        raise ManyLoraError(f"{folder}: config.json calls for tensors that the weights lack: {some(missing)}")
    if unused := [tensor.name for name, tensor in found.items() if name not in wanted and not _BUFFER.fullmatch(name)]:
        raise ManyLoraError(f"{folder}: the weights hold tensors that config.json has no use for: {some(unused)}")
    tensors: dict[TensorKey, LazyTensor] = {}
    for name, (site, kind) in wanted.items():
        shape = site.shape if kind == "weight" else site.shape[:1]
        if name.endswith("conv1d.weight"):
            stored = found[name].require((shape[0], 1, shape[1]), _BY_CONFIG)
            found[name] = replace(stored, shape=shape, strides=stored.strides[::2])
        # Quantisers turn a Conv1D into a linear.
        if FAMILIES[spec.family].transposed and site.layer is not None and not source_of(found[name]):
            tensor = found[name].require(shape[::-1], _BY_CONFIG).transposed()
        else:
            tensor = found[name].require(shape, _BY_CONFIG)
        tensors |= {(*module, kind): part for module, part in site.unfuse(tensor)}
    return tensors
