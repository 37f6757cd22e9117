"""Workers that hang or compute wrongly, with real processes, against one calm worker."""

import math
import os
import time
from pathlib import Path

import pytest
import torch

from shoal._supervision import watchdog
from shoal.errors import TrainingFailedError
from shoal.train import ElasticLoop, get_context, report
from tests.support import events, first_time
from tests.train import toy


def flip_a_bit(model, optimizer, bit=22):
    model.first.weight.data.view(torch.int32)[3, 3] ^= 1 << bit


def make_a_nan(model, optimizer):
    model.last.weight.data[0, 0] = math.nan


def spoil_a_moment(model, optimizer):
    optimizer.state[model.last.bias]["exp_avg"] += 1


def train(config):
    """`harm` maps a step and a rank to what happens once in that body. It may return how many passes fail."""
    folder, bad_passes = Path(config["folder"]), 0
    model, optimizer, scheduler, dataset = toy.build()

    def loss_fn(model, batch):
        nonlocal bad_passes
        loss, weight = toy.loss_fn(model, batch)
        if model.training and (bad_passes := bad_passes - 1) >= 0:
            loss = loss + (model.last.bias * 0).sqrt().sum()  # The loss stays finite, and its gradient does not.
        return loss, weight

    options = {"global_batch_size": toy.BATCH, "micro_batch_size": 3, "epochs": toy.EPOCHS, "checkpoint_every": 4}
    options |= {"max_grad_norm": 0.5, "eval_dataset": dataset, "eval_every": 7, "scheduler": scheduler}
    for step in ElasticLoop(model, optimizer, dataset, loss_fn, deterministic=config.get("exact", True), **options):
        report({"index": step.index, "loss": step.loss, "ids": step.sample_ids, "eval": step.eval_loss})
        rank = get_context().get_world_rank()
        harm = config["harm"].get((step.index, rank))
        if harm and (config.get("always") or first_time(folder / f"harm-{step.index}-{rank}")):
            bad_passes = harm(model, optimizer) or 0
    if get_context().get_world_rank() == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


def run(folder, calm, workers, harm, **config):
    result = toy.trainer(folder, workers, function=train, harm=harm, **config).fit()
    exact = config.get("exact", True)
    toy.Outcome.of(folder).assert_matches(calm(exact), exact=exact)
    saved = torch.load(f"{result.checkpoint.path}/state.pt")["model"]
    torch.testing.assert_close(saved, toy.Outcome.of(folder).weights, rtol=0, atol=0)
    return [(one["event"], one["step"], one.get("rank")) for one in events(folder / "run") if is_fault(one)]


def is_fault(event):
    """On a busy machine, any worker may be slow."""
    return "cause" in event and event["event"] not in ("recovered", "worker_slow")


@pytest.mark.parametrize(
    ("harm", "step", "found_at"),
    [(flip_a_bit, 5, 6), (flip_a_bit, 7, 8), (flip_a_bit, 14, 15), (spoil_a_moment, 8, 10), (spoil_a_moment, 14, 15)],
    ids=["between saves", "before a save", "at the end", "in the optimizer", "in the optimizer at the end"],
)
def test_rank_0_is_repaired_when_it_differs_from_the_others(tmp_path, calm, harm, step, found_at):
    assert run(tmp_path, calm, 3, {(step, 0): harm}, failure={"max_failures": 0}) == [("worker_corrupt", found_at, 0)]
    assert ("step-00000008" in {one["name"] for one in events(tmp_path / "run", "checkpoint")}) == (step != 7)


def test_weights_that_differ_are_not_evaluated(tmp_path, calm):
    history = toy.trainer(tmp_path, 3, function=train, harm={(5, 0): spoil_a_moment}).fit().history
    assert history == [row | {"eval": None} if row["index"] == 6 else row for row in calm(True).history]


def test_a_worker_that_differs_twice_is_replaced(tmp_path, calm):
    faults = run(tmp_path, calm, 3, {(1, 1): flip_a_bit, (9, 1): flip_a_bit})
    assert faults == [("worker_corrupt", 2, 1), ("worker_corrupt", 10, 1), ("worker_lost", 10, 1)]


@pytest.mark.parametrize(("step", "replayed"), [(1, 2), (7, 4)], ids=["from the start", "from a checkpoint"])
def test_two_workers_that_differ_go_back_to_a_state_on_which_they_agreed(tmp_path, calm, step, replayed):
    assert run(tmp_path, calm, 2, {(step, 0): flip_a_bit}) == [("replicas_differ", step + 1, None)]
    assert events(tmp_path / "run", "recovered")[0]["steps_replayed"] == replayed


def test_of_two_workers_the_one_with_a_nan_is_wrong(tmp_path, calm):
    assert run(tmp_path, calm, 2, {(5, 0): make_a_nan}) == [("nan_recomputed", 6, 0), ("worker_corrupt", 6, 0)]


def test_rounding_is_no_corruption(tmp_path, calm):
    harm = {(step, 1): lambda *state: flip_a_bit(*state, bit=0) for step in range(2, 12)}
    assert run(tmp_path, calm, 2, harm, exact=False) == [("replicas_differ", 3, None)]
    assert [one["steps_replayed"] for one in events(tmp_path / "run", "recovered")] == [0]


def test_two_workers_of_which_one_stays_wrong_are_replaced(tmp_path, calm):
    def flip_if_faulty(model, optimizer):
        if first_time(tmp_path / "faulty"):
            (tmp_path / str(os.getpid())).touch()
        if (tmp_path / str(os.getpid())).exists():
            flip_a_bit(model, optimizer)

    faults = run(tmp_path, calm, 2, {(5, 0): flip_if_faulty}, always=True)
    assert [event for event, *_ in faults] == ["replicas_differ"] * 2 + ["worker_lost"] * 2


def test_a_body_that_changes_one_workers_weights_fails_with_the_cause(tmp_path):
    with pytest.raises(TrainingFailedError, match=r"differ again after each repair\. The loop's body"):
        toy.trainer(tmp_path, 2, function=train, harm={(0, 0): flip_a_bit}, always=True).fit()


def test_a_forward_pass_that_writes_to_its_weights_is_named_and_no_worker_is_blamed(tmp_path):
    def function():
        model = torch.nn.Embedding(8, 4, max_norm=0.1)
        optimizer = torch.optim.SGD(model.parameters())
        list(ElasticLoop(model, optimizer, range(8), lambda m, x: (m(x).sum(), 1), global_batch_size=4))

    result = toy.trainer(tmp_path, 2, function=function).fit()
    (event,) = filter(is_fault, events(result.path))
    assert "forward pass writes to its weights" in event["message"]


@pytest.mark.parametrize("passes", [1, 1000])
def test_one_workers_nan_is_computed_again_on_the_others(tmp_path, calm, exact, passes):
    faults = run(tmp_path, calm, 3, {(5, 2): lambda *_: passes}, exact=exact)
    lasting = [("nan_recomputed", 7, 2), ("worker_lost", 7, 2)] if passes > 1 else []
    assert faults == [("nan_recomputed", 6, 2), *lasting] and not events(tmp_path / "run", "step_skipped")


def spin(*_):
    while True:
        pass


def evaluate_for_long(*_):
    until = time.monotonic() + 4
    while time.monotonic() < until:
        pass


def test_a_hang_is_evicted_by_default_and_a_longer_evaluation_is_not(tmp_path, calm, monkeypatch):
    monkeypatch.setattr(watchdog, "_SHORTEST_LIMIT_S", 2.5)
    monkeypatch.setattr(watchdog, "_MARGIN", 2)
    harm = {(2, 0): evaluate_for_long, (5, 1): lambda model, _: model.register_forward_hook(spin) and None}
    faults = run(tmp_path, calm, 2, harm, failure={"health_check_interval_s": 0.2})
    assert faults == [("group_failed", 6, None), ("worker_evicted", 6, 1)]
    (evicted,), (recovered,) = events(tmp_path / "run", "worker_evicted"), events(tmp_path / "run", "recovered")
    assert "in spin" in evicted["stack"] and recovered["total_s"] >= 2.5 and recovered["micro_batches_kept"] == 2
