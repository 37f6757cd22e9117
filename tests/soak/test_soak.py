import random
import subprocess
import sys

import pytest

from tests.isolation import obstacle
from tests.soak.jobs import JOBS
from tests.soak.world import plan_of
from tests.support import ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize("job", [pytest.param(name, marks=() if name == "sft" else pytest.mark.slow) for name in JOBS])
def test_a_short_soak_ends_as_the_calm_run_does(job, tmp_path):
    if reason := obstacle():
        pytest.skip(f"cannot make namespaces: {reason}")
    words = ["--job", job, "--episode", "8", "--faults", "1", "--seed", "0", "--keep", tmp_path]
    done = subprocess.run([sys.executable, "-m", "tests.soak", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "equal to the calm run" in done.stdout, done.stdout + done.stderr


def test_a_seed_gives_the_same_faults_again():
    first = plan_of(JOBS["grpo"], 7, 50, 200)
    random.seed(1)
    assert plan_of(JOBS["grpo"], 7, 50, 200) == first != plan_of(JOBS["grpo"], 8, 50, 200)
