import contextlib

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
    for one in made:
        for name in {name for node in one.nodes for name in ("CPU", "GPU", *node.resources)}:
            with contextlib.closing(one.runtime.claim({name: 1})) as claim:
                assert claim.room() == sum(int(node.amount(name)) for node in one.nodes)
