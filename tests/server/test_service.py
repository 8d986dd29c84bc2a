"""A real `manylora serve`, under caps on memory and open files, and requests that once harmed its other clients.

Where another client must be served, the test asks for that while the harmful request is still under way.
"""

import contextlib
import json
import re
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from schemas import as_format, chain
from serving import bearer, begin_request, http, metric, samples, wait_until

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(180)]

FILES, GROWTH_BYTES = 1024, 1 << 30
TENANTS = "tenants: {a: {api_keys: [a], adapters: [a-*], manage_adapters: true}, b: {api_keys: [b]}}"
SHORT = {"model": "tiny", "prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 5000}
UNREAD = ENDLESS | {"prompt": [[1]] * 128, "n": 8, "stream": True, "logprobs": 20}


@contextlib.contextmanager
def capped_server(zoo, folder, *flags):
    config = (model := zoo.copy("tiny", folder)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 131072}))
    command = [sys.executable, "-m", "manylora", "serve", model, "--port=0", "--url-file", folder / "url", *flags]
    command += ["--served-model-name=tiny", "--max-batch-size=80", f"--kv-cache-bytes={1 << 29}"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            wait_until((folder / "url").exists)
            own = psutil.Process(process.pid)
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (own.memory_info().data + 2 * GROWTH_BYTES,) * 2)
            before = own.memory_info().rss
            yield SimpleNamespace(url=(folder / "url").read_text().strip(), process=process, log=folder / "log")
            if process.poll() is None:
                peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
                assert 1024 * int(peak[1]) - before < GROWTH_BYTES
        finally:
            process.kill()
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture(scope="module")
def running(zoo, tmp_path_factory):
    flags = ["--adapters", zoo.folder, "--allow-adapters-from", zoo.folder, "--client-timeout=5"]
    with capped_server(zoo, tmp_path_factory.mktemp("service"), *flags) as server:
        yield server


@pytest.fixture
def url(running):
    """After each test, all its work must have ended."""
    yield running.url
    gauges = ("requests_running", "requests_waiting", "answers_pending", "pending_bytes", "kv_blocks_used")
    wait_until(lambda: not any(metric(running.url, name) for name in gauges))


def complete(url, key=None, **changes):
    return httpx.post(f"{url}/v1/completions", json=SHORT | changes, headers=bearer(key), timeout=60, trust_env=False)


def assert_another_is_served_beside(url, body):
    with begin_request(url, body):
        wait_until(lambda: metric(url, "requests_running"))
        assert complete(url).json()["usage"]["completion_tokens"] == 3
        assert metric(url, "answers_pending")


def test_a_deep_chain_of_references_is_refused(url):
    response = complete(url, response_format=as_format(chain(1000)), ignore_eos=False)
    assert (response.status_code, "references within one another" in response.text) == (400, True)
    assert complete(url, response_format=as_format(chain(3)), ignore_eos=False).status_code == 200


def test_a_deep_chain_of_references_fails_one_line_of_a_batch(zoo, run, tmp_path):
    lines = [{"id": depth, "prompt": "a", "response_format": as_format(chain(depth))} for depth in (1000, 3)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for _ in ("start", "resume"):
        run("batch", zoo.model, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--max-tokens=3")
        results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert {each["id"]: "error" in each for each in results} == {1000: True, 3: False}


def test_a_client_that_does_not_read_holds_up_nobody_and_is_dropped(url):
    dropped = metric(url, "connections_dropped_total")
    with begin_request(url, UNREAD):
        wait_until(lambda: metric(url, "requests_running"))
        assert complete(url).status_code == 200
        wait_until(lambda: metric(url, "answers_pending") == 0)
        assert metric(url, "connections_dropped_total") > dropped


def test_sigterm_ends_the_server_while_that_client_is_connected(zoo, tmp_path):
    flags = ["--drain-timeout=3", "--client-timeout=999"]
    with capped_server(zoo, tmp_path, *flags) as server, begin_request(server.url, UNREAD):
        wait_until(lambda: metric(server.url, "pending_bytes") > 100 << 20)
        server.process.terminate()
        assert server.process.wait(40) == 0


def test_one_request_with_more_answers_than_max_pending(url):
    assert_another_is_served_beside(url, ENDLESS | {"n": 1100})


def test_an_echo_with_too_many_log_probabilities_is_refused_and_one_within_the_limit_ends_with_its_client(url):
    echo = {"prompt": [5] * 2000, "echo": True, "logprobs": 100}
    assert complete(url, **echo, n=1000).status_code == 400
    left, done = metric(url, "errors_total", status="499"), metric(url, "requests_total")
    with begin_request(url, SHORT | echo | {"n": 30}):
        wait_until(lambda: metric(url, "requests_total") > done)  # its response is now being made
    wait_until(lambda: metric(url, "errors_total", status="499") > left)


def test_many_beams_with_many_stop_tokens(url):
    beams = {"num_beams": 64, "stop_token_ids": list(range(100, 300)), "max_tokens": 1000, "min_tokens": 1000}
    assert_another_is_served_beside(url, ENDLESS | beams)


def test_a_text_of_15_megabytes_is_refused(url):
    with ThreadPoolExecutor() as pool:
        refusals = [pool.submit(complete, url, prompt="the light house " * 940_000) for _ in range(3)]
        assert complete(url, prompt="a").status_code == 200
    assert all("more than the 131071 tokens" in each.result().text for each in refusals)


def test_more_silent_connections_than_files(url, running):
    limits, logged = resource.getrlimit(resource.RLIMIT_NOFILE), running.log.stat().st_size
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", httpx.URL(url).port)
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(1100)]
        assert complete(url).status_code == 200
        assert {connection.recv(1) for connection in silent} == {b""}
    assert running.log.stat().st_size - logged < 1000


def test_one_request_after_anothers_96(url):
    assert_another_is_served_beside(url, ENDLESS | {"prompt": [[1]] * 96})


def test_a_mistyped_model_names_no_adapter(url, zoo):
    text = complete(url, model="fiv").text
    assert "no adapter named 'fiv'" in text
    assert not any(f"'{name}'" in text for name in zoo.adapters)


def test_adapters_that_come_and_go_leave_no_series(url):
    for name in map("passing-{}".format, range(200)):
        http.post(f"{url}/v1/load_lora_adapter", json={"lora_name": name, "lora_path": "one"}).raise_for_status()
        http.post(f"{url}/v1/completions", json=SHORT | {"model": name, "max_tokens": 1}).raise_for_status()
        http.post(f"{url}/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()
    assert [sample for sample in samples(url) if "passing" in sample.labels.get("adapter", "")] == []


def test_a_tenant_is_served_beside_anothers_96_connections_and_sighup_reloads(zoo, tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(TENANTS)
    with capped_server(zoo, tmp_path, "--tenants", path, "--metrics-key=m") as server, contextlib.ExitStack() as stack:
        for _ in range(96):
            stack.enter_context(begin_request(server.url, ENDLESS, "a"))
        wait_until(lambda: metric(server.url, "requests_running", "m") == 80)
        assert complete(server.url, "b").status_code == 200
        assert metric(server.url, "tenant_answers_pending", "m", tenant="a") == 96
        path.write_text(TENANTS.replace("[b]", "[c]"))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: complete(server.url, "c").status_code == 200)
        assert complete(server.url, "b").status_code == 401


@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(zoo, tmp_path):
    """It draws requests from /openapi.json. Most of them name a real model, so that they get further than a 404."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    flags = ["--adapters", zoo.folder, "--allow-adapters-from", zoo.folder, "--allow-adapter-uploads", "--api-key=k"]
    with capped_server(zoo, tmp_path, *flags, "--max-model-len=48") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--seed=1", "--max-examples=150", "--header=Authorization: Bearer k"]
        command += ["--suppress-health-check=all", "--request-timeout=120", "--generation-database=none"]
        variables = {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
        assert metric(server.url, "requests_total", "k") > 20
        statuses = {sample.labels.get("status", "") for sample in samples(server.url, "k")}
        assert "400" in statuses
        assert not any(status.startswith("5") for status in statuses)


HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(name := case.body.get("model"), str) and len(name) % 8 != 7:
        case.body["model"] = ["tiny", "one"][len(name) % 2]
"""
