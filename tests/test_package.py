"""Shoal as a user gets it: installed in a new environment outside the checkout, with no extras."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.conftest import write_sums
from tests.grpo.conftest import VARIETY, policy  # noqa: F401
from tests.support import ROOT, read_lines

# One process runs all of a test's commands, so that they share its imports and its fork server.
COMMANDS = """
import contextlib, io, json, sys
from shoal.cli import main
results = []
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        results.append([main(words), errors.getvalue()])
print(json.dumps(results))
"""


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.packages = folder, Path(sysconfig.get_path("purelib", "venv", {"base": folder}))

    def run(self, program, *words, expect=0):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / program, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done

    def shoal(self, *commands):
        """Returns each command's exit status and standard error."""
        done = self.run("python", "-c", COMMANDS, json.dumps([list(map(str, words)) for words in commands]))
        return json.loads(done.stdout.splitlines()[-1])

    def install(self, *words):
        python = self.folder / "bin/python"
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", *words], env=variables, check=True)

    def link_dependencies(self):
        """Link in what the installed Shoal requires, and nothing else, from the environment of the tests.

        That takes a moment, where pip takes minutes to copy torch. An undeclared dependency is missing all the same.
        """
        (shoal,) = importlib.metadata.distributions(name="shoal", path=[str(self.packages)])
        pending, seen = requirements_of(shoal, ()), set()
        while pending:
            if (requirement := pending.pop()) in seen:
                continue
            seen.add(requirement)
            found = importlib.metadata.distribution(requirement.name)
            assert requirement.specifier.contains(found.version, prereleases=True), f"{requirement}: {found.version}"
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(found.locate_file(name))
            pending += requirements_of(found, requirement.extras)


def requirements_of(distribution, extras):
    return [
        one
        for one in map(Requirement, distribution.requires or ())
        if one.marker is None or any(one.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(
    scope="module", params=["wheel", pytest.param("git", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def installed(request, tmp_path_factory):
    """The install from git has the last commit, and pip fetches its dependencies."""
    environment = Environment(tmp_path_factory.mktemp("environment"))
    if request.param == "wheel":
        environment.install("--no-deps", "--no-index", request.getfixturevalue("wheel"))
        environment.link_dependencies()
    else:  # pip 23.2 refuses such a URL with no host
        environment.install("--constraint", ROOT / "constraints.txt", f"shoal @ git+file://localhost{ROOT}")
    assert str(environment.packages) in environment.run("python", "-c", "import shoal; print(shoal.__file__)").stdout
    return environment


@pytest.fixture
def flags(policy, tmp_path):  # noqa: F811
    return ["--model", policy, "--data", write_sums(tmp_path / "sums.jsonl", 8), "--steps", 2, "--device", "cpu"]


def test_the_wheel_has_every_file_of_the_package(wheel):
    files = (path for path in ROOT.glob("src/shoal/**/*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {str(path.relative_to(ROOT / "src")) for path in files}


def test_the_recipes_and_the_report_run(installed, flags, tmp_path):
    sft = ["sft", *flags, "--out", tmp_path / "sft", "--lora", 2]
    grpo = ["grpo", *flags, "--out", tmp_path / "grpo", "--max-new-tokens", 4]
    grpo += ["--reward", "number", "--reward", VARIETY]
    for code, errors in installed.shoal(sft, grpo):
        assert code == 0, errors
    for out in (tmp_path / "sft", tmp_path / "grpo"):
        installed.run("shoal", "report", out)
        assert len(read_lines(out / "metrics.jsonl")) == 2
        assert (out / "model/model.safetensors").exists() and (out / "report.html").exists()


def test_each_missing_extra_gives_its_own_line(installed, flags, tmp_path):
    needs = {
        "ray": ["--cluster", "ray"],
        "s3": ["--out", "s3://bucket/run"],
        "megatron": ["--engine", "megatron:d1"],
        "swarm": ["--swarm", "new"],
        "tensorboard": ["--report-to", "tensorboard"],
        "wandb": ["--report-to", "wandb"],
    }
    commands = [["sft", *flags, "--out", tmp_path / extra, *words] for extra, words in needs.items()]
    commands.append(["grpo", *flags, "--out", tmp_path / "math", "--reward", "math"])
    for extra, (code, errors) in zip([*needs, "math"], installed.shoal(*commands), strict=True):
        assert code == 2 and f"'shoal[{extra}]'" in errors and "Traceback" not in errors
    calls = {
        "swarm": "from shoal.swarm import HivemindStrategy; HivemindStrategy(8)",
        "cuda": "from shoal._step.offload import memory_saver; memory_saver()",  # which only a GPU would lead to
    }
    for extra, code in calls.items():
        assert f"'shoal[{extra}]'" in installed.run("python", "-c", code, expect=1).stderr
