"""A check that processes have ended."""

import time

import psutil


def assert_gone(pids):
    deadline = time.monotonic() + 30
    while left := [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)
