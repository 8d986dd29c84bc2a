"""Starts ranks as plain processes, so that NCCL can be tested on a machine that has no Ray."""

import multiprocessing
import socket

import torch.distributed as dist

from manylora.cluster.deploy.launcher import Launcher
from manylora.worker.process import RankActor


class ProcessLauncher(Launcher):
    def __init__(self, options, device):
        size = options.world_size
        self.device, self.threads, self.places = device, (1,) * size, [str(rank) for rank in range(size)]
        self.devices = tuple(f"cuda:{rank}" if device == "cuda" else "cpu" for rank in range(size))
        self.listener, meeting = socket.create_server(("127.0.0.1", 0)), socket.create_server(("127.0.0.1", 0))
        self.store, self.processes = meeting.getsockname(), []
        self.server = dist.TCPStore(
            *self.store, is_master=True, wait_for_workers=False, master_listen_fd=meeting.detach()
        )

    def start(self, token):
        for rank in range(len(self.devices)):
            arguments = (self.listener.getsockname(), token, rank, {"NCCL_SOCKET_IFNAME": "=lo"}, None)
            self.processes.append(multiprocessing.get_context("spawn").Process(target=RankActor().run, args=arguments))
            self.processes[-1].start()

    def accept(self, timeout):
        self.listener.settimeout(timeout)
        try:
            return self.listener.accept()[0]
        except TimeoutError:
            return None

    def stop(self):
        self.listener.close()
        for process in self.processes:
            process.kill()
            process.join()


def use_processes(monkeypatch, device):
    monkeypatch.setattr(
        "manylora.cluster.deploy.startup._choose_launcher", lambda options, _: ProcessLauncher(options, device)
    )
