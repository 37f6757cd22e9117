"""`state=`, further sums, `drop_last=` and BatchNorm's buffers: against plain PyTorch, and under kills."""

import itertools
import math
import os
import runpy
import signal
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from shoal.errors import ConfigError, NonFiniteLossError, TrainingFailedError, UsageError
from shoal.train import BatchSource, ElasticLoop, get_context, report
from shoal.train._driver.rescale_request import rescale
from tests.support import ROOT, events, first_time, fitting, status, wait_for
from tests.train import real_loop, toy
from tests.train.real_loop import MICRO_BATCH, SAMPLES, STEPS, assert_same_bits, final, local_loop
from tests.train.toy import Fault

EXACT = {"deterministic": True}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return real_loop.trainer(folder, 1, loop=EXACT).fit().history, final(folder)


def assert_replicas_agreed(folder):
    by_step = defaultdict(list)
    for note in toy.notes(folder, "step"):
        by_step[note["index"]].append((note["buffers"], note["metrics"]))
    assert len(by_step) == STEPS and all(one == notes[0] for notes in by_step.values() for one in notes)


def test_the_sums_and_the_average_match_plain_pytorch(tmp_path):
    history = real_loop.trainer(tmp_path, 2, noise=0, loop=EXACT).fit().history
    model, optimizer, dataset, average = real_loop.build(noise=0)

    def run(ids):
        """BatchNorm sees one micro-batch at a time, and keeps the statistics of the first."""
        results, kept = [], None
        for start in range(0, len(ids), MICRO_BATCH):
            results.append(real_loop.loss_fn(model, default_collate([dataset[i] for i in ids[start:][:MICRO_BATCH]])))
            kept = kept or [buffer.clone() for buffer in model.buffers()]
        for buffer, value in zip(model.buffers(), kept, strict=True):
            buffer.data = value
        names = {name for *_, sums in results for name in sums}
        return sum(one[0] for one in results), {
            name: sum(int(one[2].get(name, 0)) for one in results) for name in names
        }

    def evaluate():
        model.eval()
        sums = run(list(range(SAMPLES)))[1]
        model.train()
        return sums

    for row in history:
        assert row["initial"] == (evaluate() if row["index"] == 0 else {})
        loss, sums = run(row["ids"])
        optimizer.zero_grad()
        (loss / len(row["ids"])).backward()
        optimizer.step()
        average.update_parameters(model)
        assert row["metrics"] == sums and row["eval"] == (evaluate() if row["index"] % 3 == 2 else {})
    expected = {"model": model.state_dict(), "average": average.state_dict(), "samples": 3 * 36}
    torch.testing.assert_close(final(tmp_path), expected, rtol=0, atol=1e-5)


KILLS = [
    Fault("forward", 1, 1),  # The others keep what they have finished.
    Fault("evaluating", 3, 0),
    Fault("body", 4, 0),  # before it has updated the average
    Fault("reduced", 6, 2),
    Fault("taking", after=3),
]


def test_kills_change_no_bit_of_the_state_or_of_the_sums(tmp_path, undisturbed):
    result = real_loop.trainer(tmp_path, 3, faults=KILLS, loop=EXACT, failure={"max_failures": -1}).fit()
    assert len(list(tmp_path.glob("fault-*"))) == len(KILLS) and result.history == undisturbed[0]
    for rank in range(3):
        assert_same_bits(final(tmp_path, rank), undisturbed[1])
    assert_same_bits(torch.load(f"{result.checkpoint.path}/state.pt")["state"]["average"], undisturbed[1]["average"])


def test_buffers_stay_equal_and_each_sample_counts_once_through_kills_and_resizes(tmp_path):
    run, faults = tmp_path / "run", [Fault("forward", 4, 0), Fault("voted", 5, 1)]
    options = {"faults": faults, "gates": {1: "grown", 6: "shrunk"}, "failure": {"max_failures": -1}}
    with fitting(real_loop.trainer(tmp_path, 2, **options)) as fit:
        wait_for(lambda: status(run)["step"] == 2 or fit.done(), "the first gate")
        rescale(str(run), 3, 3)
        wait_for(lambda: len(toy.notes(tmp_path, "looping")) == 3, "the newcomer")
        (tmp_path / "grown").touch()
        wait_for(lambda: status(run)["step"] == 7 or fit.done(), "the second gate")
        rescale(str(run), 2, 2)
        (tmp_path / "shrunk").touch()
        history = fit.result(120).history
    assert len(list(tmp_path.glob("fault-*"))) == 2
    assert [note["world"] for note in toy.notes(tmp_path, "step") if note["index"] in (0, 6, 8)] == [
        2,
        2,
        3,
        3,
        3,
        2,
        2,
    ]
    assert_replicas_agreed(tmp_path)
    assert_same_bits(final(tmp_path, 0), final(tmp_path, 1))
    assert [row["metrics"]["ids"] for row in history] == [sum(row["ids"]) for row in history]


def test_a_micro_batch_that_is_computed_again_after_a_nan_counts_once(tmp_path):
    def train():
        def flaky(model, batch):
            loss, weight, sums = real_loop.loss_fn(model, batch)
            return loss * math.nan if get_context().get_world_rank() == 1 else loss, weight, sums

        for step in local_loop(flaky, steps=1)[1]:
            report({"counted": step.metrics["ids"], "ids": sum(step.sample_ids)})

    result = toy.trainer(tmp_path, 2, function=train).fit()
    assert events(result.path, "nan_recomputed") and result.metrics["counted"] == result.metrics["ids"]


def test_only_a_loop_with_sums_pays_a_collective_for_them(tmp_path):
    def train():
        from torch.distributed.distributed_c10d import _get_default_group

        def loss_fn(model, batch):
            return real_loop.loss_fn(model, batch)[: 3 if loop.steps_done == 3 else 2]

        loop = local_loop(loss_fn, steps=4)[1]
        for _ in loop:
            report({"collectives": _get_default_group()._get_sequence_number_for_group()})  # noqa: SLF001

    counts = [row["collectives"] for row in toy.trainer(tmp_path, 2, function=train).fit().history]
    # One bucket of gradients, the losses, and BatchNorm's buffers of two types. Gathering the sums takes two more.
    assert [after - before for before, after in itertools.pairwise(counts)] == [4, 4, 6]


def test_a_body_that_raises_half_way_is_run_again_from_the_checkpoint_before(tmp_path, undisturbed):
    def body(loop, step, folder):
        if step.index == 5 and first_time(folder / "raised"):
            wait_for(lambda: events(folder / "run", "checkpoint"), "the checkpoint")
            raise OSError("a flaky disk")

    with pytest.raises(TrainingFailedError, match="a flaky disk"):
        real_loop.trainer(tmp_path, 1, loop=EXACT, body=body).fit()
    assert [event["step"] for event in events(tmp_path / "run", "checkpoint")] == [4]
    for changed, words in [
        ({"state": {"counter": real_loop.Counter()}}, "'average', 'counter' in state=, and now has 'counter'"),
        ({"drop_last": True}, "drop_last was False and is True"),
    ]:
        with pytest.raises(TrainingFailedError, match=words):
            real_loop.trainer(tmp_path, 1, loop=EXACT | changed).fit()
    assert real_loop.trainer(tmp_path, 1, loop=EXACT).fit().history == undisturbed[0]
    assert_same_bits(final(tmp_path), undisturbed[1])


def half_precision():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(16, 4)

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.float16):
            outputs = model(batch)
        return (outputs.float() - 3).square().sum(), len(batch)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
    return model, torch.optim.SGD(model.parameters(), lr=0.02), inputs, loss_fn, scaler


def test_a_scaler_skips_the_steps_and_has_the_scales_of_plain_pytorch_through_a_kill(tmp_path):
    def train():
        *arguments, scaler = half_precision()
        options = {"global_batch_size": 16, "micro_batch_size": 8, "steps": 14, "shuffle": False, "max_grad_norm": 5.0}
        for step in ElasticLoop(*arguments, state={"scaler": scaler}, **options):
            report({"loss": step.loss, "skipped": step.skipped, "scale": scaler.get_scale()})
            if step.index == 7 and get_context().get_world_rank() == 1 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
        toy.note(tmp_path, "scaler", state=scaler.state_dict())

    result = toy.trainer(tmp_path, 2, function=train).fit()
    model, optimizer, inputs, loss_fn, scaler = half_precision()
    for row in result.history:
        optimizer.zero_grad()
        losses = [loss_fn(model, part)[0] / 16 for part in inputs.split(8)]
        for loss in losses:
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
        expected = {"loss": sum(losses).item(), "skipped": not norm.isfinite(), "scale": scaler.get_scale()}
        assert row == pytest.approx(expected, rel=1e-3)
    skipped = [row["skipped"] for row in result.history]
    assert skipped[:4] == [True] * 4 and skipped.count(False) > 4 and not events(result.path, "nan_recomputed")
    assert [note["state"] for note in toy.notes(tmp_path, "scaler")] == [scaler.state_dict()] * 2


def test_a_scaler_loses_one_step_to_a_weight_that_counts_pixels():
    def loss_fn(model, batch):
        return (model.weight.half() * batch.half()).float().sum(), batch.numel()

    model, images, state = (
        nn.Linear(1, 1, bias=False),
        torch.full([8, 256, 256], 0.01),
        {"amp": torch.amp.GradScaler("cpu")},
    )
    loop = ElasticLoop(
        model, torch.optim.SGD(model.parameters()), images, loss_fn, global_batch_size=8, steps=3, state=state
    )
    assert [step.skipped for step in loop] == [True, False, False]


def test_a_scaler_excuses_no_gradient_once_its_scale_is_1_and_is_left_to_the_loop():
    def poisoned(model, batch):
        return real_loop.loss_fn(model, batch)[0] + (model[0].bias * 0).sqrt().sum(), 1

    loop = local_loop(poisoned, state={"scaler": torch.amp.GradScaler("cpu", init_scale=16.0)})[1]
    with pytest.raises(NonFiniteLossError, match="at step index 6"):
        list(loop)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(UsageError, match=r"has called scaler.scale\(\).*Return the loss as it is"):
        list(local_loop(lambda model, batch: (scaler.scale(model(batch[0]).sum()), 1), state={"amp": scaler})[1])


@pytest.mark.parametrize("shuffle", [False, True])
def test_drop_last_leaves_out_the_end_of_each_epoch_but_none_of_an_evaluation(shuffle):
    options = {"steps": None, "epochs": 2, "shuffle": shuffle, "eval_dataset": real_loop.Samples(0)}
    whole = list(local_loop(global_batch_size=15, **options)[1])
    dropped = list(local_loop(global_batch_size=15, drop_last=True, **options)[1])
    assert [len(step.sample_ids) for step in whole] == [15, 15, 6] * 2
    assert [(s.epoch, s.sample_ids) for s in dropped] == [(s.epoch, s.sample_ids) for s in whole if s.weight == 15]
    assert dropped[-1].eval_metrics["ids"] == sum(range(SAMPLES))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": [real_loop.Counter()]}, "state must be a dict"),
        ({"state": {"seen": 0}}, r"state\['seen'\] is a int, which lacks state_dict"),
        ({"state": {1: real_loop.Counter()}}, "must be strings"),
        ({"state": dict.fromkeys("ab", torch.amp.GradScaler("cpu"))}, "GradScalers 'a', 'b'"),
        ({"drop_last": True, "global_batch_size": SAMPLES + 1}, "leaves nothing to train on"),
        ({"drop_last": True, "dataset": BatchSource(), "global_batch_size": None}, "leave out drop_last"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ConfigError, match=words):
        local_loop(**options)


@pytest.mark.parametrize(
    ("sums", "words"),
    [({"each": torch.ones(3)}, "one number as the metric 'each'"), ({0: 1}, "Use a string"), (0.5, "int, float")],
)
def test_bad_sums_are_named(sums, words):
    with pytest.raises(UsageError, match=words):
        list(local_loop(lambda model, batch: (*real_loop.loss_fn(model, batch)[:2], sums))[1])


def test_the_example_classifier_learns_and_a_kill_changes_no_bit_of_its_average(tmp_path):
    train = runpy.run_path(ROOT / "examples/image_classifier.py")["train"]
    calm, killed = train(tmp_path / "calm", 1, kill_at=0), train(tmp_path / "killed", 2, kill_at=20)
    assert "SIGKILL" in events(killed.path, "worker_lost")[0]["message"]
    assert killed.history == calm.history and killed.metrics["held_out_accuracy"] > 0.9
    assert_same_bits(*(torch.load(f"{one.checkpoint.path}/state.pt")["state"] for one in (calm, killed)))
