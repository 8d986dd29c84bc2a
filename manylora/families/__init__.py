"""The model families, by the `model_type` of their config."""

from manylora.errors import ManyLoraError
from manylora.families.family import Family
from manylora.families.llama import LLAMA
from manylora.fields import Fields
from manylora.spec import ModelSpec

FAMILIES: dict[str, Family] = {"llama": LLAMA}


def parse_config(config: Fields) -> ModelSpec:
    family = FAMILIES[config.choice("model_type", None, FAMILIES)]
    if config.get("quantization_config"):
        raise config.refuse("quantization_config", "quantised models are not supported; use the unquantised one")
    spec = family.parse(config)
    if spec.num_heads % spec.num_kv_heads:
        raise ManyLoraError(
            f"{config.origin}: {spec.num_heads} attention heads cannot share {spec.num_kv_heads} key/value heads evenly"
        )
    return spec
