"""Describes what programs depend on: Python names and arguments, command flags, HTTP routes and metrics.

Run as a script, it records a release, which must come first on the path:

    PYTHONPATH=RELEASE python tests/support/public_interface.py > tests/support/released/interface.json
"""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import httpx
import typer.main
from hosts import wait_for
from prometheus_client.parser import text_string_to_metric_families

from manylora import LLM, AsyncLLM, connect

RELEASED = Path(__file__).with_name("released")
# Beside these modules' `__all__`, callers meet the following as results, or catch them.
_PACKAGES = ("manylora", "manylora.tools")
_OTHER_NAMES = (
    "manylora.client.Client",
    "manylora.errors.EngineError",
    "manylora.errors.UnknownAdapterError",
    "manylora.tools.findings.FileInfo",
    "manylora.tools.findings.ModuleInfo",
)
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__fspath__")


def public_names():
    exported = [f"{package}.{name}" for package in _PACKAGES for name in import_module(package).__all__]
    return sorted([*exported, *_OTHER_NAMES])


def describe_name(path):
    module, _, name = path.rpartition(".")
    value = getattr(import_module(module), name)
    described = {"defined as": f"{value.__module__}.{value.__qualname__}"}
    if not inspect.isclass(value):
        return described | _describe_function(value)
    described["bases"] = {base.__name__: True for base in value.__mro__[1:-1]}
    if issubclass(value, BaseException):
        return described
    described["arguments"] = _describe_arguments(value)
    if dataclasses.is_dataclass(value):
        described["frozen"] = value.__dataclass_params__.frozen
        described["fields"] = {field.name: _show_default(field.default) for field in dataclasses.fields(value)}
    described["methods"] = {
        name: _describe_function(member)
        for name, member in inspect.getmembers(value, inspect.isroutine)
        if not name.startswith("_") or name in _SPECIAL_METHODS
    }
    return described


def _describe_function(function):
    if inspect.isasyncgenfunction(function):
        kind = "async generator"
    else:
        kind = "coroutine" if inspect.iscoroutinefunction(function) else "plain"
    return {"kind": kind, "arguments": _describe_arguments(function)}


def _describe_arguments(function):
    """Returns each argument's kind, position and default, but only as far as a caller can depend on them."""
    described = {}
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {position}" if argument.kind <= argument.POSITIONAL_OR_KEYWORD else ""
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            described[argument.kind.description] = "optional"
        else:
            described[argument.name] = f"{argument.kind.description}{where}, {_show_default(argument.default)}"
    return described


def _show_default(default):
    return (
        "required" if default is inspect.Parameter.empty or default is dataclasses.MISSING else f"default {default!r}"
    )


def describe_attributes(instance):
    """Returns the type of each public attribute and property."""
    members = inspect.getmembers(instance, lambda member: not inspect.isroutine(member))
    return {name: type(member).__name__ for name, member in members if not name.startswith("_")}


def describe_commands():
    root = typer.main.get_command(import_module("manylora.cli").app)
    commands = {"manylora": root} | {f"manylora {name}": command for name, command in root.commands.items()}
    return {name: _describe_flags(command) for name, command in commands.items()}


def _describe_flags(command):
    positional = [each for each in command.params if each.param_type_name == "argument"]
    described = {}
    for each in command.params:
        facts = ["switch" if getattr(each, "is_flag", False) else "value"]
        facts.append("required" if each.required else f"default {each.default!r}")
        if each.multiple or each.nargs == -1:
            facts.append("repeatable")
        if each.envvar:
            facts.append(f"or ${each.envvar}")
        names = [f"argument {positional.index(each)}"] if each in positional else [*each.opts, *each.secondary_opts]
        described |= dict.fromkeys(names, ", ".join(facts))
    return described


def describe_server(url):
    """Returns the routes and the metrics of a server. One request succeeds and one fails, so that all labels show."""
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        body = {"model": http.get("/v1/models").json()["data"][0]["id"], "max_tokens": 2, "ignore_eos": True}
        assert http.post("/v1/completions", json=body | {"prompt": "a"}).status_code == 200
        assert http.post("/v1/completions", json=body | {"prompt": ""}).status_code == 400
        paths = http.get("/openapi.json").json()["paths"]
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    routes = {f"{method.upper()} {path}": True for path, methods in paths.items() for method in methods}
    metrics = {
        sample.name: f"{family.type} with labels {sorted(sample.labels)}"
        for family in families
        for sample in family.samples
    }
    return {"routes": routes, "metrics": metrics}


def describe_engines(model, url):
    """Returns the attributes of an LLM, an AsyncLLM and a client."""

    async def of_async_llm():
        async with AsyncLLM(model) as llm:
            return describe_attributes(llm)

    with LLM(model) as llm, connect(url) as client:
        described = {"LLM": describe_attributes(llm), "Client": describe_attributes(client)}
    return described | {"AsyncLLM": asyncio.run(of_async_llm())}


@contextlib.contextmanager
def _serve_command(model, folder):
    """Runs `manylora serve` in its own process, and yields its URL."""
    url_file = folder / "url"
    command = [sys.executable, "-P", "-m", "manylora", "serve", model, "--port=0", "--url-file", url_file]
    with subprocess.Popen(command, stdout=sys.stderr.fileno()) as server:
        try:
            wait_for(lambda: server.poll() is not None or (url_file.exists() and url_file.read_text()))
            yield url_file.read_text().strip()
        finally:
            server.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, _serve_command(RELEASED / "model", Path(scratch)) as url:
        interface = {"names": {path: describe_name(path) for path in public_names()}, "commands": describe_commands()}
        interface |= {"attributes": describe_engines(RELEASED / "model", url)} | describe_server(url)
    print(json.dumps(interface, indent=1))
