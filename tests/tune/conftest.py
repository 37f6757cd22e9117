import itertools

import pytest

from shoal import tune
from shoal.cluster import LocalCluster
from tests.cluster.conftest import head, on_ray, world  # noqa: F401


@pytest.fixture
def tuner(tmp_path):
    """A tuner whose sweep is in `tmp_path / "sweep"`. Options that are not its own or its run's go to `TuneConfig`."""

    def make(function, space=None, cluster=None, name="sweep", run=(), **options):
        return tune.Tuner(
            function,
            param_space=space,
            tune_config=tune.TuneConfig(**options),
            run_config=tune.RunConfig(name, tmp_path, **dict(run)),
            cluster=cluster,
        )

    return make


@pytest.fixture
def cluster():
    """`cluster(cpus=..., ...)` has that one node. When the test ends, nothing on it may still be reserved."""
    made = []

    def make(cpus=0, gpus=0, **resources):
        made.append(LocalCluster([{"cpus": cpus, "gpus": gpus, "resources": resources}]))
        return made[-1]

    yield make
    assert not list(itertools.chain.from_iterable(one._runtime._pool.slots for one in made))
