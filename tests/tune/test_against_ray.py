"""Shoal's rules beside Ray Tune's own, on the same seeded reports. No cluster is started."""

import bisect
import importlib
import inspect
import numbers
import random
from operator import attrgetter
from types import SimpleNamespace

import pytest

from shoal import tune
from shoal.errors import ConfigError
from shoal.tune._endings import Endings
from shoal.tune._population import Population
from shoal.tune._search import Space

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("ray.tune")


class Trial:
    def __init__(self, number):
        self.number, self.trial_id, self.count, self.step = number, str(number), 0, 0


def compare(generator, ours, theirs):
    """Trials report in a random order, until both rules stop them. Returns how many were stopped early."""
    running, stopped = [Trial(number) for number in range(10)], 0
    while running:
        trial = generator.choice(running)
        trial.count, trial.step = trial.count + 1, trial.step + generator.choice([1, 1, 3])
        value = generator.choice([generator.randint(0, 3), generator.gauss(trial.number % 4, 1)])
        row = {"training_iteration": trial.count, "step": trial.step, "value": value, "done": False}
        stops = bool(ours(trial, row))
        assert stops == bool(theirs(trial, row)), row
        stopped += stops and trial.step < 16
        if stops or trial.step >= 20:
            running.remove(trial)
    return stopped


SETTINGS = {
    "ASHAScheduler": {"grace_period": [1, 2, 2.5], "reduction_factor": [2, 3, 4], "max_t": [16, 100]},
    "MedianStoppingRule": {"grace_period": [0, 1, 4], "min_samples_required": [1, 3]},
    "TrialPlateauStopper": {"std": [0.7, 1.1], "num_results": [2, 4], "metric_threshold": [None, 1.5]},
    "ExperimentPlateauStopper": {"std": [0.2, 0.4], "top": [2, 6], "patience": [0, 1, 5]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_same_trials_stop_at_the_same_reports(theirs, name):
    def one_sweep(generator):
        settings = {key: generator.choice(values) for key, values in SETTINGS[name].items()}
        settings |= {"metric": "value", "mode": generator.choice(["min", "max"])}
        if name.endswith("Stopper"):
            endings = Endings(tune.TuneConfig(), getattr(tune, name)(**settings), 0)
            stopper = getattr(theirs.stopper, name)(**settings)
        else:
            endings = Endings(tune.TuneConfig(scheduler=getattr(tune, name)(time_attr="step", **settings)), None, 0)
            scheduler = getattr(theirs.schedulers, name)(time_attr="step", **settings)

        def they_stop(trial, row):
            if name.endswith("Stopper"):
                return stopper(trial.trial_id, row)
            if trial.count == 1:
                scheduler.on_trial_add(None, trial)
            return scheduler.on_trial_result(SimpleNamespace(get_live_trials=list), trial, row) == "STOP"

        return compare(generator, lambda trial, row: endings.outcome(trial.number, trial.trial_id, row), they_stop)

    assert sum(one_sweep(random.Random(seed)) for seed in range(30)) > 30


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("quniform", (0.2, 1, 0.2)),
        ("qloguniform", (1, 64, 0.5)),
        ("qrandint", (3, 20, 4)),
        ("qrandint", (0, 4)),
        ("lograndint", (1, 20)),
        ("qlograndint", (4, 40, 4)),
        ("randn", (3, 2)),
        ("qrandn", (1, 2, 0.5)),
    ],
    ids=str,
)
def test_a_distribution_is_rays(theirs, name, arguments):
    space = Space({"x": getattr(tune, name)(*arguments)})
    ours = sorted(space.config({"x": (index + 0.5) / 1000})["x"] for index in range(1000))
    drawn = sorted(getattr(theirs, name)(*arguments).sample(size=20_000, random_state=0))
    assert max(abs(bisect.bisect(ours, x) / 1000 - bisect.bisect(drawn, x) / 20_000) for x in ours) < 0.015
    assert isinstance(drawn[0], numbers.Integral) == isinstance(ours[0], int)


def test_a_population_reaches_the_configs_that_rays_does(theirs):
    def mutations(module):
        return {"size": [1, 2, 4, 8], "in": {"count": module.randint(50, 52)}, "rate": lambda: 0.5}

    config = {"size": 1, "in": {"count": 7, "kept": "x"}, "rate": 10.0}
    explore = importlib.import_module("ray.tune.schedulers.pbt")._explore  # noqa: SLF001
    for probability in (0, 0.5):
        settings = tune.PopulationBasedTraining(hyperparam_mutations=mutations(tune), resample_probability=probability)
        population = Population(settings, 0)
        population.times = dict.fromkeys(range(2000), 0)
        ours = {repr(population.explore(number, 0, config)) for number in range(2000)}
        random.seed(0)
        assert ours == {repr(explore(config, mutations(theirs), probability, (1.2, 0.8), None)[0]) for _ in range(2000)}


def test_each_of_rays_names_and_arguments_is_taken_or_refused_by_name(theirs):
    def counterparts():
        for part in ("", ".schedulers", ".stopper", ".search"):
            rays, ours = (importlib.import_module(f"{package}.tune{part}") for package in ("ray", "shoal"))
            for name in rays.__all__:
                if not name.isupper():
                    try:
                        yield getattr(ours, name), getattr(rays, name)
                    except ConfigError as error:
                        assert f"does not support {name}." in str(error)
        yield tune.OptunaSearch, importlib.import_module("ray.tune.search.optuna").OptunaSearch
        for name in ("Tuner.restore", "Tuner.can_restore", "ResultGrid.get_best_result", "ResultGrid.get_dataframe"):
            yield attrgetter(name)(tune), attrgetter(name)(theirs)

    for ours, rays in counterparts():
        if ours not in (tune.ResultGrid, tune.Result):  # Users never construct these.
            for name in inspect.signature(rays).parameters.keys() - inspect.signature(ours).parameters.keys():
                if not name.startswith("_"):
                    with pytest.raises(ConfigError, match=f"does not support {name}="):
                        ours(**{name: "a value"})


def test_rays_own_objects_are_refused(theirs):
    for make, name in [
        (lambda: tune.Tuner(print, param_space={"in": [theirs.quniform(0, 1, 0.1)]}), "sample.Float, .* for in/0"),
        (lambda: tune.Tuner(theirs.with_resources(lambda config: 0, {"CPU": 2})), "with_resources"),
        (lambda: tune.TuneConfig(scheduler=theirs.schedulers.HyperBandScheduler()), "HyperBandScheduler"),
        (lambda: tune.TuneConfig(search_alg=theirs.search.BasicVariantGenerator()), "BasicVariantGenerator"),
        (lambda: tune.RunConfig(stop=theirs.stopper.TimeoutStopper(1)), "TimeoutStopper"),
    ]:
        with pytest.raises(ConfigError, match=f"does not support .*{name}"):
            make()
