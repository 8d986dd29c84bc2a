"""Turns the tensors that a quantiser has stored into one matrix for each module, and the scales of the KV cache."""

import re
from pathlib import Path

from manylora.errors import ManyLoraError
from manylora.formats.hf.stacks import StoredStack
from manylora.formats.quantised.method import FP8, Method, ModuleTensors, all_values, largest_scale, with_known_type
from manylora.formats.sites import sites_of, unwrapped
from manylora.model.families import FAMILIES
from manylora.model.spec import ModelSpec
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor

# These say how to round activations. Without them, what is left is a valid model with quantised weights.
_OF_ACTIVATIONS = re.compile(
    r".*\.((input|output|[qkv])_(global_scale|zero_point)|(input|output|activation|q|prob)_scale|input_scale_ub"
    r"|k_proj\.k_bias|v_proj\.v_bias|(gate_up|down)_proj_activation_scale)"
)
_OF_CACHE = re.compile(r"(?P<attention>.*?)(\.[kv]_proj)?\.(?P<sides>k|v|kv)_scale")

KvScales = dict[int, tuple[float, float]]


def assemble(
    folder: Path, spec: ModelSpec, method: Method, stored: list[LazyTensor]
) -> tuple[list[LazyTensor], KvScales]:
    """Returns the tensors as an unquantised checkpoint would name them. Any that the method has no use for remain."""
    found: dict[str, LazyTensor] = {}
    for tensor in stored:
        if _OF_ACTIVATIONS.fullmatch(tensor.name):
            continue
        for name, own in _unstacked(tensor, spec, method).items():
            if (first := found.setdefault(name, own)) is not own:
                raise ManyLoraError(f"{tensor.label} repeats {first.label}")
    matrices, expected = [], spec.tensors()
    for path, site in sites_of(spec).items():
        if not site.columns:
            continue
        is_conv1d = FAMILIES[spec.family].transposed and site.layer is not None
        module = ModuleTensors(folder, found, path, site, is_conv1d=is_conv1d)
        if packed := method.read(module):
            matrices.append(packed.view(f"{site.path}.weight"))
            # AutoGPTQ saved a bias of zeros for modules that have none.
            bias = None if (site.layer, site.name, "bias") in expected else module.get("bias")
            if bias and bias.dtype in FLOAT_TYPES and not all_values(bias).any():
                module.drop("bias")
    kv_scales = _take_kv_scales(found, spec, is_for_fp8=method.has_fp8_cache)
    return [*found.values(), *matrices], kv_scales


def _unstacked(tensor: LazyTensor, spec: ModelSpec, method: Method) -> dict[str, LazyTensor]:
    """Returns the tensor by its unwrapped name; or if it is a stack of codes or scales, each expert's part of it."""
    stack = StoredStack.named(name := unwrapped(tensor.name), spec)
    role = stack and dict(method.stacked).get(stack.suffix)
    if not stack or not role or (role == "weight" and tensor.dtype in FLOAT_TYPES):
        return {name: tensor}
    tensor, rows, parts = with_known_type(tensor), stack.matrix_shape(spec)[0], len(stack.modules)
    if role == "weight" and FAMILIES[spec.family].interleaves_experts:
        raise ManyLoraError(f"{tensor.label} is in {method.name}, but manylora reads this family's stacks in MXFP4")
    is_known = tensor.dtype in (*FLOAT_TYPES, FP8, "uint8")
    if not is_known or len(tensor.shape) < 3 or tensor.shape[0] != spec.num_experts:
        raise ManyLoraError(
            f"{tensor.label} is {tensor.dtype} {list(tensor.shape)}; expected codes or scales for each of "
            f"{spec.num_experts} experts"
        )
    experts, height = [tensor.item(expert) for expert in range(spec.num_experts)], tensor.shape[1]
    if height == 1:  # gate and up have the same scales
        experts = [own.rows(0, parts, every=0) for own in experts]
    elif height % parts or (parts > 1 and height != rows and rows // parts % method.block_height):
        raise ManyLoraError(f"{tensor.label} has blocks that gate and up share; save the experts one by one")
    return {f"{unwrapped(path)}.{role}": own for path, own in stack.cut(spec, experts)}


def _take_kv_scales(found: dict[str, LazyTensor], spec: ModelSpec, *, is_for_fp8: bool) -> KvScales:
    """Removes the cache's scales from `found`. If each head has its own, the largest covers all heads' ranges."""
    layers = {path.rpartition(".")[0]: site.layer for path, site in sites_of(spec).items() if site.name == "q"}
    scales: KvScales = {}
    for name in list(found):
        if (key := _OF_CACHE.fullmatch(name)) and (layer := layers.get(key["attention"])) is not None:
            tensor = found.pop(name)
            if is_for_fp8:
                scale = largest_scale(tensor.require(tensor.shape, ""))
                keys, values = scales.get(layer, (1.0, 1.0))
                scales[layer] = (scale if "k" in key["sides"] else keys, scale if "v" in key["sides"] else values)
    return scales
