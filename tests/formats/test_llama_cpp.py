"""llama.cpp runs an exported GGUF adapter, if its `llama-debug` is on the PATH (conda-forge's llama.cpp has it)."""

import re
import shutil
import subprocess

import foreign
import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from tiny import expected_distributions, make_adapter

from manylora import convert

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not installed")
NAMES = foreign.GGUF_NAMES | {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
NAMES |= {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}


def write_base(file, model):
    writer = gguf.GGUFWriter(file, "llama")
    sizes = {"context_length": 128, "embedding_length": foreign.HIDDEN, "feed_forward_length": foreign.FFN}
    sizes |= {"block_count": foreign.LAYERS, "attention.head_count": foreign.HEADS}
    for key, size in (sizes | {"attention.head_count_kv": foreign.GROUPS}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=foreign.sentencepiece_model())
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(token) for token in range(len(pieces))])
    for key, values in foreign.weights_of(model).items():
        name, layer = NAMES[key.split(".")[-2]], re.search(r"\d+", key)
        values = foreign.meta_order(values) if name in ("attn_q", "attn_k") else values
        writer.add_tensor(f"{f'blk.{layer[0]}.' if layer else ''}{name}.weight", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_llama_cpp_gives_pefts_log_probabilities(tmp_path):
    model = foreign.make_family(tmp_path / "model", "llama", **foreign.GROUPED)
    modules = [*foreign.GGUF_NAMES, "embed_tokens", "lm_head"]
    adapter = make_adapter(
        tmp_path / "adapter", model, target_modules=modules, use_rslora=True, lora_alpha=3, rank_pattern={"k_proj": 7}
    )
    write_base(tmp_path / "base.gguf", model)
    convert(adapter, tmp_path / "lora.gguf", "gguf", base=model)
    options = ["-m", "base.gguf", "--lora", "lora.gguf", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1"]
    command = ["llama-debug", *options, "--save-logits", "-p", "the quick world, the thick queue"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tokens = np.fromfile(tmp_path / "data/llamacpp-base-tokens.bin", np.int32).tolist()
    found = torch.from_numpy(np.fromfile(tmp_path / "data/llamacpp-base.bin", np.float32)).log_softmax(-1)
    assert (found - expected_distributions(model, adapter, tokens)[-1]).abs().max() < 1e-3
    assert (found - expected_distributions(model, None, tokens)[-1]).abs().max() > 0.5
