"""launch/manylora.sbatch under a real Slurm."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from batch_files import REQUESTS, expected_results, read, write
from hosts import ROOT, require_programs, wait_for
from slurm import SCRIPT, slurm_cluster

# The script's own logic needs neither a model nor Ray, which take long to start.
FAKE_RAY = """
echo "$*" >>"ray-$SLURMD_NODENAME"
[[ $SLURMD_NODENAME != "$BROKEN_NODE" ]] || { echo "no room for Ray"; exit 1; }
echo n1:1 >"$RAY_TMPDIR/ray_current_cluster"
exec sleep 600
"""
FAKE_MANYLORA = """
mkdir -p "$MANYLORA_LOG_DIR"
[[ ! $SLURM_RESTART_COUNT ]] || { printf '<%s>' "$@"; echo NCCL WARN >"$MANYLORA_LOG_DIR/rank0.log"; exit 3; }
trap 'sleep 1; echo drained; exit 75' TERM
echo working
while true; do sleep 0.1; done
"""
POST = """
import sys, urllib.request as u
print(u.urlopen(u.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})).read().decode())
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def fakes(tmp_path):
    for name, body in (("ray", FAKE_RAY), ("manylora", FAKE_MANYLORA)):
        (tmp_path / name).write_text(f"#!/bin/bash{body}")
        (tmp_path / name).chmod(0o755)
    return f"{tmp_path}:/usr/bin:/bin"


def ray_processes(slurm):
    return [line for host in slurm.hosts for line in host.processes() if re.search(r"\bray\b|raylet|sleep 600", line)]


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_batch_on_two_nodes_beside_a_server_that_outlives_it(slurm, zoo, llm, tmp_path):
    (folder := tmp_path / "my jobs").mkdir()
    (long_temp := tmp_path / ("t" * 80)).mkdir()
    write(folder / "in.jsonl", REQUESTS)
    engine = (zoo.model, "--adapters", zoo.folder, "--start-timeout=240")
    server = slurm.submit(folder, ["-N1", "-wn1"], ["serve", *engine, "--launcher=ray"])
    files = ("-i", "in.jsonl", "-o", "out.jsonl")
    batch = slurm.submit(folder, ["-N2", "-c2"], ["batch", *engine, "--dp=2", *files], TMPDIR=long_temp)

    batch.wait_for(lambda: "Ray runs on n[1-2], at 10.77.0.1:" in batch.log())
    url_file = folder / f"manylora-{server.number}.url"
    server.wait_for(lambda: "Ray runs on n1" in server.log())
    raylets = [line for line in ray_processes(slurm) if line.split()[0].endswith("/raylet")]
    assert sorted(re.search(r"resource_list=\S*?\bCPU,(\d+)", line)[1] for line in raylets) == ["1", "2", "2"]
    temp_folders = {Path(re.search(r"--temp_dir=(\S+)", line)[1]) for line in raylets}
    assert len(temp_folders) == 3
    assert batch.status() == 0, batch.log()
    assert "on n1)" in batch.log()
    assert "on n2)" in batch.log()
    assert read(folder / "out.jsonl") == expected_results(llm)

    server.wait_for(url_file.exists)
    body = {"model": "wide", **{name: REQUESTS[0][name] for name in ("prompt", "max_tokens", "temperature")}}
    answer = slurm.run(sys.executable, "-c", POST, f"{url_file.read_text().strip()}/v1/completions", json.dumps(body))
    assert json.loads(answer.stdout)["choices"][0]["text"] == expected_results(llm)[0]["text"]
    server.warn()
    assert server.status() == 0, server.log()
    wait_for(lambda: not ray_processes(slurm), lambda: ray_processes(slurm), seconds=20)
    assert not any(path.exists() for path in (url_file, *temp_folders, *folder.glob("*-logs")))


def test_the_warning_drains_and_requeues_and_the_status_is_passed_on(slurm, tmp_path, fakes):
    job = slurm.submit(tmp_path, ["-N2", "-c3", "--gpus-per-node=2"], ["batch", "two words", "$HOME;*", ""], PATH=fakes)
    job.wait_for(lambda: "working" in job.log())
    job.warn()
    assert job.status() == 3
    assert re.search(r"(?s)drained.*requeueing.*<batch><two words><\$HOME;\*><>", job.log())
    logs = tmp_path / f"manylora-{job.number}-logs"
    assert job.log().count(f"the ranks' logs are in {logs}") == 1  # the first run left none
    assert (logs / "rank0.log").exists()
    for node in ("n1", "n2"):
        assert (tmp_path / f"ray-{node}").read_text().count("--num-cpus=3 --num-gpus=2") == 2
    assert not ray_processes(slurm)


@pytest.mark.parametrize(("node", "message"), [("n1", "Ray did not start on n1"), ("n2", "only 1 of 2 nodes joined")])
def test_a_node_on_which_ray_fails_ends_the_job(slurm, tmp_path, fakes, node, message):
    job = slurm.submit(tmp_path, ["-N2"], ["batch"], PATH=fakes, BROKEN_NODE=node)
    assert job.status() == 1
    assert "no room for Ray" in job.log()
    assert message in job.log()
    assert not ray_processes(slurm)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [([], {}, "expected a command"), (["batch"], {}, "with sbatch"), (["batch"], {"SLURMD_NODENAME": "n"}, "the PATH")],
)
def test_misuse_is_explained(arguments, variables, message):
    done = subprocess.run(["/bin/bash", SCRIPT, *arguments], env={"PATH": "/nowhere"} | variables, capture_output=True)
    assert done.returncode == 1
    assert message in done.stderr.decode()


def test_the_scripts_pass_shellcheck():
    require_programs("shellcheck")
    subprocess.run(["shellcheck", SCRIPT, ROOT / ".ci" / "run"], check=True)
