"""Runs the programs that are written for a peer, as they are on the peer, and with only their imports changed on Shoal.

A file in `programs/` has one peer's. Each function `program_NAME(folder)` is a program, and returns what it saw, as
JSON. `python -m tests.porting.differential PEER` stores the peer's answers in `recorded/`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.isolation import ENTER
from tests.support import ROOT

HERE = Path(__file__).parent
PEERS = sorted(path.stem for path in (HERE / "programs").glob("*.py"))
PEER_PYTHON = ROOT / ".venv-bench/bin/python"

# The changes that docs/migrating.md lists.
_CHANGES = {
    r"(?m)^( *from )ray( import |\.train|\.tune)": r"\1shoal\2",
    r"(?m)^( *(?:from|import) )transfer_queue": r"\1shoal.queue",
}

_MAIN = """
if __name__ == "__main__":
    import json, os, sys, traceback

    _side, _folder, *_only = sys.argv[1:]
    if _side == "peer":
        import ray

        ray.init(num_cpus=6, object_store_memory=1 << 29, include_dashboard=False, log_to_driver=False)
    _answers = {}
    for _name, _program in list(globals().items()):
        if _name.startswith("program_") and (not _only or _name[8:] in _only):
            os.mkdir(_own := os.path.join(_folder, _name))
            try:
                _answers[_name[8:]] = {"returned": _program(_own)}
            except Exception as _error:
                traceback.print_exc()
                _answers[_name[8:]] = {"raised": type(_error).__name__, "message": str(_error)}
    with open(os.path.join(_folder, "answers.json"), "w") as _file:
        json.dump(_answers, _file)
"""


def source_of(peer):
    return (HERE / "programs" / f"{peer}.py").read_text()


def ported(source):
    for pattern, replacement in _CHANGES.items():
        source = re.sub(pattern, replacement, source)
    return source


def recorded(peer):
    return json.loads((HERE / "recorded" / f"{peer}.json").read_text())


def answers(peer, side, only=()):
    """`side` is "peer" or "shoal". Both run where there is no network, since both may start Ray."""
    python, source = (PEER_PYTHON, source_of(peer)) if side == "peer" else (sys.executable, ported(source_of(peer)))
    with tempfile.TemporaryDirectory(prefix="d", dir="/tmp") as folder:  # short, for the paths of Ray's sockets
        Path(folder, "programs.py").write_text(source + _MAIN)
        environment = os.environ | {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*ENTER, python, "programs.py", side, folder, *only], cwd=folder, env=environment, check=True)
        return json.loads(Path(folder, "answers.json").read_text())


if __name__ == "__main__":
    name, *programs = sys.argv[1:]
    found = (recorded(name) if programs else {}) | answers(name, "peer", programs)
    lines = [f" {json.dumps(program)}: {json.dumps(answer)}" for program, answer in found.items()]
    (HERE / "recorded" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
