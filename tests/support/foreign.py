"""Other programs' files, made from transformers' and PEFT's tensors by each format's description, not by our code."""

import io
import itertools
import json
import math
import re
import tarfile
import warnings

import gguf
import numpy as np
import sentencepiece
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file
from tiny import TOLERANCE, expected_scores, prompts, save_model
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from transformers import AutoConfig

HEADS, GROUPS, HEAD, HIDDEN, FFN, LAYERS = 8, 2, 6, 48, 80, 4
SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "vocab_size": 304}
SIZES |= {"max_position_embeddings": 128, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
GROUPED = {"intermediate_size": FFN, "num_key_value_heads": GROUPS, "tie_word_embeddings": False}


def make_family(folder, family, dtype=torch.float32, **fields):
    return save_model(folder, AutoConfig.for_model(family, **SIZES | fields), dtype)


def assert_scores(llm, name, model, adapter=None):
    (prompt,) = prompts(70)
    (scores,) = llm.score([prompt], name)
    assert torch.tensor(scores).sub(torch.tensor(expected_scores(model, adapter, prompt))).abs().max() < TOLERANCE


def weights_of(folder):
    return load_file(
        folder / ("model.safetensors" if (folder / "config.json").exists() else "adapter_model.safetensors")
    )


def factors_of(adapter):
    """{(layer, the path within it): (A, B)}, and the scale."""
    tensors, config = weights_of(adapter), json.loads((adapter / "adapter_config.json").read_text())
    factors = {
        (int(found[1]), found[2]): (a, tensors[name.replace("lora_A", "lora_B")])
        for name, a in tensors.items()
        if (found := re.search(r"\.(\d+)\.(.*)\.lora_A", name))
    }
    return factors, config["lora_alpha"] / config["r"]


def sentencepiece_model(size=304):
    text = [" ".join(map("".join, itertools.permutations("the quick", 3))), "Grüße, 12 world!"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        vocab_size=size,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    return model.getvalue()


def by_group(q, k, v, groups=GROUPS):
    return torch.cat(
        [rows for group in zip(q.chunk(groups), k.chunk(groups), v.chunk(groups), strict=True) for rows in group]
    )


def meta_order(rows, head=HEAD):
    """Meta's row 2j is transformers' row j, and its row 2j + 1 is row j + head / 2."""
    return rows[[first + j // 2 + j % 2 * head // 2 for first in range(0, len(rows), head) for j in range(head)]]


# TensorRT-LLM

TRTLLM_IDS = {"qkv_proj": 0, "query_key_value": 0, "q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5}
TRTLLM_IDS |= {"gate_up_proj": 5, "down_proj": 6, "up_proj": 7, "w1": 13, "w2": 14, "w3": 15, "gate": 16}


def trtllm_rows(adapter):
    factors, scale = factors_of(adapter)
    return {(TRTLLM_IDS[path.split(".")[-1]], layer): [a, b * scale] for (layer, path), (a, b) in factors.items()}


def write_trtllm(folder, rows, dtype=torch.float32):
    """`rows` is {(id, layer): [A, B, and perhaps DoRA's values]}."""
    folder.mkdir(parents=True)
    table = [[*key, parts[1].shape[-1], len(parts) - 2] for key, parts in rows.items()]
    table = np.array([table], np.int32)
    flat = [torch.cat([part.flatten() for part in parts]) for parts in rows.values()]
    weights = torch.nn.utils.rnn.pad_sequence(flat, batch_first=True)[None].to(dtype)
    np.save(folder / "model.lora_config.npy", table if table[..., 3].any() else table[..., :3])
    array = weights.view(torch.int16).numpy().view("V2") if dtype == torch.bfloat16 else weights.numpy()
    np.save(folder / "model.lora_weights.npy", array)
    return folder


# llama.cpp

GGUF_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
GGUF_NAMES |= {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


def write_gguf(file, adapter, kind="F32", architecture="llama", others=None):
    factors, scale = factors_of(adapter)
    writer, kind = gguf.GGUFWriter(file, architecture), gguf.GGMLQuantizationType[kind]
    writer.add_string("general.type", "adapter")
    writer.add_string("adapter.type", "lora")
    for name, values in (others or {}).items():
        writer.add_tensor(name, values.numpy())
    writer.add_float32("adapter.lora.alpha", scale * len(next(iter(factors.values()))[0]))
    for (layer, path), (a, b) in factors.items():
        name = GGUF_NAMES[path.split(".")[-1]]
        for suffix, values in (("a", a), ("b", meta_order(b) if name in ("attn_q", "attn_k") else b)):
            own = kind if kind.name != "Q8_0" or values.shape[1] % 32 == 0 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(
                f"blk.{layer}.{name}.weight.lora_{suffix}", gguf.quantize(values.numpy(), own), raw_dtype=own
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


# Meta

META_NAMES = {
    "model.embed_tokens": ("tok_embeddings", 1),
    **{f"self_attn.{name}_proj": (f"attention.w{name}", int(name == "o")) for name in "qkvo"},
    **{f"mlp.{name}_proj": (f"feed_forward.w{n}", int(n == 2)) for n, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "model.norm": ("norm", None),
    "lm_head": ("output", 0),
}


def write_meta(folder, model, shards=1, embedding_axis=1, **params):
    folder.mkdir(parents=True)
    states = [{"rope.freqs": torch.ones(HEAD // 2)} for _ in range(shards)]
    for key, values in weights_of(model).items():
        layer, path = re.fullmatch(r"(?:model\.(layers\.\d+\.))?(.*)\.weight", key).groups("")
        name, axis = META_NAMES[path]
        values = meta_order(values) if name[-2:] in ("wq", "wk") else values
        if name[-2:] in ("wk", "wv") and shards > GROUPS:
            values = values.view(GROUPS, HEAD, -1).repeat_interleave(shards // GROUPS, 0).flatten(0, 1)
        axis = embedding_axis if name == "tok_embeddings" else axis
        for state, part in zip(states, [values] * shards if axis is None else values.chunk(shards, axis), strict=True):
            state[f"{layer}{name}.weight"] = part.clone()
    for index, state in enumerate(states):
        torch.save(state, folder / f"consolidated.{index:02}.pth")
    sizes = {"dim": HIDDEN, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": GROUPS, "vocab_size": -1}
    sizes |= {"norm_eps": 1e-6, "multiple_of": 16, "ffn_dim_multiplier": 0.6}
    (folder / "params.json").write_text(json.dumps(sizes | params))
    return folder


def run_meta(folder, tokens):
    """LLaMA as its paper has it, with adjacent features turned as complex numbers. Returns log-probabilities."""
    params = json.loads((folder / "params.json").read_text())
    shards = [torch.load(file, weights_only=True) for file in sorted(folder.glob("consolidated.*.pth"))]
    axes = dict(META_NAMES.values())

    def weight(name, layer=None):
        parts = [shard[f"{'' if layer is None else f'layers.{layer}.'}{name}.weight"].float() for shard in shards]
        return parts[0] if axes[name] is None else torch.cat(parts, axes[name])

    def norm(x, *name):
        return x * (x.square().mean(-1, keepdim=True) + params["norm_eps"]).rsqrt() * weight(*name)

    size, count = params["dim"] // params["n_heads"], len(tokens)
    angles = torch.arange(count)[:, None] * params.get("rope_theta", 1e4) ** (-torch.arange(0, size, 2) / size)
    turn, x = torch.polar(torch.ones_like(angles), angles)[:, None], weight("tok_embeddings")[tokens]
    ffn = int(params.get("ffn_dim_multiplier", 1) * int(2 * 4 * params["dim"] / 3))
    assert len(weight("feed_forward.w1", 0)) == math.ceil(ffn / params["multiple_of"]) * params["multiple_of"]
    for layer in range(params["n_layers"]):
        q, k, v = (norm(x, "attention_norm", layer) @ weight(f"attention.w{name}", layer).T for name in "qkv")
        q, k = (torch.view_as_real(torch.view_as_complex(t.view(count, -1, size // 2, 2)) * turn) for t in (q, k))
        q, k, v = (t.reshape(1, count, -1, size).transpose(1, 2) for t in (q, k, v))
        assert k.shape[1] == params.get("n_kv_heads", params["n_heads"])
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(1, 2).reshape(count, -1) @ weight("attention.wo", layer).T
        gate, up = (norm(x, "ffn_norm", layer) @ weight(f"feed_forward.w{n}", layer).T for n in (1, 3))
        x = x + (torch.nn.functional.silu(gate) * up) @ weight("feed_forward.w2", layer).T
    return (norm(x, "norm") @ weight("output").T).log_softmax(-1)


# NeMo

NEMO_SIZES = {"num_layers": LAYERS, "hidden_size": HIDDEN, "ffn_hidden_size": FFN, "num_attention_heads": HEADS}
NEMO_SIZES |= {"encoder_seq_length": 128, "max_position_embeddings": "${.encoder_seq_length}", "kv_channels": None}
NEMO_LLAMA = NEMO_SIZES | {"normalization": "rmsnorm", "activation": "fast-swiglu", "position_embedding_type": "rope"}
NEMO_LLAMA |= {"bias": False, "share_embeddings_and_output_weights": False, "num_query_groups": GROUPS}
NEMO_LLAMA |= {"layernorm_epsilon": "1e-6"}
MEGATRON_NAMES = {
    r"(model\.embed_tokens|transformer\.(wte|word_embeddings))": "embedding.word_embeddings",
    r"transformer\.wpe": "embedding.position_embeddings",
    r"(model\.norm|transformer\.ln_f)": "decoder.final_layernorm",
    r"lm_head": "output_layer",
    r"^(model\.layers|transformer\.h)": "decoder.layers",
    r"(input_layernorm|ln_1)\.": "self_attention.linear_qkv.layer_norm_",
    r"(post_attention_layernorm|ln_2)\.": "mlp.linear_fc1.layer_norm_",
    r"(self_attn\.q_proj|attn\.c_attn|self_attention\.query_key_value)": "self_attention.linear_qkv",
    r"(self_attn\.o_proj|attn\.c_proj|self_attention\.dense)": "self_attention.linear_proj",
    r"block_sparse_moe\.gate": "mlp.router",
    r"block_sparse_moe\.experts": "mlp.experts.local_experts",
    r"(gate_proj|up_proj|c_fc|dense_h_to_4h|w1)": "linear_fc1",
    r"(down_proj|c_proj|dense_4h_to_h|w2)": "linear_fc2",
    r"ln_attn": "input_layernorm",
    r"ln_mlp": "pre_mlp_layernorm",
}
LEGACY_NAMES = {
    "decoder.": "encoder.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "model.": "model.language_model.",
}


def megatron_state(model, padding=0):
    """Whole tensors. A gated MLP's input is a pair, gate and up."""
    tensors, config, state = weights_of(model), json.loads((model / "config.json").read_text()), {}
    for name, values in tensors.items():
        if re.search(r"k_proj|v_proj|w3", name) or ("up_proj" in name and name.replace("up_", "gate_") in tensors):
            continue
        if "q_proj" in name:
            values = by_group(
                *(tensors[name.replace("q_", f"{part}_")] for part in "qkv"), config["num_key_value_heads"]
            )
        elif re.search("gate_proj|w1", name):
            values = (values, tensors[name.replace("gate_", "up_").replace("w1", "w3")])
        elif "norm" in name and config["model_type"] == "gemma":
            values = values + 1
        elif re.search("embed_tokens|wte|word_embeddings|lm_head", name):
            values = torch.nn.functional.pad(values, (0, 0, 0, padding))
        for theirs, ours in MEGATRON_NAMES.items():
            name = re.sub(theirs, ours, name)
        if config["model_type"] == "falcon":
            name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        if config["model_type"] == "mixtral":
            name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        state[f"model.{name}"] = values
    return state


def nemo_lora_state(adapter, *, fused):
    """With `fused`, the adapter must have one A for q, k and v, and one for the gate and "up"."""
    factors, state = factors_of(adapter)[0], {}
    for layer in range(LAYERS):
        (q, k, v, o), (gate, up, down) = (
            [factors[layer, f"{block}.{name}_proj"] for name in names]
            for block, names in (("self_attn", "qkvo"), ("mlp", ("gate", "up", "down")))
        )
        attention = {
            f"lora_unfused_kqv_adapter.{name}_adapter": pair for name, pair in zip("qkv", (q, k, v), strict=True)
        }
        mlp = {"lora_unfused_hto4h_adapter.gate_adapter": gate, "lora_unfused_hto4h_adapter.up_adapter": up}
        if fused:
            attention = {"lora_kqv_adapter": (q[0], by_group(q[1], k[1], v[1]))}
            mlp = {"lora_hto4h_adapter": (gate[0], (gate[1], up[1]))}
        attention["lora_dense_attention_adapter"], mlp["lora_4htoh_adapter"] = o, down
        for block, adapters in (("self_attention", attention), ("mlp", mlp)):
            for name, (a, b) in adapters.items():
                stem = f"model.decoder.layers.{layer}.{block}.adapter_layer.{name}"
                state |= {f"{stem}.linear_in.weight": a, f"{stem}.linear_out.weight": b}
    return state


def tp_axis(name):
    if re.search(r"(linear_proj|linear_fc2|(dense_attention|4htoh)_adapter\.linear_in)\.weight", name):
        return 1
    return None if re.search(r"norm|position_embeddings|router|(linear_proj|linear_fc2)\.bias", name) else 0


def rank_files(state, tp, pp, chunks=1, legacy=False):
    files, per_run = {}, LAYERS // pp // chunks
    for stage, rank in itertools.product(range(pp), range(tp)):
        own = [{"model.decoder.layers.0.mlp.linear_fc1._extra_state": io.BytesIO(b"fp8")} for _ in range(chunks)]
        for name, values in state.items():
            run = 0 if "embedding" in name else pp * chunks - 1
            parts = [t if tp_axis(name) is None else t.chunk(tp, tp_axis(name))[rank] for t in as_parts(values)]
            if found := re.search(r"layers\.(\d+)", name):
                run, local = divmod(int(found[1]), per_run)
                name = name.replace(found[0], f"layers.{local}")
            for new, old in LEGACY_NAMES.items() if legacy else ():
                name = name.replace(new, old)
            if run % pp == stage:
                own[run // pp][name] = torch.cat(parts)
        place = f"tp_rank_{rank:02}_pp_rank_{stage:03}/" if pp > 1 else f"mp_rank_{rank:02}/" if tp > 1 else ""
        torch.save(own[0] if chunks == 1 else {f"model_{i}": each for i, each in enumerate(own)}, data := io.BytesIO())
        files[f"{place}model_weights.ckpt"] = data.getvalue()
    return files


def as_parts(values):
    return values if isinstance(values, tuple) else (values,)


def stacked_chunks(state):
    """{name: (the whole tensor, a chunk's shape)}, with an axis for layers and one for experts, as TP 2 leaves them."""
    stacks = {}
    for name, values in state.items():
        index = tuple(map(int, re.findall(r"\.(\d+)(?=\.)", name)))
        name = re.sub(r"\.\d+(?=\.)", "", name).replace("local_experts", "experts")
        stacks.setdefault(name, {})[index] = as_parts(values)
    result = {}
    for name, by_index in stacks.items():
        lead, parts = [n + 1 for n in max(by_index)], by_index[max(by_index)]
        whole = torch.stack([torch.cat(by_index[index]) for index in sorted(by_index)])
        chunk = [size // 2 if axis == tp_axis(name) else size for axis, size in enumerate(parts[0].shape)]
        result[name] = (whole.view(*lead, *whole.shape[1:]), [1] * len(lead) + chunk)
    return result


def pieces(whole, chunk):
    for offsets in itertools.product(*(range(0, size, step) for size, step in zip(whole.shape, chunk, strict=True))):
        yield offsets, whole[tuple(slice(first, first + step) for first, step in zip(offsets, chunk, strict=True))]


def zarr_files(state):
    files = {"metadata.json": b'{"sharded_backend": "zarr"}', "model.decoder.layers.mlp._extra_state/shard_0_4.pt": b""}
    for name, (whole, chunk) in stacked_chunks(state).items():
        dtype = {torch.float32: "<f4", torch.bfloat16: "bfloat16"}[whole.dtype]
        header = {"shape": whole.shape, "chunks": chunk, "dtype": dtype, "compressor": None, "order": "C"}
        files[f"{name}/.zarray"] = json.dumps(header).encode()
        for offsets, values in pieces(whole, chunk):
            index = ".".join(str(first // step) for first, step in zip(offsets, chunk, strict=True))
            files[f"{name}/{index}"] = values.contiguous().view(torch.uint8).numpy().tobytes()
    return {f"model_weights/{name}": data for name, data in files.items()}


class ChunkPlanner(dcp.DefaultSavePlanner):
    """Has one process save the chunks that many ranks would."""

    def __init__(self, state):
        super().__init__()
        self.items, self.values = [], {}
        for name, (whole, chunk) in stacked_chunks(state).items():
            for offsets, values in pieces(whole, chunk):
                data = TensorWriteData(
                    ChunkStorageMetadata(torch.Size(offsets), values.shape), TensorProperties(whole.dtype), whole.shape
                )
                self.items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
                self.values[name, offsets] = values.clone()

    def create_local_plan(self):
        return SavePlan(self.items + super().create_local_plan().items, planner_data={})

    def resolve_data(self, item):
        is_ours = item.type == WriteItemType.SHARD
        return self.values[item.index.fqn, tuple(item.index.offset)] if is_ours else super().resolve_data(item)


def torch_dist_files(state, scratch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        others = {"model.decoder.layers.mlp._extra_state/shard_0_4": io.BytesIO(b"fp8")}
        dcp.save(others, checkpoint_id=scratch, planner=ChunkPlanner(state), no_dist=True)
    files = {file.name: file.read_bytes() for file in scratch.iterdir()}
    files["metadata.json"] = b'{"sharded_backend": "torch_dist"}'
    return {f"model_weights/{name}": data for name, data in files.items()}


def write_nemo(path, config, files, mode="w"):
    """With no mode, the unpacked folder."""
    files = {"model_config.yaml": yaml.safe_dump(config).replace("'1e-", "1e-").replace("-6'", "-6").encode()} | files
    if not mode:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
        return path
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name if name.startswith(("/", "..")) else f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path
