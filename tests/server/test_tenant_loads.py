"""Whose files a tenant may load, and how many loads it may have under way."""

import contextlib
import threading

import httpx
import pytest
from serving import bearer, http, metric, serving, wait_until

TENANTS = """tenants:
  acme: {api_keys: [acme], adapters: [acme-*], manage_adapters: true, max_adapters: 1}
  globex: {api_keys: [globex], adapters: [globex-*]}
"""


@pytest.fixture
def server(zoo, tmp_path):
    root = tmp_path.resolve()
    for path in ("all/runs/globex-next", "all/globex/v1", "all/acme/v1", "all/free", "globex/v1"):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        zoo.copy("one", root).rename(root / path)
    (root / "tenants.yaml").write_text(TENANTS)
    settings = {"adapter_folders": (root / "all", root / "globex"), "tenants_file": root / "tenants.yaml"}
    with zoo.engine(adapters=None) as llm, serving(llm, metrics_key="m", **settings) as running:
        yield running


def load(server, path, name="acme-new", timeout=60):
    body = {"lora_name": name, "lora_path": path, "load_inplace": True}
    return http.post(f"{server.url}/v1/load_lora_adapter", json=body, headers=bearer("acme"), timeout=timeout)


def test_a_path_belongs_to_the_tenant_that_it_is_named_after(server):
    statuses = {"acme/v1": 200, "free": 200, "runs": 403, "runs/globex-next": 403, "globex/v1": 403, "v1": 403}
    assert {path: load(server, path).status_code for path in statuses} == statuses
    assert http.get(f"{server.url}/metrics%0A", headers=bearer("acme")).status_code == 404


def test_leaving_does_not_let_a_tenant_start_more_loads(server, monkeypatch):
    engine, may_finish, begun = server.service.engine, threading.Event(), []
    add = engine.add_adapter

    def add_when_let(name, *arguments, **more):
        begun.append(name)
        assert may_finish.wait(60)
        return add(name, *arguments, **more)

    monkeypatch.setattr(engine, "add_adapter", add_when_let)
    for count in (1, 2, 3):
        with contextlib.suppress(httpx.TimeoutException):
            load(server, "free", f"acme-{count}", timeout=0.5)
        wait_until(lambda: metric(server.url, "errors_total", "m", status="499") == count)  # noqa: B023
    may_finish.set()
    wait_until(lambda: begun)
    assert load(server, "free", "acme-4").status_code == 403
    assert engine.adapters == begun == ["acme-1"]
