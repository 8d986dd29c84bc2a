from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from manylora.model.families import parse_config
from manylora.model.layout import Layout, balanced_split
from manylora.protocol.fields import Fields

LLAMA_3_8B = parse_config(
    Fields({"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}, "")
)


@given(st.data())
def test_ranks_own_everything_exactly_once(data):
    kv_heads, group, layers = (data.draw(st.integers(1, high)) for high in (9, 9, 40))
    tp, pp = data.draw(st.integers(1, kv_heads * group)), data.draw(st.integers(1, layers))
    ffn, vocab = (data.draw(st.integers(tp, 9000)) for _ in range(2))
    spec = replace(
        LLAMA_3_8B,
        num_heads=kv_heads * group,
        num_kv_heads=kv_heads,
        layers=LLAMA_3_8B.layers[:1] * layers,
        ffn_size=ffn,
        vocab_size=vocab,
    )
    stages, shards = (
        [Layout(spec, tp, pp, stage * tp) for stage in range(pp)],
        [Layout(spec, tp, pp, r) for r in range(tp)],
    )
    assert all(stage.layers for stage in stages)
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
    for axis in ("q", "ffn", "vocab"):
        assert [index for shard in shards for index in shard.axes[axis]] == list(range(spec.axis_size(axis)))
    for shard in shards:
        assert all(shard.axes[axis] for axis in ("q", "kv", "ffn", "vocab"))
        assert len(shard.axes["vocab"]) <= len(shards[0].axes["vocab"])
        local_group = len(shard.heads) // len(shard.kv_heads)
        assert [head // group for head in shard.heads] == [
            shard.kv_heads[i // local_group] for i in range(len(shard.heads))
        ]


def test_heads_that_do_not_divide():
    def heads(num_heads, num_kv_heads, tp):
        spec = replace(LLAMA_3_8B, num_heads=num_heads, num_kv_heads=num_kv_heads)
        return [len(Layout(spec, tp, 1, rank).heads) for rank in range(tp)]

    assert heads(9, 3, 2) == [6, 3]
    assert heads(71, 1, 4) == [18, 18, 18, 17]


def test_the_last_stage_pays_for_the_head():
    assert balanced_split(LLAMA_3_8B, 2) == (17, 15)
    assert balanced_split(LLAMA_3_8B, 4) == (9, 9, 9, 5)
