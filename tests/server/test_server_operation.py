"""The server as its operator meets it: keys, limits, adapters, metrics, logs, and its start and end."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
from pids import assert_gone
from serving import held_steps, http, metric, serving, wait_until
from tiny import TOLERANCE, expected_scores

from manylora import ManyLoraError
from manylora.adapters import folder
from manylora.cli import app
from manylora.errors import EngineError
from manylora.formats.detect import open_model
from manylora.model.layout import Layout
from manylora.server.running import Server, bind, url_of
from manylora.server.settings import Settings

LONG = {"model": "tiny", "prompt": [1, 2], "max_tokens": 200, "ignore_eos": True}


def complete(url, headers=None, **changes):
    return http.post(f"{url}/v1/completions", json=LONG | {"max_tokens": 3} | changes, headers=headers)


def events(response):
    lines = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def test_the_key_guards_all_but_health(llm):
    with serving(llm, api_key="secret") as server:
        assert http.get(f"{server.url}/health").json() == {"status": "ready"}
        for path in ("/v1/models", "/metrics", "/manylora/v1/info", "/openapi.json", "/absent"):
            assert http.get(server.url + path).json()["error"]["code"] == "invalid_api_key"
        for header, status in (
            (b"Bearer secre", 401),
            (b"Bearer \xe9", 401),
            (b"secret", 401),
            (b"bearer secret", 200),
        ):
            assert complete(server.url, {"Authorization": header}).status_code == status


def test_health_waits_for_no_body(llm):
    with serving(llm, api_key="secret") as server, socket.socket() as client:
        client.settimeout(60)
        client.connect(("127.0.0.1", httpx.URL(server.url).port))
        client.sendall(b"GET /health HTTP/1.1\r\nHost: here\r\nContent-Length: 1000000\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_crowd_that_waits_for_an_adapters_files_shares_a_thread_and_holds_up_nobody_else(zoo, monkeypatch):
    is_written, looked_up, wait = threading.Event(), [], folder.wait_until_quiet
    crowd = 40  # more than any pool has threads

    def wait_long(entry):
        looked_up.append(entry.name)
        assert entry.name != "one" or is_written.wait(60)
        return wait(entry)

    monkeypatch.setattr(folder, "wait_until_quiet", wait_long)
    with zoo.engine() as llm, serving(llm) as server, ThreadPoolExecutor(crowd) as pool:
        answers = [pool.submit(complete, server.url, model="one", max_tokens=1) for _ in range(crowd)]
        try:
            wait_until(lambda: metric(server.url, "answers_pending") == crowd)
            assert [complete(server.url, model=name).status_code for name in ("tiny", "five")] == [200, 200]
            assert looked_up == ["one", "five"]
        finally:
            is_written.set()
        assert {answer.result().status_code for answer in answers} == {200}


def test_a_client_cannot_fill_the_log(llm, caplog):
    caplog.set_level("INFO", "manylora")
    with serving(llm) as server:
        assert complete(server.url, seed=[[[["a" * 150] * 6] * 6] * 6]).status_code == 400
    (error,) = [record.fields["error"] for record in caplog.records if record.message == "request"]
    assert error.startswith("seed is")
    assert "expected a whole number" in error
    assert len(error) < 5000


def test_a_full_queue_answers_429_until_there_is_room(llm, monkeypatch):
    with serving(llm, max_pending=3) as server, ThreadPoolExecutor() as pool:
        with held_steps(monkeypatch):
            admitted = [pool.submit(complete, server.url, n=2) for _ in range(2)]
            wait_until(lambda: metric(server.url, "answers_pending") == 4)
            refused = complete(server.url)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert [future.result().status_code for future in admitted] == [200, 200]
        assert complete(server.url, n=5).status_code == 200


@pytest.mark.parametrize(("stream", "steps"), [(False, 2), (True, 0), (True, 2)])
def test_a_client_that_leaves_frees_its_request(llm, monkeypatch, stream, steps):
    body = json.dumps(LONG | {"stream": stream})
    with serving(llm) as server:
        with held_steps(monkeypatch, steps) as asked:
            with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
                head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
                client.sendall((head + body).encode())
                wait_until(lambda: len(asked) > steps)
            wait_until(lambda: metric(server.url, "errors_total", status="499") == 1)
            wait_until(lambda: metric(server.url, "requests_running") == 0)
            assert metric(server.url, "answers_pending") == metric(server.url, "kv_blocks_used") == 0
        assert metric(server.url, "generated_tokens_total") == steps
        assert complete(server.url).status_code == 200


def test_adapters_load_only_from_the_named_folders(zoo, tmp_path):
    allowed = tmp_path.resolve() / "allowed"
    for name in ("one", "five"):
        zoo.copy(name, allowed)
    outside = zoo.copy("one", tmp_path / "allowed-not")
    (allowed / "link").symlink_to(outside)
    with zoo.engine(adapters=None) as llm, serving(llm, adapter_folders=(allowed,)) as server:

        def load(path, name="new", **more):
            body = {"lora_name": name, "lora_path": str(path), **more}
            return http.post(f"{server.url}/v1/load_lora_adapter", json=body)

        def check(name):
            body = complete(server.url, model="new", prompt=[4, 5, 6], echo=True, logprobs=0, max_tokens=0).json()
            expected = expected_scores(zoo.model, zoo.adapters[name], [4, 5, 6])
            assert body["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
            return body["adapter_version"]

        for path in (outside, "link", "../allowed-not/one", "someone/hub-id", "one\0", tmp_path / "absent"):
            assert load(path).status_code == 403
        assert len({load(f"../{name}/../allowed").status_code for name in ("allowed-not", "absent")}) == 1
        assert load("one/../" * 1000 + "one").status_code == 403
        assert "base model's name" in load("one", "tiny").text
        assert http.post(f"{server.url}/v1/load_lora_adapter", content="{}").status_code == 415
        assert load("one").json()["adapter_version"] == (first := check("one"))
        assert "load_inplace" in load("five").text
        assert load(allowed, load_inplace=True).status_code == 400
        assert check("one") == first
        assert load(allowed / "five", load_inplace=True).json()["adapter_version"] == check("five") != first
        for status in (200, 404):
            assert http.post(f"{server.url}/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code == status
        assert complete(server.url, model="new").status_code == 404


def test_a_name_that_is_being_loaded_is_taken(zoo, monkeypatch):
    with zoo.engine(adapters=None) as llm, serving(llm, adapter_folders=(zoo.folder.resolve(),)) as server:
        install, rivals = llm._engine._install, []

        def load(path):
            return http.post(f"{server.url}/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": path})

        def install_after_a_rival(*arguments):
            monkeypatch.undo()
            rivals.append(load("five"))
            install(*arguments)

        monkeypatch.setattr(llm._engine, "_install", install_after_a_rival)
        assert load("one").status_code == 200
        assert "load_inplace" in rivals[0].text


def test_metrics(zoo):
    with zoo.engine() as llm, serving(llm) as server:
        url = server.url
        for changes in ({"model": "one", "n": 2}, {"model": "one", "stream": True}, {"model": "absent"}, {}):
            complete(url, **changes)
        assert complete(url, model="five", prompt=[301]).status_code == 400
        assert metric(url, "requests_total", adapter="one") == 2
        assert metric(url, "prompt_tokens_total", adapter="one") == 4
        assert metric(url, "generated_tokens_total", adapter="one") == 9
        assert metric(url, "generated_tokens_total", adapter="(base)") == 3
        assert metric(url, "errors_total", adapter="(none)", status="404") == 1
        assert metric(url, "errors_total", adapter="five", status="400") == 1
        assert metric(url, "time_to_first_token_seconds_count") == 3
        assert metric(url, "time_per_output_token_seconds_count") == 4
        assert (metric(url, "adapter_loads_total"), metric(url, "adapter_hits_total")) == (1, 1)
        assert metric(url, "kv_blocks") * 16 == llm.kv_cache_tokens
        assert 'manylora_stage_busy_seconds_total{stage="0"}' in http.get(f"{url}/metrics").text


def test_health_and_the_log_say_what_became_of_the_ranks(zoo, llm, monkeypatch, caplog):
    engine = llm._engine
    recovering = replace(engine.stats(), state="recovering")

    def fail(_):
        raise EngineError(f"{Layout(open_model(zoo.model).spec, 2, 2, 3).describe()} died")

    monkeypatch.setattr(engine, "stats", lambda: recovering)
    monkeypatch.setattr(engine._core, "submit", fail)
    with serving(llm) as server:
        health = http.get(f"{server.url}/health")
        assert (health.status_code, health.json()) == (503, {"status": "recovering"})
        assert complete(server.url, stream=True).status_code == 503
    assert [record.fields["rank"] for record in caplog.records if record.levelname == "ERROR"] == [3]


def test_sigterm_drains_and_the_log_is_json(zoo, tmp_path, monkeypatch, capsys):
    url_file = tmp_path / "url"
    url_file.write_text("of a server long gone")
    monkeypatch.setenv("MANYLORA_API_KEY", "secret")

    def is_refusing(url):
        try:
            return not http.get(f"{url}/health")
        except httpx.TransportError:
            return True

    def visit():
        wait_until(lambda: any(file.read_text().startswith("http") for file in tmp_path.glob("url")))
        url, headers = url_file.read_text().strip(), {"Authorization": "Bearer secret", "X-Request-Id": "mine"}
        with held_steps(monkeypatch) as asked:
            try:
                assert complete(url).status_code == 401
                answer = pool.submit(complete, url, headers, model="five", stream=True)
                wait_until(lambda: asked)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: is_refusing(url))
        return answer.result()

    flags = ["--adapters", zoo.folder, "--port", 0, "--url-file", url_file, "--log-format", "json"]
    with ThreadPoolExecutor() as pool:
        visiting = pool.submit(visit)
        with pytest.raises(SystemExit) as exit_:
            app(["serve", str(zoo.model), *map(str, flags)])
    assert exit_.value.code == 0
    assert list(tmp_path.iterdir()) == []
    assert visiting.result().headers["x-request-id"] == "mine"
    *chunks, done = events(visiting.result())
    assert (len(chunks), done) == (3, "[DONE]")
    log = capsys.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["rank"] for line in lines if line["message"] == "rank ready"] == [0]
    expected = {"status": 200, "adapter": "five", "adapter_version": chunks[0]["adapter_version"], "request_id": "mine"}
    assert expected.items() <= lines[-1].items()
    assert "secret" not in log


def test_requests_that_outlast_the_drain_get_an_error(zoo, monkeypatch):
    with zoo.engine() as llm, serving(llm, drain_timeout=0) as server, ThreadPoolExecutor() as pool:
        with held_steps(monkeypatch, 1) as asked:
            streamed = pool.submit(complete, server.url, stream=True)
            wait_until(lambda: len(asked) == 2)
            whole = pool.submit(complete, server.url)
            wait_until(lambda: metric(server.url, "requests_waiting") == 1)
            server.handle_exit(signal.SIGTERM, None)
            first, last = events(streamed.result())
        assert first["choices"][0]["finish_reason"] is None
        assert last["error"]["type"] == "server_error"
        assert whole.result().status_code == 503


def test_the_server_ends_with_its_engine(zoo):
    with zoo.engine() as llm, bind("127.0.0.1", 0) as listener:
        server = Server(
            lambda: llm._engine,
            Settings(model_name="tiny"),
            listener,
            lambda _: threading.Thread(target=llm.close).start(),
        )
        with pytest.raises(ManyLoraError, match="closed"):
            server.serve_until_stopped()


def test_the_url_of_a_server_on_all_interfaces_names_the_host():
    with bind("0.0.0.0", 0) as listener:
        assert url_of(listener) == f"http://{socket.gethostname()}:{listener.getsockname()[1]}"


def test_bad_flags_are_refused(zoo, run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (["--port", taken.getsockname()[1]], "in use"),
            (["--port", 70000], "--port is 70000"),
            (["--url-file", tmp_path / "absent" / "url"], "cannot write"),
            (["--url-file", tmp_path], "not a plain file"),
            (["--api-key", ""], "API key"),
            (["--allow-adapters-from", tmp_path / "absent"], "not a folder"),
            (["--allow-adapters-from", ""], "is empty"),
            (["--max-pending", 0], "--max-pending is 0"),
            (["--log-format", "json", "--tp", 99], '"level": "error"'),
            (["--adapters", zoo.folder, "--served-model-name", "one"], "both named 'one'"),
        ):
            status, _, message = run("serve", zoo.model, "--port", 0, *flags)
            assert status == 1
            assert cause in message


@pytest.mark.parametrize("victim", [pytest.param("server", marks=pytest.mark.thorough), "core"])
def test_the_core_has_a_light_process_of_its_own_and_neither_outlives_the_other(zoo, tmp_path, victim):
    command = [sys.executable, "-m", "manylora", "serve", zoo.model, "--port=0", "--url-file", tmp_path / "url"]
    command.append("--served-model-name=tiny")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_until((tmp_path / "url").exists)
            assert complete((tmp_path / "url").read_text().strip()).status_code == 200
            (core,) = psutil.Process(server.pid).children()
            libraries = Path(f"/proc/{core.pid}/maps").read_text()
            assert [name in libraries for name in ("numpy", "torch", "tokenizers")] == [True, False, False]
            os.kill(core.pid if victim == "core" else server.pid, signal.SIGKILL)
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert_gone({core.pid})
    if victim == "core":
        assert (server.returncode, "Traceback" in log) == (1, False)
        assert "the engine's core has ended (signal 9" in log
