"""`ElasticLoop.finish`: early stopping that every worker, a restart and a rerun respect."""

import functools

import pytest
import torch

from shoal.errors import UsageError
from shoal.train import get_context
from tests.support import events, first_time
from tests.train import real_loop, toy
from tests.train.toy import Fault


def finish_once(index, ranks, loop, step, folder):
    """A replay does not call it again, so only the run itself can remember."""
    rank = get_context().get_world_rank()
    if step.index == index and rank in ranks and first_time(folder / f"finished-{rank}"):
        loop.finish()


def fit(folder, workers, index, ranks, **config):
    body = functools.partial(finish_once, index, ranks)
    return real_loop.trainer(folder, workers, body=body, failure={"max_failures": -1}, **config).fit()


def assert_ended_for_good(folder, result, steps):
    assert [row["index"] for row in result.history] == list(range(steps))
    saved = torch.load(f"{result.checkpoint.path}/state.pt")
    assert (saved["step"], saved["finished"], saved["state"]["counter"]) == (steps, True, {"samples": 12 * steps})
    assert {(note["steps"], note["samples"]) for note in toy.notes(folder, "after")} == {(steps, 12 * steps)}


@pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all", "one"])
def test_it_ends_the_loop_on_every_worker_and_a_longer_rerun_trains_no_more(tmp_path, ranks):
    result = fit(tmp_path, 2, 3, ranks)  # A regular checkpoint is due at that step too.
    assert_ended_for_good(tmp_path, result, 4)
    assert len(toy.notes(tmp_path, "after")) == 2 and not events(result.path, "recovered")
    assert len(ranks) == 1 or len(events(result.path, "regrouped")) == 1
    before, trained = real_loop.final(tmp_path), len(toy.notes(tmp_path, "step"))

    again = real_loop.trainer(tmp_path, 3, loop={"steps": 20}).fit()
    assert_ended_for_good(tmp_path, again, 4)
    assert len(toy.notes(tmp_path, "step")) == trained and len(events(again.path, "loop_finished")) == 2
    real_loop.assert_same_bits(real_loop.final(tmp_path, 2), before)


@pytest.mark.parametrize(
    ("workers", "caller", "faults"),
    [
        (2, 1, [Fault("body", 2, 1)]),
        (2, 0, [Fault("saving", rank=0)]),
        (1, 0, [Fault("body", 2, 0), Fault("after", after=0)]),
    ],
    ids=["the caller", "the writer", "the only worker, twice"],
)
def test_a_kill_after_the_call_does_not_undo_it(tmp_path, workers, caller, faults):
    result = fit(tmp_path, workers, 2, [caller], faults=faults)
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert_ended_for_good(tmp_path, result, 3)


@pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all", "one"])
def test_a_break_may_follow_it(tmp_path, ranks):
    result = fit(tmp_path, 2, 2, ranks, break_at=2, breakers=ranks)
    assert_ended_for_good(tmp_path, result, 3)
    assert len(toy.notes(tmp_path, "after")) == 2


def test_outside_a_trainer_it_ends_the_loop_and_outside_the_body_it_is_refused():
    _, loop = real_loop.local_loop()
    with pytest.raises(UsageError, match="in the body"):
        loop.finish()
    for step in loop:
        if step.index == 1:
            loop.finish()
    assert loop.steps_done == 2 and not list(loop)
    with pytest.raises(UsageError, match="in the body"):
        loop.finish()
