"""Reads params.json, and a consolidated.NN.pth for each tensor-parallel rank."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from manylora.errors import ManyLoraError, some
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Checkpoint
from manylora.formats.described import Described, UnrecordedError
from manylora.formats.tokenizer_files import TokenizerFiles
from manylora.formats.vocabularies import bare_tokenizer, open_tokenizer, special_ids
from manylora.model.families import parse_config
from manylora.model.spec import Module
from manylora.protocol.fields import Fields
from manylora.storage.containers import open_tensors
from manylora.storage.files import read_json
from manylora.storage.tensors import LazyTensor, commonest_type

PARAMS_FILE, SHARDS = "params.json", "consolidated.*.pth"
LLAMA_3_THETA = 500_000
SCALING = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALING["original_max_position_embeddings"] = 8192
_NAMES = {
    **{name: f"attention.w{name}" for name in ("q", "k", "v", "o")},
    "gate": "feed_forward.w1",
    "down": "feed_forward.w2",
    "up": "feed_forward.w3",
    "attention_norm": "attention_norm",
    "mlp_norm": "ffn_norm",
    "embedding": "tok_embeddings",
    "final_norm": "norm",
    "head": "output",
}
_WITHOUT_EFFECT = {"max_seq_len", "max_batch_size"}
NO_THETA_NOTE = "params.json has no rope_theta. It is taken as 10,000, as in LLaMA 1 and 2; Meta's newer code needs it."
_BY_PARAMS = "params.json calls for {}"


def tensor_name(module: Module) -> str:
    return f"{'' if module[0] is None else f'layers.{module[0]}.'}{_NAMES[module[1]]}.weight"


def shard_axis(name: str, *, splits_vocabulary: bool) -> int | None:
    """Returns the axis along which Meta cuts a tensor, or None if every shard has all of it."""
    if name.endswith("norm"):
        return None
    # Llama 3 cuts the embedding by token. Earlier releases cut it by feature.
    return int(name in ("o", "down") or (name == "embedding" and not splits_vocabulary))


def ffn_size(hidden: int, multiple: int, multiplier: float) -> int:
    size = int(multiplier * int(8 * hidden / 3))
    return size + -size % multiple


def has_params(candidate: Candidate) -> bool:
    return candidate.has(PARAMS_FILE)


def has_shards(candidate: Candidate) -> bool:
    return any(candidate.path.glob(SHARDS))


def is_shard(candidate: Candidate) -> bool:
    return candidate.path.match(SHARDS)


def open_meta(candidate: Candidate) -> Checkpoint:
    folder, facts = candidate.folder, candidate.facts
    params = read_json(folder / PARAMS_FILE)
    params = params.section("model") if "model" in params.values else params
    count = max(len(list(folder.glob(SHARDS))), 1)
    shards = [open_tensors(folder / f"consolidated.{index:02}.pth") for index in range(count)]
    head, embedding = (tensor_name((None, name)) for name in ("head", "embedding"))
    rows = sum(shard[head].shape[0] for shard in shards if head in shard and shard[head].shape)
    tokenizer = open_tokenizer(facts.tokenizer) if facts.tokenizer else _tokenizer(folder)
    config = to_config(params, rows or 1, facts) | special_ids(tokenizer)
    spec = parse_config(Fields(config, params.origin))

    names = {tensor_name(key[:2]): key for key in spec.tensors()}
    for index, shard in enumerate(shards):
        if missing := [name for name in names if name not in shard]:
            raise ManyLoraError(f"{folder}: params.json calls for tensors that shard {index} lacks: {some(missing)}")
        if unused := [name for name in shard if name not in names and not name.endswith("rope.freqs")]:
            raise ManyLoraError(
                f"{folder}: shard {index} holds tensors that params.json has no use for: {some(unused)}"
            )
    axes, tensors = spec.tensors(), {}
    for name, key in names.items():
        axis = shard_axis(key[1], splits_vocabulary=shards[0][embedding].shape[1:] == (spec.hidden_size,))
        parts = [shard[name] for shard in shards]
        if key[1] in ("k", "v") and parts[0].shape[:1] == (
            spec.head_size,
        ):  # with more shards than heads, heads repeat
            parts = parts[:: max(count // spec.num_kv_heads, 1)]
        tensor = parts[0] if axis is None else LazyTensor.joining(parts, axis)
        tensor.require(spec.shape(axes[key]), f"{_BY_PARAMS}. Are all the shards there? Found: {count}")
        tensors[key] = tensor.unpaired(spec.head_size) if key[1] in ("q", "k") else tensor
    checkpoint = Checkpoint(
        names=(str(facts), str(folder)),
        spec=spec,
        tensors=tensors,
        dtype=commonest_type(tensors.values()),
        eos_token_ids=tuple(config.get("eos_token_id", ())),
        config=config,
        tokenizer=tokenizer,
        format="meta",
        notes=() if params.get("rope_theta") else (NO_THETA_NOTE,),
    )
    if facts.context_length or params.get("max_seq_len"):
        return checkpoint
    note = f"params.json has no context length. It is taken as {spec.max_positions:,}; --context-length gives another."
    return replace(checkpoint, notes=(note, *checkpoint.notes))


def _tokenizer(folder: Path) -> TokenizerFiles | None:
    if (folder / "tokenizer.json").exists():
        return open_tokenizer(folder)
    files = (place / "tokenizer.model" for place in (folder, folder.parent))
    return next((bare_tokenizer(file) for file in files if file.exists()), None)


def to_config(params: Fields, rows: int, facts: Described) -> dict[str, Any]:
    hidden, heads, theta = params.integer("dim"), params.integer("n_heads"), params.positive("rope_theta", 1e4)
    is_scaled, vocab_size = params.flag("use_scaled_rope", False), params.integer("vocab_size", -1, low=-1)
    # The file has no context length. Assume the shortest of any release that has these rotary settings.
    context = 131072 if is_scaled else {LLAMA_3_THETA: 8192, 1_000_000: 16384}.get(int(theta), 2048)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": rows if vocab_size == -1 else vocab_size,
        "hidden_size": hidden,
        "intermediate_size": ffn_size(
            hidden, params.integer("multiple_of", 256), params.positive("ffn_dim_multiplier", 1)
        ),
        "num_hidden_layers": params.integer("n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": params.integer("n_kv_heads", heads),
        "max_position_embeddings": facts.context_length or params.integer("max_seq_len", context),
        "rms_norm_eps": params.positive("norm_eps", 1e-5),
        "rope_theta": theta,
        "tie_word_embeddings": False,
    }
    factor = params.get("rope_scaling_factor", facts.rope_factor)
    for key, value in params.values.items():
        if value and key not in params.keys_read | _WITHOUT_EFFECT:
            raise params.refuse(key, "manylora does not apply this option to Meta's files")
    if is_scaled and factor is None:
        raise UnrecordedError(
            f"{params.origin} sets use_scaled_rope, but does not record the factor. Give --rope-factor 8 for Llama 3.1 "
            "and 3.3, or 32 for Llama 3.2's 1B and 3B, as transformers has them; Meta's own code uses 8 for all (in "
            "Python, Described(path, rope_factor=...))",
            "--rope-factor FACTOR",
        )
    return config | ({"rope_scaling": SCALING | {"factor": factor}} if is_scaled else {})
