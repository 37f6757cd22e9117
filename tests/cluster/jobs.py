"""Entry points of Ray jobs: `python -m tests.cluster.jobs run|sweep FOLDER`. Each goes on from where it was stopped."""

import functools
import subprocess
import sys
import time
from pathlib import Path

from shoal import tune
from shoal.cluster import RayCluster
from shoal.queue import SampleQueue
from tests.train import toy

GATE = 5  # the step after which a worker waits for the file "open"


def train(config):
    """It has a child of its own. While the file "slow" exists, a save takes as many seconds as that says."""
    slow = Path(config["folder"], "slow")
    toy.at_point("saving", lambda: slow.exists() and time.sleep(float(slow.read_text())))
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)", __name__])
    toy.train(config)


def fit(folder, _=None):
    toy.trainer(folder, 1, function=train, gates={GATE: "open"}, loop={"deterministic": True}).fit()


def main(kind, folder):
    with RayCluster(), SampleQueue.start(1):
        if kind == "run":
            fit(folder)
        else:
            results = tune.Tuner(functools.partial(fit, folder), run_config=tune.RunConfig("sweep", folder)).fit()
            assert not results.errors


if __name__ == "__main__":
    from tests.cluster import jobs  # so that workers import these functions

    jobs.main(sys.argv[1], Path(sys.argv[2]))
