"""A real server on a thread of this process, and a way to hold its engine's steps."""

import contextlib
import json
import queue
import signal
import socket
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
        server = Server(lambda: llm._engine, Settings(model_name="tiny", **settings), listener, urls.put)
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


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def samples(url, key=None):
    families = text_string_to_metric_families(http.get(f"{url}/metrics", headers=bearer(key)).raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def metric(url, name, key=None, **labels):
    named = [sample for sample in samples(url, key) if sample.name == f"manylora_{name}"]
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def begin_request(url, body, key=None, missing=0):
    """Sends a completion request on a bare socket, and reads nothing. Its body lacks the last `missing` bytes."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + data[: len(data) - missing])
    return connection
