"""The Ray Serve application, started from launch/ray-serve.yaml by Serve's own command."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import yaml
from hosts import ROOT, wait_for
from pids import assert_gone
from safetensors.torch import load_file
from serving import bearer, begin_request, http, metric, samples
from test_ray_start import environment, proxy  # noqa: F401
from tiny import TOLERANCE, expected_scores, prompts

from manylora import ManyLoraError, connect

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("ray")]
# Runs `serve run` on each config that it is given, and otherwise reports the cluster's state.
PROGRAM = """
import json, sys
import ray
from ray import serve
from ray.serve.scripts import cli
from manylora.cluster.deploy.ray_session import ray_session

answers, sys.stdout = sys.stdout, sys.stderr
with ray_session():
    for line in sys.stdin:
        if config := line.strip():
            cli(["run", "--non-blocking", config], standalone_mode=False)
        groups = [group["state"] for group in ray.util.placement_group_table().values()]
        status = serve.status().applications["manylora"]
        state = {"groups": groups.count("CREATED"), "is_running": status.status == "RUNNING", "status": str(status)}
        state["copies"] = getattr(status.deployments.get("Copy"), "replica_states", {})
        print(json.dumps(state), file=answers, flush=True)
    serve.shutdown()
"""
PROMPT = prompts(9)[0]
LONG = {"prompt": PROMPT, "max_tokens": 100, "ignore_eos": True}


class Cluster:
    def __init__(self, head, folder, config):
        self._head, self._file, self.config = head, folder / "serve.yaml", config
        self.url = f"http://127.0.0.1:{config['http_options']['port']}"

    def state(self, line=""):
        print(line, file=self._head.stdin, flush=True)
        return json.loads(self._head.stdout.readline())

    def deploy(self):
        self._file.write_text(yaml.safe_dump(self.config))
        self.state(self._file)

    def wait_for(self, condition):
        def attempt():
            with contextlib.suppress(httpx.HTTPError):
                return condition()

        return wait_for(attempt, self.state)

    def processes(self, title):
        found = []
        for child in psutil.Process(self._head.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * (title in " ".join(child.cmdline()))
        return found

    def by_copy(self, name, **labels):
        counts = Counter()
        for sample in samples(self.url, "admin"):
            if sample.name == name and labels.items() <= sample.labels.items():
                counts[sample.labels["copy"]] += sample.value
        return counts

    def post(self, key="admin", **body):
        return http.post(f"{self.url}/v1/completions", json=body, headers=bearer(key), timeout=240)


@contextlib.contextmanager
def suspended(processes):
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@pytest.fixture
def cluster(zoo, environment, proxy, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("serve")
    config = yaml.safe_load((ROOT / "launch" / "ray-serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        config["http_options"]["port"] = unused.getsockname()[1]
    shutil.copytree(zoo.folder, folder / "adapters")
    args = {"model": str(zoo.model), "adapters": str(folder / "adapters"), "start_timeout": 240, "drain_timeout": 240}
    config["applications"][0]["args"] |= args
    variables = {"RAY_ADDRESS": "local", "MANYLORA_API_KEY": "admin"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment | variables, cwd=ROOT, **pipes) as head:
        yield Cluster(head, folder, config)
    assert proxy.requests == []


def assert_answers_like_peft(cluster, zoo, model, adapter, key="admin"):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=key, max_retries=0, timeout=240) as client:
        options = {"max_tokens": 6, "logprobs": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
        chunks = [
            chunk.choices[0] for chunk in client.completions.create(model=model, prompt=PROMPT, stream=True, **options)
        ]
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    found = [value for chunk in chunks for value in chunk.logprobs.token_logprobs]
    assert found == pytest.approx(
        expected_scores(zoo.model, zoo.adapters[adapter], PROMPT + tokens)[-6:], abs=TOLERANCE
    )


def upload(cluster, zoo):
    folder = zoo.adapters["late"]
    config = json.loads((folder / "adapter_config.json").read_text())
    with connect(cluster.url, api_key="admin") as client:
        client.add_adapter("uploaded", load_file(folder / "adapter_model.safetensors"), config=config)


@pytest.mark.timeout(900)
def test_the_application_serves_scales_and_comes_back(cluster, zoo, tmp_path_factory):
    url, (application,) = cluster.url, cluster.config["applications"]
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    tenants.write_text("tenants: {acme: {api_keys: [acme], adapters: [wide]}}")
    application["args"] |= {"tenants": str(tenants), "max_body_bytes": "64KiB"}
    scaling = application["deployments"][0]["autoscaling_config"]
    scaling |= {"target_ongoing_requests": 4, "upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    cluster.deploy()
    cluster.wait_for(lambda: http.get(f"{url}/health").status_code == 200)
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    assert [each.ip for each in listening if each.port == httpx.URL(url).port] == ["127.0.0.1"]

    # The whole server is there.
    assert_answers_like_peft(cluster, zoo, "wide", "wide", "acme")
    assert_answers_like_peft(cluster, zoo, "smol", None)
    assert [cluster.post(key, model="late", prompt="a").status_code for key in (None, "acme")] == [401, 404]
    assert [http.get(f"{url}/metrics", headers=bearer(key)).status_code for key in (None, "acme")] == [401, 403]
    assert cluster.post(model="wide", prompt="a" * 70000).status_code == 413
    broken = http.post(f"{url}/v1/completions", content="{", headers=bearer("acme") | {"X-Request-Id": "mine"})
    assert (broken.status_code, broken.headers["x-request-id"]) == (400, "mine")
    with pytest.raises(ManyLoraError, match="only one of several copies"):
        upload(cluster, zoo)
    tenants.write_text("tenants: {acme: {api_keys: [acme], adapters: [wide, late]}}")
    cluster.wait_for(lambda: cluster.post("acme", model="late", prompt="a").status_code == 200)

    first_ranks = cluster.processes("RankActor")
    with ThreadPoolExecutor(8) as pool:
        with suspended(first_ranks):
            # A client that leaves ends its request.
            with begin_request(url, {"model": "wide", **LONG}, "acme"):
                cluster.wait_for(lambda: metric(url, "answers_pending", "admin") == 1)
            cluster.wait_for(lambda: metric(url, "tenant_errors_total", "admin", tenant="acme", status="499") == 1)
            assert metric(url, "answers_pending", "admin") == 0

            # Load brings a second copy.
            waiting = [pool.submit(cluster.post, model="wide", **LONG) for _ in range(8)]
            cluster.wait_for(lambda: len(cluster.by_copy("manylora_ready")) == 2)
        assert [each.result().json()["usage"]["completion_tokens"] for each in waiting] == [100] * 8

    # Each new adapter in the shared folder is served by one copy, and both copies have some.
    homes, names = {}, (f"new-{index}" for index in range(40))
    while len(homes) < 2:
        shutil.copytree(zoo.adapters["late"], f"{application['args']['adapters']}/{(name := next(names))}")
        assert_answers_like_peft(cluster, zoo, name, "late")
        assert [cluster.post(model=name, prompt="a", max_tokens=1).status_code for _ in range(4)] == [200] * 4
        ((home, count),) = cluster.by_copy("manylora_requests_total", adapter=name).items()
        assert count == 5
        homes[home] = name

    # New flags replace the copies, which first finish their requests.
    application["args"] |= {"tp": 2, "allow_adapter_uploads": True}
    application["deployments"][0] = {"name": "Copy", "num_replicas": 1, "max_constructor_retry_count": 1}
    old = cluster.processes(":Copy")
    with ThreadPoolExecutor() as pool:
        with suspended(cluster.processes("RankActor")):
            draining = [pool.submit(cluster.post, model=name, **LONG) for name in homes.values()]
            cluster.wait_for(lambda: cluster.by_copy("manylora_answers_pending") == Counter(homes.keys()))
            cluster.deploy()
            cluster.wait_for(lambda: "STOPPING" in cluster.state()["copies"])
        assert [each.result().json()["usage"]["completion_tokens"] for each in draining] == [100] * 2
    cluster.wait_for(lambda: cluster.state()["is_running"])
    assert_gone([process.pid for process in (*old, *first_ranks)])
    upload(cluster, zoo)  # which a single copy takes
    assert_answers_like_peft(cluster, zoo, "uploaded", "late")

    # A killed copy's request gets an error. Its core, its ranks and their reservation go with it, and it is replaced.
    (copy,), ranks = cluster.processes(":Copy"), cluster.processes("RankActor")
    own = [copy, *copy.children(), *ranks]
    assert (len(ranks), cluster.state()["groups"]) == (2, 1)
    with ThreadPoolExecutor() as pool, suspended(ranks):
        lost = pool.submit(cluster.post, model="wide", **LONG)
        cluster.wait_for(lambda: metric(url, "answers_pending", "admin") == 1)
        copy.kill()
        assert lost.result().status_code == 503
        assert [http.get(f"{url}/{path}").status_code for path in ("health", "health/live")] == [503, 200]
    assert_gone([process.pid for process in own])
    assert_answers_like_peft(cluster, zoo, "wide", "wide", "acme")  # which waits for the new copy
    assert cluster.state()["groups"] == 1

    # A copy that takes uploads gets no peer.
    application["deployments"][0]["num_replicas"] = 2
    cluster.deploy()
    cluster.wait_for(lambda: "allow_adapter_uploads needs num_replicas: 1" in cluster.state()["status"])
    assert len(cluster.by_copy("manylora_ready")) == 1
