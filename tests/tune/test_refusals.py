"""What Ray Tune has and Shoal lacks is refused by name."""

import pytest

from shoal import tune
from shoal.errors import ConfigError
from shoal.train import DataParallelTrainer


class Stepping(tune.Callback):
    def on_step_begin(self, **info):
        raise AssertionError


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: tune.run, "run"),
        (lambda: tune.Trainable, "Trainable"),
        (lambda: tune.schedulers.PB2, "PB2"),
        (lambda: tune.search.HyperOptSearch, "HyperOptSearch"),
        (lambda: tune.stopper.NoopStopper, "NoopStopper"),
        (lambda: tune.get_context().get_trial_resources, "get_trial_resources"),
        (lambda: tune.Tuner(dict), "Trainable"),
        (lambda: tune.Tuner("PPO"), "'PPO'"),
        (lambda: tune.Tuner(DataParallelTrainer(lambda: None)), "DataParallelTrainer"),
        (lambda: tune.Tuner(print, run_config=tune.RunConfig(callbacks=[Stepping()])), "on_step_begin"),
        (lambda: tune.Tuner.restore("sweep", print, restart_errored=True), "restart_errored"),
        (lambda: tune.with_resources(print, lambda config: {"CPU": 1}), "resources"),
        (lambda: tune.with_resources(print, {"custom_resources": {"disk": 1}}), "custom_resources"),
        (lambda: tune.TuneConfig(reuse_actors=True), "reuse_actors"),
        (lambda: tune.RunConfig(log_to_file=True), "log_to_file"),
        (lambda: tune.FailureConfig(fail_fast="raise"), "fail_fast"),
        (lambda: tune.CheckpointConfig(checkpoint_frequency=2), "checkpoint_frequency"),
        (lambda: tune.schedulers.ASHAScheduler(brackets=2), "brackets"),
        (lambda: tune.MedianStoppingRule(hard_stop=False), "hard_stop"),
        (lambda: tune.OptunaSearch(points_to_evaluate=[{}]), "points_to_evaluate"),
        (lambda: tune.OptunaSearch(metric=["loss", "time"]), "metric"),
        (lambda: tune.loguniform(1, 8, base=2), "base"),
    ],
)
def test_a_refusal_names_the_thing_and_what_to_do(make, name):
    with pytest.raises(ConfigError, match=rf"does not support {name}.*[.:] \w+ \S+"):
        make()


def test_a_value_that_asks_for_what_shoal_does_is_accepted():
    assert tune.TuneConfig(reuse_actors=False, trial_name_creator=None) == tune.TuneConfig()
    assert tune.schedulers.ASHAScheduler(brackets=1).max_t == 100 and tune.ASHAScheduler(brackets=1).max_t is None
    assert not hasattr(tune, "no_such_name") and not hasattr(tune.get_context(), "no_such_name")
