"""AWQ, in its GEMM layout."""

from manylora.formats.canonical import Rescaling
from manylora.formats.quantised.grouped import TENSORS, group_size_in, read_grouped
from manylora.formats.quantised.method import Form, Method, ModuleTensors, bits_in, integers
from manylora.formats.sites import Site
from manylora.protocol.fields import Fields
from manylora.storage.packed import Packed, PackedNumbers

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has the even outputs in its low half


class Awq(Method):
    name = "AWQ"
    rescaling = Rescaling("it was quantised with AWQ")

    def __init__(self, settings: Fields) -> None:
        super().__init__(settings)
        bits_in(settings, "bits", 4, [4])
        self._group_size = group_size_in(settings)
        self._has_zeros = settings.flag("zero_point", True)
        for key in ("version", "format", "checkpoint_format"):
            if str(settings.get(key, "gemm")).lower() != "gemm":
                raise settings.refuse(key, "manylora reads only AWQ's gemm layout")
        if settings.get("backend") == "llm-awq":
            raise settings.refuse("backend", "manylora reads only AWQ's gemm layout")
        if settings.get("provider") == "auto-round":
            self.rescaling = Rescaling("AutoRound wrote it in AWQ's layout, with or without AWQ", is_certain=False)

    def read(self, module: ModuleTensors) -> Packed | None:
        if module.is_plain(*TENSORS):
            return None
        words = module.take("qweight", ["int32"], (module.columns, -(-module.rows // 8)))
        codes = PackedNumbers(words.transposed(), 4, axis=0, places=_PLACES)
        return read_grouped(module, codes, self._group_size, is_symmetric=not self._has_zeros)

    def form(self, site: Site, dtype: str) -> Form | None:
        if self.skips(site, "modules_to_not_convert"):
            return None
        return Form(integers(4, "float16", has_zeros=self._has_zeros), self._group_size)
