"""The example of docs/recipes.md, as a script with no main guard."""

import re
import subprocess
import sys

from tests.cli.conftest import metrics
from tests.support import ROOT


def test_the_example_runs_as_a_script(policy, tmp_path):
    (code,) = re.findall("```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.S)
    (tmp_path / "train.py").write_text(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(policy)))
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Done. The model is in") == 2 and "step 2/2  loss" in done.stdout
    assert metrics(tmp_path / "runs/sums-rl", "reward/brief")[0] < 0
