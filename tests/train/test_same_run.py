"""A trainer resumes only with the config that its run was started with."""

import json

import pytest

from shoal.errors import ConfigError, RunDirectoryError
from shoal.train import DataParallelTrainer, RunConfig, TrainingFailedError, get_checkpoint
from tests.support import events
from tests.tune.trials import column, save, saved


def count(config):
    for number in range(int(saved(get_checkpoint(), 0)), config["epochs"]):
        save({"score": 1 / config["optimizer"]["lr"]}, number + 1)


@pytest.fixture
def fit(tmp_path):
    def run(epochs, lr, **options):
        config = {"epochs": epochs, "optimizer": {"lr": lr}}
        run_config = RunConfig("run", tmp_path)
        return DataParallelTrainer(count, train_loop_config=config, run_config=run_config, **options).fit()

    return run


def test_another_config_is_refused_unless_its_keys_may_change(fit, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    with pytest.raises(TrainingFailedError):  # It has no results yet, so the config may be mended.
        fit(1, 0)
    checkpoint, before = fit(1, 0.5).checkpoint, contents()
    with pytest.raises(ConfigError) as refusal:
        fit(2, 0.25, may_change=["epochs"])
    assert contents() == before
    assert str(refusal.value).splitlines() == [
        f"{tmp_path}/run holds another run:",
        "  train_loop_config's optimizer/lr was 0.5, and is now 0.25",
        "To resume it, restore these.",
        "To start afresh, give RunConfig a new name.",
        f"To start a new run from its weights, also load {checkpoint.path} in your function when get_checkpoint() "
        "gives none.",
        "If a change is meant, such as more epochs, give the trainer may_change=['epochs', 'optimizer/lr'].",
    ]
    assert column(fit(2, 0.25, may_change=["epochs", "optimizer"]), "score") == [2, 4]
    assert "epochs was 1, and is now 2" in events(tmp_path / "run", "change_allowed")[0]["message"]
    assert column(fit(2, 0.25), "score") == [2, 4]


def test_an_identity_that_is_not_a_trainers_is_left_alone(fit, tmp_path):
    fit(1, 1)
    (path := tmp_path / "run/identity.json").write_text('{"format": 1, "mine": true}')
    with pytest.raises(RunDirectoryError, match=r"no readable identity\.json"):
        fit(1, 1)
    path.write_text(json.dumps({"format": 1, "facts": {"recipe": {"value": "grpo", "shown": "grpo"}}}))
    with pytest.raises(ConfigError, match="holds a run of `shoal grpo`"):
        fit(1, 1)
    with pytest.raises(ConfigError, match="may_change must be a list of keys"):
        fit(1, 1, may_change=True)
