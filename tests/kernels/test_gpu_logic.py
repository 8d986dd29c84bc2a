"""The GPU path without a GPU: Triton's interpreter, with only the CUDA calls replaced."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import seq2seq
from fake_cuda import FakeCuda
from families import build
from tiny import assert_matches, make_adapter, make_model, prompts, sampled

from manylora import LLM, ManyLoraError
from manylora.kernels.dense import DenseKernels
from manylora.model.budgets import compute_budgets
from manylora.protocol.commands import LAST_SAMPLE, Loaded
from manylora.protocol.options import Options
from manylora.worker.runner import Runner

pytestmark = pytest.mark.long
SMALL = {
    "backend": "triton",
    "max_batch_size": 4,
    "max_num_batched_tokens": 8,
    "max_model_len": 32,
    "launcher": "threads",
}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    root = tmp_path_factory.mktemp("one")
    model = make_model(root / "model", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    ranks = {"a": 2, "b": 19, "c": 5, "wider than the scratch": 131}
    return model, {None: None} | {name: make_adapter(root / "adapters" / name, model, r=r) for name, r in ranks.items()}


@pytest.fixture
def steps(monkeypatch):
    seen, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, each: seen.append(each) or step(self, each))
    return seen


def test_sleep_empties_the_device_and_steps_are_recorded_again(one_layer, monkeypatch):
    (model, adapters), cuda, weights = one_layer, FakeCuda(monkeypatch), []
    new_weights = DenseKernels.new_weights
    monkeypatch.setattr(DenseKernels, "new_weights", lambda *sizes: weights.append(new_weights(*sizes)) or weights[-1])
    with LLM(model, adapters["a"].parent, **SMALL | {"max_batch_size": 1, "max_num_batched_tokens": 2}) as llm:
        llm.generate(prompts(1), sampled(1), "a")
        count = len(weights)
        llm.sleep()
        assert {each.values.untyped_storage().nbytes() for (each,) in weights} == {0}
        assert llm._engine.stats().adapter_bytes_used == 0
        cuda.counts.clear()
        llm.wake_up()
        assert (cuda.counts["captures"], len(weights)) == (2, count)
        assert_matches(llm.generate(prompts(1), sampled(2), "a")[0], model, adapters["a"])
        assert cuda.counts["replays"] >= 2


def test_graphs_and_overlap(one_layer, monkeypatch, steps):
    (model, adapters), cuda = one_layer, FakeCuda(monkeypatch)

    def check(names, params, lengths=(3, 1, 2, 1)):
        results = llm.generate(prompts(*lengths[: len(names)]), params, names)
        for result in results:
            assert_matches(result, model, adapters[result.adapter])
        return [result.outputs[0].token_ids for result in results]

    with LLM(model, adapters["a"].parent, **SMALL) as llm:
        assert cuda.counts["captures"] == 6  # buckets of 1, 2 and 4, with and without adapters
        cuda.counts.clear()
        # The graphs were captured on one empty adapter. Here they meet three, base rows, and a batch that drains.
        together = check(["a", None, "b", "c"], [sampled(count) for count in (5, 3, 4, 2)])
        assert cuda.counts["replays"] >= 4
        assert cuda.counts["side stream waits on manylora-adapters"] == 3
        assert cuda.counts["waits on the rank's own thread"] == 0
        assert sum((step.tokens == LAST_SAMPLE).sum() for step in steps) > 0

        # A stop token comes to light a step late, when the next is already queued.
        assert check(["a"], sampled(5, stop_token_ids=together[0][1:2])) == [together[0][:2]]
        steps.clear()
        check(["a", "b"], [sampled(3, repetition_penalty=1.3), sampled(3)])
        assert all(LAST_SAMPLE not in step.tokens for step in steps)
        assert cuda.counts["captures"] == 0

        check(["wider than the scratch"], sampled(3))
        assert cuda.counts["captures"] == 1
        llm.remove_adapter("a")
        check(["c", None], sampled(2, n=2))


@pytest.mark.thorough
def test_experts_replay_in_the_middle_of_a_pipeline(tmp_path, monkeypatch):
    (model, adapter), cuda = build(tmp_path, "mixtral"), FakeCuda(monkeypatch)
    with LLM(model, {"a": adapter}, pp=2, **SMALL | {"max_batch_size": 1, "max_num_batched_tokens": 2}) as llm:
        cuda.counts.clear()
        assert_matches(llm.generate(prompts(2), sampled(3), "a")[0], model, adapter)
    assert cuda.counts["replays"] == 4


@pytest.mark.thorough
def test_an_encoder_with_beams_beside_a_row_that_runs_ahead(tmp_path, monkeypatch):
    sizes = {"num_layers": 1, "num_decoder_layers": 1, "num_heads": 1}
    model, cuda = seq2seq.make_model(tmp_path / "t5", "t5", **sizes), FakeCuda(monkeypatch)
    adapter = seq2seq.make_adapter(tmp_path / "a", model, target_modules=["k"])
    options = [{"max_tokens": 3, "num_beams": 2}, {"max_tokens": 5}]
    with LLM(
        model, {"a": adapter}, **SMALL | {"max_batch_size": 3, "max_num_batched_tokens": 3, "max_model_len": 5}
    ) as llm:
        cuda.counts.clear()
        results = llm.generate(prompts(5, 2), list(map(seq2seq.params_of, options)), ["a", None])
    assert cuda.counts["captures"] == 0
    assert cuda.counts["replays"] >= 4
    for result, own in zip(results, options, strict=True):
        seq2seq.assert_generates(result, seq2seq.reference(model, adapter if result.adapter else None), own)


def test_the_whole_engine_in_float16(one_layer):
    model, adapters = one_layer
    with (
        LLM(model, adapters["a"].parent, dtype="float16", tp=2, **SMALL) as llm,
        LLM(model, adapters["a"].parent) as exact,
    ):
        for ours, expected in zip(*(each.score(prompts(12, 4), ["b", None]) for each in (llm, exact)), strict=True):
            assert ours == pytest.approx(expected, abs=0.03)


def test_what_triton_cannot_do_here_is_refused(zoo, monkeypatch):
    with pytest.raises(ManyLoraError, match="multiplies bfloat16 wrongly"):
        zoo.engine(backend="triton", dtype="bfloat16")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ManyLoraError, match="needs a GPU"):
        zoo.engine(backend="triton")


def test_kv_gets_what_the_weights_the_scratch_and_the_adapters_leave():
    spec, about = SimpleNamespace(max_positions=64, encoder_layers=0), {"warnings": (), "free_host_bytes": 10_000}

    def budgets(**options):
        ranks = [
            Loaded(backend="triton", is_asynchronous=True, block_bytes=block, free_bytes=free, **about)
            for block, free in ((100, 90_000), (50, 60_000))
        ]
        planned = compute_budgets(Options(**options), spec, "cuda", ranks, ["GPU 0", "GPU 1"], ["node"] * 2)
        assert planned.host_bytes == 1500
        return planned.num_blocks, planned.adapter_bytes

    assert budgets() == (780, 12_000)
    assert budgets(adapter_cache_bytes=40_000) == (400, 40_000)
    assert budgets(kv_cache_bytes=55_000) == (550, 5_000)
    with pytest.raises(ManyLoraError, match="60000 bytes are free"):
        budgets(kv_cache_bytes=55_000, adapter_cache_bytes=40_000)


def test_the_gpu_benchmark_runs_on_a_toy_shape(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny", "--batches", "1", "5"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"), run_name="__main__")
    assert capsys.readouterr().out.count("5 distinct, ranks 8-64") == 2  # ours, and PEFT's
