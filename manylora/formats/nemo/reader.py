"""Reads a model or a LoRA adapter from a .nemo archive, or from the folder that it unpacks to."""

from pathlib import Path

from manylora.errors import ManyLoraError, some
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.nemo.config import CONFIG_FILE, read_config
from manylora.formats.nemo.lora import read_lora
from manylora.formats.nemo.model import read_model
from manylora.formats.nemo.weights import open_weights
from manylora.formats.stored import Stored
from manylora.storage.archives import GZIP_MAGIC, open_members
from manylora.storage.containers import is_safetensors

NEMO_2_FILE = "context/model.yaml"
CONFIG_FILES = (CONFIG_FILE, NEMO_2_FILE)


def has_config(candidate: Candidate) -> bool:
    return candidate.has(*CONFIG_FILES)


def is_archive(candidate: Candidate) -> bool:
    head = candidate.head  # a safetensors file starts with a length, which can equal gzip's magic number
    return head[257:] == b"ustar" or (head.startswith(GZIP_MAGIC) and not is_safetensors(head))


def is_weights_file(candidate: Candidate) -> bool:
    return candidate.path.name == "model_weights.ckpt" and candidate.lies_beside(*CONFIG_FILES)


def open_nemo(candidate: Candidate) -> Checkpoint | Stored:
    path = candidate.path if candidate.is_folder or is_archive(candidate) else candidate.folder
    members = open_members(path)
    if not (configs := [name for name in members if Path(name).name == CONFIG_FILE]):
        if any(name.endswith(NEMO_2_FILE) for name in members):
            raise ManyLoraError(f"{path} is a NeMo 2 checkpoint, which is not supported; export it with NeMo to hf")
        raise ManyLoraError(f"{path} is an archive of {some(members, 3) or 'nothing'}, without NeMo's {CONFIG_FILE}")
    top = min(configs, key=len).removesuffix(CONFIG_FILE)  # an archive may hold all its files inside one folder
    members = {name.removeprefix(top): member for name, member in members.items() if name.startswith(top)}
    config = read_config(members[CONFIG_FILE])
    weights = open_weights(path, members, config)
    if any("adapter_layer" in name for _, name in weights.shards):
        return read_lora(path, config, weights)
    return read_model(path, members, config, weights, candidate.facts)
