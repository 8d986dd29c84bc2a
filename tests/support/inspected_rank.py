"""A child rank that evaluates an expression for `processes.Inspector` whenever it gets SIGUSR1."""

import ctypes
import json
import os
import signal
import sys
import threading
from pathlib import Path

from manylora.worker.process import run_as_child


def answer_questions(folder):
    while signal.sigwait({signal.SIGUSR1}):
        names = {"ctypes": ctypes, "os": os, "sys": sys, "torch": sys.modules["torch"]}
        try:
            answer = eval((folder / "question").read_text(), names)
        except Exception as error:
            answer = repr(error)
        (folder / "draft").write_text(json.dumps(answer))
        (folder / "draft").rename(folder / "answer")


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})  # later threads inherit this
    threading.Thread(target=answer_questions, args=(Path(os.environ["INSPECTOR_FOLDER"]),), daemon=True).start()
    run_as_child()
