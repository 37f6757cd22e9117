import functools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from shoal._supervision import user_function as _function
from shoal.cluster import LocalCluster
from tests.support import wait_for, worker_processes

pytest_plugins = ["pytester", "tests.isolation", "tests.parallel", "tests.promises"]

# By default torch's idle threads spin. When tests share the cores, that makes tiny models up to 25 times slower.
# torch reads this as it is imported, which nothing above does.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A worker imports the test module of its function. These would be half of its time, unless the fork server has them.
_function._WARM_PACKAGES += ("pytest.", "hypothesis.")  # noqa: SLF001
# A shell starts its background jobs with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
    wait_for(lambda: not worker_processes(), "the test's workers to be gone", timeout=60)


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """`calm(exact)` is the outcome of the toy job on one undisturbed worker."""
    from tests.train import toy

    @functools.cache
    def outcome(exact):
        folder = tmp_path_factory.mktemp("calm")
        toy.trainer(folder, 1, cluster=LocalCluster(), loop={"deterministic": exact}).fit()
        return toy.Outcome.of(folder)

    return outcome


@pytest.fixture
def s3(monkeypatch, tmp_path):
    from tests.train.s3 import S3

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with S3().serving(monkeypatch) as server:
        yield server
