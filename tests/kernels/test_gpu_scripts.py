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


def test_the_benchmark_has_its_16_bit_parts(script, capsys):
    script("gpu", "traffic", "batches", "peft", "--tiny", "--batches", 1, 5).main()
    output = capsys.readouterr().out
    assert output.count("5 distinct, ranks 8-64") == 2  # ours, and PEFT's
    for part in ("scored again", "top-p", "a penalty", "with a prompt of 4", "to 70 tokens", "staggered"):
        assert part in output


@pytest.mark.thorough
@pytest.mark.parametrize("is_broken", [False, True], ids=["right", "scales ignored"])
def test_the_benchmark_checks_and_times_each_quantised_mode(script, monkeypatch, capsys, is_broken):
    from manylora.storage.rounding import Rounded

    gpu, read_parts = script("gpu", "quantised", "--tiny"), Rounded.read_parts
    if is_broken:

        def with_one_scale(*arguments):
            codes, scales, zeros = read_parts(*arguments)
            return codes, scales * 0 + 0.01, zeros

        monkeypatch.setattr(Rounded, "read_parts", with_one_scale)
        with pytest.raises(SystemExit, match="the answers are wrong"):
            gpu.main()
    else:
        gpu.main()
        rows = [line[:10].strip() for line in capsys.readouterr().out.splitlines() if line.endswith("x")]
        assert rows == ["bfloat16", "fp8", "w8a16", "w4a16", "FP8 KV"]


def test_the_benchmark_stops_at_wrong_answers(script, monkeypatch):
    from manylora.worker.model import inputs

    grouped = inputs.group_by_adapter

    def first_adapter_for_all(slots, *sizes):
        return grouped(slots * 0 + slots[0], *sizes)

    monkeypatch.setattr(inputs, "group_by_adapter", first_adapter_for_all)
    with pytest.raises(SystemExit, match="the answers are wrong"):
        script("gpu", "traffic", "--tiny").main()


@pytest.mark.thorough
@pytest.mark.parametrize(("kernel", "side"), [("attention, decodes", "keys"), ("quantised, few tokens", "depth")])
def test_tuning_keeps_a_setting_only_if_it_is_quicker_and_right(script, tmp_path, monkeypatch, kernel, side):
    tune = script("tune", kernel, "--tiny", "--output", tmp_path / "settings.json")
    run, usual = tune.Stand.run, settings_for("default")[kernel]

    def timed(stand, shape):
        """A shorter side is quicker. More warps would be too, but give another result."""
        settings, (_, logprobs) = stand.kernels.settings[kernel], run(stand, shape)
        return settings[side] / settings["warps"], logprobs + (settings["warps"] > usual["warps"])

    monkeypatch.setattr(tune.Stand, "run", timed)
    tune.main()
    tables = json.loads((tmp_path / "settings.json").read_text())
    assert tables["interpreter"] == {kernel: usual | {side: usual[side] // 2}}
    assert tables["default"] == settings_for("default")


def test_the_report_outlasts_a_part_that_fails_or_hangs(script, tmp_path):
    report, file = script("gpu_report"), tmp_path / "report.txt"
    assert not report.write_report(file, [("echo one; false", 60), ("exec sleep 600", 0.1), ("echo two >&2", 60)])
    lines = [line.partition(", after")[0] for line in file.read_text().splitlines() if line[:1] not in ("", "$")]
    assert lines == ["one", "[failed with status 1", "[was stopped at its time limit", "two", "[passed"]
    assert report.write_report(file, [("true", 60)])
