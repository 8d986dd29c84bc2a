"""Chooses which of a remote folder's files to download, from their names."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from manylora.errors import ManyLoraError, some

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".p", ".ckpt", ".nemo", ".gguf", ".npy")
WHOLE_FILE_SUFFIXES = (".gguf", ".nemo")  # such a file needs none beside it
_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.spm", "*.jinja", "recipe.yaml"]
_WEIGHTS = (  # a group is downloaded only if the folder has no file of the groups before it
    ["model*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "adapter_model.bin", "pytorch_adapter.bin"],
    ["consolidated.*.pth", "*.nemo", "model.lora_*.npy", "params.p"],
)

Select = Callable[[list[str]], list[str]]  # takes the relative paths of all files, and returns those that are needed


def matching(patterns: Sequence[str], names: list[str]) -> list[str]:
    """Returns the names that match a pattern, and lie in no subfolder."""
    return [name for name in names if "/" not in name and any(fnmatchcase(name, each) for each in patterns)]


def model_files(names: list[str]) -> list[str]:
    """Returns a model's settings, its tokenizer, and its weights in one format."""
    weights = next((found for group in _WEIGHTS if (found := matching(group, names))), [])
    return sorted({*weights, *(name for name in matching(_MODEL_FILES, names) if not name.startswith("consolidated"))})


def select_files(select: Select, names: list[str], only: str, label: str) -> list[str]:
    """Returns the needed files of a folder; or the file `only`, with those beside it that it needs."""
    if only.endswith(WHOLE_FILE_SUFFIXES):
        return [only]
    if only:
        beside = [name for name in names if "/" not in name and not name.endswith((*WHOLE_FILE_SUFFIXES, ".p"))]
        return sorted({only, *select([only, *beside])})
    if needed := select(names):
        return sorted(needed)
    weights = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
    if parts := sorted({name.rpartition("/")[0] or name for name in weights}):
        raise ManyLoraError(
            f"{label} is not one model or adapter: it holds {some(parts, 50)}. Add one of these to its path"
        )
    raise ManyLoraError(f"{label} holds no model and no adapter, only {some(sorted(names), 4)}")
