"""The benchmarks that simulate workers stand on private names, so a change to those can break them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("side", "names"), [("many_workers", ["start", "step", "recovery"]), ("many_clients", ["get", "put", "end"])]
)
def test_a_simulation_runs_and_gives_its_figures(tmp_path, side, names):
    command = [sys.executable, "-m", f"benchmarks.sides.{side}", "16"]
    path = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=120)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(figures[name] > 0 for name in names)


@pytest.mark.slow
def test_the_gpu_experiment_refuses_a_machine_with_no_gpu():
    command = [sys.executable, "-m", "benchmarks", "gpu", "--peer-python", sys.executable]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "needs a GPU, and torch sees none here" in done.stderr
