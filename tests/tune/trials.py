"""What several tests' trials do."""

import tempfile
from pathlib import Path

from shoal import tune
from shoal.train import Checkpoint, DataParallelTrainer, RunConfig, ScalingConfig, report


def train(function, workers=1, config=None, cluster=None, run=(), **scaling):
    return DataParallelTrainer(
        function,
        train_loop_config=config,
        scaling_config=ScalingConfig(workers, **scaling),
        run_config=RunConfig(callbacks=[tune.TuneReportCallback()], **dict(run)),
        cluster=cluster,
    ).fit()


def save(metrics, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").write_text(str(text))
        report(metrics, Checkpoint.from_directory(folder))


def saved(checkpoint, default=None):
    if checkpoint is None:
        return default
    with checkpoint.as_directory() as folder:
        return Path(folder, "state").read_text()


def column(result, name):
    return result.metrics_dataframe[name].tolist()


def reported(metrics):
    """A row without the fields that a sweep adds."""
    added = ("training_iteration", "time_this_iter_s", "time_total_s", "done", "trial_id")
    return {name: value for name, value in metrics.items() if name not in added}
