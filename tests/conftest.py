import pytest
from hypothesis import HealthCheck, settings

from tests.support import wait_for, worker_processes

settings.register_profile(
    "shoal", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("shoal")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        import torch

        count = marker.args[0] if marker.args else marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} CUDA device(s)")


@pytest.fixture(autouse=True)
def no_worker_is_left_behind():
    yield
    wait_for(lambda: not worker_processes(), "the test's workers to be gone", timeout=10)
