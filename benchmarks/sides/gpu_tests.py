"""Runs the tests that need a GPU, and starts none after some seconds: `gpu_tests SECONDS`."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from benchmarks.processes import ROOT

# These check the paths that the benchmark then times, so they come first.
_FIRST = ("test_graphs.py", "test_device_waits.py", "test_lm_kernels.py", "test_lm_loss.py", "test_sampler.py")


class Tally:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.outcomes: dict[str, str] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.outcomes = dict.fromkeys((item.nodeid for item in session.items), "left")
        self._session = session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome
        if report.when == "teardown" and time.monotonic() > self._deadline:
            self._session.shouldstop = "The tests' share of the time is over."


def main(seconds: float) -> int:
    figures, tally = Path("figures.json").absolute(), Tally(seconds)
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    files.sort(key=lambda path: _FIRST.index(path.name) if path.name in _FIRST else len(_FIRST))
    os.chdir(ROOT)
    pytest.main(["-q", "--tb=line", "-m", "gpu and not isolated", *map(str, files)], [tally])
    outcomes = list(tally.outcomes.values())
    figures.write_text(json.dumps({name: outcomes.count(name) for name in ("passed", "skipped", "left")}))
    return 1 if "failed" in outcomes or set(outcomes) <= {"left"} else 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))
