"""A trainer in another process: its uploads, and putting the server to sleep."""

import json
import re
import socket
import subprocess
import sys
from http.client import HTTPResponse
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save
from serving import http, serving, wait_until
from tiny import TOLERANCE, assert_matches, make_adapter, prompts, sampled

import manylora
from manylora import ManyLoraError

KEY = {"Authorization": "Bearer secret"}
LIMIT = 600_000


def tensors_of(folder):
    return load_file(folder / "adapter_model.safetensors"), LoraConfig.from_pretrained(folder)


def as_upload(tensors, config):
    return save(tensors, {"adapter_config": json.dumps(config)})


@pytest.fixture(scope="module")
def server(zoo):
    settings = {"allows_uploads": True, "allows_sleep": True, "max_upload_bytes": LIMIT, "max_body_bytes": 5000}
    with zoo.engine(pp=2) as llm, serving(llm, api_key="secret", **settings) as running:
        yield running


@pytest.fixture
def remote(server):
    with manylora.connect(server.url, api_key="secret") as client:
        yield client


def assert_serves(remote, zoo, folder, version):
    (result,) = remote.generate(prompts(9), sampled(), "a/b c")
    assert result.adapter_version == version
    assert_matches(result, zoo.model, folder)


def test_uploads_are_pefts_adapter_and_outlast_sleep(zoo, llm, remote, tmp_path):
    dora = make_adapter(tmp_path / "dora", zoo.model, use_dora=True, modules_to_save=["norm"])
    for folder in (dora, zoo.adapters["patterns"]):
        tensors, config = tensors_of(folder)
        version = remote.add_adapter(
            "a/b c", {name: each.t().contiguous().t() for name, each in tensors.items()}, config=config
        )
        assert_serves(remote, zoo, folder, version)
    assert version == llm.generate(prompts(1), sampled(1), "patterns")[0].adapter_version
    remote.sleep(2)
    with pytest.raises(ManyLoraError, match="asleep"):
        remote.generate(prompts(9))
    assert remote.is_sleeping
    remote.wake_up()
    assert_serves(remote, zoo, folder, version)
    remote.remove_adapter("a/b c")
    assert "a/b c" not in remote.adapters


def test_a_bad_upload_names_its_cause_and_the_old_version_goes_on(zoo, server, remote):
    tensors, config = tensors_of(zoo.adapters["five"])
    version = remote.add_adapter("a/b c", tensors, config=config)
    fields = json.loads((zoo.adapters["five"] / "adapter_config.json").read_text())
    whole, name = as_upload(tensors, fields), min(tensors)
    for body, status, cause in (
        (whole[:-1], 400, "the upload is truncated"),
        (whole[:20], 400, "the upload is truncated"),
        (b"", 400, "the upload is truncated"),
        (whole + b"0", 400, "is not a safetensors file"),
        (bytes(LIMIT + 1), 413, f"over {LIMIT} bytes; raise --max-upload-bytes"),
        (iter([bytes(LIMIT), b"0"]), 413, f"over {LIMIT} bytes"),
        (save(tensors), 400, "metadata lacks adapter_config"),
        (save(tensors, {"adapter_config": "{"}), 400, "adapter_config is not valid JSON"),
        (save({}, {"adapter_config": json.dumps(fields)}), 400, "no tensors"),
        (as_upload(tensors, fields | {"r": 6}), 400, "a rank .* of 6"),
        (as_upload(tensors | {name: tensors[name].int()}, fields), 400, f"the upload: '{name}' has type I32"),
        (as_upload(tensors | {name: tensors[name] / 0}, fields), 400, f"the upload: '{name}' holds NaN"),
    ):
        response = http.put(f"{server.url}/manylora/v1/adapter", params={"name": "a/b c"}, content=body, headers=KEY)
        assert response.status_code == status
        assert re.search(cause, response.json()["error"]["message"])
    for name, source, own, cause in (
        ("tiny", tensors, config, "other than the base model's"),
        ("x" * 256, tensors, config, "1 to 255 characters"),
        ("x", {"a": [1]}, config, "dense tensors"),
        ("x", tensors, None, "tensors need PEFT's LoraConfig"),
        ("x", {"a": torch.zeros(5 << 20)}, config, "--max-upload-bytes"),
    ):
        with pytest.raises(ManyLoraError, match=cause):
            remote.add_adapter(name, source, config=own)
    assert_serves(remote, zoo, zoo.adapters["five"], version)


def test_uploads_that_stall_are_ended_and_only_a_few_may_be_open(server, llm):
    def begin(server=server):
        connection = socket.create_connection(server._listener.getsockname())
        head = "PUT /manylora/v1/adapter?name=x HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer secret\r\n"
        connection.sendall(f"{head}Content-Length: 99\r\n\r\n123".encode())
        return connection

    def status():
        return http.put(f"{server.url}/manylora/v1/adapter?name=x", headers=KEY).status_code

    stalled = []
    while status() != 429:  # a probe may itself take the place that one of these asks for
        stalled.append(begin())
        assert len(stalled) < 50
    for connection in stalled:
        connection.close()
    wait_until(lambda: status() == 400)
    with serving(llm, allows_uploads=True, client_timeout=1) as impatient, begin(impatient) as connection:
        (response := HTTPResponse(connection)).begin()
        assert (response.status, b"truncated: nothing came after its first 3 bytes" in response.read()) == (408, True)


ROUTES = [("PUT", "/manylora/v1/adapter?name=x"), ("POST", "/sleep"), ("POST", "/wake_up")]


def test_the_routes_are_off_unless_enabled_and_need_the_key(llm, server):
    with serving(llm) as plain:
        for (method, path), flag in zip(ROUTES, ("uploads", "sleep-mode", "sleep-mode"), strict=True):
            response = http.request(method, plain.url + path)
            assert (response.status_code, flag in response.text) == (403, True)
            assert http.request(method, server.url + path).status_code == 401


def test_vllms_routes_for_sleep(server):
    def post(path, **headers):
        return http.post(server.url + path, headers=KEY | headers)

    assert post("/sleep", Origin="http://127.0.0.1:1").status_code == 403
    for path in ("/sleep?level=3", "/sleep?level=one", "/sleep?mode=abort", "/wake_up?tags=weights"):
        assert post(path).status_code == 400
    assert post("/sleep?level=1").json() == {"is_sleeping": True}
    health = http.get(f"{server.url}/health")
    assert (health.status_code, health.json()) == (200, {"status": "sleeping"})
    asked = http.post(f"{server.url}/v1/completions", json={"model": "tiny", "prompt": "a"}, headers=KEY)
    assert (asked.status_code, "asleep" in asked.text) == (503, True)
    assert (
        post("/wake_up").json() == http.get(f"{server.url}/is_sleeping", headers=KEY).json() == {"is_sleeping": False}
    )


@pytest.mark.thorough
def test_the_examples_reward_rises(zoo, tmp_path):
    flags = ["--allow-adapter-uploads", "--enable-sleep-mode", "--logprobs-mode=processed_logprobs", "--port=0"]
    command = [sys.executable, "-m", "manylora", "serve", zoo.model, *flags, "--url-file", tmp_path / "url"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "url").exists)
            example, url = Path(__file__).parents[2] / "examples/grpo.py", (tmp_path / "url").read_text().strip()
            arguments = ["--url", url, "--model", zoo.model, "--steps=40", "--learning-rate=0.01"]
            printed = subprocess.check_output([sys.executable, example, *arguments], text=True)
        finally:
            process.terminate()
    rewards, gaps = torch.tensor([list(map(float, row)) for row in re.findall(r"reward (\S+), gap (\S+),", printed)]).T
    assert rewards[-5:].mean() > 2 * rewards[:5].mean()
    assert gaps.max() < TOLERANCE
