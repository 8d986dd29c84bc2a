"""The scripts that a user runs on a GPU, on toy shapes."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from manylora.kernels.triton.settings import settings_for


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return load


def test_the_benchmark_has_every_part(script, capsys):
    script("gpu", "--tiny", "--batches", 1, 5).main()
    output = capsys.readouterr().out
    assert output.count("5 distinct, ranks 8-64") == 2  # ours, and PEFT's
    for part in ("scored again", "top-p", "a penalty", "with a prompt of 4", "to 70 tokens", "staggered"):
        assert part in output


def test_the_benchmark_stops_at_wrong_answers(script, monkeypatch):
    from manylora.worker.model import inputs

    grouped = inputs.group_by_adapter

    def first_adapter_for_all(slots, *sizes):
        return grouped(slots * 0 + slots[0], *sizes)

    monkeypatch.setattr(inputs, "group_by_adapter", first_adapter_for_all)
    with pytest.raises(SystemExit, match="the answers are wrong"):
        script("gpu", "traffic", "--tiny").main()


@pytest.mark.thorough
def test_tuning_keeps_a_setting_only_if_it_is_quicker_and_right(script, tmp_path, monkeypatch):
    kernel = "attention, decodes"
    tune = script("tune", kernel, "--tiny", "--output", tmp_path / "settings.json")
    run, usual = tune.Stand.run, settings_for("default")[kernel]

    def timed(stand, shape):
        """Fewer keys are quicker. More warps would be too, but give another result."""
        settings, (_, logprobs) = stand.kernels.settings[kernel], run(stand, shape)
        return settings["keys"] / settings["warps"], logprobs + (settings["warps"] > usual["warps"])

    monkeypatch.setattr(tune.Stand, "run", timed)
    tune.main()
    tables = json.loads((tmp_path / "settings.json").read_text())
    assert tables["interpreter"] == {kernel: usual | {"keys": usual["keys"] // 2}}
    assert tables["default"] == settings_for("default")


def test_the_report_outlasts_a_part_that_fails_or_hangs(script, tmp_path):
    report, file = script("gpu_report"), tmp_path / "report.txt"
    assert not report.write_report(file, [("echo one; false", 60), ("exec sleep 600", 0.1), ("echo two >&2", 60)])
    lines = [line.partition(", after")[0] for line in file.read_text().splitlines() if line[:1] not in ("", "$")]
    assert lines == ["one", "[failed with status 1", "[was stopped at its time limit", "two", "[passed"]
    assert report.write_report(file, [("true", 60)])
