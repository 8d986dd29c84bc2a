"""`manylora bench`. These check what it runs and counts, never how fast."""

import itertools
import json
import random
import shutil
import statistics
from collections import Counter

import pytest
import torch
from serving import serving
from tiny import TOLERANCE, VOCAB, assert_serves, prompts

from manylora import LLM
from manylora.bench.dataset import read_dataset
from manylora.bench.measuring import Bench
from manylora.bench.targets import Counts, Timing
from manylora.bench.workload import Length, Request, arriving, mixed, random_requests
from manylora.formats.detect import open_model
from manylora.formats.random_weights import random_model
from manylora.frontend.call import Call
from manylora.frontend.requests import Generation
from manylora.tools.random_adapters import write_random_loras

SHORT = ["--num-requests", 6, "--input-len", 20, "--output-len", 3, "--runs", 2]
SAMPLES = [
    {"input_len": 3, "input_ids": [5, 6, 7], "output_len": 2, "task_id": 7},
    {"input_len": 1, "input_ids": [8], "output_len": 4, "task_id": -1},
    {"input_len": 2, "input_ids": [9, 9], "output_len": 1, "task_id": 0},
]


@pytest.fixture
def bench(run):
    def bench(*arguments):
        status, output, messages = run("bench", *arguments, "--json")
        assert status == 0, messages
        return json.loads(output)["cases"]

    return bench


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps({"metadata": {"workload_type": "x"}, "samples": SAMPLES}))
    return tmp_path / "data.json"


def test_mixes_and_arrivals_have_their_distributions():
    rng, names = random.Random(0), list("abcd")
    requests = random_requests(5000, Length(256, 16), Length(2, 5), 10, rng)
    lengths = [len(request.prompt) for request in requests]
    assert (statistics.mean(lengths), statistics.stdev(lengths)) == pytest.approx((256, 16), abs=1)
    assert min(request.new_tokens for request in requests) == 1
    for mix, shares in {"uniform": [0.25] * 4, "zipf": [0.48, 0.24, 0.16, 0.12], "identical": [1, 0, 0, 0]}.items():
        counts = Counter(request.adapter for request in mixed(requests, mix, names, rng).requests)
        assert [counts[name] / 5000 for name in names] == pytest.approx(shares, abs=0.02)
    assert [request.adapter for request in mixed(requests[:6], "distinct", names, rng).requests] == list("abcdab")
    gaps = [later.arrival - each.arrival for each, later in itertools.pairwise(arriving(requests, 4, rng))]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)


def test_figures_follow_from_the_times():
    class Target:
        vocab_size, max_model_len, has_encoder = 10, 10, False

        def run(self, requests):
            gaps = [0.2 if request.adapter else 0.1 for request in requests]
            return [
                Timing(request.arrival, [request.arrival + 0.3 + gap * index for index in range(request.new_tokens)])
                for request, gap in zip(requests, gaps, strict=True)
            ]

        def counts(self):
            return Counts()

    requests = [Request([1], 3), Request([2], 3, arrival=0.5)]
    cases = [mixed(requests, mix, ["a"], None) for mix in ("base", "identical")]
    base, adapted = Bench(Target()).measure(cases, 1, lambda *_: None)
    assert (base.tokens_per_s, adapted.tokens_per_s, adapted.share_of_base) == pytest.approx((6, 5, 5 / 6))
    assert (adapted.first_token_ms["p99"], adapted.per_token_ms["p50"]) == pytest.approx((300, 200))


def test_a_sweep_with_its_plot_and_trace(run, zoo, tmp_path, monkeypatch):
    jobs, submit = [], Call.submit
    monkeypatch.setattr(Call, "submit", lambda self, more: (jobs.extend(more), submit(self, more)))
    files = {flag: tmp_path / name for flag, name in (("-o", "a.json"), ("--plot", "a.svg"), ("--trace", "t.json"))}
    sweep = ["--num-adapters", "2,6", "--mix", "distinct,identical", "--ranks", "2,5", "--cached-adapters", 2]
    ranks = ["--tp", 2, "--pp", 2, "--launcher", "threads"]
    status, table, _ = run("bench", zoo.model, *SHORT, *sweep, *ranks, *itertools.chain(*files.items()))
    cases = json.loads(files["-o"].read_text())["cases"]
    assert (status, f"{cases[2]['tokens_per_s']:,.1f}" in table) == (0, True)
    assert [(case["mix"], case["adapters_used"], case["generated_tokens"]) for case in cases] == [
        ("base", 0, 18),
        ("distinct", 2, 18),
        ("distinct", 6, 18),
        ("identical", 1, 18),
    ]
    assert [case["adapter_hits"] + case["adapter_loads"] for case in cases] == [0, 12, 12, 12]
    assert cases[2]["adapter_evictions"] >= 4
    assert {job.num_cached_tokens for job in jobs if isinstance(job, Generation)} == {0}
    assert "identical" in files["--plot"].read_text()

    events = json.loads(files["--trace"].read_text())["traceEvents"]
    for pid in (1, 2, 3, 4):
        own = [event for event in events if event["pid"] == pid and event["ph"] == "X"]
        steps = [event for event in own if event["name"] in ("prefill", "decode")]
        assert sum(step["args"]["tokens"] for step in steps) == 6 * (20 + 2)
        assert sum(event["name"] == ("send" if pid < 3 else "receive") for event in own) == len(steps)


def test_against_a_server(bench, run, llm):
    with serving(llm) as server:
        _, zipf = bench(server.url, *SHORT, "--adapter", "one", "--adapter", "five", "--request-rate", 200)
        assert (zipf["adapters_used"], zipf["generated_tokens"], zipf["adapter_hits"]) == (2, 18, 12)
        status, _, messages = run("bench", server.url, *SHORT, "--adapter", "absent")
    assert (status, "no adapter named 'absent'" in messages) == (1, True)


@pytest.mark.thorough
def test_acceptance_is_reported_in_process_and_from_a_server(bench, run, zoo, dataset):
    # One runs at a time, so the second request's answer is drafted from the first's.
    dataset.write_text(json.dumps({"samples": [{"input_ids": [5, 6, 7], "output_len": 20}] * 2}))
    flags, ngram = ["--dataset", dataset, "--mix", "identical"], '{"method": "ngram"}'
    engine = ["--num-adapters", 1, "--max-batch-size", 1, "--speculative-config", ngram]
    status, table, _ = run("bench", zoo.model, *flags, "--runs", 1, *engine)
    assert (status, "Drafts" in table) == (0, True)
    with zoo.engine(max_batch_size=1, speculative_config=ngram) as llm, serving(llm) as server:
        once, twice = (bench(server.url, *flags, "--runs", runs, "--adapter", "one") for runs in (1, 2))
        stats = llm._engine.stats()
    for name in ("drafted_tokens", "accepted_tokens"):  # a run gets no help from the answers of the one before
        assert [2 * case[name] for case in once] == [case[name] for case in twice]
        assert sum(case[name] for case in once + twice) == getattr(stats, name) > 0


def test_task_ids_choose_the_adapters(bench, run, zoo, dataset, tmp_path):
    for flags in (["--save-adapters", tmp_path / "tasks"], ["--adapters", tmp_path / "tasks"]):
        _, own = bench(zoo.model, "--dataset", dataset, "--runs", 1, *flags)
        assert [own[key] for key in ("mix", "prompt_tokens", "generated_tokens", "adapter_hits")] == [
            "dataset",
            6,
            7,
            2,
        ]
    assert sorted(each.name for each in (tmp_path / "tasks").iterdir()) == ["0", "7"]
    status, _, messages = run("bench", zoo.model, "--dataset", dataset, "--adapters", zoo.folder)
    assert (status, "the task id '0'" in messages) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_datasets_as_people_save_them(dataset, encoding):
    dataset.write_text(json.dumps({"samples": SAMPLES}, indent=2), encoding, newline="\r\n")
    expected = [Request([5, 6, 7], 2, "7"), Request([8], 4), Request([9, 9], 1, "0")]
    assert read_dataset(dataset, VOCAB) == expected
    lines = [{"task_id": 3, "input_ids": each.prompt, "output_tokens": each.new_tokens} for each in expected]
    dataset.write_text("\n\n".join(map(json.dumps, lines)) + "\n", encoding, newline="\r\n")
    assert read_dataset(dataset, VOCAB) == [Request(each.prompt, each.new_tokens) for each in expected]


def test_the_preset_gives_way_to_flags(run, zoo, tmp_path):
    shutil.copy(zoo.model / "config.json", tmp_path)
    _, output, _ = run("bench", tmp_path, "--random-weights", "--preset", "trtllm", *SHORT, "--json")
    flags, cases = (json.loads(output)[key] for key in ("flags", "cases"))
    assert [(case["mix"], case["num_adapters"], case["requests"]) for case in cases[1:]] == [
        ("uniform", 8, 6),
        ("uniform", 16, 6),
    ]
    assert (flags["ranks"], flags["dtype"], flags["max_batch_size"]) == ("64", "float16", 32)


def test_a_failed_run_harms_no_input_and_leaves_nothing(run, zoo, tmp_path):
    model = zoo.copy("tiny", tmp_path)
    status, _, messages = run("bench", model, *SHORT, "-o", model / "config.json")
    assert (status, "lies in the input" in messages) == (1, True)
    status, _, messages = run(
        "bench", model, "--num-adapters", 1, "--save-adapters", tmp_path / "a", "--input-len", 999
    )
    assert (status, "positions" in messages, list(tmp_path.iterdir())) == (1, True, [model])


def test_random_adapters_are_real_ones_to_peft(zoo, tmp_path):
    write_random_loras(tmp_path / "random", open_model(zoo.model), ["a", "b"], [3, 40], [])
    with LLM(zoo.model, tmp_path / "random") as llm:
        assert_serves(llm, zoo.model, {name: tmp_path / "random" / name for name in "ab"})
        assert len({tuple(scores) for scores in llm.score(prompts(9) * 3, [None, "a", "b"])}) == 3


def test_random_weights_are_one_model_however_it_is_cut(zoo):
    model, scores = random_model(zoo.model), []
    for tp, pp in ((1, 1), (2, 2)):
        with LLM(model, tp=tp, pp=pp, launcher="threads") as llm:
            scores += llm.score(prompts(30))
    assert scores[0] == pytest.approx(scores[1], abs=TOLERANCE)
    assert torch.tensor(scores[0]).std() > 0.3


@pytest.mark.parametrize(
    ("flags", "content", "cause"),
    [
        (["--mix", "pareto"], None, "--mix is 'pareto'"),
        (["--num-adapters", "2,x"], None, "--num-adapters is 'x'"),
        (["--input-len", "0"], None, "--input-len is '0'"),
        (["--input-len", 250, "--num-adapters", 1], None, "needs 314 positions"),
        (["--request-rate", "nan"], None, "--request-rate is nan"),
        (["--adapters", ".", "--ranks", 8], None, "--ranks is for random adapters"),
        (["--plot", "a.doc"], None, "ends in .png"),
        (["--ranks", ","], None, "--ranks is ','"),
        (["--num-requests", 2], '{"input_ids": [1], "output_tokens": 1}', "--num-requests is 2, but"),
        (["--input-len", 5], "{}", "--input-len cannot change"),
        ([], "", "holds no requests"),
        ([], '{"samples": [', "not valid JSON"),
        ([], "[" * 100_000, "not valid JSON"),
        ([], '{"input_ids": [1], "output_tokens": 1}\n\n{"prompt": "hi"}', "line 3: 'input_ids' is None"),
        ([], '{"samples": [{"input_ids": [301], "output_len": 1}]}', "sample 0: a token id is 301"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(run, zoo, dataset, flags, content, cause):
    dataset.write_text(content or "")
    status, _, messages = run("bench", zoo.model, *flags, *["--dataset", dataset] * (content is not None))
    assert (status, cause in messages) == (1, True), messages
