"""`shoal tune`."""

import contextlib
import io
import json
import re
import tomllib

import pytest
from rich.console import Console

from shoal import tune
from shoal._base import Screen
from shoal.cli._trial_table import SweepDisplay
from shoal.recipes._parse_settings import settings_of
from shoal.recipes._sweep.file import TuneTable, read_sweep
from tests.cli.conftest import metrics
from tests.grpo.conftest import VARIETY, assert_same_weights, policy  # noqa: F401
from tests.support import ROOT, events


@pytest.fixture
def sweep(shoal, model, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(lines, *words, expect=0, model=model):
        (tmp_path / "sweep.toml").write_text(f'model = "{model}"\ndata = "{data.name}"\nout = "out"\n{lines}')
        return shoal("tune", "sweep.toml", *words, expect=expect)

    return run


def test_it_finds_the_model_that_the_best_settings_give_alone(sweep, sft, shoal, data, tmp_path):
    lines = f'device = "cpu"\nsteps = 3\neval_data = "{data.name}"\nlr = {{ grid = [1e-6, 1e-2] }}\n'
    lines += "max_length = { grid = [64, 99999] }"
    done = sweep(lines)
    settings, best = re.search(r"The best trial is .*?:\n(.*)Its model is in (.*)/model\n\Z", done.out, re.S).groups()
    assert tomllib.loads(settings) == {"lr": 1e-2, "max_length": 64}
    assert "2 trials failed" in done.out and "--max-length 99999 is more than" in done.err
    alone = sft("--steps", 3, "--eval-data", data, "--lr", 1e-2, "--max-length", 64)
    losses = {line for line in alone.err.splitlines() if "--max-length 64" in line}
    assert len(losses) == 2 and all(done.err.count(line) == 1 for line in losses)
    recorded = json.loads((tmp_path / "run/identity.json").read_text())["data"][0]["summary"]
    assert f"costs {recorded['lost_target_tokens']:,} of" in alone.err and recorded["truncated"] > 0
    assert_same_weights(best, tmp_path / "run", 1e-4)
    rows = json.loads(shoal("status", "out", "--json").out)["trials"]
    assert rows[1]["eval_loss"] == pytest.approx(metrics(tmp_path / "run", "eval_loss")[-1], abs=1e-4)
    assert shoal("status", "out").out.splitlines()[1].split()[:4] == [rows[1]["trial_id"], "finished", "0.01", "64"]

    record = tmp_path / "out" / "trials" / rows[1]["trial_id"] / "trial.json"  # as if killed just before this
    record.write_text(record.read_text().replace('"finished"', '"running"'))
    assert sweep(lines).out.endswith(done.out[done.out.index("The best") :])
    assert len(events(tmp_path / "out", "trial_started")) == 5 and len(events(best, "run_started")) == 1
    assert "holds another sweep:\n  steps was 3, and is now 4" in sweep(lines.replace("= 3", "= 4"), expect=2).err


def test_grpo_trials_with_samplers_share_the_cpus(sweep, policy, tmp_path):  # noqa: F811
    lines = f'device = "cpu"\nreward = "{VARIETY}"\nsteps = 2\nbatch_size = 2\nmax_new_tokens = 4\nsamplers = 1\n'
    out = sweep(f'{lines}workers = "1:2"\ngroup_size = {{ grid = [2, 3, 4] }}', model=policy).out
    assert [one.state for one in tune.ResultGrid.from_path(tmp_path / "out")] == ["finished"] * 3
    assert re.search(r"with reward .*:\n  group_size = \d\n", out)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("learning_rate = { grid = [1] }", "no setting 'learning_rate'. The nearest is 'lr'"),
        ("lr = { grid = [] }", "lr: grid_search is empty"),
        ("lr = { uniform = [0.1, 0.01] }", "lr: uniform(0.1, 0.01) is reversed"),
        ("lr = { log_uniform = [1, 2] }", "The nearest is 'loguniform'"),
        ("lr = { uniform = [-1, 2] }", "lr must be 0 or more"),
        ("lr = { grid = 3 }", "must be one search"),
        ("batch_size = { uniform = [1, 8] }", "Use randint, grid or choice"),
        ('schedule = { choice = ["cosine", "wavy"] }', "must be one of cosine"),
        ('cluster = { grid = ["local", "ray"] }', "cannot be searched"),
        ("lora_alpha = { grid = [1, 2] }", "--lora-alpha needs --lora"),
        ('eval_data = "nowhere.jsonl"', "nowhere.jsonl does not exist"),
        ("num_samples = 3", "Move it below a line [tune]"),
        ("[tune]\nlr = 1", "Move it above the line [tune]"),
        ("[tune]\nsamples = 3", "The nearest is 'num_samples'"),
        ('[tune]\nmetric = "grad_norm"', 'Add mode = "min" or "max"'),
        ('[tune]\nmetric = "eval_loss"', "needs eval_data"),
        ('eval_data = "sums.jsonl"\n[tune]\nscheduler = "asha"', "Set eval_every"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(sweep, tmp_path, lines, words):
    assert words in sweep(lines, expect=2).err and not (tmp_path / "out").exists()


def test_the_live_table_shows_text_as_text(tmp_path):
    display = SweepDisplay(terminal := Screen())
    terminal.console = Console(file=(screen := io.StringIO()), force_terminal=True, force_interactive=True, width=100)
    with contextlib.closing(display):
        tune.Tuner(
            lambda config: {"score": len(config["name"])},
            param_space={"name": tune.grid_search(["[bold]x\x1b[2J", "y"])},
            tune_config=tune.TuneConfig("score", "max"),
            run_config=tune.RunConfig("sweep", tmp_path, [display]),
        ).fit()
    assert "2 of 2 trials done" in screen.getvalue() and re.search(
        r"finished +\[bold\]x\\x1b\[2J +11", screen.getvalue()
    )


def test_the_example_is_valid_and_the_manual_names_every_setting():
    assert read_sweep(ROOT / "examples" / "sweep.toml", None).tuning.metric == "eval_loss"
    manual = (ROOT / "docs" / "tuning.md").read_text()
    assert [name for name in (*settings_of(TuneTable), *tune.__all__) if f"`{name}" not in manual] == []
