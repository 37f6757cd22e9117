"""`state=`, further sums, `loader_workers=` and `finish()` with an engine."""

import os
import signal

import pytest
import torch

from shoal.errors import ConfigError
from shoal.train import ElasticLoop, get_context, report
from tests.engine import job, reference, support
from tests.support import events, first_time
from tests.train import toy


class Losses:
    def __init__(self):
        self.values = torch.zeros(0, dtype=torch.float64)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def with_sums(logprobs, rows):
    return *reference.cross_entropy(logprobs, rows), {"tokens": sum(len(ids) for ids in rows["input_ids"])}


def train(config):
    folder, losses = config["folder"], Losses()
    engine = support.new_engine(config["model"], config["allocation"])
    options = {"global_batch_size": 6, "micro_batch_size": 3, "steps": 9, "checkpoint_every": 4, "loader_workers": 1}
    options |= {"eval_dataset": job.dataset()[:4], "eval_every": 4, "state": {"losses": losses}}
    loop = ElasticLoop(engine, job.dataset(), with_sums, **options)
    losses.values = torch.ones(1, dtype=torch.float64)  # A change before the first step is kept too.
    for step in loop:
        losses.values = torch.cat([losses.values, torch.tensor([step.loss], dtype=torch.float64)])
        report({"loss": step.loss, "ids": step.sample_ids, "metrics": step.metrics, "eval": step.eval_metrics})
        if get_context().get_world_rank() == 1 and step.index == 1 and first_time(f"{folder}/killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if get_context().get_world_rank() == 1 and step.index == 3:
            loop.finish()
    support.weights(engine)  # The group still works.
    toy.note(folder, "after", losses=losses.values.tolist())


def test_the_state_and_the_sums_survive_a_kill_and_a_rerun_respects_finish(tmp_path, saved):
    def fit(workers, allocation):
        return toy.trainer(tmp_path, workers, function=train, model=saved(), allocation=allocation).fit()

    result, lengths = fit(2, "fsdp:d2"), [len(row["input_ids"]) for row in job.dataset()]
    assert len(events(result.path, "worker_lost")) == 1 and len(result.history) == 4
    for row in result.history:
        assert row["metrics"] == {"tokens": sum(lengths[index] for index in row["ids"])}
    assert [row["eval"] for row in result.history] == [{}, {}, {}, {"tokens": sum(lengths[:4])}]
    assert fit(1, "fsdp").history == result.history
    expected = [1.0, *(row["loss"] for row in result.history)]
    assert [note["losses"] for note in toy.notes(tmp_path, "after")] == [expected] * 3


def test_an_engine_gives_the_sums_of_a_batch_and_takes_no_scaler(saved):
    engine, batch = support.new_engine(saved(), "fsdp"), reference.make_batch(0, rows=8)
    engine.initialize()
    assert engine.train_batch(batch, with_sums)["metrics"] == {"tokens": sum(map(len, batch["input_ids"]))}
    with pytest.raises(ConfigError, match="need no GradScaler"):
        ElasticLoop(engine, job.dataset(), global_batch_size=6, state={"scaler": torch.amp.GradScaler("cpu")})
    engine.destroy()
