import os
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if not os.environ.get("MANYLORA_TEST_GPU"):  # then all runs on the CPU, Triton in its interpreter, and gpu/ is skipped
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing, and test processes share the cores

_USING_RAY = ("test_ray", "test_doctor", "test_real_model", "test_exit", "test_gpu_placement")
_LONG = ("test_hosts", "test_triton_compiles", "test_adapter_kinds", "test_families")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its whole language again for every call between kernels. Once per module will do.

    It also works out whether each integer operation overflows, and outside its debug mode drops the answer.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    call, patched = InterpretedFunction.__call__, set()

    def call_once_patched(self, *arguments, **constants):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **constants)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **constants)

    InterpretedFunction.__call__ = call_once_patched


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def llm(zoo):
    """One rank, for tests that leave its adapters as they are."""
    with zoo.engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def ray_cluster():
    from manylora.cluster.deploy.ray_session import ray_session

    os.environ["RAY_ADDRESS"] = "local"  # never a developer's running cluster
    with ray_session():
        yield


@pytest.fixture
def run(monkeypatch, capsys):
    """The `manylora` command, in this process: its status, its output and its messages."""
    from manylora.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["manylora", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, a file's tests stay together with their fixtures, and all that use Ray share one cluster.

    The long groups go first, so that no process is left to finish one of them alone.
    """
    for item in items:
        name = "ray" if item.path.stem.startswith(_USING_RAY) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(item.nodeid.replace("]", "") if "triton_compiles" in name else name))
    items.sort(key=lambda item: not item.path.stem.startswith((*_USING_RAY, *_LONG)))
