"""Chooses, from their names, the files of a remote folder that an adapter needs."""

from manylora.formats import torchtune
from manylora.formats.beside import can_matter
from manylora.formats.meta import reader as meta
from manylora.formats.nemo import reader as nemo
from manylora.formats.peft import reader as peft
from manylora.formats.runs import last_checkpoint, left_in_run
from manylora.storage.selection import WEIGHT_SUFFIXES, WHOLE_FILE_SUFFIXES, matching, model_files


def adapter_files(names: list[str]) -> list[str]:
    """Returns the files of a remote folder that its adapter needs, or none if it is not one adapter."""
    prefix = f"{checkpoint}/" if (checkpoint := last_checkpoint(names)) else ""
    inside = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    if peft.WEIGHTS_FILE in inside:
        inside.discard("adapter_model.bin")
    needed = [name for name in inside if can_matter(name) and not torchtune.is_merged_model(name, inside)]
    weights = [name for name in needed if name.endswith(WEIGHT_SUFFIXES) or name in nemo.CONFIG_FILES]
    if len(weights) != 1 and all(name.endswith(WHOLE_FILE_SUFFIXES) for name in weights):
        return []  # no weights, or several files that are each an adapter
    return [prefix + name for name in needed] + (left_in_run(names, inside) if checkpoint else [])


def model_or_adapter_files(names: list[str]) -> list[str]:
    """For a command that takes either."""
    is_model = matching(["model*.safetensors", "pytorch_model*.bin", meta.SHARDS], names)
    return model_files(names) if is_model and peft.CONFIG_FILE not in names else adapter_files(names)
