"""NVIDIA's Model Optimizer: FP8 and NVFP4."""

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Rescaling
from manylora.formats.quantised import nvfp4
from manylora.formats.quantised.fp8 import read_fp8
from manylora.formats.quantised.method import Form, Method, ModuleTensors
from manylora.formats.sites import Site
from manylora.model.weight_format import WeightFormat
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed

_BY_ROW = "FP8_PER_CHANNEL_PER_TOKEN"
_ALGORITHMS = ("FP8", _BY_ROW, "NVFP4", "W4A16_NVFP4", "NVFP4_AWQ")


class ModelOpt(Method):
    def __init__(self, settings: Fields) -> None:
        super().__init__(settings := settings.section("quantization") if settings.get("quantization") else settings)
        self._algorithm = settings.choice("quant_algo", None, _ALGORITHMS)
        self._group_size = settings.integer("group_size", 16) if "NVFP4" in self._algorithm else None
        self.name = f"ModelOpt's {self._algorithm}"
        cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        self.has_fp8_cache = cache == "FP8" or (isinstance(cache, dict) and cache.get("num_bits") == 8)
        if self._algorithm.endswith("AWQ"):
            self.rescaling = Rescaling(f"its quant_algo is {self._algorithm}")

    def read(self, module: ModuleTensors) -> Packed | None:
        if factors := module.get("pre_quant_scale"):
            raise ManyLoraError(f"{factors.label} rescales that module's input, which manylora does not apply")
        if module.is_plain("weight_scale"):
            if module.is_conv1d and (weight := module.get("weight")):
                raise ManyLoraError(f"{weight.label} is an unquantised Conv1D, which ModelOpt may have transposed")
            return None
        if self._group_size:
            return nvfp4.read_nvfp4(module, "weight", self._group_size, module.take_number("weight_scale_2"))
        return read_fp8(module, "weight_scale", (1 if self._algorithm == _BY_ROW else module.rows, module.columns))

    def form(self, site: Site, dtype: str) -> Form | None:
        if self.skips(site, "exclude_modules", "ignore"):
            return None
        return Form(nvfp4.format_of(site) if self._group_size else WeightFormat("fp8"), self._group_size)
