"""Whatever worked with the last release still works. support/released holds what was recorded from that release."""

import json
import shutil

import pytest
from batch_files import read
from public_interface import RELEASED, describe_commands, describe_engines, describe_name, describe_server
from serving import serving

INTERFACE = json.loads((RELEASED / "interface.json").read_text())
# The release's LLM took None for these, and then used the value given here. Its signature and flags may show either.
REAL_DEFAULTS = {
    "max_batch_size": 256,
    "gpu_memory_utilization": 0.9,
    "step_timeout": 300,
    "start_timeout": 60,
    "max_restarts": 8,
}


def differences(released, current, path=""):
    """Lists what is gone or changed in nested dicts and lists. An added key is no difference."""
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        return differences(dict(enumerate(released)), dict(enumerate(current)), path)
    if not (isinstance(released, dict) and isinstance(current, dict)):
        return [] if released == current else [f"{path} was {released!r}, and is now {current!r}"]
    found = []
    for key, value in released.items():
        found += differences(value, current[key], f"{path}/{key}") if key in current else [f"{path}/{key} is gone"]
    return found


def test_the_comparison_finds_removals_and_changes_but_no_additions():
    assert differences({"a": {"b": [1]}}, {"a": {"b": [1], "c": 2}}) == []
    assert differences({"a": {"b": [1], "c": 2}}, {"a": {"b": [3]}}) == ["/a/b/0 was 1, and is now 3", "/a/c is gone"]


def new_required_arguments(released, current):
    """Lists the added arguments that have no default, since those would break every existing call."""
    added = {name: facts for name, facts in current["arguments"].items() if name not in released["arguments"]}
    return [name for name, facts in added.items() if facts.endswith("required")]


def as_none_if_default(facts, value):
    start, _, default = facts.partition(", default ")
    return f"{start}, default None" if default in (repr(value), repr(float(value))) else facts


@pytest.mark.parametrize("path", INTERFACE["names"])
def test_python_names_and_their_arguments(path):
    released = INTERFACE["names"][path]
    current = describe_name(path)
    if path == "manylora.AsyncLLM":  # it was released as taking *arguments and **options, which it passed to LLM
        released = released | {"arguments": INTERFACE["names"]["manylora.LLM"]["arguments"]}
    if path in ("manylora.LLM", "manylora.AsyncLLM"):
        for name, value in REAL_DEFAULTS.items():
            current["arguments"][name] = as_none_if_default(current["arguments"][name], value)
    assert differences(released, current) == []
    if "arguments" in released:
        assert new_required_arguments(released, current) == []
    for name, method in released.get("methods", {}).items():
        assert new_required_arguments(method, current["methods"][name]) == [], name


def test_llm_still_takes_none_for_a_default(zoo):
    with zoo.engine(**dict.fromkeys(REAL_DEFAULTS)) as llm:
        assert llm.max_model_len == 256


def test_commands_and_their_flags():
    current = describe_commands()
    for command, flags in INTERFACE["commands"].items():
        for name, value in REAL_DEFAULTS.items():
            flag = f"--{name.replace('_', '-')}"
            if flags.get(flag) == "value, default None" and flag in current.get(command, ()):
                current[command][flag] = as_none_if_default(current[command][flag], value)
    assert differences(INTERFACE["commands"], current) == []


def test_routes_metrics_and_attributes(llm):
    with serving(llm) as server:
        current = describe_server(server.url) | {"attributes": describe_engines(RELEASED / "model", server.url)}
    assert differences({part: INTERFACE[part] for part in ("routes", "metrics", "attributes")}, current) == []


def repeatable_part(result):
    """Drops the fields of OpenAI's results that differ from run to run."""
    body = result.get("response", {}).get("body", {})
    if "usage" in body:
        del body["id"], body["created"], body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return result


@pytest.mark.parametrize("dialect", ["plain", "openai"])
def test_a_batch_that_the_release_began_resumes(run, tmp_path, dialect):
    folder = shutil.copytree(RELEASED / dialect, tmp_path / dialect)
    target = folder / "out.jsonl"
    earlier_lines = target.read_bytes().rpartition(b"\n")[0]  # the last line was cut short
    files = (RELEASED / "model", "--adapters", RELEASED / "adapters", "-i", folder / "in.jsonl", "-o", target)

    status, _, messages = run("batch", *files, "--served-model-name=base", "--max-tokens=6", "--seed=3")

    assert "Resuming: 7 of 14" in messages
    assert "12 answered and 2 failed" in messages
    assert status == 3
    assert target.read_bytes().startswith(earlier_lines + b"\n")
    assert (folder / "out.jsonl.job").read_bytes() == (RELEASED / dialect / "out.jsonl.job").read_bytes()
    # The release's uncut output gives the adapter versions, the tokens and the errors that the other lines must have.
    expected, found = ([repeatable_part(result) for result in read(file)] for file in (folder / "whole.jsonl", target))
    assert differences(expected, found) == []
