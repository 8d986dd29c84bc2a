"""NeMo's models and LoRA adapters: a .nemo archive, or the folder that it unpacks to."""

from pathlib import Path

from manylora.errors import ManyLoraError, some
from manylora.formats.canonical import Checkpoint
from manylora.formats.described import Described
from manylora.formats.nemo.config import CONFIG_FILE, read_config
from manylora.formats.nemo.lora import open_lora
from manylora.formats.nemo.model import open_base
from manylora.formats.nemo.weights import open_weights
from manylora.formats.stored import Stored
from manylora.storage.archives import open_members

NEMO_2_FILE = "context/model.yaml"


def open_nemo(path: Path, facts: Described) -> Checkpoint | Stored:
    members = open_members(path)
    if not (configs := [name for name in members if Path(name).name == CONFIG_FILE]):
        if any(name.endswith(NEMO_2_FILE) for name in members):
            raise ManyLoraError(f"{path} is a NeMo 2 checkpoint, which is not supported; export it with NeMo to hf")
        raise ManyLoraError(f"{path} is an archive of {some(members, 3) or 'nothing'}, without NeMo's {CONFIG_FILE}")
    top = min(configs, key=len).removesuffix(CONFIG_FILE)  # the folder itself may have been packed
    members = {name.removeprefix(top): member for name, member in members.items() if name.startswith(top)}
    config = read_config(members[CONFIG_FILE])
    weights = open_weights(path, members, config)
    if any("adapter_layer" in name for _, name in weights.shards):
        return open_lora(path, config, weights)
    return open_base(path, members, config, weights, facts)
