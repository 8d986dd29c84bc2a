import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
    from manylora.cluster.ray_session import ray_session

    os.environ["RAY_ADDRESS"] = "local"  # never a developer's running cluster
    with ray_session():
        yield
