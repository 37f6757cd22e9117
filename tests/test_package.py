"""Shoal as a user gets it: in a new environment outside the checkout, with no extras."""

import os
import subprocess
import sys

import pytest

from tests.cli.conftest import write_sums
from tests.grpo.conftest import policy  # noqa: F401
from tests.support import ROOT, read_lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("environment")], check=True)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def run(request, environment, tmp_path_factory):
    """Runs a program of that environment. The install from git has the last commit."""
    folder = tmp_path_factory.mktemp(request.param)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *words, expect=0):
        command = [environment / "bin" / program, *map(str, words)]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done.stdout + done.stderr

    wanted = f"shoal @ git+file://localhost{ROOT}"  # pip 23.2 refuses such a URL with no host
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
        (wanted,) = folder.glob("*.whl")
    run("pip", "uninstall", "--yes", "shoal")
    run("pip", "install", "--constraint", ROOT / "constraints.txt", wanted)
    assert str(environment) in run("python", "-c", "import shoal; print(shoal.__file__)")
    return run


@pytest.fixture
def flags(policy, tmp_path):  # noqa: F811
    return ["--model", policy, "--data", write_sums(tmp_path / "sums.jsonl", 8), "--steps", 2, "--device", "cpu"]


def test_the_recipes_and_the_report_run(run, flags, tmp_path):
    run("shoal", "sft", *flags, "--out", tmp_path / "sft", "--lora", 2)
    run("shoal", "grpo", *flags, "--out", tmp_path / "grpo", "--reward", "number", "--max-new-tokens", 4)
    for out in (tmp_path / "sft", tmp_path / "grpo"):
        run("shoal", "report", out)
        assert len(read_lines(out / "metrics.jsonl")) == 2 and (out / "model/model.safetensors").exists()


def test_each_missing_extra_gives_its_own_line(run, flags, tmp_path):
    needs = {
        "ray": ["--cluster", "ray"],
        "s3": ["--out", "s3://bucket/run"],
        "megatron": ["--engine", "megatron:d1"],
        "swarm": ["--swarm", "new"],
        "tensorboard": ["--report-to", "tensorboard"],
        "wandb": ["--report-to", "wandb"],
    }
    for extra, words in needs.items():
        said = run("shoal", "sft", *flags, "--out", tmp_path / extra, *words, expect=2)
        assert f"'shoal[{extra}]'" in said and "Traceback" not in said
    calls = {
        "swarm": "from shoal.swarm import HivemindStrategy; HivemindStrategy(8)",
        "cuda": "from shoal.engine._offload import memory_saver; memory_saver()",  # which only a GPU would lead to
    }
    for extra, code in calls.items():
        assert f"'shoal[{extra}]'" in run("python", "-c", code, expect=1)
