"""The GPU path without a GPU: Triton's interpreter, with only the CUDA calls replaced."""

import gc
from dataclasses import replace

import pytest
import seq2seq
import torch
from fake_cuda import FakeCuda
from families import VARIANTS, build
from tiny import assert_matches, make_adapter, make_model, prompts, sampled

from manylora import LLM, ManyLoraError
from manylora.cluster.deploy import startup
from manylora.kernels.dense import DenseKernels
from manylora.kernels.stream import CudaStream
from manylora.kernels.triton import sampling_ops
from manylora.kernels.triton.backend import TritonKernels
from manylora.model.budgets import LOADING_BYTES, compute_budgets
from manylora.model.families import parse_config
from manylora.protocol.commands import LAST_SAMPLE, Loaded
from manylora.protocol.fields import Fields
from manylora.protocol.options import Options
from manylora.worker import warmup
from manylora.worker.adapters import tables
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
        assert (cuda.counts["captures"], len(weights)) == (4, count)
        assert_matches(llm.generate(prompts(1), sampled(2), "a")[0], model, adapters["a"])
        assert cuda.counts["replays"] >= 2


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["w4a16", "w8a16", "fp8"])
def test_a_quantised_model_with_an_fp8_cache_replays_and_sleeps(one_layer, monkeypatch, steps, mode):
    (model, adapters), weights = one_layer, []
    options = SMALL | {"quantization": mode, "kv_cache_dtype": "fp8", "max_batch_size": 1, "max_num_batched_tokens": 2}
    with LLM(model, {"a": adapters["a"]}, **options | {"backend": "reference"}) as llm:
        (expected,) = llm.generate(prompts(2), sampled(2), "a")[0].outputs
    cuda, new = FakeCuda(monkeypatch), TritonKernels.new_quantised
    monkeypatch.setattr(TritonKernels, "new_quantised", lambda *a, **k: weights.append(new(*a, **k)) or weights[-1])
    monkeypatch.setattr(warmup, "dummy_steps", lambda *_: [warmup.dummy_step(warmup.SLOT, [n], 1) for n in (2, 1)])
    with LLM(model, {"a": adapters["a"]}, **options) as llm:
        llm.sleep()
        assert {tensor.untyped_storage().nbytes() for weight in weights for tensor in weight.tensors} == {0}
        llm.wake_up()
        cuda.counts.clear(), steps.clear()
        (ours,) = llm.generate(prompts(2), sampled(2), "a")[0].outputs
        assert (cuda.counts["captures"], cuda.counts["replays"]) == (0, len(steps))
    assert ours.token_ids == expected.token_ids
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_recorded_step_with_prompts_equals_the_eager_one_on_another_batch(one_layer, monkeypatch, steps):
    """The graph was captured on one prompt with one empty adapter. Here it meets prompts with eight, and a decode."""
    (model, adapters), cuda, scores = one_layer, FakeCuda(monkeypatch), []
    named = {str(number): adapters["abc"[number % 3]] for number in range(8)}
    options = SMALL | {"max_batch_size": 8, "max_num_batched_tokens": 32}
    monkeypatch.setattr(warmup, "dummy_steps", lambda *_: [warmup.dummy_step(warmup.SLOT, [32], 1)])
    for is_eager in (False, True):
        with LLM(model, named, enforce_eager=is_eager, **options) as llm:
            cuda.counts.clear(), steps.clear()
            scores.append(llm.score(prompts(2, 4, 3, 12, 3, 4, 3, 5), list(named)))
            assert [(len(step.segments), len(step.tokens) <= 32) for step in steps] == [(8, True)]
            assert (cuda.counts["captures"], cuda.counts["replays"]) == (0, not is_eager)
    for replayed, eager in zip(*scores, strict=True):
        assert replayed == pytest.approx(eager, abs=1e-5)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_filters_and_penalties_give_the_c_back_ends_tokens_while_steps_overlap(one_layer, monkeypatch, steps, tp):
    (model, adapters), names = one_layer, ["a", None, "a", None]
    params = [
        sampled(5, top_p=0.9, temperature=2, frequency_penalty=-2, presence_penalty=-2, logprobs=2),
        sampled(5, top_k=6, top_p=0.8, repetition_penalty=0.1, min_tokens=3, stop_token_ids=[5]),
        sampled(5, top_p=0.05, frequency_penalty=2, logit_bias={7: 12, 290: 11}, logprobs=5),
        sampled(5, min_p=0.1, repetition_penalty=2, logit_bias={9: 9}),
    ]
    options = SMALL | {"tp": tp, "enforce_eager": True, "logprobs_mode": "processed_logprobs"}
    with LLM(model, {"a": adapters["a"]}, **options | {"backend": "cpu"}) as llm:
        expected = llm.generate(prompts(3, 1, 2, 2), params, names)
    FakeCuda(monkeypatch)
    monkeypatch.setattr(Runner, "warm_up", lambda *_, record: None)
    monkeypatch.setattr(sampling_ops, "CANDIDATES", 8)  # so that some rows' candidates hold too little mass
    monkeypatch.setattr(sampling_ops, "GATHERED_BYTES", 0)
    with LLM(model, {"a": adapters["a"]}, **options) as llm:
        steps.clear()
        results = llm.generate(prompts(3, 1, 2, 2), params, names)
    assert sum((step.tokens == LAST_SAMPLE).sum() for step in steps) >= 4 * 3 * tp
    for (ours,), (theirs,) in zip(*([each.outputs for each in both] for both in (results, expected)), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.thorough
def test_tables_that_cannot_grow_make_room_by_evicting(one_layer, monkeypatch):
    (model, adapters), cuda = one_layer, FakeCuda(monkeypatch)
    monkeypatch.setattr(tables, "FIRST_SLOTS", 1)
    monkeypatch.setattr(startup, "compute_budgets", lambda *known: replace(compute_budgets(*known), num_slots=2))
    with LLM(model, adapters["a"].parent, **SMALL) as llm:
        cuda.counts.clear()
        for result in llm.generate(prompts(2, 2, 2), sampled(1), ["a", "b", "c"]):
            assert_matches(result, model, adapters[result.adapter])
        assert (cuda.counts["captures"], llm._engine.stats().adapter_evictions) == (0, 1)


def test_the_collector_does_not_run_during_a_capture(monkeypatch):
    FakeCuda(monkeypatch)
    seen = []
    CudaStream(torch.device("cpu")).capture(lambda: seen.append(gc.isenabled()))
    assert (*seen, gc.isenabled()) == (False, True)


@pytest.mark.thorough
def test_graphs_and_overlap(one_layer, monkeypatch, steps):
    (model, adapters), cuda = one_layer, FakeCuda(monkeypatch)

    def check(names, params, lengths=(3, 1, 2, 1)):
        results = llm.generate(prompts(*lengths[: len(names)]), params, names)
        for result in results:
            assert_matches(result, model, adapters[result.adapter])
        return [result.outputs[0].token_ids for result in results]

    with LLM(model, adapters["a"].parent, **SMALL) as llm:
        assert cuda.counts["captures"] == 8  # decodes of 1, 2 and 4 and prompts of 8, with and without adapters
        cuda.counts.clear()
        # The graphs were captured on one empty adapter. Here they meet three, base rows, and a batch that drains.
        together = check(["a", None, "b", "c"], [sampled(count) for count in (5, 3, 4, 2)])
        assert cuda.counts["replays"] == len(steps)  # those with prompts too
        assert cuda.counts["side stream waits on manylora-adapters"] == 3
        assert cuda.counts["waits on the rank's own thread"] == 0
        assert sum((step.tokens == LAST_SAMPLE).sum() for step in steps) > 0

        # A stop token comes to light a step late, when the next is already queued.
        assert check(["a"], sampled(5, stop_token_ids=together[0][1:2])) == [together[0][:2]]
        steps.clear()
        check(["a", "b"], [sampled(3, no_repeat_ngram_size=2), sampled(3)])
        assert all(LAST_SAMPLE not in step.tokens for step in steps)

        before = llm._engine.stats().adapter_bytes_used
        check(["wider than the scratch"], sampled(3))
        llm.remove_adapter("wider than the scratch")
        check(["c", None], sampled(2, n=2))
        assert llm._engine.stats().adapter_bytes_used == before
        assert cuda.counts["captures"] == 0


@pytest.mark.thorough
def test_experts_replay_in_the_middle_of_a_pipeline(tmp_path, monkeypatch):
    (model, adapter), cuda = build(tmp_path, "mixtral"), FakeCuda(monkeypatch)
    with LLM(model, {"a": adapter}, pp=2, **SMALL | {"max_batch_size": 1, "max_num_batched_tokens": 2}) as llm:
        cuda.counts.clear()
        assert_matches(llm.generate(prompts(2), sampled(3), "a")[0], model, adapter)
    assert cuda.counts["replays"] == 6


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("gemma3_text", {"num_hidden_layers": 2, "sliding_window_pattern": 2}),
        ("qwen3_5_text", {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}),
    ],
    ids=["sliding", "recurrent"],
)
def test_windows_and_states_in_padded_graphs(tmp_path, monkeypatch, steps, variant, sizes):
    """Chunked prompts, steps that run ahead, a fork and a cached prefix all go through the graphs of the warm-up."""
    monkeypatch.setitem(VARIANTS, variant, VARIANTS[variant] | sizes | {"num_key_value_heads": 1})
    (model, adapter), cuda = build(tmp_path, variant), FakeCuda(monkeypatch)
    monkeypatch.setattr(TritonKernels, "bucket", lambda _, tokens, most, has_prompts: most if has_prompts else 3)
    monkeypatch.setattr(warmup, "dummy_steps", lambda *_: [warmup.dummy_step(warmup.SLOT, [n], 1) for n in (2, 1)])
    (prompt,) = prompts(35)
    options = SMALL | {"max_batch_size": 3, "max_num_batched_tokens": 24, "max_model_len": 48}
    with LLM(model, {"a": adapter}, **options) as llm:
        cuda.counts.clear()
        results = llm.generate([prompt, prompt[:2]], sampled(3), "a")
        results += llm.generate([[*prompt[:33], 5, 6]], sampled(2, n=2), "a")
    for result in results:
        assert_matches(result, model, adapter)
    assert results[-1].num_cached_tokens == 32
    assert (cuda.counts["captures"], cuda.counts["replays"]) == (0, len(steps))
    assert any(LAST_SAMPLE in step.tokens for step in steps)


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
    spec = parse_config(Fields({"model_type": "llama", "max_position_embeddings": 64}, ""))
    about = {"warnings": (), "free_host_bytes": 10_000}

    def budgets(**options):
        ranks = [
            Loaded(backend="triton", is_asynchronous=True, block_bytes=block, free_bytes=LOADING_BYTES + free, **about)
            for block, free in ((100, 90_000), (50, 60_000))
        ]
        planned = compute_budgets(Options(**options), spec, "cuda", ranks, ["GPU 0", "GPU 1"], ["node"] * 2)
        assert planned.host_bytes == 1500
        return planned.num_blocks, planned.adapter_bytes

    assert budgets() == (780, 12_000)
    about["slot_bytes"] = 10
    assert budgets(max_batch_size=8) == (778, 12_000)  # 16 slots
    del about["slot_bytes"]
    assert budgets(adapter_cache_bytes=40_000) == (400, 40_000)
    assert budgets(kv_cache_bytes=55_000) == (550, 5_000)
    with pytest.raises(ManyLoraError, match="60000 bytes are free"):
        budgets(kv_cache_bytes=55_000, adapter_cache_bytes=40_000)


@pytest.mark.thorough
def test_drafts_run_in_recorded_steps_between_overlapping_ones(one_layer, monkeypatch, steps):
    (model, adapters), params = one_layer, sampled(14, logit_bias={7: 12, 290: 12}, frequency_penalty=0.2)
    with LLM(model, {"a": adapters["a"]}, **SMALL | {"backend": "cpu"}) as llm:
        (expected,) = llm.generate(prompts(2), params, "a")[0].outputs
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(warmup, "dummy_steps", lambda *_: [warmup.dummy_step(warmup.SLOT, [n], 1) for n in (8, 1)])
    with LLM(model, {"a": adapters["a"]}, speculative_config={"method": "ngram"}, **SMALL) as llm:
        cuda.counts.clear(), steps.clear()
        (output,) = llm.generate(prompts(2), params, "a")[0].outputs
        stats = llm._engine.stats()
    assert (output.token_ids, output.logprobs) == (expected.token_ids, pytest.approx(expected.logprobs, abs=1e-4))
    assert stats.drafted_tokens > stats.accepted_tokens > 0
    assert (cuda.counts["captures"], cuda.counts["replays"]) == (0, len(steps))
    assert any(LAST_SAMPLE in step.tokens for step in steps)
