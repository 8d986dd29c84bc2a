"""GPTQ, in both versions of its format, with groups in order or shuffled."""

from manylora.formats.quantised.grouped import TENSORS, group_size_in, read_grouped
from manylora.formats.quantised.method import Form, Method, ModuleTensors, bits_in, integers
from manylora.formats.sites import Site
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed, PackedNumbers

_VERSIONS = ("gptq", "gptq_v2")


class Gptq(Method):
    name = "GPTQ"

    def __init__(self, settings: Fields) -> None:
        super().__init__(settings)
        self._bits = bits_in(settings, "bits", None)
        self._group_size = group_size_in(settings)
        self._is_symmetric = settings.flag("sym", True)
        self._is_shuffled = settings.flag("desc_act", False) and self._group_size is not None
        self.refuse_if_set("manylora does not apply this option", "is_marlin_format", "rotation", "adapter")
        # Where both are given, `format` may only be transformers' default.
        settings.choice("format", "gptq", _VERSIONS)
        version = settings.choice("checkpoint_format", settings.get("format", "gptq"), _VERSIONS)
        self._zero_offset = int(version == "gptq")

    def read(self, module: ModuleTensors) -> Packed | None:
        if module.is_plain(*TENSORS):
            return None
        bits, size = self._bits, self._group_size
        if self.settings.get("dynamic"):  # GPTQModel's settings for single modules, which their shapes show
            height, groups = (next(iter(module.peek(name).shape), 0) for name in ("qweight", "scales"))
            bits = next((each for each in (4, 8) if height * 32 == module.columns * each), bits)
            size = module.columns // groups if groups and not module.columns % groups else size
        if self._is_shuffled:
            module.peek("g_idx")
        words = module.take("qweight", ["int32"], (-(-module.columns * bits // 32), module.rows), f"{bits} bits")
        codes = PackedNumbers(words.transposed(), bits)
        return read_grouped(module, codes, size, is_symmetric=self._is_symmetric, zero_offset=self._zero_offset)

    def form(self, site: Site, dtype: str) -> Form | None:
        if self.skips(site) and not (site.name == "head" and self.settings.get("lm_head")):
            return None
        format = integers(self._bits, "float16", has_zeros=not self._is_symmetric)
        return Form(format, self._group_size, self._is_shuffled)
