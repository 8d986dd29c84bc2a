"""Ray's placement of GPUs, on a cluster that only claims to have them."""

import json
import os
import secrets
import subprocess
import sys

import pytest

pytestmark = pytest.mark.xdist_group("ray")
PROGRAM = """
import contextlib, json, os, ray
from manylora import ManyLoraError
from manylora.cluster.deploy import ray_launcher
from manylora.cluster.deploy.ray_session import without_cloud_lookup
from manylora.protocol.options import Options

class Reporting(ray_launcher.RankActor):
    def run(self, peers, token, rank, environment, interface):
        return [self.gpus(), environment]

ray_launcher.RankActor = Reporting
(stack := contextlib.ExitStack()).enter_context(without_cloud_lookup())
ray.init("local", num_gpus=3, include_dashboard=False)
launcher = ray_launcher.RayLauncher(Options(tp=2, network_interface="lo"))
launcher.start("token")
report = {"devices": launcher.devices, "ranks": ray.get(launcher._calls)}
for name, options in {"too many": Options(tp=2, pp=2), "taken": Options(tp=2, start_timeout=1)}.items():
    try:
        ray_launcher.RayLauncher(options).start("token")
    except ManyLoraError as error:
        report[name] = str(error)
print(json.dumps(report))
ray.shutdown()
stack.close()
"""


@pytest.mark.thorough
def test_each_rank_gets_a_gpu_of_its_own_and_sees_its_peers():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "4,6,7", "TRITON_INTERPRET": "", "NCCL_IB_HCA": "mlx5_2"}
    environment["TRITON_CACHE_DIR"] = "/shared/triton"
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex()  # or Ray would save one in the home folder
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    report = json.loads(done.stdout.splitlines()[-1])
    assert len({own for own, _ in report["ranks"]} & {"4", "6", "7"}) == 2
    for device, (own, settings) in zip(report["devices"], report["ranks"], strict=True):
        visible = settings["CUDA_VISIBLE_DEVICES"].split(",")
        assert (len(visible), visible[int(device.removeprefix("cuda:"))]) == (2, own)
        assert (settings["NCCL_IB_HCA"], settings["NCCL_SOCKET_IFNAME"]) == ("mlx5_2", "=lo")
        assert settings["TRITON_CACHE_DIR"] == "/shared/triton"
    assert "needs 4 GPUs, but the Ray cluster has 3" in report["too many"]
    assert "no room" in report["taken"]
