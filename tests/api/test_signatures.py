"""What an editor, `help` and `inspect` show of the keywords."""

import inspect
import pydoc
import subprocess
import sys

import jedi
import pytest

from shoal import recipes
from shoal.recipes._parse_settings import settings_of
from tests.support import ROOT

CONFIGS = {"sft": recipes.TrainConfig, "dpo": recipes.DPOConfig, "grpo": recipes.GRPOConfig}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_flag_is_a_typed_and_documented_keyword(name):
    function, names = getattr(recipes, name), {*settings_of(CONFIGS[name]), "config", "callbacks", "progress"}
    parameters, shown = inspect.signature(function).parameters, pydoc.render_doc(function)
    assert set(parameters) == names and parameters["batch_size"].annotation is int
    assert [one for one in names if f"    {one}: " not in shown] == [] and "--" not in shown

    source = f"from shoal.recipes import {name}\n{name}("
    (signature,) = jedi.Script(
        source, project=jedi.Project(ROOT / "src"), environment=jedi.InterpreterEnvironment()
    ).get_signatures()
    in_editor = {one.name: one.to_string() for one in signature.params}
    assert set(in_editor) >= names and "The keywords are the flags" in signature.docstring()
    assert "peak learning rate" in in_editor["lr"] and "tuple[int, int]" in in_editor["workers"]
    assert in_editor["schedule"].endswith(f'="{parameters["schedule"].default}"')


def test_importing_the_recipes_loads_nothing_slow():
    code = "import sys; from shoal.recipes import sft, grpo; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {*loaded} & {"torch", "transformers", "pandas", "datasets", "numpy"}
