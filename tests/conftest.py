import contextlib
import gc
import os
import sys
import warnings
from dataclasses import replace
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Before any AWS library is imported: no test may find real credentials, or reach anything but loopback.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:0",  # the `s3` fixture gives its server's port
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "FSSPEC_CONFIG_DIR": os.devnull,
}
# Without MANYLORA_TEST_GPU, everything runs on the CPU, Triton runs in its interpreter, and GPU tests are skipped.
if not os.environ.get("MANYLORA_TEST_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing, and test processes share the cores

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Removes two costs of Triton's interpreter that do not affect its results.

    The interpreter patches its whole language again for every call between kernels, where once per module will do.
    It also works out whether each integer operation overflows, and drops the answer outside its debug mode.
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
def zoo(tmp_path_factory, pytestconfig):
    from tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"), pytestconfig.cache)


@pytest.fixture(scope="session")
def llm(zoo):
    """An engine of one rank, shared by the tests that leave its adapters unchanged."""
    with zoo.engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def ray_cluster():
    from manylora.cluster.deploy.ray_session import ray_session

    os.environ["RAY_ADDRESS"] = "local"  # never a developer's running cluster
    with ray_session():
        yield


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """An empty cache of downloads. Files that have just been uploaded count as complete."""
    monkeypatch.setenv("MANYLORA_DOWNLOAD_DIR", str(tmp_path / "downloads"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("manylora.storage.remote.QUIET_SECONDS", 0)
    return tmp_path / "downloads"


@pytest.fixture(scope="session")
def s3_server():
    from stores import S3

    with contextlib.closing(S3()) as server:
        yield server


@pytest.fixture
def s3(s3_server, downloads, monkeypatch):
    """moto's server on loopback, with an empty bucket."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    s3_server.reset()
    s3_server.new_bucket()
    return s3_server


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the `manylora` command in this process, and returns its status, its output and its messages."""
    from manylora.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["manylora", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


def pytest_configure(config):
    """Ends a run of the GPU tests that would skip them all, and so look like a pass."""
    if os.environ.get("MANYLORA_TEST_GPU"):
        if problem := _why_no_gpu():
            raise pytest.UsageError(f"the GPU tests found no usable GPU: {problem}")
        config.addinivalue_line("filterwarnings", "default:.* CPUs needed for .*GPU rank")  # that only slows them


def _why_no_gpu():
    import torch

    from manylora.kernels.select import is_interpreting

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} " + ("sees none" if torch.version.cuda else "was built without CUDA")
    if torch.cuda.get_device_capability(0) < (8, 0):
        return f"{torch.cuda.get_device_name(0)} is older than Ampere"
    if is_interpreting():
        return "TRITON_INTERPRET is set, so the kernels would run on the CPU"
    return None if find_spec("triton") else "Triton is not installed"


def pytest_sessionstart(session):
    """Imports bitsandbytes before PEFT does, with the `kernels` package hidden.

    On some CPUs, bitsandbytes would use that package to download a kernel from the hub.
    """
    only_directs_workers = session.config.pluginmanager.has_plugin("dsession")
    if find_spec("bitsandbytes") and not only_directs_workers:
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setitem(sys.modules, "kernels", None)
            import bitsandbytes  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Puts each test in an xdist group, which one worker runs, and orders the groups.

    A group is a file by default, so that module fixtures are built once. All tests on Ray form one group, so that they
    share a cluster and never see each other's processes. That group and the `long` tests' groups go first, or a worker
    would be left to finish one of them alone.
    """
    groups = {item: _group_of(item) for item in items}
    first = {"ray"} | {groups[item] for item in items if item.get_closest_marker("long")}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item]))
    items.sort(key=lambda item: groups[item] not in first)


def _group_of(item):
    if marker := item.get_closest_marker("xdist_group"):
        return marker.args[0]
    return "ray" if "ray_cluster" in item.fixturenames else item.path.stem


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection would walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report their frozen objects as leaks
