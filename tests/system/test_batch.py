"""`manylora batch`, in this process and mostly on the shared engine."""

import contextlib
import fcntl
import json
import os
import shutil
import signal

import fairseq_model
import numpy as np
import pytest
from batch_files import REQUESTS, expected_results, read, write
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion
from safetensors.torch import save_file
from tiny import TOLERANCE, edit_json, edit_tensors, expected_scores, prompts

from manylora import SamplingParams
from manylora.batch import inputs
from manylora.batch.outputs import Output
from manylora.cli import batch as command
from manylora.worker.runner import Runner


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", REQUESTS)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def on_own_engine(run, zoo, source, target):
    def batch(*flags, model=zoo.model, adapters=zoo.folder, source=source, target=target):
        status, printed, messages = run("batch", model, "--adapters", adapters, "-i", source, "-o", target, *flags)
        assert printed == ""
        return status, messages

    return batch


@pytest.fixture
def batch(on_own_engine, llm, monkeypatch):
    monkeypatch.setattr(command, "start_engine", lambda _: contextlib.nullcontext(llm._engine))
    return on_own_engine


def test_results_come_in_order_with_a_summary(on_own_engine, llm, target):
    status, messages = on_own_engine("--pp=2", "--launcher=threads")
    assert (status, read(target)) == (0, expected_results(llm))
    assert "4 answered and 0 failed of 4 requests" in messages
    assert "4/4" in messages


def test_a_line_wins_over_the_flags_and_matches_peft(batch, zoo, source, target):
    (prompt,) = prompts(9)
    lines = [{}, {"adapter": None, "max_tokens": 2.0, "n": 3, "logprobs": 2}, {"logit_bias": {"17": 99}, "n": None}]
    write(source, [{"prompt": prompt, "ignore_eos": True} | line for line in lines])
    assert batch("--max-tokens=4", "--logprobs=0", "--seed=1", "--default-adapter=five")[0] == 0
    plain, several, biased = read(target)
    assert [plain["id"], several["id"], biased["token_ids"]] == [0, 1, [17] * 4]
    assert [len(output["top_logprobs"][0]) for output in several["outputs"]] == [2] * 3
    for output, adapter, length in ((plain, "five", 4), (several, None, 2), (several["outputs"][2], None, 2)):
        expected = expected_scores(zoo.model, zoo.adapters[adapter], prompt + output["token_ids"])
        assert output["logprobs"] == pytest.approx(expected[-length:], abs=TOLERANCE)


def test_openai_batch_files(batch, llm, source, target):
    def line(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}

    write(
        source,
        [
            line("text", "completions", model="wide", prompt=[REQUESTS[0]["prompt"], "b"], temperature=0),
            line("chat", "chat/completions", model="base", messages=REQUESTS[1]["messages"], max_completion_tokens=5),
            line("unknown", "completions", model="gpt-4", prompt="a"),
            line("streamed", "completions", model="base", prompt="a", stream=True),
            line("other", "embeddings", model="base", input="a"),
            {"custom_id": "bare", "url": "/v1/completions", "body": None},
        ],
    )
    source.write_text("{\n" + source.read_text())
    flags = ("--served-model-name=base", "--max-tokens=30", "--seed=3")
    assert "OpenAI's all do" in batch(*flags, "--default-adapter=five")[1]
    assert batch(*flags)[0] == 3
    target.write_text("".join(target.read_text().splitlines(keepends=True)[:2]))
    assert "2 answered and 5 failed" in batch(*flags)[1]
    broken, text, chat, *refused = results = read(target)
    assert [result["custom_id"] for result in results] == [None, "text", "chat", "unknown", "streamed", "other", "bare"]
    assert [result["response"]["status_code"] for result in results] == [400, 200, 200, 404, 400, 400, 400]
    first, second = (result["text"] for result in expected_results(llm)[:2])
    assert [choice.text for choice in Completion.model_validate(text["response"]["body"]).choices][:-1] == [first]
    assert ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content == second
    assert (text["error"], broken["error"]["line"]) == (None, 1)
    for result, cause in zip(refused, ("'gpt-4'", "stream is true", "url is", "a JSON object"), strict=True):
        assert cause in result["error"]["message"]


BAD_LINES = {
    b'{"prompt": "a"': "not valid JSON",
    b'["a"]': "expected a JSON object",
    b'{"prompt": "caf\xe9"}': "character 16 is not UTF-8",
    b"[" * 9000: "nested too deeply",
    b'{"prompt": "' + b"a" * 30_000 + b'"}': "over 10,000 characters",
    b'{"prompt": "a", "max_token": 3}': "unknown field 'max_token'",
    b'{"prompt": "a", "temperature": NaN}': "temperature is nan",
    b'{"prompt": "a", "id": NaN}': "id is nan",
    b'{"prompt": "a", "adapter": "nobody"}': "no adapter named 'nobody'",
    b'{"prompt": "a", "adapter": ["one"]}': "the adapter is ['one']",
    b'{"prompt": "a", "messages": []}': 'either "prompt" or "messages"',
    b'{"prompt": ["a", "b"]}': "token id at position 0",
    b'{"prompt": "\\ud800"}': "not valid Unicode",
    b'{"prompt": "' + b"z" * 300 + b'"}': "max_model_len is 256",
}


def test_bad_lines_fail_alone_and_again_after_a_resume(batch, llm, source, target, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LINE_CHARACTERS", 10_000)
    source.write_bytes(b"\n\n".join(BAD_LINES) + b"\n" + source.read_bytes())
    for _ in range(2):
        status, messages = batch()
        assert status == 3
        assert f"4 answered and {len(BAD_LINES)} failed" in messages
        results = read(target)
        assert results[len(BAD_LINES) :] == expected_results(llm)
    for index, (result, cause) in enumerate(zip(results, BAD_LINES.values(), strict=False)):
        assert result["line"] == 2 * index + 1
        assert result["error"].startswith(f"line {result['line']}: ")
        assert cause in result["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats(-1, 2) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "one", "²", "1"]), inner),
    max_leaves=4,
)
FIELDS = st.sampled_from(["id", "prompt", "messages", "adapter", *SamplingParams.__dataclass_fields__])


@settings(max_examples=12)
@given(st.lists(st.dictionaries(FIELDS, JSON, max_size=2), min_size=8, max_size=8))
def test_any_line_gets_one_result(batch, source, target, lines):
    write(source, [{"prompt": "a"} | line for line in lines])
    assert batch("--overwrite", "--max-tokens=1")[0] in (0, 3)
    assert [("error" in result) != ("text" in result) for result in read(target)] == [True] * 8


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", " \n\t\n\ufeff")).encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
)
def test_files_as_people_save_them(batch, llm, source, target, save):
    source.write_bytes(save(source.read_text()))
    assert (batch()[0], read(target)) == (0, expected_results(llm))


def test_an_empty_input_needs_no_engine(on_own_engine, source, target):
    source.write_text("\n")
    assert (on_own_engine("--backend=none")[0], target.read_text()) == (0, "")


def test_a_kill_at_any_byte_loses_and_doubles_nothing(batch, llm, target, monkeypatch):
    batch()
    whole, submit, submitted = target.read_bytes(), llm._engine._core.submit, []
    monkeypatch.setattr(llm._engine._core, "submit", lambda jobs: (submitted.extend(jobs), submit(jobs)))
    first = whole.index(b"\n")
    for left in (b"", whole[:9], whole[:first], whole[: first + 1], whole[: first + 9] + bytes(99), whole[:-1], whole):
        target.write_bytes(left)
        submitted.clear()
        assert (batch()[0], target.read_bytes()) == (0, whole)
        assert len(submitted) == 4 - left.count(b"\n")


def test_lines_that_the_engine_failed_are_done_again(on_own_engine, llm, target, monkeypatch):
    step = Runner.step
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "step", lambda *arguments: 1 / 0 if target.read_text() else step(*arguments))
        write(target.with_name("in.jsonl"), [{"prompt": [1], "max_tokens": 20, "ignore_eos": True}] * 9)
        status, messages = on_own_engine("--max-batch-size=1", "--max-restarts=0")
    assert status == 1
    assert f"again to go on from line {len(read(target)) + 1}" in messages
    assert on_own_engine()[0] == 0
    assert [(result["id"], len(result["token_ids"])) for result in read(target)] == [(i, 20) for i in range(9)]


@pytest.mark.parametrize(("seconds", "fewest", "most"), [(60, 2, 4), (0, 1, 2)])
def test_sigterm_drains_what_is_under_way(on_own_engine, source, target, monkeypatch, seconds, fewest, most):
    append, start, handlers = Output.append, command.start_engine, {}

    def start_and_listen(flags):
        monkeypatch.setattr("signal.signal", handlers.__setitem__)
        return start(flags)

    write(source, [{"prompt": [1], "max_tokens": 20, "ignore_eos": True}] * 9)
    with monkeypatch.context() as patch:
        patch.setattr(command, "start_engine", start_and_listen)
        patch.setattr(Output, "append", lambda *arguments: (append(*arguments), handlers[signal.SIGTERM]()))
        assert on_own_engine("--max-batch-size=1", f"--drain-timeout={seconds}")[0] == 75
    assert fewest <= len(read(target)) <= most
    assert on_own_engine()[0] == 0
    assert [result["id"] for result in read(target)] == list(range(9))


def test_only_a_window_of_the_input_is_held(on_own_engine, source, monkeypatch):
    parse, append, counts, ahead = inputs._parse, Output.append, {}, []

    def parse_and_count(line):
        counts["read"] = json.loads(line)["id"] + 1
        return parse(line)

    def append_and_count(*arguments):
        ahead.append(counts["read"] - len(ahead))
        append(*arguments)

    monkeypatch.setattr(inputs, "_parse", parse_and_count)
    monkeypatch.setattr(Output, "append", append_and_count)
    write(source, [{"id": 0, "prompt": [1], "max_tokens": 3}, *({"id": index} for index in range(1, 500))])
    assert on_own_engine("--max-batch-size=2")[0] == 3
    assert (len(ahead), max(ahead)) == (500, 64)


def test_another_job_is_refused_and_nothing_is_lost(batch, zoo, source, target, tmp_path):
    def assert_refused(cause, *flags, **changes):
        before = target.read_bytes(), job_file.read_bytes()
        status, messages = batch(*flags, **changes)
        assert (status, target.read_bytes(), job_file.read_bytes()) == (1, *before)
        assert cause in messages

    batch()
    job_file, lines = tmp_path / "out.jsonl.job", target.read_text().splitlines(keepends=True)
    target.write_text("".join(lines[:2]) + "{")
    model, adapters = zoo.copy("tiny", tmp_path), shutil.copytree(zoo.folder, tmp_path / "adapters")
    assert_refused("different job: the input was", source=write(tmp_path / "other.jsonl", REQUESTS[:3]))
    assert_refused("different job: --max-tokens was None, and is now 3", "--max-tokens=3")
    assert_refused("different job: --dtype", "--dtype=float16")
    assert_refused("different job: --logprobs-mode", "--logprobs-mode=processed_logprobs")
    assert_refused("different job: adapter wide", "--adapter", f"wide={zoo.adapters['one']}")
    with target.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused("another job is writing")

    shutil.rmtree(adapters / "early")  # it was not used; and the files have moved, which is no change either
    assert batch("--max-batch-size=3", model=model, adapters=adapters)[0] == 0
    edit_tensors(adapters / "late" / "adapter_model.safetensors", lambda tensors: [t.neg_() for t in tensors.values()])
    assert_refused("different job: adapter late", adapters=adapters)
    edit_tensors(min(model.glob("*.safetensors")), lambda tensors: [t.neg_() for t in tensors.values()])
    assert_refused("different job: the model", model=model)
    for edited, number in ((lines[1:], 1), ([lines[0], "text\n"], 2), (lines + lines[-1:], 5)):
        target.write_text("".join(edited))
        assert_refused(f"line {number} of")
    edit_json(job_file, format=2)
    assert_refused("this release reads up to 1")
    job_file.unlink()
    assert "there is no out.jsonl.job" in batch()[1]
    assert (batch("--overwrite")[0], target.read_text()) == (0, "".join(lines))


def test_a_job_of_format_1_still_resumes(on_own_engine, tmp_path, source, target):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_bytes(bytes(range(251)) * 999)
    source.write_text('{"prompt": "a", "adapter": "sql"}\n')
    target.write_text('{"id": 0, "text": "b", "token_ids": [65], "finish_reason": "length"}\n')
    job = {
        "the input": "4de3e423008e92a141e463f617d739f517c4eb9925ec6377c78a431fd74527e7",
        "the model": "e3625d57c4ae7f26",
    }
    job |= {"--dtype": "auto", "--max-tokens": 1, "adapter sql": "someone/sql"}
    (tmp_path / "out.jsonl.job").write_text(json.dumps({"format": 1, "job": job}))
    status, messages = on_own_engine("--max-tokens=1", "--adapter=sql=someone/sql", model=tmp_path / "model")
    assert status == 0, messages


def test_a_failed_start_changes_no_output(on_own_engine, target):
    assert (on_own_engine("--tp=99")[0], target.exists()) == (1, False)
    target.write_text("precious\n")
    assert (on_own_engine("--tp=99", "--overwrite")[0], target.read_text()) == (1, "precious\n")


def test_an_input_that_changes_stops_the_job(batch, llm, source, monkeypatch):
    monkeypatch.setattr(command, "start_engine", lambda _: (write(source, []), contextlib.nullcontext(llm._engine))[1])
    assert "has changed since the job began" in batch()[1]


def test_unusable_paths_and_flags_are_refused(batch, source, target, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (array := tmp_path / "array.json").write_text(json.dumps(REQUESTS, indent=2))
    for flags, files, cause in (
        ((), {"source": tmp_path / "absent"}, "is missing"),
        ((), {"source": pipe}, "not a plain file"),
        ((), {"source": array}, "is one JSON array"),
        ((), {"target": tmp_path}, "not a plain file"),
        ((), {"target": source / "out"}, "cannot write"),
        (["--overwrite"], {"target": source}, "would overwrite the input"),
        (["--pad-id=0"], {}, "is for a .npy array"),
        (["--temperature=-1"], {}, "temperature is -1"),
        (["--default-adapter=nobody"], {}, "no adapter named 'nobody'"),
        (["7"], {}, "unexpected arguments"),
        (["--language_task_uids", 1, 2], {}, "2 language task uids, and 4 requests"),
    ):
        status, messages = batch(*flags, **files)
        assert (status, target.exists()) == (1, False)
        assert cause in messages


@pytest.mark.parametrize("dtype", ["<i8", ">i4", "u2"])
def test_padded_rows_of_token_ids(batch, llm, target, tmp_path, dtype):
    rows = np.array([[5, 2, 6, 2, 2], [2, 2, 7, 8, 9], [2] * 5, [1, 999, 2, 2, 2]], dtype, order="F")
    np.save(tmp_path / "ids.npy", rows)
    assert batch("--pad-id=2", "--temperature=0", "--max-tokens=4", source=tmp_path / "ids.npy")[0] == 3
    expected = llm.generate([[5, 2, 6], [7, 8, 9]], SamplingParams(temperature=0, max_tokens=4))
    results = read(target)
    assert [result["token_ids"] for result in results[:2]] == [result.outputs[0].token_ids for result in expected]
    assert results[2] == {"id": 2, "error": "row 2: the prompt is empty; it needs at least one token"}
    assert "999" in results[3]["error"]


def test_languages_by_position_with_beams(run, source, target, tmp_path):
    def batch(*flags, source=tmp_path / "ids.npy"):
        sampling = ("--num-beams=2", "--n=2", "--max-tokens=3")
        return run("batch", tmp_path / "model", "-i", source, *flags, "-o", target, *sampling)

    model, rows = fairseq_model.Model(pre_norm=True), [[5, 9, 2], [7, 8, 11, 2]]
    for side, (config, tensors) in model.converted().items():
        (folder := tmp_path / "model" / side).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "rank0.safetensors")
    np.save(tmp_path / "ids.npy", [[*rows[0], 1], rows[1]])
    for flag, uids in (("--language_task_uids", [3, 2]), ("--language-task-uids", [1])):
        status, _, messages = batch("--pad-id=1", "--overwrite", flag, *uids)
        assert status == 0, messages
        for row, uid, result in zip(rows, (uids * 2)[:2], read(target), strict=True):
            scores, tokens = zip(*model.search(row, fairseq_model.LANGUAGES[uid], 2, 3), strict=True)
            assert tuple(output["token_ids"] for output in result["outputs"]) == tokens
            assert [output["score"] for output in result["outputs"]] == pytest.approx(scores, abs=TOLERANCE)
    assert "different job: --language-task-uids" in batch("--pad-id=1", "--language_task_uids", 2)[2]
    assert "no language with the id 4" in batch("--overwrite", "--language_task_uids", 4)[2]
    edit_tensors(folder / "rank0.safetensors", lambda tensors: [t.mul_(2) for t in tensors.values()])
    assert "different job: the model" in batch("--pad-id=1", "--language_task_uids", 1)[2]
    write(source, [{"prompt": rows[0], "adapter": "de_DE"}])
    assert "it names an adapter" in batch("--overwrite", "--language_task_uids", 1, source=source)[2]


def test_other_arrays_are_refused(batch, tmp_path):
    path = tmp_path / "ids.npy"
    for array, cause in ((np.ones((2, 2)), "float64"), (np.ones((1, 1, 1), int), "[1, 1, 1]"), ([{}], "not a plain")):
        np.save(path, array)
        assert cause in batch(source=path)[1]
    np.save(path, np.ones((9, 9), int))
    path.write_bytes(path.read_bytes()[:-1])
    assert "not a plain .npy array" in batch(source=path)[1]
