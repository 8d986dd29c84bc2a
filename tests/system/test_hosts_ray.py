"""A running Ray cluster of two hosts, of which only the first can see the model and the adapters."""

import json
import secrets
import site
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from batch_files import REQUESTS, expected_results, read, write
from hosts import ROOT, two_hosts
from tiny import prompts, sampled

PROGRAM = """
import json, sys
from manylora import LLM, SamplingParams

with LLM(sys.argv[1], sys.argv[2], pp=2, address=sys.argv[3], start_timeout=240) as llm:
    print(json.dumps(sorted(rank.host for rank in llm.ranks)), flush=True)
    for line in sys.stdin:
        prompts, params, adapters = json.loads(line)
        results = llm.generate(prompts, SamplingParams(**params), adapters)
        print(json.dumps([result.outputs[0].logprobs for result in results]), flush=True)
"""
REPLICAS = """
import json, subprocess, sys, time
from manylora import LLM, SamplingParams

with LLM(sys.argv[1], sys.argv[2], dp=2, address=sys.argv[3], start_timeout=240) as llm:
    print(json.dumps(sorted(rank.host for rank in llm.ranks)), flush=True)
    prompts, params, adapters = json.loads(input())
    tokens, is_cut = [[] for _ in prompts], False
    for piece in llm.stream(prompts, SamplingParams(**params), adapters):
        tokens[piece.prompt_index] += piece.token_ids
        if all(tokens) and not is_cut:
            is_cut = subprocess.run(["ip", "route", "add", "blackhole", sys.argv[4]], check=True)
    print(json.dumps([tokens, llm._engine.stats().replicas_ready]), flush=True)
    while llm._engine.stats().replicas_ready < 2:
        time.sleep(0.1)
    print(json.dumps(sorted(rank.host for rank in llm.ranks)), flush=True)
"""
FIND_PACKAGE = "import importlib.util as u; print(*getattr(u.find_spec('manylora'), 'submodule_search_locations', ()))"


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_program_and_a_submitted_job_share_the_cluster_and_replicas_outlast_a_host(zoo, llm, tmp_path):
    def assert_program_answers(*adapters):
        inputs, params = prompts(*[20] * len(adapters)), sampled()
        print(json.dumps([inputs, vars(params), adapters]), file=program.stdin, flush=True)
        expected = [result.outputs[0].logprobs for result in llm.generate(inputs, params, adapters)]
        assert json.loads(program.stdout.readline()) == expected

    with ExitStack() as stack:
        short = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_TMPDIR": str(short)}
        variables |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "PYTHONPATH": ""}
        head, other = stack.enter_context(two_hosts(tmp_path, **variables))
        stack.enter_context(other.hiding(zoo.model, zoo.folder))
        assert other.run("ls", zoo.model).stdout == ""
        address = f"{head.address}:6379"
        node = ("--num-cpus=1", "--object-store-memory=100000000", "--include-log-monitor=false")
        (short / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would query cloud metadata addresses
        home = (f"HOME={short}", f"PYTHONUSERBASE={site.getuserbase()}", "RAY_USAGE_STATS_REPORT_URL=off")
        head.run("env", *home, "ray", "start", "--head", "--disable-usage-stats", "--no-monitor", *node)
        other.run("ray", "start", f"--address={address}", f"--temp-dir={short / 'other'}", *node)

        program = head.talk_to(sys.executable, "-c", PROGRAM, zoo.model, zoo.folder, address, cwd=ROOT)
        with program:
            assert json.loads(program.stdout.readline()) == ["n1", "n2"]
            assert_program_answers("wide", None, "late")

            installed = head.run(sys.executable, "-c", FIND_PACKAGE).stdout.splitlines()[0]
            with ExitStack() as uninstalled:
                for host in (head, other):
                    uninstalled.enter_context(host.hiding(*{installed or ROOT / "manylora", ROOT / "manylora"}))
                    assert "No module named" in host.run(sys.executable, "-m", "manylora", check=False).stderr
                submit = (
                    "ray",
                    "job",
                    "submit",
                    "--address=http://127.0.0.1:8265",
                    "--runtime-env=launch/ray-job.yaml",
                )
                files = ("-i", write(tmp_path / "in.jsonl", REQUESTS), "-o", tmp_path / "out.jsonl")
                command = ("batch", zoo.model, "--adapters", zoo.folder, "--dp=2", "--start-timeout=240", *files)
                log = head.run(*submit, "--", "python", "-m", "manylora", *command, cwd=ROOT, network_only=True).stdout
            assert "on n1)" in log
            assert "on n2)" in log
            assert read(tmp_path / "out.jsonl") == expected_results(llm)

            assert_program_answers("patterns", "early")  # first read after the other engine has gone
        assert program.returncode == 0

        # The second host falls silent in the middle of some streams, without closing any connection.
        inputs, params, adapters = prompts(*[20] * 16), sampled(230), ["wide", "one"] * 8
        with head.talk_to(sys.executable, "-c", REPLICAS, zoo.model, zoo.folder, address, other.address) as program:
            assert json.loads(program.stdout.readline()) == ["n1", "n2"]
            print(json.dumps([inputs, vars(params), adapters]), file=program.stdin, flush=True)
            expected = [result.outputs[0].token_ids for result in llm.generate(inputs, params, adapters)]
            printed = [json.loads(line) for line in program.stdout if line.startswith(("[[", '["'))]  # Ray prints too
            assert printed == [[expected, 1], ["n1", "n1"]]
        assert program.returncode == 0
