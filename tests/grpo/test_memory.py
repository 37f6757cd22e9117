import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.conftest import metrics
from tests.grpo.conftest import VARIETY
from tests.support import status, wait_for


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("words", [[], ["--samplers", 1, "--kl", 0.1], ["--engine", "fsdp:d2"]], ids=str)
def test_the_memory_of_every_process_is_level_over_300_steps(flags, data, tmp_path, words):
    """With `-s` it prints the growth of each, in MB."""
    run, held = tmp_path / "run", []
    words = [*flags, *words, "--reward", VARIETY, "--steps", 9999, "--lr", 1e-6, "--checkpoint-every", 20]
    words += ["--eval-data", data, "--eval-every", 20]
    with subprocess.Popen([sys.executable, "-m", "shoal", *map(str, words)], stdout=subprocess.DEVNULL) as driver:
        try:
            for step in (50, 350):
                wait_for(lambda step=step: status(run)["step"] >= step, f"step {step}", 600)
                family = [root := psutil.Process(driver.pid), *root.children(recursive=True)]
                held.append({one.pid: one.memory_info().rss / 1e6 for one in family})
        finally:
            driver.send_signal(signal.SIGINT)
    growth = [round(held[1][pid] - before, 1) for pid, before in held[0].items()]
    print(growth)
    assert held[0].keys() == held[1].keys() and max(growth) < 8 and max(metrics(run, "idle_groups")) < 1
