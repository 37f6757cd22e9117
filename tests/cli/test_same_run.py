"""A recipe resumes only the run that it began, and a refusal says how to go on."""

import dataclasses
import functools
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from shoal._data.options import DataOptions
from shoal._lm.weights_fingerprint import fingerprint, sampled_fingerprint
from shoal._runs.run_directory import ErrorStatus, RunDirectory
from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._parse_settings import flag
from shoal.recipes._run.same_run import _advice
from shoal.recipes._sweep.inputs import OPERATIONAL
from shoal.rollouts import parse_rewards, read_code
from tests.cli.conftest import metrics, write_sums
from tests.grpo.conftest import SMALL, fixes_error, flags, grpo, policy  # noqa: F401
from tests.support import ROOT, events

LENGTH = "def score(completions):\n    return [len(one) for one in completions]\n"


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def edit_identity(run, edit):
    identity = json.loads((run / "identity.json").read_text())
    edit(identity)
    (run / "identity.json").write_text(json.dumps(identity))


def test_every_setting_is_either_compared_or_free_to_change():
    """A new setting needs a decision: does another value make another run? docs/resuming.md must then name it."""
    config = GRPOConfig(model="m", data="d", out="o", reward=("exact",))
    compared = {*config.identity(), "model", "data", "dtype", "warmup_steps", "engine", "swarm"}
    compared |= {"swarm_steps", "swarm_lr", "swarm_momentum"}
    through_the_tokens = {field.name for field in dataclasses.fields(DataOptions)} | {"chat_template"}
    through_the_tokens -= {"context", "chosen_column", "rejected_column"}
    free = {*OPERATIONAL, "out", "cluster", "interface", "encrypt_bulk", "steps", "epochs", "samplers", "max_staleness"}
    free |= {"eval_data", "eval_every", "eval_temperature", "swarm_secret_file", "swarm_listen", "swarm_announce"}
    free |= {"swarm_min_peers", "swarm_wait", "swarm_timeout"}
    assert sorted([*compared, *through_the_tokens, *free]) == sorted(vars(config))
    manual = (ROOT / "docs/resuming.md").read_text()
    assert [name for name in compared if f"`{flag(name)}`" not in manual] == []


def test_the_fingerprint_covers_every_byte_of_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal._lm.weights_fingerprint._CHUNK_BYTES", 8)
    monkeypatch.setattr("shoal._lm.weights_fingerprint._READ_BYTES", 4)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"metadata": {}, "weight_map": {"a": "1", "b": "2"}}')
    for name in "12":
        (tmp_path / name).write_bytes(bytes(21))
    seen = {fingerprint(tmp_path)}
    for name in "12":
        for offset in range(21):
            flip(tmp_path / name, offset)
            seen.add(fingerprint(tmp_path))
    assert len(seen) == 43


def test_a_slow_fingerprint_says_what_it_waits_for(model, monkeypatch):
    told, lines = threading.Event(), []
    monkeypatch.setattr("shoal._lm.weights_fingerprint._QUIET_S", 0)
    held_up = functools.partial(ThreadPoolExecutor, initializer=told.wait, initargs=(60,))
    monkeypatch.setattr("shoal._lm.weights_fingerprint.ThreadPoolExecutor", held_up)
    monkeypatch.setattr(
        "shoal._lm.weights_fingerprint._log.warning", lambda text, *values: (lines.append(text % values), told.set())
    )
    fingerprint(model)
    assert lines == [f"Waiting to read all the weights in {model}, by which a run knows its model: 0% so far."]


def test_a_refusal_leaves_the_folder_as_it_was(sft, data, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in (tmp_path / "run").rglob("*")}

    sft("--steps", 1)
    before, other = contents(), write_sums(tmp_path / "other.jsonl", 9, seed=1)
    assert "--data was" in sft("--steps", 2, "--data", other, "--eval-data", data, expect=2).err
    assert contents() == before

    sft("--steps", 1, "--eval-data", data)
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "run/checkpoints").mkdir()
    before = contents()
    assert "no checkpoint left to evaluate" in sft("--steps", 1, "--eval-data", other, expect=2).err
    assert contents() == before


def test_other_weights_another_dtype_and_another_warm_up_are_refused(sft, model, tmp_path, monkeypatch):
    run, base = tmp_path / "run", shutil.copytree(model, tmp_path / "base")
    words = ["--model", base, "--lora", 2, "--steps"]
    sft(*words, 1)
    monkeypatch.setattr("shoal._lm.weights_fingerprint._SAMPLE_BYTES", 1)
    sample = sampled_fingerprint(base)
    flip(base / "model.safetensors", -3)
    assert sampled_fingerprint(base) == sample
    refusal = sft(*words, 2, expect=2).err
    assert re.search(r"--model was \S+base \(weights \w+\), and is now \S+base", refusal)
    assert f"choose a new --out.\nTo start a new run from its weights, also give --model {run}/model." in refusal
    assert "--may-change" not in refusal
    flip(base / "model.safetensors", -3)

    assert "--dtype was float32" in sft(*words, 1, "--dtype", "bf16", expect=2).err
    edit_identity(run, lambda identity: identity.update(steps=2))  # as if it had been stopped on its way there
    refusal = sft(*words, 2, "--dtype", "bf16", "--warmup-steps", 5, expect=2).err
    assert "--dtype was float32, and is now bfloat16\n  --warmup-steps was 0, and is now 5" in refusal
    assert "add --may-change dtype --may-change warmup-steps" in refusal
    assert "already finished" in sft(*words, 1, "--dtype", "fp32").out

    with monkeypatch.context() as other_machine:
        other_machine.setattr("shoal.recipes._run.derived_defaults.choose_dtype", lambda *_: "bfloat16")
        assert "goes on although --dtype was float32, and is now bfloat16" in sft(*words, 2).err
    edit_identity(run, lambda identity: identity.update(auto_dtype=False))  # as if it had been given
    assert "--dtype was bfloat16, and is now float32" in sft(*words, 3, expect=2).err


def test_nothing_is_trained_from_before_the_exported_model(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 2, "--checkpoint-every", 1)
    kept = [run / "metrics.jsonl", run / "model/model.safetensors", run / "status.json"]
    before = [path.read_bytes() for path in kept]
    for lose in (
        lambda: flip(run / "checkpoints/step-00000002/state.pt", 100),
        lambda: flip(run / "checkpoints/step-00000001/state.pt", 100),
        lambda: shutil.rmtree(run / "checkpoints"),
    ):
        lose()
        refusal = sft("--steps", 3, expect=2).err
        assert "no sound checkpoint" in refusal and f"--model {run}/model" in refusal
        assert [path.read_bytes() for path in kept] == before
        kept[2].write_bytes(before[2].replace(b'"finished"', b'"stopped"'))
        assert "already finished" in sft("--steps", 2).out
        kept[2].write_bytes(before[2])


def test_an_unfinished_run_says_how_to_export_its_weights(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 1)
    shutil.rmtree(run / "model")
    assert f"shoal export {run} --to DIR" in sft("--steps", 9, "--lr", 1, expect=2).err
    sft("--steps", 1)
    assert (run / "model/model.safetensors").exists() and metrics(run, "step") == [1]
    (at_a_url := RunDirectory(run)).location = "s3://bucket/run"  # which --model does not take
    assert "--model a folder that you have downloaded s3://bucket/run/model to" in _advice(at_a_url)[1]


def test_a_base_that_names_its_weights_resumes_from_the_first_releases_fingerprint(sft, model, tmp_path):
    run, base = tmp_path / "run", shutil.copytree(model, tmp_path / "base")
    save_file({name: one * 2 for name, one in load_file(base / "model.safetensors").items()}, base / "own.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"transformers_weights": "own.safetensors"}
    (base / "config.json").write_text(json.dumps(config))
    sft("--model", base, "--steps", 1)
    first = sampled_fingerprint(base, standard_names=True)
    assert first != sampled_fingerprint(base)
    edit_identity(run, lambda identity: identity["facts"]["model"].update(value=first))
    assert "already finished" in sft("--model", base, "--steps", 1).out
    edit_identity(run, lambda identity: identity["facts"]["engine"].update(value=True))  # which loaded the other file
    assert "--model has changed" in sft("--model", base, "--steps", 1, "--engine", "fsdp", expect=2).err


def test_grpo_keeps_its_base_and_its_reward(sft, shoal, policy, data, tmp_path):  # noqa: F811
    def on_top(file, steps, *words, expect=0):
        given = ["--model", tmp_path / "run/model", "--data", data, "--out", run, "--device", "cpu", "--lora", 2]
        return shoal("grpo", *given, *SMALL, "--reward", f"{file}:score", "--steps", steps, *words, expect=expect)

    run, a, b = tmp_path / "rl", tmp_path / "a.py", tmp_path / "b.py"
    a.write_text(LENGTH)
    b.write_text(LENGTH.replace("len(", "-len("))
    sft("--model", policy, "--steps", 1, "--lr", 1e-2)
    on_top(a, 1)
    first = load_file(tmp_path / "run/model/model.safetensors")["model.norm.weight"]
    sft("--model", policy, "--steps", 3, "--lr", 1e-2)
    assert not load_file(tmp_path / "run/model/model.safetensors")["model.norm.weight"].equal(first)

    refusal = on_top(b, 2, expect=2).err
    assert re.search(r"another run:\n  the code of --reward was a.py \(code \w+\), and is now b.py .*\nTo", refusal)
    on_top(b, 2, "--may-change", "reward")
    assert load_file(run / "model/model.safetensors")["model.norm.weight"].equal(first)
    assert len(events(run, "change_allowed")) == 1 and "may_change = []" in (run / "config.toml").read_text()
    shutil.rmtree(tmp_path / "run/model")
    assert "already finished" in on_top(b, 2).out


EDITS_ITSELF = """
import os, pathlib, helper

def score(completions):
    import late
    if not (edited := pathlib.Path(__file__).with_name("edited")).exists():
        edited.touch()
        for name in ("helper.py", "late.py"):
            edited.with_name(name).write_text("VALUE = 1000")
        edited.with_name("mine.py").write_text("def score(completions): return [0] * len(completions)")
        os._exit(1)
    return [helper.VALUE + late.VALUE + index % 2 for index, _ in enumerate(completions)]
"""


def test_a_live_run_keeps_the_reward_that_it_started_with(grpo, policy, tmp_path):  # noqa: F811
    for name, text in {"mine.py": EDITS_ITSELF, "helper.py": "VALUE = 1", "late.py": "VALUE = 2"}.items():
        (tmp_path / name).write_text(text)
    words = ["--reward", f"{tmp_path}/mine.py:score", "--reward-workers", 1, "--steps"]
    grpo(*words, 1)
    assert metrics(tmp_path / "run", "reward") == [3.5]
    (shutil.copytree(policy, tmp_path / "base") / "generation_config.json").write_text('{"eos_token_id": 7}')
    refusal = grpo(*words, 2, "--model", tmp_path / "base", expect=2).err
    assert "the code of --reward was" in refusal and "tokens that end a completion of --model was" in refusal


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("DataError", "Rewards failed on most samples: 9 of the last 9. Most often, first took over --reward-timeout."),
        ("DataError", "Rewards failed on each of the first 8 prompts of --eval-data: first raised KeyError."),
        ("ConfigError", "/x/data.py, line 1: the reward does not import: ImportError"),
        ("ConfigError", "/x/shared.py, line 1: first returned 2 values for 4 completions."),
    ],
)
def test_a_rewards_failure_lets_only_that_reward_be_mended(tmp_path, kind, message):
    def read(first="data.py", edited=None):
        for name in (first, "a.py", "shared.py"):
            (tmp_path / name).write_text(f"import shared\nNAME = {name!r}\nMENDED = {name == edited}")
        return read_code(parse_rewards([f"{tmp_path / first}:first", "exact", f"{tmp_path}/a.py:second"]))

    before, error = read().fact, ErrorStatus("", kind, message)
    assert fixes_error(read(edited="data.py"), before, error) and fixes_error(read(edited="shared.py"), before, error)
    assert not fixes_error(read(edited="a.py"), before, error)
    assert not fixes_error(read("other.py"), before, error)
    assert not fixes_error(read(edited="data.py"), before, ErrorStatus("", "OSError", "No space left on device"))


FILES = {
    "reward.py": "import json, helper\nfrom pack import inner\nLIMIT = 3\ndef score():\n    import space.late\n",
    "helper.py": "import importlib, reward\nSCALE = 1\nimportlib.import_module('by_name')\n",
    "by_name.py": "X = 1\n",
    "pack/__init__.py": "X = 1\n",
    "pack/inner.py": "from .deep import X\nY = 1\n",
    "pack/deep.py": "X = 1\n",
    "space/late.py": "X = 1\n",
    "unused.py": "X = 1\n",
}


def code_of(folder, files, spec="trl:{}/reward.py:score"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return read_code(parse_rewards(["exact", spec.format(folder)])).fact.value


def test_a_library_on_the_path_is_not_part_of_a_reward(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "target")
    files = {"reward.py": "import library", "target/library.py": ""}
    assert code_of(tmp_path, files)[0].keys() == {"", "library"}
    assert code_of(tmp_path, {"target/library-1.0.dist-info/RECORD": ""})[0].keys() == {""}


@pytest.mark.parametrize("name", FILES)
def test_a_reward_is_its_file_and_the_modules_of_the_users_that_it_imports(tmp_path, name):
    before = code_of(tmp_path, FILES)
    tidied = f'"""A docstring."""\n# A comment.\n\n{FILES[name].replace(" = 1", "=(1)")}'.replace("'", '"')
    assert code_of(tmp_path / "moved", FILES | {name: tidied}) == before
    assert (code_of(tmp_path, {name: re.sub(r"= \d", "= 7", FILES[name])}) == before) == (name == "unused.py")
