"""Population-based training."""

import math

import pytest

from shoal import tune
from shoal.errors import ConfigError
from shoal.train import DataParallelTrainer, report
from shoal.tune._population import Population
from tests.support import events
from tests.tune.trials import column, save, saved, train

SLOPES = {"slope": tune.grid_search([1.0, 4.0])}


def climb(config):
    height = float(saved(tune.get_checkpoint(), 0))
    while True:
        height += config["slope"]
        save({"height": height}, height)


def doubling(steps=5, callbacks=(), **options):
    """Every two steps, the poorer of two trials takes the other's height, and twice its slope."""
    options = {"resample_probability": 0, "perturbation_factors": (2, 2), **options}
    scheduler = tune.PopulationBasedTraining(
        "training_iteration", "height", "max", 2, hyperparam_mutations={"slope": tune.uniform(0, 9)}, **options
    )
    return {"scheduler": scheduler, "run": {"stop": {"training_iteration": steps}, "callbacks": callbacks}}


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_synchronous_population_gives_the_same_on_any_cluster(tuner, cluster, tmp_path, cpus):
    grid = tuner(climb, SLOPES, cluster(cpus=cpus), **doubling(synch=True)).fit()
    assert [column(result, "height") for result in grid] == [[1, 2, 16, 24, 32], [4, 8, 12, 16, 40]]
    for read in (grid, tune.ResultGrid.from_path(tmp_path / "sweep")):
        assert [result.config for result in read] == [one.searched for one in read] == [{"slope": 8}, {"slope": 16}]
    first, second = (result.trial_id for result in grid)
    copies = [(event["trial_id"], event["donor"]) for event in events(tmp_path / "sweep", "trial_exploited")]
    assert copies == [(first, second), (second, first)] and not events(tmp_path / "sweep", "trial_lost")


def test_trials_take_turns_and_a_poor_one_goes_back_to_its_donors_time(tuner, cluster):
    poor, good = tuner(climb, SLOPES, cluster(cpus=1), **doubling()).fit()
    assert column(poor, "height") == [1, 2, 3, 4, 16, 24, 32] and column(good, "height") == [4, 8, 12, 16, 20]
    assert column(poor, "training_iteration") == [1, 2, 3, 4, 3, 4, 5]


def test_a_restore_keeps_the_copied_checkpoint_and_the_changed_config(tuner, cluster, tmp_path):
    class StopsAtACopy(tune.Callback):
        def on_event(self, event):
            if event["event"] == "trial_exploited":
                sweep.stop()

    sweep = tuner(climb, SLOPES, pool := cluster(cpus=1), **doubling(3, [StopsAtACopy()], synch=True))
    assert [(result.state, saved(result.checkpoint)) for result in sweep.fit()] == [("stopped", "8.0")] * 2
    grid = tune.Tuner.restore(tmp_path / "sweep", climb, cluster=pool).fit()
    assert [column(result, "height") for result in grid] == [[1, 2, 16], [4, 8, 12]]
    assert [result.config for result in grid] == [{"slope": 8}, {"slope": 4}]


def test_a_restored_population_is_compared_at_the_same_times(tuner, cluster, tmp_path):
    class StopsMidway(tune.Callback):
        def on_trial_result(self, result, **info):
            if result["height"] == 12:
                sweep.stop()

    sweep = tuner(climb, SLOPES, pool := cluster(cpus=1), **doubling(5, [StopsMidway()], synch=True))
    assert [len(result.history) for result in sweep.fit()] == [4, 3]
    grid = tune.Tuner.restore(tmp_path / "sweep", climb, cluster=pool).fit()
    assert [column(result, "height") for result in grid] == [[1, 2, 16, 24, 32], [4, 8, 12, 16, 40]]


def test_each_interval_may_be_a_trainers_run(tuner, cluster):
    def worker(config):
        height = float(saved(config["start"], 0)) + config["slope"]
        save({"height": height}, height)

    def trial(config):
        checkpoint = tune.get_checkpoint()
        while True:
            result = DataParallelTrainer(worker, train_loop_config=config | {"start": checkpoint}).fit()
            tune.report(result.metrics, checkpoint := result.checkpoint)

    grid = tuner(trial, SLOPES, cluster(cpus=2), **doubling(3, synch=True)).fit()
    assert not grid.errors and [column(result, "height") for result in grid] == [[1, 2, 16], [4, 8, 12]]


def test_a_trial_that_cannot_be_copied_or_resumed_is_told_so(tuner, cluster):
    def forgets(config):
        for step in range(9):
            save({"height": step}, step)

    def leaves_it_to_a_trainer(config):
        train(lambda: [report({"height": 0}), save({"height": 1}, "")])

    grid = tuner(forgets, SLOPES, cluster(cpus=1), **doubling(synch=True)).fit()
    assert ["must load get_checkpoint()" in str(error) for error in grid.errors] == [True, True]
    with pytest.raises(ConfigError, match="reported no checkpoint for PopulationBasedTraining"):
        tuner(leaves_it_to_a_trainer, SLOPES, cluster(cpus=1), "other", **doubling()).fit()


def test_values_that_the_space_lacks_are_drawn_from_the_mutations(tuner):
    mutations = {"opt": {"lr": tune.uniform(1, 2), "name": ["sgd"]}, "depth": lambda least=3: least, "kept": [1, 2]}
    scheduler = tune.PopulationBasedTraining(hyperparam_mutations=mutations)
    (result,) = tuner(lambda config: 1, {"kept": 7}, mode="max", scheduler=scheduler).fit()
    assert 1 <= result.config["opt"].pop("lr") <= 2 and result.config == {"kept": 7, "opt": {"name": "sgd"}, "depth": 3}


def test_only_the_poor_copy_and_only_from_the_good():
    settings = tune.PopulationBasedTraining(burn_in_period=70, custom_explore_fn=lambda config: config | {"new": 1})
    population = Population(settings, 0)
    assert [population.is_due(0, time) for time in (69, 70)] == [False, True]
    for number, score in enumerate([5, math.nan, 8, 1, 7, 3, 4, 6]):
        population.score(number, 70, score)
    donors = {number: donor for number in range(8) if (donor := population.donor_for(number)) is not None}
    assert donors.keys() == {1, 3} and set(donors.values()) <= {2, 4}
    assert [population.is_due(0, time) for time in (129, 130)] == [False, True]
    assert population.explore(1, 2, {"old": 1}) == {"old": 1, "new": 1}
    for number in (0, 2, 3, 4, 5, 6):
        population.ended(number)
    assert population.donor_for(1) == 7
