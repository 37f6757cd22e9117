import contextlib

import pytest

from tests.cluster.worlds import LocalWorld, RayWorld, ray_head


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
