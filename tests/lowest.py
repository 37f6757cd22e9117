"""The lowest versions of Ray, torch and transformers that pyproject.toml allows, for `make test-lowest`.

`constraints` prints constraints.txt with those versions. `check` fails unless they are the ones installed.
This runs before anything is installed, so it imports only the standard library.
"""

import argparse
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("ray", "torch", "transformers")


def lowest_versions() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = "\n".join(project["dependencies"] + project["optional-dependencies"]["ray"])
    bounds = dict(re.findall(r"^([\w-]+)(?:\[.*\])?>=([\d.]+)", requirements, re.MULTILINE))
    # The first release that ">=2.11" allows is 2.11.0.
    return {name: bounds[name] + ".0" * (2 - bounds[name].count(".")) for name in PACKAGES}


def print_constraints() -> None:
    lowest = lowest_versions()
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        name = line.partition("==")[0]
        print(f"{name}=={lowest[name]}" if name in lowest else line)


def check() -> None:
    for name, lowest in lowest_versions().items():
        installed = importlib.metadata.version(name)
        if installed.partition("+")[0] != lowest:  # a build may add a label, such as torch's "+cpu"
            sys.exit(f"{name} is {installed}, but the lowest allowed is {lowest}. Delete {sys.prefix} and run again.")
        print(name, installed)


if __name__ == "__main__":
    commands = {"constraints": print_constraints, "check": check}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    commands[parser.parse_args().command]()
