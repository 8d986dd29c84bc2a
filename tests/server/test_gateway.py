"""The gauges of the model server protocol, read as the inference gateway's scraper reads them: with no headers."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import bearer, held_steps, http, serving, wait_until

from manylora.server import gateway


def scrape(url):
    families = list(text_string_to_metric_families(http.get(url).raise_for_status().text))
    gauges = [each for each in families if each.name.startswith("vllm:")]
    assert all(each.type == "gauge" and len(each.samples) == 1 for each in gauges)
    return {each.name.removeprefix("vllm:"): each.samples[0] for each in gauges}


def listed(url):
    labels = scrape(url)["lora_requests_info"].labels
    running, waiting = (labels[f"{kind}_lora_adapters"].split(",") for kind in ("running", "waiting"))
    return set(running) - {""}, set(waiting) - {""}, int(labels["max_lora"])


def complete(server, model, key=None, **changes):
    body = {"model": model, "prompt": [1] * 20, "max_tokens": 3} | changes
    return http.post(f"{server.url}/v1/completions", json=body, headers=bearer(key)).raise_for_status()


def test_the_gauges_follow_the_queue_the_kv_cache_and_the_adapters(zoo, tmp_path, monkeypatch):
    for name in ("first", "second"):
        zoo.copy("three", tmp_path).rename(tmp_path / name)
    with zoo.engine(adapters={"first": tmp_path / "first"}) as llm:
        wait_until(lambda: llm._engine.stats().adapter_bytes_used)
        room_for_one = llm._engine.stats().adapter_bytes_used * 3 // 2
    with zoo.engine(adapters=tmp_path, adapter_cache_bytes=room_for_one) as llm, serving(llm) as server:
        url = f"{server.url}/metrics/gateway"
        assert scrape(url).keys() == scrape(f"{server.url}/metrics").keys()
        assert listed(url) == (set(), set(), 256)
        with ThreadPoolExecutor() as pool, held_steps(monkeypatch) as asked:
            answers = [pool.submit(complete, server, "first")]
            wait_until(lambda: asked)
            answers.append(pool.submit(complete, server, "second"))
            wait_until(lambda: scrape(url)["num_requests_waiting"].value == 1)
            gauges = scrape(url)
            assert listed(url) == ({"first"}, {"second"}, 1)
        assert [answer.result().status_code for answer in answers] == [200, 200]
        blocks = llm._engine.kv_cache_tokens // 16
        assert gauges["num_requests_running"].value == 1
        assert gauges["kv_cache_usage_perc"].value == 2 / blocks
        assert gauges["cache_config_info"].labels == {"block_size": "16", "num_gpu_blocks": str(blocks)}
        assert gauges["lora_requests_info"].value == pytest.approx(time.time(), abs=300)
        assert listed(url) == ({"second"}, set(), 1)  # which has evicted the first
        llm.remove_adapter("second")
        assert listed(url)[0] == set()


def test_the_lists_are_bounded_and_hold_only_names_that_the_scraper_reads_back(zoo, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_NAMES", 2)
    names = ["a", "b", 'c"\\é', "a,b", " a", "a\nb"]
    with zoo.engine(adapters=dict.fromkeys(names, zoo.adapters["one"])) as llm, serving(llm) as server:
        for name in names:
            complete(server, name)
        complete(server, "tiny", adapter_mix={"a": 0.5, "b": 0.5})
        assert listed(f"{server.url}/metrics/gateway")[0] == {"b", 'c"\\é'}


def test_the_key_may_be_in_the_path_and_no_tenant_reads_the_names(llm, tmp_path, caplog):
    caplog.set_level(logging.INFO, "manylora")
    (tenants := tmp_path / "tenants.yaml").write_text("tenants: {acme: {api_keys: [acme-key], adapters: [one]}}")
    with serving(llm, api_key="admin", metrics_key="monitor-key", tenants_file=tenants) as server:
        url = f"{server.url}/metrics/gateway"
        complete(server, "three", "admin")
        assert listed(f"{url}/monitor-key")[0] == {"three"}
        assert "three" in http.get(url, headers=bearer("monitor-key")).text
        refused = [http.get(url + end) for end in ("", "/", "/mistyped-key", "/acme-key")]
        refused.append(http.get(url, headers=bearer("acme-key")))
        assert [each.status_code for each in refused] == [401, 401, 401, 403, 403]
        assert not any("three" in each.text for each in refused)
    logged = [record.fields for record in caplog.records if record.name == "manylora.server"]
    assert sum(fields.get("path") == "/metrics/gateway" for fields in logged) == 5
    assert "-key" not in str(logged)
