"""`ElasticLoop` on batches that depend on the model."""

import os
import signal
from pathlib import Path

import pytest
import torch

from shoal.errors import ConfigError, DataError, TrainingFailedError
from shoal.train import BatchSource, ElasticLoop, get_context
from tests.support import events, first_time, status
from tests.train import toy

STEPS, IDLE_STEP = 6, 2


@torch.no_grad()
def play(model, step, game):
    inputs = torch.randn(1, 8, generator=torch.Generator().manual_seed(100 * step + game))
    return [game, inputs[0].tolist(), model(inputs).item() + 1]


def as_tensors(games):
    _, inputs, targets = zip(*games, strict=True)
    return torch.tensor(inputs), torch.tensor(targets), torch.ones(len(games))


def train(config):
    folder = Path(config["folder"])
    model, optimizer, _, _ = toy.build(dropout=0)

    def reach(point, turn):
        if config.get("kill") == point and (turn.index, turn.rank) == (3, 0) and first_time(folder / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    class Games(BatchSource):
        def batch(self, turn):
            reach("batch", turn)
            if turn.index == config.get("refuse"):
                raise DataError("There are no more games.")
            mine = [play(model, turn.index, game) for game in range(turn.rank, 7, turn.world_size)]
            return [] if turn.index == IDLE_STEP else sorted(game for part in turn.gather(mine) for game in part)

        def computed(self, turn):
            reach("computed", turn)

        def evaluate(self, turn):
            reach("evaluate", turn)
            toy.note(folder, "evaluated", index=turn.index)

    for _ in ElasticLoop(model, optimizer, Games(), toy.loss_fn, steps=STEPS, eval_every=3, collate_fn=as_tensors):
        pass
    if get_context().get_world_rank() == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


def assert_trained_plainly(folder):
    model, optimizer, _, _ = toy.build(dropout=0)
    for step in (step for step in range(STEPS) if step != IDLE_STEP):
        total, weight = toy.loss_fn(model, as_tensors([play(model, step, game) for game in range(7)]))
        (total / weight).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.load(folder / "weights.pt"), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("point", ["batch", "computed", "evaluate"])
def test_a_kill_in_any_of_a_sources_calls_leaves_plain_pytorchs_weights(tmp_path, point):
    toy.trainer(tmp_path, 2, function=train, kill=point).fit()
    assert len(events(tmp_path / "run", "worker_lost")) == 1
    assert {note["index"] for note in toy.notes(tmp_path, "evaluated")} == {0, 3, 6}
    assert_trained_plainly(tmp_path)


def test_a_source_that_refuses_has_the_run_saved_first(tmp_path):
    with pytest.raises(TrainingFailedError, match="There are no more games"):
        toy.trainer(tmp_path, 2, function=train, refuse=4).fit()
    assert status(tmp_path / "run")["checkpoints"] == ["step-00000004"]
    toy.trainer(tmp_path, 1, function=train).fit()
    assert_trained_plainly(tmp_path)


@pytest.mark.parametrize("options", [{}, {"steps": 1, "global_batch_size": 4}])
def test_a_source_needs_steps_and_no_batch_size(options):
    model, optimizer, _, _ = toy.build()
    with pytest.raises(ConfigError, match="With a BatchSource, give steps"):
        ElasticLoop(model, optimizer, BatchSource(), toy.loss_fn, **options)
