"""What `inspect` finds, as data and in words."""

from dataclasses import dataclass

from manylora.storage.writing import in_units

_ACTIONS = {
    "applied": "applied: ",
    "partial": "NOT WHOLLY APPLIED: it ",
    "ignored": "NOT APPLIED: it ",
    "unchecked": "not compared with a base: ",
}


@dataclass(frozen=True, kw_only=True)
class ModuleInfo:
    name: str
    trtllm_id: int | None
    trtllm_name: str | None
    layers: list[int]
    ranks: list[int]
    scales: list[float]  # empty if they are not recorded


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    name: str
    description: str
    size: int
    use: bool = False
    action: str | None = None  # for a file of an adapter: "applied", "partial", "ignored", "unneeded" or "unchecked"


@dataclass(frozen=True, kw_only=True)
class Inspection:
    path: str
    kind: str  # "adapter", "model" or "folder"
    format: str | None = None
    description: str
    size: int  # on disk, in bytes
    dtype: str | None = None
    quantization: str | None = None  # the method, for a quantised model
    rescaled: bool | None = None  # whether a model's channels are; None if its files do not tell
    modules: tuple[ModuleInfo, ...] = ()
    other_tensors: tuple[str, ...] = ()
    trained_on: str | None = None
    fits: bool | None = None  # None if no base was given, or if a fact has to be stated first
    problem: str | None = None  # why the adapter does not fit, or which fact has to be stated
    files: tuple[FileInfo, ...] = ()
    notes: tuple[str, ...] = ()
    next_command: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.path} is {self.description} ({', '.join(filter(None, (self.dtype, in_units(self.size))))})."]
        if self.modules:
            noun = "modules" if len(self.modules) > 1 else "module"
            lines.append(f"\nIt adapts {len(self.modules)} {noun}, or kinds of matrix:")
            lines += _table([("module", "TensorRT-LLM id", "layers", "rank", "scale"), *map(_row, self.modules)])
        if self.other_tensors:
            more = f" and {len(self.other_tensors) - 4} more" if len(self.other_tensors) > 4 else ""
            lines.append(f"It also holds {', '.join(self.other_tensors[:4])}{more}.")
        if self.files:
            lines.append("\nIts files:")
            lines += _table([(file.name, in_units(file.size), _file_text(file)) for file in self.files])
        lines += ["", *([f"It was trained on {self.trained_on}."] if self.trained_on else []), *self.notes]
        if self.fits is not None:
            lines.append("It fits the base." if self.fits else f"It does not fit the base: {self.problem}")
        elif self.problem:
            lines.append(f"{self.problem}.")
        if self.next_command:
            lines.append(f"Next: {self.next_command}")
        return "\n".join(lines).rstrip()


def _file_text(file: FileInfo) -> str:
    return ("USE THIS: " if file.use else _ACTIONS.get(file.action or "", "")) + file.description


def _row(module: ModuleInfo) -> tuple[str, ...]:
    layers, is_run = module.layers, len(module.layers) > 2 and module.layers[-1] - module.layers[0] < len(module.layers)
    return (
        module.name,
        "none" if module.trtllm_id is None else f"{module.trtllm_id} ({module.trtllm_name})",
        f"{layers[0]}-{layers[-1]}" if is_run else ", ".join(map(str, layers)) or "-",
        ", ".join(map(str, module.ranks)),
        ", ".join(f"{scale:g}" for scale in module.scales) or "unknown",
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
