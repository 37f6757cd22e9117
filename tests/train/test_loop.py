"""What `ElasticLoop` computes, against plain PyTorch, and what it refuses."""

import copy
import functools
import math
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from shoal._step.micro_batches import balance, split_by_tokens
from shoal.errors import ConfigError, NonFiniteLossError, TrainingFailedError, UsageError
from shoal.train import ElasticLoop, LoopHook, get_context, prepare_data_loader, report
from tests.support import events, first_time, wait_for
from tests.train import toy


def plain_pytorch(batches):
    model, optimizer, scheduler, dataset = toy.build(dropout=0)
    losses = []
    for samples in batches:
        optimizer.zero_grad()
        total, weight = toy.loss_fn(model, dataset[samples])
        (total / weight).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append((total / weight).item())
    total, weight = toy.loss_fn(model, dataset[:])
    return model.state_dict(), losses, (total / weight).item()


@pytest.mark.parametrize("workers", [1, 3])
def test_weights_and_losses_match_plain_pytorch(tmp_path, exact, workers):
    toy.trainer(tmp_path, workers, dropout=0, loop={"deterministic": exact}).fit()
    outcome = toy.Outcome.of(tmp_path)
    weights, losses, final = plain_pytorch([row["ids"] for row in outcome.history])
    torch.testing.assert_close(outcome.weights, weights, rtol=0, atol=1e-5)
    assert [row["loss"] for row in outcome.history] == pytest.approx(losses, abs=1e-5)
    assert outcome.history[-1]["eval"] == pytest.approx(final, abs=1e-5)


@pytest.mark.parametrize("reader", [None, "hook", "subclass", "replaced"])
def test_a_fused_adam_steps_with_the_clipped_mean_gradient_and_so_does_code_that_reads_it_first(reader):
    norms = []

    def read(*_):
        norms.append(float(nn.utils.get_total_norm([one.grad for one in model.parameters()])))

    class Reading(torch.optim.AdamW):
        def step(self):
            read()
            super().step()

    (model, _, _, dataset), (plain, *_) = toy.build(dropout=0), toy.build(dropout=0)
    # With a large epsilon, Adam's step depends on the gradient's size.
    optimizer = (Reading if reader == "subclass" else torch.optim.AdamW)(model.parameters(), 0.1, eps=1.0, fused=True)
    expected = torch.optim.AdamW(plain.parameters(), 0.1, eps=1.0)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    if reader == "hook":
        optimizer.register_step_pre_hook(read)
    elif reader == "replaced":
        optimizer.step = functools.wraps(optimizer.step)(lambda step=optimizer.step: read() or step())

    options = {"global_batch_size": 12, "steps": 3, "scheduler": scheduler, "max_grad_norm": 0.01}
    for step in ElasticLoop(model, optimizer, dataset, toy.loss_fn, **options):
        expected.zero_grad()
        total, weight = toy.loss_fn(plain, dataset[step.sample_ids])
        (total / weight).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
        expected.step()

    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    assert norms == pytest.approx([0.01] * 3 if reader else [], rel=1e-4) and not hasattr(optimizer, "grad_scale")


def local_loop(loss_fn=toy.loss_fn, **options):
    model, optimizer, scheduler, dataset = toy.build()
    options = {"global_batch_size": 12, "micro_batch_size": 3, "scheduler": scheduler, **options}
    return model, ElasticLoop(model, optimizer, options.pop("dataset", dataset), loss_fn, **options)


def test_outside_a_trainer_it_gives_the_same_bits_and_leaves_the_process_as_it_was(calm):
    model, loop = local_loop(epochs=3, max_grad_norm=0.5, deterministic=True)
    before = torch.get_rng_state(), random.getstate(), torch.get_num_threads()
    for step in loop:
        report({"loss": step.loss})
        assert (step.epoch, step.world_size, get_context().get_world_rank()) == (step.index // 5, 1, 0)
    torch.testing.assert_close(model.state_dict(), calm(True).weights, rtol=0, atol=0)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1:] == (random.getstate(), torch.get_num_threads())
    assert len(loop) == 15 and not torch.are_deterministic_algorithms_enabled()


def test_random_augmentation_follows_the_seed_and_the_step():
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.full((8,), random.random() + np.random.rand()) + torch.rand(8), torch.zeros(()), torch.ones(())

    first, again, other = ([s.loss for s in local_loop(dataset=Noisy(), steps=3, seed=seed)[1]] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("scales", [[1e12] * 4, [1e-7] * 4, [1, 1e9, 1e9, 1e8]], ids=["huge", "tiny", "leap"])
def test_fixed_point_sums_follow_the_size_of_the_gradient(scales):
    norms = {}
    for exact in (False, True):
        position = 0

        def scaled(model, batch):
            loss, weight = toy.loss_fn(model, batch)
            return loss * scales[position], weight  # noqa: B023

        norms[exact] = []
        for step in local_loop(scaled, steps=4, deterministic=exact)[1]:
            norms[exact].append(step.grad_norm)
            position += 1
    assert norms[True] == pytest.approx(norms[False], rel=1e-4)


@pytest.mark.parametrize("poison", ["loss", "gradient", "weight"])
def test_a_bad_step_never_reaches_the_weights(exact, poison, caplog):
    bad = False

    def poisoned(model, batch):
        loss, weight = toy.loss_fn(model, batch)
        if bad and poison == "gradient":
            loss = loss + (model.last.bias * 0).sqrt().sum()
        return loss * (math.nan if bad and poison == "loss" else 1), weight * (not bad or poison != "weight")

    model, loop = local_loop(poisoned, steps=4, deterministic=exact)
    states, skipped = [], []
    for step in loop:
        states.append(copy.deepcopy(model.state_dict()))
        skipped.append(step.skipped)
        bad = step.index == 0
    assert skipped == [False, True, False, False] and "Step index 1 was skipped" in caplog.text
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert all(value.isfinite().all() for value in states[-1].values())


def test_a_loss_that_stays_non_finite_ends_the_run():
    model, loop = local_loop(lambda model, batch: (toy.loss_fn(model, batch)[0] * math.inf, 1))
    with pytest.raises(NonFiniteLossError, match=r"3 steps in a row.*Lower the learning rate"):
        list(loop)
    torch.testing.assert_close(model.state_dict(), toy.build()[0].state_dict(), rtol=0, atol=0)


def test_parameters_whose_gradients_share_memory_each_get_their_own(exact):
    model = nn.ParameterList([torch.zeros(4), torch.zeros(4)])

    def loss_fn(model, batch):
        return ((model[0][None] + model[1][None]) * batch).sum(), 1

    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    list(ElasticLoop(model, optimizer, torch.full((8, 4), 3.0), loss_fn, global_batch_size=8, deterministic=exact))
    assert [one.tolist() for one in model] == [[-3.0] * 4] * 2


def test_a_buffer_may_get_its_shape_in_the_first_forward_pass(exact):
    model = nn.Linear(4, 1)
    model.register_buffer("seen", torch.zeros(0))

    def loss_fn(model, batch):
        model.seen = model.seen if len(model.seen) else torch.ones(4)
        return model(batch * model.seen).sum(), 1

    optimizer = torch.optim.SGD(model.parameters())
    list(ElasticLoop(model, optimizer, torch.ones(8, 4), loss_fn, global_batch_size=4, deterministic=exact))
    assert model.seen.tolist() == [1] * 4


def awkward(config):
    """Unseeded, with BatchNorm, a frozen layer, a strided weight, a sparse gradient and an outside parameter."""
    convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    frozen, table = nn.Linear(3, 1).requires_grad_(False), nn.Embedding(20, 1, sparse=True)
    model = nn.ModuleList([nn.Sequential(convolution, nn.BatchNorm2d(3), nn.Flatten(), frozen), table])
    gain = nn.Parameter(torch.randn(()))
    optimizer = torch.optim.Adam([*model.parameters(), gain], lr=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 20))
    dataset = [(torch.full((2, 2, 2), index / 10), index) for index in range(20)]

    def loss_fn(model, batch):
        return (gain * model[0](batch[0]) + model[1](batch[1]) - 1).square().sum(), len(batch[0])

    options = {"global_batch_size": 10, "micro_batch_size": 5, "steps": 6, "scheduler": scheduler}
    for step in ElasticLoop(model, optimizer, dataset, loss_fn, **options):
        if step.index == 2 and get_context().get_world_rank() == 0 and first_time(f"{config['folder']}/killed"):
            os._exit(3)
    torch.save({**model.state_dict(), "gain": gain}, f"{config['folder']}/{get_context().get_world_rank()}.pt")


def test_every_worker_ends_with_the_same_parameters_and_buffers(tmp_path):
    result = toy.trainer(tmp_path, 3, function=awkward).fit()
    states = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    assert states[0]["0.1.num_batches_tracked"] in (6, 7)  # 7 if one survivor had both micro-batches of a step
    assert torch.load(f"{result.checkpoint.path}/state.pt", weights_only=True)["step"] == 6
    assert "2 micro-batches for 3 workers" in events(result.path, "workers_idle")[0]["message"]


def overlapping(config):
    model, order = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(2))), []
    toy.at_point("reducing", lambda tensor: tensor.dtype == torch.float32 and order.append("reduce"))
    model[0].weight.register_hook(lambda _: order.append("first layer's gradient"))
    dataset, optimizer = torch.randn(4, 2048), torch.optim.SGD(model.parameters())
    for _ in ElasticLoop(model, optimizer, dataset, lambda m, b: (m(b).sum(), 1), global_batch_size=4):
        report({"order": order})


def test_reduction_starts_during_the_last_backward_pass_and_no_earlier(tmp_path):
    order = toy.trainer(tmp_path, 2, function=overlapping).fit().metrics["order"]
    assert order[:4] == ["first layer's gradient", "reduce", "first layer's gradient", "reduce"]


def breaking(config):
    _, loop = local_loop(epochs=3)
    for step in loop:
        report({"index": step.index})
        if step.index == 4 and get_context().get_world_rank() in config["ranks"]:
            break
    toy.note(config["folder"], "after", index=step.index)


@pytest.mark.parametrize("ranks", [[0, 1, 2], [0], [2]])
def test_a_break_on_any_rank_ends_the_loop_for_all(tmp_path, ranks):
    result = toy.trainer(tmp_path, 3, function=breaking, ranks=ranks).fit()
    assert result.metrics == {"index": 4} and result.checkpoint.path.endswith("step-00000005")
    assert [note["index"] for note in toy.notes(tmp_path, "after")] == [4, 4, 4]


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                master = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(master.sub_(parameter.grad, alpha=1e-2))


def thawing(config):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).bfloat16(), torch.randn(32, 8).bfloat16()
    model[0].requires_grad_(False)
    optimizer = MasterWeights(model.parameters())

    def loss_fn(model, batch):
        return (model(batch) - 1).square().sum(), len(batch)

    options = {"global_batch_size": 8, "steps": 12, "checkpoint_every": 5, "deterministic": True}
    for step in ElasticLoop(model, optimizer, inputs, loss_fn, **options):
        if step.index == 4:
            model[0].requires_grad_(True)
        if step.index == 7 and config["dies"] and first_time(f"{config['folder']}/struck"):
            wait_for(lambda: events(f"{config['folder']}/run", "checkpoint"), "the checkpoint")
            os._exit(1)
    report({"masters": [optimizer.state[parameter]["master"] for parameter in model.parameters()]})


def test_a_thawed_layer_and_wider_optimizer_state_survive_a_replay(tmp_path):
    calm, rough = (toy.trainer(tmp_path / str(dies), 1, function=thawing, dies=dies).fit() for dies in (False, True))
    assert rough.metrics == calm.metrics and "step-00000005" in events(rough.path, "regrouped")[-1]["message"]


def raising(config):
    model, loop = local_loop(epochs=3, max_grad_norm=0.5, deterministic=True)
    for step in loop:
        if step.index == 6 and get_context().get_world_rank() == 1 and first_time(f"{config['folder']}/raised"):
            raise OSError("a flaky disk")
    torch.save(model.state_dict(), f"{config['folder']}/{get_context().get_world_rank()}.pt")


def test_an_exception_in_the_body_is_survived_within_a_budget(tmp_path, calm):
    toy.trainer(tmp_path, 2, function=raising, failure={"max_failures": 1}).fit()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), calm(True).weights, rtol=0, atol=0)


def test_without_a_budget_it_ends_the_run_and_nobody_runs_the_code_after_the_loop(tmp_path):
    with pytest.raises(TrainingFailedError, match="OSError: a flaky disk"):
        toy.trainer(tmp_path, 2, function=raising).fit()
    assert not list(tmp_path.glob("*.pt")) and [one["step"] for one in events(tmp_path / "run", "checkpoint")] == [7]


def misuse(config):
    if config["how"] == "two loops":
        list(local_loop()[1])
    if config["how"] == "one rank skips" and get_context().get_world_rank() == 1:
        return

    def shared(model, batch):
        inputs = batch[0].requires_grad_()
        model = nn.Sequential(model.first, model.rare, model.tied, model.last)
        return sum(checkpoint(model, inputs, use_reentrant=True).sum() for _ in range(2)), 1

    list(local_loop(shared if config["how"] == "reentrant" else toy.loss_fn)[1])


@pytest.mark.parametrize(
    ("how", "message"),
    [("two loops", "one ElasticLoop"), ("one rank skips", "Every worker must run it"), ("reentrant", "use_reentrant")],
)
def test_what_cannot_work_fails_with_the_reason(tmp_path, how, message):
    with pytest.raises(TrainingFailedError, match=message):
        toy.trainer(tmp_path, 2, function=misuse, how=how).fit()


def test_a_resume_may_be_longer_but_not_different(tmp_path, calm):
    toy.trainer(tmp_path, 2, loop={"deterministic": True, "epochs": 1, "eval_dataset": None}).fit()
    with pytest.raises(TrainingFailedError, match="global_batch_size was 12 and is 10; seed was 0 and is 1"):
        toy.trainer(tmp_path, 1, loop={"global_batch_size": 10, "seed": 1}).fit()
    toy.trainer(tmp_path, 1, loop={"deterministic": True}).fit()
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 0}, "global_batch_size must be a whole number"),
        ({"epochs": 1, "steps": 1}, "epochs or steps, not both"),
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": iter([1])}, "cannot be replayed"),
        ({"micro_batch_size": None, "micro_batch_tokens": 9}, r"needs dataset\.lengths"),
        ({"max_grad_norm": -1}, "max_grad_norm must be a number above 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        local_loop(**options)


def test_hooks_see_each_step_and_may_leave_steps_out():
    calls = []

    class Skipper(LoopHook):
        def before_step(self, boundary):
            boundary.next_index += boundary.index == 1

        def computed(self, turn):
            calls.append(("computed", turn.index))

        def evaluated(self, turn, evaluation):
            calls.append(("evaluated", turn.index))

    _, loop = local_loop(steps=3, eval_dataset=toy.build()[3], hooks=[Skipper()])
    assert [step.index for step in loop] == [0, 2] and loop.steps_done == 3
    assert calls == [("evaluated", 0), ("computed", 0), ("computed", 2), ("evaluated", 3)]


def test_a_prepared_loader_keeps_the_options_of_the_original():
    prepared = prepare_data_loader(torch.utils.data.DataLoader(range(9), 2, drop_last=True, in_order=False))
    assert (len(prepared), prepared.in_order) == (4, False)


def test_a_bare_loss_is_explained():
    with pytest.raises(UsageError, match=r"must return \(summed_loss, weight\)"):
        list(local_loop(lambda model, batch: toy.loss_fn(model, batch)[0])[1])


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 600), st.integers(1, 9))
def test_micro_batches_keep_to_the_budget_and_are_all_dealt(lengths, budget, workers):
    parts = split_by_tokens(lengths, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
    costs = [sum(lengths[index] for index in part) for part in parts]
    assert all(part and (cost <= budget or len(part) == 1) for part, cost in zip(parts, costs, strict=True))
    dealt = balance(costs, [1] * workers)
    assert sorted(index for mine in dealt for index in mine) == list(range(len(parts)))
    loads = [sum(costs[index] for index in mine) for mine in dealt]
    assert dealt[0] and sum(loads) == sum(lengths) and max(loads) - min(loads) <= max(costs)
