import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from manylora import SamplingParams

ROOT = Path(__file__).parents[2]


def test_every_prompt_meets_the_base_and_every_adapter(zoo, llm, run):
    status, out, err = run(
        "generate", zoo.model, "a", "b", "--adapters", zoo.folder, "--max-tokens", 5, "--raw", "--json"
    )
    names = [None, *llm.adapters]
    expected = llm.generate(["a"] * 8 + ["b"] * 8, SamplingParams(max_tokens=5, temperature=0), names * 2)
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["adapter"], line["text"]) for line in lines] == [(r.adapter, r.outputs[0].text) for r in expected]
    assert status == 0
    assert "rank 0: layers 0-4" in err


def test_the_table_shows_text_as_text(zoo, run):
    named = f"[red]x={zoo.adapters['one']}"
    status, out, _ = run(
        "generate", zoo.model, "[bold]\x1b[2J", "--adapters", zoo.folder, "--adapter", "five", "--adapter", named
    )
    assert status == 0
    assert "[bold]\\x1b[2J" in out
    assert [cell.strip() for cell in out.splitlines()[2].split("│")] == ["", "(base)", "five", "[red]x", ""]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([""], "prompt 0 is empty"),
        (["a", "--tp", 99], "tp is 99"),
        (["a", "--adapter", "sql"], "expected NAME=SOURCE"),
        (["a", "--adapter", "sql=/no/such"], "/no/such does not exist"),
        (["a", "--temperature", -1], "temperature"),
        (["a" * 999], "max_model_len is 256"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_are_one_line(zoo, run, flags, message):
    status, out, err = run("generate", zoo.model, *flags)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_copy_runs_on_the_c_kernels(zoo, tmp_path, source):
    def call(*command, **options):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
        return subprocess.run(command, check=True, capture_output=True, text=True, env=environment, **options)

    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            call("git", *command, cwd=checkout)
        target = f"git+{checkout.as_uri()}"
    venv.create(tmp_path / "env")
    # A plain path lends the dependencies, but not the hook by which this environment finds the checkout.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(tmp_path / "env/bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-I", target)
    shutil.rmtree(checkout)
    done = call(tmp_path / "env/bin/manylora", "generate", zoo.model, "hi", "--adapters", zoo.folder, cwd=tmp_path)
    assert "cpu kernels" in done.stderr
    assert "wide" in done.stdout
    call(tmp_path / "env/bin/manylora", "launch-files", cwd=tmp_path)
    assert {path.name for path in (tmp_path / "launch").iterdir()} == {
        path.name for path in (ROOT / "launch").iterdir()
    }


def test_what_a_file_does_not_record_is_a_flag(zoo, llm, run, tmp_path):
    torch.save(load_file(zoo.adapters["three"] / "adapter_model.safetensors"), tmp_path / "params.p")
    command = ["generate", zoo.model, "a", "--adapters", tmp_path, "--max-tokens", 5, "--raw", "--json"]
    assert "--alpha" in run(*command)[2]
    (expected,) = llm.generate("a", SamplingParams(max_tokens=5, temperature=0), "three")
    assert json.loads(run(*command, "--alpha", 6)[1].splitlines()[1])["token_ids"] == expected.outputs[0].token_ids
    with zoo.engine(tokenizer=tmp_path) as engine:  # which holds none, and that matters only for text
        assert engine.add_adapter("a", tmp_path / "params.p", alpha=6) == expected.adapter_version
