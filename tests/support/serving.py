"""A real server on a thread of this process, and a way to hold its engine's steps."""

import contextlib
import queue
import signal
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from manylora.server.running import Server, bind
from manylora.server.settings import Settings
from manylora.worker.runner import Runner

http = httpx.Client(timeout=60, trust_env=False)


@contextlib.contextmanager
def serving(llm, **settings):
    urls = queue.SimpleQueue()
    with bind("127.0.0.1", 0) as listener:
        server = Server(llm._engine, Settings(model_name="tiny", **settings), listener, urls.put)
        thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
        thread.start()
        try:
            server.url = urls.get(timeout=60)
            yield server
        finally:
            server.handle_exit(signal.SIGTERM, None)
            thread.join()


@contextlib.contextmanager
def held_steps(monkeypatch, free=0):
    """Inside, only `free` steps run. Yields the steps that have been asked for."""
    permits, step, asked = threading.Semaphore(free), Runner.step, []

    def step_when_let(self, *arguments):
        asked.append(arguments)
        assert permits.acquire(timeout=60)
        return step(self, *arguments)

    monkeypatch.setattr(Runner, "step", step_when_let)
    try:
        yield asked
    finally:
        permits.release(10**6)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def metric(url, name, **labels):
    families = text_string_to_metric_families(http.get(f"{url}/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"manylora_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
