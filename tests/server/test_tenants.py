"""A server with a tenants file: what each key may see and do, its limits, and what the operator sees of it."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import promql_parser
import pytest
import yaml
from safetensors.torch import load_file, save
from serving import bearer, held_steps, http, metric, samples, serving, wait_until

import manylora
from manylora import ManyLoraError
from manylora.frontend.openai.errors import Refusal
from manylora.server.admission import Admission, TokenRates
from manylora.server.settings import Settings
from manylora.server.tenants import Account, Tenants

TENANTS = {
    "acme": {
        "api_keys": ["sha256:" + hashlib.sha256(b"acme").hexdigest()],
        "adapters": ["acme-*", "shared"],
        "manage_adapters": ["acme-*"],
    },
    "globex": {"api_keys": ["globex"], "adapters": ["globex-*", "shared"], "manage_adapters": True, "max_adapters": 2},
    "small": {"api_keys": ["small"], "max_pending": 2},
    "metered": {"api_keys": ["metered"], "tokens_per_minute": 6},
}
SHORT = {"model": "tiny", "prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def root(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("with space").resolve()
    for name, source in (("acme-one", "one"), ("globex-secret", "five"), ("shared", "three"), ("acme-broken", "one")):
        zoo.copy(source, root / "adapters").rename(root / "adapters" / name)
    (root / "adapters" / "acme-broken" / "adapter_config.json").write_text("{")
    (root / "tenants.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    return root


@pytest.fixture(scope="module")
def server(zoo, root):
    keys = {"api_key": "admin", "metrics_key": "monitor", "tenants_file": root / "tenants.yaml"}
    routes = {"adapter_folders": (root / "adapters",), "allows_uploads": True, "allows_sleep": True}
    with zoo.engine(adapters=root / "adapters") as llm, serving(llm, max_pending=8, **keys, **routes) as running:
        yield running


def ask(server, key, method, path, body=None):
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    return http.request(method, server.url + path, headers=bearer(key), **content)


def complete(server, key, **changes):
    return ask(server, key, "POST", "/v1/completions", SHORT | changes)


def load(server, key, name, path):
    return ask(server, key, "POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def unload(server, key, name):
    return ask(server, key, "POST", "/v1/unload_lora_adapter", {"lora_name": name})


def calls_naming(name, upload):
    """By route: each way in which a request can name this adapter."""
    chat, mix = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, {"shared": 1, name: 0.5}
    choices = [{"model": name}, {"model": name, "stream": True}, {"model": "tiny", "adapter_mix": mix}]
    choices += [{"model": f"acme-one+{name}"}, {"model": f"{name}+acme-one"}]
    native = [{"prompts": ["a", "b"], "adapter": each} for each in (name, ["shared", name], mix, [None, mix])]
    texts = [{"prompt": "a"}, {"messages": chat["messages"]}]
    loads = [{"lora_name": name, "lora_path": "acme-one", "load_inplace": each} for each in (False, True)]
    loads += [{"lora_name": "acme-copy", "lora_path": each} for each in (name, f"acme-one/../{name}")]
    return {
        ("POST", "/v1/completions"): [("", SHORT | each) for each in choices],
        ("POST", "/v1/chat/completions"): [("", chat | each) for each in choices],
        ("POST", "/v1/responses"): [("", {"input": "a", "max_output_tokens": 1} | each) for each in choices],
        ("POST", "/tokenize"): [("", {"model": name} | each) for each in texts],
        ("POST", "/detokenize"): [("", {"model": name, "tokens": [1]})],
        ("POST", "/manylora/v1/generate"): [("", each) for each in native],
        ("POST", "/manylora/v1/score"): [("", each) for each in native],
        ("GET", "/v1/models/{name}"): [("", None)],
        ("POST", "/v1/load_lora_adapter"): [("", each) for each in loads],
        ("POST", "/v1/unload_lora_adapter"): [("", {"lora_name": name})],
        ("PUT", "/manylora/v1/adapter"): [(f"?name={name}", upload)],
    }


def upload_of(folder):
    config = (folder / "adapter_config.json").read_text()
    return save(load_file(folder / "adapter_model.safetensors"), {"adapter_config": config})


def test_every_route_with_another_tenants_key_and_with_none(server, zoo):
    paths = ask(server, "acme", "GET", "/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    theirs, absent = (calls_naming(name, upload_of(zoo.adapters["one"])) for name in ("globex-secret", "globex-absent"))
    for_anyone = {("GET", "/health"), ("GET", "/health/live")}
    for_tenants = {("GET", "/v1/models"), ("GET", "/manylora/v1/info"), ("GET", "/is_sleeping"), ("GET", "/version")}
    for_monitor = {("GET", "/metrics"), ("GET", "/metrics/gateway")}
    for_administrator = for_monitor | {("POST", "/sleep"), ("POST", "/wake_up")}
    assert routes == for_anyone | for_tenants | for_administrator | theirs.keys()
    version = complete(server, "globex", model="globex-secret").json()["adapter_version"]

    for route in routes:
        statuses = [ask(server, key, *route).status_code for key in (None, "wrong", "sha256:x", "monitor")]
        assert statuses == ([200] * 4 if route in for_anyone else [401, 401, 401, 200 if route in for_monitor else 403])
    for route in for_administrator:
        assert ask(server, "acme", *route).status_code == 403
    for route in for_tenants:
        assert "globex" not in ask(server, "acme", *route).raise_for_status().text
    for (method, path), calls in theirs.items():
        for (query, body), (other_query, other_body) in zip(calls, absent[method, path], strict=True):
            found = ask(server, "acme", method, path.format(name="globex-secret") + query, body)
            expected = ask(server, "acme", method, path.format(name="globex-absent") + other_query, other_body)
            assert found.status_code == expected.status_code in (403, 404)
            assert found.text.replace("secret", "absent") == expected.text
    assert complete(server, "globex", model="globex-secret").json()["adapter_version"] == version
    own, others = (complete(server, "acme", model=name).text for name in ("acme-absent", "globex-secret"))
    assert own.replace("acme-absent", "globex-secret") == others


def test_a_tenant_sees_and_mixes_its_own_and_the_administrator_all(server):
    def listed(key):
        return {card["id"] for card in ask(server, key, "GET", "/v1/models").json()["data"]} - {"tiny"}

    assert (listed("acme"), listed("small")) == ({"acme-one", "acme-broken", "shared"}, set())
    assert listed("admin") == listed("acme") | {"globex-secret"}
    assert complete(server, "acme", adapter_mix={"acme-one": 1, "shared": 1}).status_code == 200
    with manylora.connect(server.url, api_key="globex") as remote:
        assert (remote.adapters, remote.ranks) == (["globex-secret", "shared"], [])
    assert [ask(server, "admin", "POST", path).status_code for path in ("/sleep", "/wake_up")] == [200, 200]


def test_a_tenant_changes_only_the_adapters_that_it_manages(server, root, zoo):
    assert load(server, "acme", "acme-all", root / "adapters").status_code == 403
    assert load(server, "small", "anything", "shared").status_code == 403
    assert unload(server, "acme", "shared").status_code == 403
    assert load(server, "globex", "globex-1", "shared").status_code == 200
    upload = upload_of(zoo.adapters["one"])
    for name, status in (("globex-2", 200), ("globex-2", 200), ("globex-3", 403)):  # it may have two
        assert ask(server, "globex", "PUT", f"/manylora/v1/adapter?name={name}", upload).status_code == status
    assert [unload(server, "globex", f"globex-{number}").status_code for number in (1, 2, 3)] == [200, 200, 404]


def test_errors_hold_no_paths_and_the_log_has_them(server, root, caplog):
    caplog.set_level("INFO", "manylora")
    for response in (complete(server, "acme", model="acme-broken"), load(server, "acme", "acme-new", "acme-broken")):
        assert re.search(r"': acme-broken/adapter_config.json is not valid JSON", response.json()["error"]["message"])

    def tenants_logged():  # a request is logged after its response, so the previous test's line may arrive here too
        lines = [record.fields for record in caplog.records]
        return [line["tenant"] for line in lines if f"{root}/adapters/acme-broken" in line.get("error", "")]

    wait_until(lambda: len(tenants_logged()) == 2)
    assert tenants_logged() == ["acme", "acme"]
    for text, expected in (
        ('File "/usr/lib/python3/x.py", line 3', 'File "x.py", line 3'),
        (f"{root}/adapters holds no adapter", "the server's folder holds no adapter"),
        ("see /v1/models, #/$defs/usr/a or s3://usr/a", "see /v1/models, #/$defs/usr/a or s3://usr/a"),
    ):
        assert server.service.redact(text) == expected


def test_the_prefix_cache_is_shared_only_within_a_tenant_and_a_salt(server):
    def cached(key, **salt):
        usage = complete(server, key, prompt=[7] * 40, **salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    callers = [
        ("acme", {}),
        ("globex", {}),
        ("admin", {}),
        ("acme", {"cache_salt": "a"}),
        ("acme", {"cache_salt": "b"}),
    ]
    assert [cached(key, **salt) for key, salt in callers * 2] == [0] * 5 + [32] * 5


def test_whoever_is_over_its_share_or_its_own_limit_is_refused_and_no_one_else(server, monkeypatch):
    with ThreadPoolExecutor(16) as pool:
        with held_steps(monkeypatch):
            sent = []
            for key, n, pending in (
                ("acme", 50, 3),
                ("acme", 50, 6),
                ("acme", 2, 8),
                ("small", 2, 10),
                ("globex", 1, 11),
            ):
                sent.append(pool.submit(complete, server, key, n=n))
                wait_until(lambda: metric(server.url, "answers_pending", "monitor") == pending)  # noqa: B023
            assert metric(server.url, "tenant_answers_pending", "monitor", tenant="acme") == 102
            assert "queue is full" in complete(server, "acme").text
            assert "may have 2" in complete(server, "small").text
        assert [each.result().status_code for each in sent] == [200] * 5
    refusals = [metric(server.url, "tenant_errors_total", "admin", tenant=name, status="429") for name in TENANTS]
    assert refusals[:3] == [1, 0, 1]


@pytest.mark.thorough
def test_limits_hold_across_replicas(zoo, root, monkeypatch):
    keys = {"metrics_key": "monitor", "tenants_file": root / "tenants.yaml"}
    with zoo.engine(dp=2) as llm, serving(llm, **keys) as server, ThreadPoolExecutor() as pool:
        with held_steps(monkeypatch) as asked:
            sent = [pool.submit(complete, server, "small") for _ in range(2)]
            wait_until(lambda: len(asked) == 2)  # so each replica has one
            assert "may have 2" in complete(server, "small").text
        assert [each.result().status_code for each in sent] == [200, 200]
        prompts = [[1], [2]]  # one for each replica, and neither is over the rate by itself
        assert complete(server, "metered", prompt=prompts, max_tokens=4).status_code == 200
        assert complete(server, "metered").status_code == 429
        assert metric(server.url, "replicas_ready", "monitor") == 2


@pytest.mark.thorough
def test_drafts_come_only_from_a_tenants_own_answers(zoo, root):
    def accepted(key):
        before = metric(server.url, "accepted_tokens_total", "monitor")
        complete(server, key, model="shared", max_tokens=60, seed=1).raise_for_status()
        return metric(server.url, "accepted_tokens_total", "monitor") - before

    keys = {"metrics_key": "monitor", "tenants_file": root / "tenants.yaml"}
    engine = zoo.engine(adapters=root / "adapters", speculative_config={"method": "ngram"})
    with engine as llm, serving(llm, **keys) as server:
        assert accepted("acme") == accepted("globex") < 10
        assert metric(server.url, "drafted_tokens_total", "monitor") < 40 < accepted("acme")
        assert metric(server.url, "drafted_tokens_total", "monitor") > 40


def test_shares_of_a_full_queue_follow_the_weights():
    admission, accounts = Admission(100), [Account(name="a", weight=3), Account(name="b"), Account(name="c")]
    places = {account: [] for account in accounts}
    for account in accounts:
        with pytest.raises(Refusal):  # noqa: PT012
            while True:
                (place := admission.admit(account, 1)).__enter__()
                places[account].append(place)
    assert [len(each) for each in places.values()] == [100, 25, 20]


def test_a_token_rate_says_when_to_come_back(server):
    assert complete(server, "metered", max_tokens=10).status_code == 200
    refused = complete(server, "metered")
    assert refused.status_code == 429
    assert 1 < int(refused.headers["retry-after"]) <= 61  # 12 tokens, of which 6 were there
    with (
        manylora.connect(server.url, api_key="metered", timeout=1) as remote,
        pytest.raises(ManyLoraError, match="over"),
    ):
        remote.generate("a")
    assert metric(server.url, "tenant_generated_tokens_total", "monitor", tenant="metered") == 10
    assert metric(server.url, "tenant_time_to_first_token_seconds_count", "monitor", tenant="metered") == 1

    now, account = 1000, Account(name="a", tokens_per_minute=600)
    rates = TokenRates(lambda: now)
    rates.charge(account, 705)
    with pytest.raises(Refusal) as refusal:
        rates.check(account)
    now += refusal.value.retry_after - 1
    with pytest.raises(Refusal):
        rates.check(account)
    now += 1
    rates.check(account)
    assert now == 1011


def test_a_reload_changes_the_keys_and_a_bad_file_changes_nothing(llm, tmp_path, caplog):
    caplog.set_level("INFO", "manylora")
    (path := tmp_path / "tenants.yaml").write_text("tenants: {old: {api_keys: [old]}}")

    def reload(text, message):
        path.write_text(text)
        server.ask_to_reload()
        wait_until(lambda: message in caplog.messages)
        return [complete(server, key).status_code for key in ("old", "new")]

    with serving(llm, tenants_file=path, metrics_key="monitor") as server:
        assert reload("tenants: {new: {api_keys: [new], weight: 0}}", "the tenants stay as they were") == [200, 401]
        assert reload("tenants: {new: {api_keys: [new]}}", "tenants reloaded") == [401, 200]
        assert {sample.labels.get("tenant") for sample in samples(server.url, "monitor")} == {None, "(none)", "new"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "one field `tenants`"),
        ("a: {api_keys: [hush]}", "one field `tenants`"),
        ("tenants:\n  a:\n\tapi_keys: [hush]", "not valid YAML at line 3"),
        ("tenants: {a: {api_keys: [hush]}, a: {api_keys: []}}", "'a' is given twice"),
        (
            "tenants: {a: {api_keys: [hush]}, b: {api_keys: [hush]}}",
            "tenant 'b': one of its keys belongs to tenant 'a'",
        ),
        ("tenants: {a: {api_keys: [admin]}}", "belongs to the server itself"),
        ("tenants: {a: {api_keys: hush}}", "api_keys must be a list"),
        ("tenants: {a: {api_keys: [hush hush]}}", "without spaces"),
        ("tenants: {a: {api_keys: ['sha256:hush']}}", "64 hexadecimal digits"),
        (f"tenants: {{a: {{api_keys: ['sha256:{hashlib.sha256().hexdigest()}']}}}}", "an empty text"),
        ("tenants: {a: {api_key: [hush]}}", "did you mean api_keys"),
        ("tenants: {a: [hush]}", "expected fields"),
        ("tenants: {007: {api_keys: []}}", "in quotes"),
        ("tenants: {(default): {api_keys: []}}", "expected a name"),
        ("tenants: {a: {api_keys: [], tokens_per_minute: 0}}", "tokens_per_minute is 0"),
        ("tenants: {a: {api_keys: [], manage_adapters: maybe}}", "expected true or false"),
        ("tenants: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_tenants_file_names_its_fault_and_no_key(tmp_path, text, cause):
    (path := tmp_path / "tenants.yaml").write_text(text)
    with pytest.raises(ManyLoraError, match=cause) as refusal:
        Tenants(Settings(model_name="tiny", api_key="admin", tenants_file=path))
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tenants_file_as_editors_save_it(tmp_path, encoding):
    text = (
        "tenants:\r\n  a: &plan\r\n    api_keys: [k]\r\n    weight: 2\r\n  é:\r\n    <<: *plan\r\n    api_keys: [l]\r\n"
    )
    (path := tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
    assert Tenants(Settings(model_name="tiny", tenants_file=path)).identify("Bearer l") == Account(
        name="é", weight=2, adapters=()
    )


def test_a_metrics_key_guards_the_metrics_of_an_open_server(llm):
    with serving(llm, metrics_key="monitor") as server:
        assert [ask(server, key, "GET", "/metrics").status_code for key in (None, "monitor")] == [401, 200]
        assert complete(server, None).status_code == 200


def selectors(node):
    """Each selector in a query, with the labels that it filters or is grouped by."""
    if isinstance(node, promql_parser.VectorSelector):
        return [(node.name, {each.name for each in node.matchers.matchers})]
    inner = [getattr(node, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")] + getattr(
        node, "args", []
    )
    groups = set(node.modifier.labels) if isinstance(node, promql_parser.AggregateExpr) and node.modifier else set()
    return [(name, labels | groups) for each in inner if each for name, labels in selectors(each)]


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(server, monkeypatch):
    dashboard = json.loads((Path(__file__).parents[2] / "launch" / "grafana.json").read_text())
    assert [complete(server, "acme", model=name).status_code for name in ("shared", "absent")] == [200, 404]
    with ThreadPoolExecutor() as pool, held_steps(monkeypatch) as asked:
        pool.submit(complete, server, "acme")
        wait_until(lambda: asked)
        real = {sample.name: {"job", *sample.labels} for sample in samples(server.url, "monitor")}
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        found = selectors(promql_parser.parse(target["expr"].replace("$__rate_interval", "1m")))
        assert found
        for name, labels in found:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels <= real[name], target
    for variable in dashboard["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in real[name]
