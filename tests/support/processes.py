"""Runs ranks as child processes, on any device and with no Ray, and looks inside them."""

import json
import os
import signal
import time
from pathlib import Path

from manylora.cluster.deploy.process_launcher import ProcessLauncher


def use_processes(monkeypatch, device):
    def launcher(options):
        ranks = range(options.world_size)
        return ProcessLauncher(options, tuple(f"cuda:{rank}" if device == "cuda" else "cpu" for rank in ranks))

    monkeypatch.setattr("manylora.cluster.deploy.startup._choose_launcher", launcher)


class Inspector:
    """Evaluates expressions inside the child ranks that start from now on. inspected_rank.py is the other end."""

    def __init__(self, monkeypatch, folder):
        self._question, self._answer = Path(folder, "question"), Path(folder, "answer")
        monkeypatch.setenv("INSPECTOR_FOLDER", str(folder))
        monkeypatch.setattr("manylora.cluster.deploy.process_launcher._RANK_MODULE", "inspected_rank")

    def evaluate(self, rank, expression):
        """Returns the value, or the repr of the exception."""
        self._answer.unlink(missing_ok=True)
        self._question.write_text(expression)
        os.kill(rank.pid, signal.SIGUSR1)
        while not self._answer.exists():
            time.sleep(0.02)
        return json.loads(self._answer.read_text())
