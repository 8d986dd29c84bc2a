"""What docs/new-family.md promises: its example is a working family, and a model's layers may differ."""

import re
from dataclasses import replace
from pathlib import Path

from tiny import VOCAB, assert_serves, make_adapter, save_model
from transformers import AutoConfig

from manylora import LLM
from manylora.model.families import FAMILIES, parse_config
from manylora.model.layout import Layout
from manylora.protocol.fields import Fields

PAGE = Path(__file__).parents[2] / "docs" / "new-family.md"
SIZES = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 68, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 128}
SIZES |= {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}


def assert_family_works(folder, config):
    model = save_model(folder / "model", config)
    adapter = make_adapter(folder / "adapter", model, target_modules="all-linear")
    with LLM(model, {"a": adapter}, tp=2, launcher="threads") as llm:
        assert_serves(llm, model, {None: None, "a": adapter})


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    example = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example)
    monkeypatch.setitem(FAMILIES, "arcee", example["ARCEE"])
    written = AutoConfig.for_model("arcee").to_dict()
    assert parse_config(Fields({"model_type": "arcee"}, "")) == parse_config(Fields(written, ""))
    assert_family_works(tmp_path, AutoConfig.for_model("arcee", **SIZES, mlp_bias=True))


def test_dense_and_expert_layers_keep_their_fused_parts_adjacent():
    mixtral = parse_config(Fields({"model_type": "mixtral", "num_local_experts": 2}, ""))
    spec = replace(mixtral, layers=mixtral.layers[:2]).with_layers(mlp=["dense", "experts"])
    assert [("router" in spec.layer_modules(n), "up" in spec.layer_modules(n)) for n in (0, 1)] == [
        (False, True),
        (True, False),
    ]
    rows = Layout(spec, 1, 1, 0).table_rows
    for fused in (["q", "k", "v"], ["gate", "up"], ["gate.*", "up.*"]):
        assert [rows[name] - rows[fused[0]] for name in fused] == list(range(len(fused)))
