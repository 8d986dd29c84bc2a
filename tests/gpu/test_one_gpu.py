"""On a real GPU: `make test-gpu`. These need no Ray, no network and no download."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import seq2seq
import torch
import torch.distributed as dist
from adapter_kinds import Kinds
from families import build
from gpu_options import SMALL
from processes import Inspector
from tiny import TOLERANCE, assert_matches, assert_serves, expected_scores, make_adapter, prompts, sampled

from manylora import LLM
from manylora.kernels.checks import CASES, check
from manylora.kernels.select import select_kernels
from manylora.kernels.stream import CudaStream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make test-gpu`")
GPU = torch.device("cuda", 0)
FAMILIES = ["mixtral", "gemma2", "falcon rw", "qwen3", "gemma3_text", "ministral3", "qwen2_moe", "gpt_oss"]
FAMILIES += ["qwen3_next", "qwen3_5_moe_text"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_kernels(dtype, case):
    check(select_kernels("triton", GPU, dtype, 1)[0], CASES[case])


@pytest.mark.parametrize(
    "options",
    [{}, {"enforce_eager": True}, {"launcher": "threads"}, {"launcher": "threads", "tp": 2, "pp": 2}],
    ids=str,
)
def test_the_engine_in_float32(zoo, options):
    with zoo.engine(**SMALL | options) as llm:
        assert llm.ranks[0].backend == "triton"
        zoo.check(llm)


def test_preemption_while_steps_run_ahead(zoo):
    with zoo.engine(**SMALL | {"kv_cache_bytes": 300_000}, max_model_len=128) as llm:
        results = llm.generate(prompts(*[20] * 8), sampled(80), list(zoo.adapters))
        assert llm._engine.stats().preemptions > 0
    for result in results:
        assert_matches(result, zoo.model, zoo.adapters[result.adapter])


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_returns_the_memory_and_the_engine_wakes(zoo, monkeypatch, tmp_path, level):
    inspector = Inspector(monkeypatch, tmp_path)  # the GPU's own figure would include the other tests' memory
    with zoo.engine(**SMALL | {"kv_cache_bytes": 1 << 28}) as llm:
        zoo.check(llm)
        before = inspector.evaluate(llm.ranks[0], "torch.cuda.memory_reserved(0)")
        llm.sleep(level)
        assert before - inspector.evaluate(llm.ranks[0], "torch.cuda.memory_reserved(0)") >= 0.9 * (1 << 28)
        llm.wake_up()
        zoo.check(llm)


def test_the_engine_recovers_from_a_killed_rank(zoo, caplog):
    with zoo.engine(**SMALL) as llm:
        pid, (prompt,) = llm.ranks[0].pid, prompts(9)
        assert pid != os.getpid()
        stream = llm.stream([prompt], sampled(200), "wide")
        pieces = [next(stream)]
        os.kill(pid, signal.SIGKILL)
        pieces += stream
        zoo.check(llm)
    assert f"pid {pid} died: signal 9" in caplog.text
    tokens = [token for piece in pieces for token in piece.token_ids]
    expected = expected_scores(zoo.model, zoo.adapters["wide"], prompt + tokens)[-200:]
    assert [logprob for piece in pieces for logprob in piece.logprobs] == pytest.approx(expected, abs=TOLERANCE)


def test_the_engine_recovers_from_a_cuda_fault(zoo, monkeypatch, tmp_path, caplog):
    inspector = Inspector(monkeypatch, tmp_path)
    with zoo.engine(**SMALL) as llm:
        fault = "torch.zeros(1, device='cuda').index_select(0, torch.tensor([9], device='cuda')).item()"
        assert "device-side assert" in inspector.evaluate(llm.ranks[0], fault)
        zoo.check(llm)
        assert llm._engine.stats().restarts == 1
    assert "Starting new ranks" in caplog.text


def test_the_engines_own_process_leaves_cuda_alone(zoo):
    program = (
        "import sys, torch, manylora\n"
        f"with manylora.LLM(sys.argv[1], **{SMALL}) as llm:\n"
        "    llm.generate([1, 2])\n"
        "    print(llm.ranks[0].backend, torch.cuda.is_initialized(), 'ray' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, zoo.model], stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout == "triton False False\n"


def test_bfloat16_is_as_close_as_pefts_and_its_bits_repeat(zoo, tmp_path):
    adapter, (prompt,) = make_adapter(tmp_path / "a", zoo.model, r=32), prompts(200)
    exact, theirs = (
        torch.tensor(expected_scores(zoo.model, adapter, prompt, t)) for t in (torch.float32, torch.bfloat16)
    )
    with zoo.engine(adapters={"a": adapter}, dtype="bfloat16", **SMALL) as llm:
        assert (torch.tensor(llm.score([prompt], "a")[0]) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
        first, second = (llm.generate(prompts(*range(3, 11)), sampled(30, temperature=0), "a") for _ in range(2))
    assert first == second


@pytest.mark.parametrize("variant", FAMILIES)
def test_families(tmp_path, variant):
    model, adapter = build(tmp_path, variant)
    with LLM(model, {"a": adapter}, **SMALL) as llm:
        assert_serves(llm, model, {None: None, "a": adapter})


def test_all_kinds_of_adapter(tmp_path, cache):
    kinds = Kinds(tmp_path, cache, tied=True)
    with LLM(kinds.model, kinds.folder, **SMALL) as llm:
        kinds.check(llm, (3, 20, 9), 5)


def test_a_graph_that_holds_an_nccl_kernel():
    """With one rank, NCCL launches a kernel only for a sum that scales. test_several_gpus.py captures a real sum."""
    stream, x = CudaStream(GPU), torch.ones(1024, device=GPU)
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, dist.ProcessGroupNCCL.Options())
    doubling = dist.AllreduceOptions()
    doubling.reduceOp = dist._make_nccl_premul_sum(2.0)
    backend.allreduce([x], doubling).wait()
    replay = stream.capture(lambda: (backend.allreduce([x], doubling).wait(), x.add_(1)))
    assert x.eq(2).all()
    replay(), replay()
    assert x.eq(11).all()


def test_the_kernels_under_compute_sanitizer():
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    command = [
        sanitizer,
        "--error-exitcode",
        "1",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"{__file__}::test_kernels",
        "-k",
        "bfloat16",
    ]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that every tensor has its own bounds
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_model_with_beams(tmp_path, name):
    model = seq2seq.make_model(tmp_path / name, name)
    adapter = seq2seq.make_adapter(tmp_path / "a", model, target_modules="all-linear")
    options = [{"max_tokens": 20, "num_beams": 4, "n": 2}, {"max_tokens": 30}]
    with LLM(model, {"a": adapter}, kv_cache_bytes=1 << 24, max_model_len=96) as llm:
        results = llm.generate(prompts(70, 9), list(map(seq2seq.params_of, options)), ["a", None])
    for result, own in zip(results, options, strict=True):
        seq2seq.assert_generates(result, seq2seq.reference(model, adapter if result.adapter else None), own)
