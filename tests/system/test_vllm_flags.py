"""`manylora serve` takes vLLM's command line, and sizes take units."""

import json
import shlex
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from hosts import wait_for
from public_interface import describe_commands
from tiny import TOLERANCE, expected_scores

from manylora import ManyLoraError
from manylora.protocol.options import Options
from manylora.protocol.vllm_options import RULES


@pytest.fixture
def parse(run, monkeypatch):
    """Runs `serve` as far as starting the engine, and returns what it would have been started with."""
    seen = SimpleNamespace()

    def start_engine(flags, **_):
        seen.model, seen.options, seen.adapters = flags.model, flags.options, flags.sources
        sys.exit(0)

    def server(load, settings, *_):
        seen.settings = settings
        load()

    monkeypatch.setattr("manylora.cli.serve.start_engine", start_engine)
    monkeypatch.setattr("manylora.server.running.Server", server)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def parse(line):
        seen.status, _, seen.log = run("serve", "--port=0", *shlex.split(line))
        return seen

    return parse


def test_vllms_spellings_set_our_options(parse):
    seen = parse(
        "m -tp 2 --pipeline_parallel_size=3 --max-num-seqs 7 --max_model_len 2k --max-num-batched-tokens=2K "
        "--dtype half --kv-cache-dtype fp8_e4m3 --kv-cache-memory-bytes 1G -q awq --no-enforce-eager -O3 "
        "--compilation-config.level 3 --gpu_memory_utilization 0.5 --max-body-bytes 1MiB --max-pending-bytes 1.5GB"
        " --fully_sharded_loras"
    )
    sizes = {"max_model_len": 2000, "max_num_batched_tokens": 2048, "kv_cache_bytes": 2**30}
    assert seen.options == Options(
        2, 3, "float16", "auto", 7, kv_cache_dtype="fp8", gpu_memory_utilization=0.5, fully_sharded_loras=True, **sizes
    )
    assert (seen.settings.max_body_bytes, seen.settings.max_pending_bytes) == (2**20, 1_500_000_000)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--served-model-name x m", ("x",)),
        ("--served-model-name=x m", ("x",)),
        ("--served-model-name x y m --tp 1", ("x", "y")),
        ("m --served_model_name x y", ("x", "y")),
        ("--served-model-name x y --model m", ("x", "y")),
        ("--served-model-name x y --enable-lora m", ("x", "y")),
        ("--api-key k m --served-model-name x y", ("x", "y")),
        ("--served-model-name x y --lora-modules a=b m", ("x", "y")),
        ("--api-key --enable-lora -- m", ("m",)),
    ],
)
def test_the_model_is_told_from_the_served_names(parse, line, names):
    seen = parse(line)
    assert (seen.model, seen.settings.model_names) == ("m", names)


def test_lora_modules_in_both_forms(parse):
    entry = json.dumps({"name": "c", "path": "z", "base_model_name": "m"})
    seen = parse(f"m --lora-modules a=x b=y=1 '{entry}' --adapter d=w")
    assert seen.adapters == {"a": "x", "b": "y=1", "c": "z", "d": "w"}


def test_each_flag_that_is_not_needed_gets_one_line_of_the_log(parse):
    flags = ["--enable-lora", "--max-lora-rank 64", "--trust-remote-code", "--no-enable-prefix-caching", "--seed 0"]
    seen = parse(f"m --log-format json {' '.join(flags)}")
    messages = [json.loads(line)["message"] for line in seen.log.splitlines()]
    assert [each.partition(" has no effect")[0] for each in messages] == [flag.split()[0] for flag in flags]
    assert seen.options == Options()


@pytest.mark.parametrize(
    ("line", "messages"),
    [
        (
            "m --seed 1 --hf-token secret --nnodes 2",
            ["--seed is not", "--hf-token is not", "--nnodes is not supported"],
        ),
        ("m --hf-overrides.rope_theta 5 --ssl-keyfile=k", ["--hf-overrides.rope_theta is not", "--ssl-keyfile"]),
        ("m --api-key secret secret2", ["--api-key takes one key"]),
        ("m --lora-modules secret", ["NAME=PATH"]),
        ("m --lora-modules '{\"name\": 1'", ["NAME=PATH"]),
        ("m --max-lora-rank --enable-lora", ["--max-lora-rank needs a value"]),
        ("m --max-model-len 2x", ["--max-model-len is '2x'"]),
        ("m --max-upload-bytes 0MB", ["--max-upload-bytes is 0"]),
        ("m -q bitsandbytes", ["quantization is 'bitsandbytes'"]),
        ("m --no-such-flag 1", ["--no-such-flag"]),
        ("m --host", ["--host"]),
    ],
)
def test_refusals_name_the_flag(parse, line, messages):
    seen = parse(line)
    assert seen.status in (1, 2)
    assert all(message in seen.log for message in messages), seen.log
    assert "secret" not in seen.log


def test_the_table_hides_none_of_our_flags_and_stays_out_of_the_help(run):
    own = describe_commands()["manylora serve"]
    assert [name for name, rule in RULES.items() if f"--{name.replace('_', '-')}" in own and rule.ours != name] == []
    status, out, _ = run("serve", "--help")
    assert status == 0
    assert "--enable-lora" not in out
    assert out.index("--adapters") < out.index("--port") < out.index("--drain-timeout")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4GiB", 4 << 30), ("4 gb", 4 * 10**9), ("4G", 4 << 30), ("25.6k", 25600), ("1.5Mi", 3 << 19), ("1_2B", 12)],
)
def test_sizes_take_units(text, expected):
    assert Options(kv_cache_bytes=text).kv_cache_bytes == expected


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "1.5", "0", "4 GiBs", "9" * 5000, "99999T"], ids=lambda t: t[:9])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ManyLoraError, match="host_cache_bytes is"):
        Options(host_cache_bytes=text)


def test_plan_takes_units(run, zoo):
    plan = ("plan", zoo.model, "--gpus=1", "--num-adapters=2", "--json")
    with_units = run(*plan, "--adapter-cache-bytes=1MiB", "--max-model-len=0.2k")
    assert with_units[:2] == (0, run(*plan, "--adapter-cache-bytes=1048576", "--max-model-len=200")[1])


@pytest.mark.thorough
def test_a_vllm_command_line_serves_its_adapters(zoo, tmp_path):
    url_file, prompt = tmp_path / "url", [5, 6, 7, 8]
    line = (
        f"serve {zoo.model} --served-model-name x y --enable-lora --max-lora-rank 8 --dtype float --max-model-len 0.2k "
        f"--lora-modules a={zoo.adapters['one']} b={zoo.adapters['five']} --port 0 --url-file {url_file}"
    )
    with subprocess.Popen([sys.executable, "-m", "manylora", *line.split()]) as server:
        try:
            wait_for(lambda: server.poll() is not None or (url_file.exists() and url_file.read_text()))
            url = url_file.read_text().strip()
            assert url.startswith("http://127.0.0.1:")
            for model, name in {"x": None, "y": None, "a": "one", "b": "five"}.items():
                body = {"model": model, "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
                reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False).json()
                expected = expected_scores(zoo.model, zoo.adapters[name], prompt)
                assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
        finally:
            server.terminate()
