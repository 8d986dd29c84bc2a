"""Tells from its name alone what a file in an adapter's folder is, and whether it could change the answers."""

import functools
import re
from typing import Literal

from manylora.storage.selection import WEIGHT_SUFFIXES

Kind = Literal["adapter", "weights", "config", "tokenizer", "inert"]

CHECKPOINT, OTHER_FOLDER = "a checkpoint of the training run", "a folder of other files"
_RESUMING = "needed only to resume training"
_WEIGHTS = "|".join(map(re.escape, (*WEIGHT_SUFFIXES, ".npz", ".pkl", ".pickle", ".h5", ".msgpack")))
# The first row whose pattern matches the whole name describes it. A folder's name ends in a slash.
_NAMES: tuple[tuple[str, Kind, str], ...] = (
    (r"\..*", "inert", "a hidden file"),
    (r"optim(izer)?([_.-].*)?/?", "inert", f"the optimizer's state, {_RESUMING}"),
    (r"(lr_)?scheduler([_.-].*)?", "inert", f"the learning rate's schedule, {_RESUMING}"),
    (r"scaler\.pt", "inert", f"the loss scaler's state, {_RESUMING}"),
    (r"(rng_state|random_states).*", "inert", f"the random generators' state, {_RESUMING}"),
    (
        r"global_step\d+/|pytorch_model_fsdp.*|.*_(optim|model)_states\.pt|(model|extra_state)_world_size_.*"
        r"|(recipe|training|trainer)_state(\.pt|\.bin|/)|(data|dataloader|sampler|dl_state_dict)(_\d+)?\.(pt|bin)"
        r"|custom_checkpoint_\d+\.pkl",
        "inert",
        f"the trainer's state, {_RESUMING}",
    ),
    (r"trainer_state\.json", "inert", "the log of the training run"),
    (r"training_args\.bin", "inert", "the Trainer's settings, without LoRA's. It holds code, and is never opened"),
    (r"runs/|events\.out\..*", "inert", "TensorBoard's logs"),
    (r"(tmp-)?checkpoint-\d+/|\d+_adapters\.safetensors", "inert", CHECKPOINT),
    (r"(adapter|head)_config\.json|model_config\.yaml|context/", "adapter", "the adapter's settings"),
    (
        r"adapter(s|_model|_\d+)?\.(safetensors|bin|pt)|pytorch_adapter\.bin|model\.lora_(config|weights)\.npy"
        r"|model_weights(\.ckpt|/)|(mp|tp)_rank_\d+.*/|.*\.(p|gguf|nemo)",
        "adapter",
        "an adapter's weights",
    ),
    (rf".*({_WEIGHTS})(\.index\.json)?", "weights", "more weights"),
    (r"config\.json|params\.json", "config", "a model's config"),
    (r"generation_config\.json", "config", "defaults for generating"),
    (r".*\.jinja2?|chat_template\.json|additional_chat_templates/", "tokenizer", "a chat template"),
    (
        r"(.*_)?(tokenizer(_config)?\.json|vocab\.(json|txt)|merges\.txt)|(added_tokens|special_tokens_map|tekken)\.json"
        r"|.*\.(model(\.v\d+)?|tiktoken|spm)|tokenizer/",
        "tokenizer",
        "part of the tokenizer",
    ),
    (r".*/", "inert", OTHER_FOLDER),
)


@functools.lru_cache(1024)
def kind_of(name: str) -> tuple[Kind, str]:
    """Returns the kind and a description of a path inside an adapter's folder. A subfolder decides for its files."""
    entry = "".join(name.partition("/")[:2])
    rows = ((kind, text) for pattern, kind, text in _NAMES if re.fullmatch(pattern, entry, re.DOTALL))
    return next(rows, ("inert", "not weights"))


def can_matter(name: str) -> bool:
    """Whether a file could change an adapter's answers. `name` is its path inside the adapter's folder."""
    return kind_of(name)[0] != "inert"
