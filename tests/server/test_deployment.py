"""The launch files, and the parts of the Ray Serve application that need no cluster."""

import json
import logging
import subprocess
import sys
from collections import Counter

import pytest
import yaml
from hosts import ROOT
from ray.serve.schema import ServeDeploySchema

from manylora import ManyLoraError
from manylora.cli.ray_serve import _command_line, _parse, build
from manylora.server.ray_serve.ingress import routing_key
from manylora.server.ray_serve.routing import ranked_copies
from manylora.server.settings import Settings

LAUNCH = ROOT / "launch"


def test_launch_files_are_written_and_an_edited_one_is_kept(run, tmp_path):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    folder = tmp_path / "new" / "launch"
    assert [run("launch-files", folder)[0] for _ in range(2)] == [0, 0]
    assert contents(folder) == contents(LAUNCH)
    (folder / "Dockerfile").write_text("mine")
    status, _, message = run("launch-files", folder)
    assert (status, "'Dockerfile'" in message, (folder / "Dockerfile").read_text()) == (1, True, "mine")
    assert run("launch-files", folder, "--force")[0] == 0
    assert contents(folder) == contents(LAUNCH)
    assert "cannot write" in run("launch-files", folder / "Dockerfile")[2]


@pytest.mark.parametrize("name", ["ray-serve.yaml", "kuberay.yaml"])
def test_serve_accepts_the_config_and_its_flags(name):
    config = yaml.safe_load((LAUNCH / name).read_text())
    if "spec" in config:
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    ingress = build(application.args)._bound_deployment
    built = {ingress.name, ingress.init_args[0]._bound_deployment.name}
    assert {each.name for each in application.deployments} == built


def test_args_are_the_flags_of_serve(monkeypatch):
    monkeypatch.setenv("MANYLORA_API_KEY", "secret")
    args = {"model": "m", "tensor-parallel-size": 2, "pp": 2, "layer_split": [3, 2], "served_model_name": ["a", "b"]}
    args |= {"adapter": ["x=/x", "y=/y"], "enforce_eager": True, "enable_sleep_mode": False, "kv_cache_bytes": "1MiB"}
    flags, rewritten = _parse(_command_line(args | {"tenants": None}))
    options, settings = flags.options, flags.settings(rewritten)
    assert (options.tp, options.layer_split, options.enforce_eager, options.kv_cache_bytes) == (2, (3, 2), True, 2**20)
    assert (options.launcher, flags.sources) == ("ray", {"x": "/x", "y": "/y"})
    assert (settings.model_names, settings.api_key, settings.allows_sleep) == (("a", "b"), "secret", False)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"model": None}, "(?i)missing argument.*model"),
        ({"host": "0.0.0.0"}, "http_options"),
        ({"adaptors": "/a"}, "--adaptors"),
        ({"tp": "two"}, "--tp"),
        ({"tp": 0}, "tp is 0"),
        ({"max_pending": 0}, "--max-pending"),
        ({"adapter": {"a": "/a"}}, "adapter in args"),
    ],
)
def test_bad_args_are_named(args, cause):
    with pytest.raises(ManyLoraError, match=cause):
        build({"model": "m"} | args)


@pytest.mark.parametrize("name", ["adapter_folders", "allows_uploads", "allows_sleep", "kept_file"])
def test_one_of_several_copies_takes_no_changes(name, tmp_path):
    value = {"adapter_folders": (tmp_path,), "kept_file": tmp_path / "kept"}.get(name, True)
    with pytest.raises(ManyLoraError, match="needs num_replicas: 1"):
        Settings(model_name="m", has_peers=True, **{name: value})


def test_a_request_is_routed_by_the_adapters_that_it_names():
    def key(body):
        return routing_key(json.dumps(body).encode(), ["base"])

    assert key({"model": "a"}) == key({"adapter": "a"}) != key({"model": "b"}) != ""
    assert key({"model": "base", "adapter_mix": {"a": 1, "b": 2}}) == key({"adapter": {"b": 2, "a": 1}}) != ""
    assert {key(body) for body in ({"model": "base"}, {"model": 3}, [], {}, {"adapter": ["a", "b"]})} == {""}
    assert routing_key(b"[" * 100000, []) == routing_key(b"\xff", []) == ""


def test_adapters_keep_their_copy_a_new_copy_takes_its_share_and_a_hot_adapter_spreads():
    def homes(copies):
        return [ranked_copies(f"adapter-{index}", dict.fromkeys(copies, 10))[0] for index in range(1200)]

    moved = [after for before, after in zip(homes("abc"), homes("dcba"), strict=True) if before != after]
    assert set(moved) == {"d"}
    assert all(250 < count < 350 for count in Counter(homes("abcd")).values())
    loads = dict.fromkeys("abcd", 0)
    for count in range(1, 401):
        loads[ranked_copies("hot", loads)[0]] += 1
        assert max(loads.values()) == count if count <= 4 else max(loads.values()) <= 1.25 * count / 4 + 5


def test_a_folder_in_rays_copy_of_a_job_is_warned_of(tmp_path, monkeypatch, caplog):
    (copy := tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    for folder in ("adapters", tmp_path, "s3://bucket/adapters"):
        flags, rewritten = _parse(["m", f"--adapters={folder}"])
        flags.log_notes(rewritten)
    assert [(each.levelno, each.fields["folder"]) for each in caplog.records] == [(logging.WARNING, "adapters")]


@pytest.mark.thorough
def test_the_engine_and_the_server_do_not_import_serve():
    program = "import sys; sys.modules['ray.serve'] = None; import manylora.cli, manylora.llm, manylora.server.running"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
