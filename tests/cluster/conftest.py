import contextlib

import pytest

from tests.cluster.slurm import started_slurm
from tests.cluster.slurm_jobs import shoals_processes
from tests.cluster.worlds import LocalWorld, RayWorld, ray_head
from tests.support import wait_for


@pytest.fixture(scope="module")
def head():
    with ray_head() as started:
        yield started


@pytest.fixture
def on_ray(head):
    with contextlib.closing(RayWorld(head)) as world:
        yield world


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.isolated)])
def world(request):
    if request.param == "ray":
        yield request.getfixturevalue("on_ray")
    else:
        with contextlib.closing(LocalWorld()) as local:
            yield local


@pytest.fixture(scope="module")
def slurm_daemons():
    with started_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(slurm_daemons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield slurm_daemons
    slurm_daemons.reset()
    wait_for(lambda: not shoals_processes(), "the jobs' processes to be gone", timeout=60)
