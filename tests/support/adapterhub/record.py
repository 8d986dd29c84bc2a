"""Writes the tiny models and adapters beside this file, and what the `adapters` library makes of them.

That library needs transformers 4.57, so this runs in an environment of its own:

    python -m venv /tmp/adapters && /tmp/adapters/bin/pip install torch adapters==1.3.0
    /tmp/adapters/bin/python tests/support/adapterhub/record.py
"""

import json
import shutil
from pathlib import Path

import adapters
import torch
from adapters import AutoAdapterModel, DoubleSeqBnConfig, DoubleSeqBnInvConfig, SeqBnConfig, SeqBnInvConfig, Stack
from transformers import AutoConfig, AutoModelForSeq2SeqLM

SOURCE, TARGET = [5, 9, 33, 4, 21, 7, 7, 18, 30, 2], [11, 3, 27, 27, 8, 36, 14]
BART = {"d_model": 12, "max_position_embeddings": 24, "decoder_start_token_id": 2, "scale_embedding": True}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 10}
T5 = {"d_model": 12, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
MODELS = {"t5": T5, "untied": T5 | {"tie_word_embeddings": False}, "bart": BART, "mbart": BART}
ADAPTERS = {
    "seq_bn": SeqBnConfig(reduction_factor=4),
    "seq_bn_inv": SeqBnInvConfig(reduction_factor=4, leave_out=[1, 2]),
    "double_seq_bn": DoubleSeqBnConfig(reduction_factor={"default": 6, "3": 2}, scaling=0.5),
    "double_seq_bn_inv": DoubleSeqBnInvConfig(reduction_factor=6, cross_adapter=True, non_linearity="gelu"),
}
STACKS = [("seq_bn_inv", "seq_bn"), ("seq_bn", "double_seq_bn"), ("double_seq_bn_inv", "seq_bn")]


def tiny_config(family):
    return AutoConfig.for_model(family.replace("untied", "t5"), vocab_size=37, **MODELS[family])


def shake(tensors):
    """Fresh adapters, gains and biases hold values that would hide their misuse."""
    with torch.no_grad():
        for tensor in tensors:
            if tensor.dim() > 1:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            else:
                tensor.add_(0.2 * torch.randn_like(tensor))


def add(model, name, config):
    model.add_adapter(name, config)
    shake(parameter for key, parameter in model.named_parameters() if f".{name}." in key)


def scores(model, setup):
    model.set_active_adapters(setup)
    start = torch.tensor([[model.config.decoder_start_token_id, *TARGET[:-1]]])
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([SOURCE]), decoder_input_ids=start).logits[0]
    return [round(score, 6) for score in logits.log_softmax(-1)[range(len(TARGET)), TARGET].tolist()]


def record(family, folder):
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(tiny_config(family))
    shake([*model.parameters(), *(buffer for name, buffer in model.named_buffers() if "logits_bias" in name)])
    model.save_pretrained(folder / "model")
    (folder / "adapters").mkdir()
    adapters.init(model)
    expected = {}
    for name, config in ADAPTERS.items():
        add(model, name, config)
        model.save_adapter(folder / "adapters" / name, name, with_head=name == "seq_bn", use_safetensors="inv" in name)
        expected[name] = scores(model, name)
    expected |= {"+".join(names): scores(model, Stack(*names)) for names in STACKS}

    # The library's own model class has a head that can be trained, and undoes an invertible adapter before it.
    weights = model.base_model.state_dict()
    model = AutoAdapterModel.from_config(tiny_config(family))
    assert not model.base_model.load_state_dict(weights, strict=False).missing_keys
    add(model, "headed", SeqBnInvConfig(reduction_factor=4))
    model.add_seq2seq_lm_head("headed")
    if not model.config.tie_word_embeddings:
        shake(model.heads["headed"].parameters())
    model.save_adapter(folder / "adapters" / "headed", "headed", use_safetensors=True)
    return expected | {"headed": scores(model, "headed")}


if __name__ == "__main__":
    here, recorded = Path(__file__).parent, {"source": SOURCE, "target": TARGET}
    for family in MODELS:
        shutil.rmtree(here / family, ignore_errors=True)
        recorded[family] = record(family, here / family)
    (here / "expected.json").write_text(json.dumps(recorded) + "\n")
