"""Programs for Ray Tune. Each returns only what is the same in every run, so no times, ids or random draws."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, PopulationBasedTraining
from ray.tune.stopper import CombinedStopper, MaximumIterationStopper, TrialPlateauStopper


def fit(folder, trainable, space=None, run=None, **tuning):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(**tuning),
        run_config=tune.RunConfig(name="sweep", storage_path=folder, verbose=0, **run or {}),
    ).fit()


def last(results, *names):
    return [[result.metrics[name] for name in names] for result in results]


def report_with_state(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.json").write_text(json.dumps(state))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def state_of(checkpoint, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, "state.json").read_text())


def climb(config):
    for step in range(1, 1000):
        tune.report({"height": config["slope"] * step})


def program_two_grids(folder):
    space = {"a": tune.grid_search([1, 3]), "b": tune.grid_search([10, 20]), "fixed": "x"}
    results = fit(folder, lambda config: {"score": config["a"] ** 2 - config["b"]}, space)
    return len(results), results.get_best_result(metric="score", mode="min").config, last(results, "score")


def program_distributions(folder):
    space = {
        "lr": tune.loguniform(1e-4, 1e-1),
        "dropout": tune.quniform(0.25, 0.75, 0.25),
        "width": tune.qrandint(32, 128, 32),
        "depth": tune.lograndint(1, 9),
        "shift": tune.qrandn(0, 10, 2),
        "activation": tune.choice(["relu", "tanh"]),
    }

    def trial(config):
        in_range = 1e-4 <= config["lr"] <= 1e-1 and 1 <= config["depth"] < 9
        in_steps = config["dropout"] in (0.25, 0.5, 0.75) and config["width"] % 32 == config["shift"] % 2 == 0
        return {"fits": in_range and in_steps, "kinds": [type(config[name]).__name__ for name in sorted(config)]}

    return last(fit(folder, trial, space, num_samples=2), "fits", "kinds")


def program_dependent_values(folder):
    space = {
        "model": {
            "layers": tune.grid_search([2, 3]),
            "width": tune.sample_from(lambda config: 2 ** config["model"]["layers"]),
        },
        "half": tune.sample_from(lambda spec: spec.config.model.width // 2),
        "seed": tune.sample_from(lambda _: np.random.randint(7, 8)),
    }
    return [result.config for result in fit(folder, lambda config: {"score": 1}, space)]


def program_with_parameters(folder):
    def trial(config, data, offset=0):
        tune.report({"total": float(data.sum()) * config["scale"] + offset})

    trainable = tune.with_parameters(trial, data=np.arange(1000), offset=1)
    (result,) = fit(folder, tune.with_resources(trainable, {"cpu": 1}), {"scale": 2})
    return result.config, result.metrics["total"]


def program_returned_number(folder):
    results = fit(folder, lambda config: (config["x"] - 3) ** 2, {"x": tune.grid_search([1, 4])}, mode="min")
    return results.get_best_result().config, last(results, "_metric")


def program_generator(folder):
    def trial(config):
        for step in range(3):
            yield {"loss": 8 / 2**step}

    (result,) = fit(folder, trial)
    return result.metrics_dataframe["loss"].tolist(), last([result], "training_iteration", "done")


def program_added_fields(folder):
    def trial(config):
        for _ in range(3):
            time.sleep(0.02)
            tune.report({"eval": {"loss": 1}})

    (result,) = fit(folder, trial)
    table = result.metrics_dataframe
    adds_up = abs(table["time_this_iter_s"].sum() - result.metrics["time_total_s"]) < 1e-3
    columns = [table[name].tolist() for name in ("training_iteration", "done", "eval/loss")]
    return columns, bool(adds_up), result.metrics["done"], result.metrics["eval"]


def program_context(folder):
    def objective(config):
        context = tune.get_context()
        return {"id": context.get_trial_id(), "name": context.get_trial_name(), "of": context.get_experiment_name()}

    metrics = fit(folder, objective)[0].metrics
    return metrics["id"] == metrics["trial_id"], metrics["name"].replace(metrics["id"], "ID"), metrics["of"]


def program_done(folder):
    def trial(config):
        for step in range(50):
            tune.report({"step": step, "done": step == 3})

    return last(fit(folder, trial), "step", "done")


def program_stop_at_values(folder):
    stop = {"training_iteration": 6, "height": 10}
    results = fit(folder, climb, {"slope": tune.grid_search([1, 4])}, {"stop": stop})
    return last(results, "training_iteration", "height", "done"), results.num_terminated


def program_stop_function(folder):
    def stop(trial_id, result):
        return result["height"] > 3 * result["config"]["slope"]

    return last(fit(folder, climb, {"slope": 2}, {"stop": stop}), "training_iteration")


def program_own_stopper(folder):
    class GoodEnough(tune.Stopper):
        def __init__(self):
            self.found = False

        def __call__(self, trial_id, result):
            self.found |= result["height"] >= 5
            return self.found

        def stop_all(self):
            return self.found

    space = {"slope": tune.grid_search([1, 2, 3])}
    results = fit(folder, climb, space, {"stop": GoodEnough()}, max_concurrent_trials=1)
    return last([result for result in results if "height" in result.metrics], "height")


def program_plateau(folder):
    stop = CombinedStopper(TrialPlateauStopper("height", num_results=3), MaximumIterationStopper(7))
    return last(fit(folder, climb, {"slope": tune.grid_search([0, 1])}, {"stop": stop}), "training_iteration")


def program_halving(folder):
    scheduler = ASHAScheduler(metric="height", mode="max", max_t=8, grace_period=2, reduction_factor=2)
    space = {"slope": tune.grid_search([3, 1, 2.5, 4])}
    results = fit(folder, climb, space, scheduler=scheduler, max_concurrent_trials=1)
    return last(results, "training_iteration"), results.get_best_result("height", "max").config


def program_halving_by_default(folder):
    results = fit(folder, climb, {"slope": 1}, metric="height", mode="max", scheduler=ASHAScheduler())
    return last(results, "training_iteration")


def program_median_stopping(folder):
    rule = MedianStoppingRule(time_attr="training_iteration", grace_period=3, min_samples_required=2)
    tuning = {"metric": "height", "mode": "max", "scheduler": rule, "max_concurrent_trials": 1}
    results = fit(
        folder, climb, {"slope": tune.grid_search([4, 6, 1, 7])}, {"stop": {"training_iteration": 6}}, **tuning
    )
    return last(results, "training_iteration")


def program_population(folder):
    def trial(config):
        height = state_of(tune.get_checkpoint(), 0)
        while True:
            height += config["slope"]
            report_with_state({"height": height}, height)

    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"slope": tune.uniform(0, 10)},
        resample_probability=0,
        perturbation_factors=(1.5, 1.5),
        synch=True,
    )
    space, run = {"slope": tune.grid_search([1.0, 4.0])}, {"stop": {"training_iteration": 5}}
    results = fit(folder, trial, space, run, metric="height", mode="max", scheduler=scheduler)
    return [(result.config, result.metrics["height"], state_of(result.checkpoint)) for result in results]


def program_best_checkpoints(folder):
    def trial(config):
        for epoch, accuracy in enumerate([0.2, 0.9, 0.5, 0.7]):
            report_with_state({"accuracy": accuracy}, epoch)

    keep = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="accuracy", checkpoint_score_order="max")
    result = fit(folder, trial, run={"checkpoint_config": keep}).get_best_result()
    kept = [(state_of(checkpoint), metrics["accuracy"]) for checkpoint, metrics in result.best_checkpoints]
    return kept, state_of(result.checkpoint), state_of(result.get_best_checkpoint("accuracy", "max"))


def program_retry_from_a_checkpoint(folder):
    def trial(config):
        start = state_of(tune.get_checkpoint(), 0)
        for epoch in range(start, 4):
            report_with_state({"epoch": epoch, "start": start}, epoch + 1)
            if epoch == 1:
                raise RuntimeError("a passing fault")

    results = fit(folder, trial, run={"failure_config": tune.FailureConfig(max_failures=1)})
    return results.num_errors, last(results, "epoch", "start", "training_iteration")


def program_one_trial_fails(folder):
    results = fit(folder, lambda config: {"inverse": 1 / config["x"]}, {"x": tune.grid_search([0, 2])})
    best = results.get_best_result("inverse", "max")
    return results.num_errors, results.num_terminated, "division by zero" in str(results.errors[0]), best.config


def program_fail_fast(folder):
    space, run = {"x": tune.grid_search([0, 1, 2])}, {"failure_config": tune.FailureConfig(fail_fast=True)}
    results = fit(folder, lambda config: {"inverse": 1 / config["x"]}, space, run, max_concurrent_trials=1)
    return results.num_errors, sum("inverse" in result.metrics for result in results)


def program_restore(folder):
    def trial(config):
        if tune.get_checkpoint() is None:
            report_with_state({"resumed": False}, config["x"])
            raise RuntimeError("a passing fault")
        return {"resumed": True, "x": state_of(tune.get_checkpoint())}

    space, path = {"x": tune.grid_search([5])}, f"{folder}/sweep"
    before = tune.Tuner.can_restore(path), fit(folder, trial, space).num_errors, tune.Tuner.can_restore(path)
    results = tune.Tuner.restore(path, trainable=trial, param_space=space, resume_errored=True).fit()
    return before, results.num_errors, last(results, "resumed", "x", "training_iteration")


def program_read_results_later(folder):
    def trial(config):
        return {"loss": config["lr"] * 2}

    first = fit(folder, trial, {"lr": 0.5})
    (again,) = tune.Tuner.restore(first.experiment_path, trainable=trial).get_results()
    one = tune.Result.from_path(first[0].path)
    return [(result.config, result.metrics["loss"]) for result in (again, one)]


def program_tables_and_scopes(folder):
    def trial(config):
        for loss in {"early": [1, 5, 6], "late": [9, 8, 2]}[config["model"]["kind"]]:
            tune.report({"loss": loss})

    results = fit(folder, trial, {"model": {"kind": tune.grid_search(["early", "late"])}}, metric="loss", mode="min")
    best = [results.get_best_result(scope=scope).config for scope in ("last", "all", "avg")]
    tables = results.get_dataframe(), results.get_dataframe(filter_metric="loss", filter_mode="min")
    return best, [table[["config/model/kind", "loss", "training_iteration"]].values.tolist() for table in tables]


def program_callback(folder):
    class Recorder(tune.Callback):
        def __init__(self):
            self.seen = []

        def on_trial_start(self, iteration, trials, trial, **info):
            self.seen.append(["start", trial.config])

        def on_trial_result(self, iteration, trials, trial, result, **info):
            self.seen.append(["result", result["loss"], result["training_iteration"]])

        def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
            self.seen.append(["checkpoint", state_of(checkpoint)])

        def on_trial_complete(self, iteration, trials, trial, **info):
            self.seen.append(["complete", trial.last_result["loss"]])

        def on_experiment_end(self, trials, **info):
            self.seen.append(["end", [trial.status for trial in trials]])

    def trial(config):
        tune.report({"loss": 2})
        report_with_state({"loss": 1}, "weights")

    fit(folder, trial, {"lr": 0.1}, {"callbacks": [recorder := Recorder()]})
    return recorder.seen


def program_file_beside_the_script(folder):
    def trial(config):
        return {"found": Path(os.environ["TUNE_ORIG_WORKING_DIR"], "programs.py").exists()}

    return last(fit(folder, trial), "found")


def program_trainer_in_a_trial(folder):
    from ray import train
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def worker(config):
        for epoch in range(2):
            train.report({"loss": config["lr"] / (epoch + 1), "workers": train.get_context().get_world_size()})

    def trial(config):
        name = f"train-{tune.get_context().get_trial_id()}"
        run = train.RunConfig(name=name, storage_path=folder, callbacks=[TuneReportCallback()])
        scaling = train.ScalingConfig(num_workers=1)
        TorchTrainer(worker, train_loop_config=config, scaling_config=scaling, run_config=run).fit()

    return last(fit(folder, trial, {"lr": 0.5}), "loss", "workers", "training_iteration")


def program_trainable_class(folder):
    class Counter(tune.Trainable):
        def step(self):
            return {"count": self.iteration}

    return last(fit(folder, Counter, run={"stop": {"training_iteration": 2}}), "count")


def program_the_older_entry_point(folder):
    analysis = tune.run(climb, config={"slope": 2}, stop={"height": 4}, storage_path=folder, verbose=0)
    return analysis.trials[0].last_result["height"]
