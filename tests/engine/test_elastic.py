"""`ElasticLoop` with sharded state: real workers, real signals, and a calm run to compare with."""

import functools
import signal

import psutil
import pytest
import torch

from shoal._lm import load_model
from shoal.cluster import LocalCluster
from shoal.engine import OptimizerConfig
from shoal.errors import ConfigError, TrainingFailedError
from shoal.train import ElasticLoop
from shoal.train._driver.rescale_request import rescale
from tests.engine import job, reference, support
from tests.support import events, fitting, status, wait_for
from tests.train import toy
from tests.train.toy import Fault, Outcome


@pytest.fixture(scope="module")
def calm(saved, tmp_path_factory):
    @functools.cache
    def outcome(dropout=0.0, **engine):
        folder = tmp_path_factory.mktemp("calm")
        job.trainer(folder, 1, saved(attention_dropout=dropout), "fsdp", engine=engine).fit()
        return Outcome.of(folder)

    return outcome


def sources(folder):
    return [event["message"].split(" at step")[0] for event in events(folder / "run", "regrouped")]


def assert_no_step_was_redone(folder):
    assert all(len(worlds) == worlds[0] for worlds in job.worlds(folder).values())


def assert_nothing_was_replayed(folder):
    assert set(sources(folder)[1:]) == {"Training from live state"}
    steps = [(note["pid"], note["index"]) for note in toy.notes(folder, "step")]
    assert len(steps) == len(set(steps))


def test_a_calm_run_matches_plain_pytorch_and_runs_outside_a_trainer_too(calm, saved):
    rows, model = job.dataset(), reference.load(saved())
    batches = [{name: [rows[i][name] for i in row["ids"]] for name in rows[0]} for row in calm().history]
    losses = [loss for loss, _ in reference.train(model, batches)]
    assert [row["loss"] for row in calm().history] == pytest.approx(losses, abs=1e-5)
    support.assert_close(calm().weights, dict(model.named_parameters()))

    engine = support.new_engine(saved(), "megatron")
    steps = list(ElasticLoop(engine, rows, global_batch_size=6, steps=job.STEPS))
    assert [step.loss for step in steps] == pytest.approx(losses, abs=1e-5)
    engine.destroy()


@pytest.mark.parametrize(
    ("allocation", "sizes", "dropout", "engine"),
    [
        ("fsdp", (2, 4, 1), 0.2, {}),
        ("megatron", (2, 4, 1), 0.0, {}),
        ("megatron:p2", (4, 2), 0.0, {}),
        ("fsdp:t2", (2, 4), 0.0, {"lora_rank": 2}),
    ],
)
def test_resizing_hands_over_live_state_and_redoes_no_step(tmp_path, calm, saved, allocation, sizes, dropout, engine):
    run, gates = tmp_path / "run", {1 + 3 * turn: f"gate-{turn}" for turn in range(len(sizes) - 1)}
    options = {"gates": gates, "engine": engine, "loop": {"checkpoint_every": None}, "failure": {"max_failures": 0}}
    options |= dict.fromkeys(("reference", "scoring"), allocation == "megatron")  # a second engine, used in the body
    trainer = job.trainer(tmp_path, sizes[0], saved(attention_dropout=dropout), allocation, **options)
    with fitting(trainer) as fit:
        for (step, gate), before, size in zip(gates.items(), sizes, sizes[1:], strict=False):
            wait_for(lambda step=step: status(run)["step"] > step or fit.done(), "the gate to be reached")
            ready = len(toy.notes(tmp_path, "looping")) + max(size - before, 0)
            rescale(str(run), size, size)
            wait_for(lambda ready=ready: len(toy.notes(tmp_path, "looping")) == ready, "the newcomers")
            (tmp_path / gate).touch()
        fit.result(120)
    assert tuple(dict.fromkeys(worlds[0] for worlds in job.worlds(tmp_path).values())) == sizes
    assert_no_step_was_redone(tmp_path)
    assert set(sources(tmp_path)[1:]) == {"Training from live state"}
    assert len(toy.notes(tmp_path, "entered")) == max(sizes)
    assert len({note["score"] for note in toy.notes(tmp_path, "scored")}) == options["scoring"]
    Outcome.of(tmp_path).assert_matches(calm(dropout, **engine), exact=False)


KILLS_AT_EVERY_POINT = [
    Fault("sending_gradients", 1, 0),
    Fault("forward", 1, 1, after=0),  # before the new group has committed a step
    Fault("backward", 2, 2),
    Fault("copying", rank=2, after=2),  # the replacement, while the new group makes its copies
    Fault("resharded", rank=2, after=3),  # the next replacement, as the group agrees to drop its old shards
    Fault("voted", 3, 0),
    Fault("updating", 5, 1),
    Fault("body", 6, 2),
    Fault("saving", 8, 0),
]


@pytest.mark.parametrize(
    ("allocation", "workers", "faults"),
    [
        ("fsdp:d3", 3, KILLS_AT_EVERY_POINT),
        ("fsdp:d2", 2, [Fault("forward", 2, 1, signal.SIGSTOP)]),
        ("megatron:p2", 2, [Fault("backward", 2, 1, signal.SIGSTOP), Fault("forward", 6, 1)]),
        ("megatron:d2", 2, [Fault("updating", 2, 0), Fault("voted", 6, 1)]),
    ],
    ids=lambda value: "-".join(f"{f.point}-{f.signal.name}" for f in value[:2]) if isinstance(value, list) else None,
)
def test_a_lost_shard_comes_from_its_copy(tmp_path, calm, saved, allocation, workers, faults):
    failure = {"max_failures": -1} | ({"heartbeat_timeout_s": 2} if faults[0].signal == signal.SIGSTOP else {})
    job.trainer(tmp_path, workers, saved(), allocation, faults=faults, failure=failure).fit()
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert_nothing_was_replayed(tmp_path)
    assert len(toy.notes(tmp_path, "entered")) == workers + len(faults)  # survivors stay in the function
    assert not list((tmp_path / "run" / ".staging").glob("*"))
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


@pytest.mark.parametrize(
    ("allocation", "faults", "source"),
    [
        ("fsdp:d2", [Fault("copying", rank=0), Fault("after", rank=0)], "step-00000009"),
        ("megatron:p2", [Fault("saving", 8, 1), Fault("restoring", rank=0, after=0)], "step-00000004"),
    ],
    ids=["before and after the loop", "with no copies"],
)
def test_a_lost_shard_comes_from_a_checkpoint(tmp_path, calm, saved, allocation, faults, source):
    engine = {"shard_copies": faults[0].point == "copying"}
    job.trainer(tmp_path, 2, saved(), allocation, faults=faults, engine=engine).fit()
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert sources(tmp_path)[-1] == f"Training from {source}"
    assert not list((tmp_path / "run" / ".staging").glob("*"))
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


def test_a_kill_during_an_engine_call_in_the_body_replays_no_step(tmp_path, calm, saved):
    job.trainer(tmp_path, 2, saved(), "fsdp", faults=[Fault("body", 5, 1)], scoring=True).fit()
    assert_no_step_was_redone(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


def test_a_nan_and_a_corrupt_shard_never_reach_the_result(tmp_path, calm, saved):
    def spoil(engine, nan_steps):
        engine.state.local.blocks(trained=True)[0].tensor[0, 0] = torch.inf

    harm = {(1, 1): lambda engine, nan_steps: nan_steps.update(range(2, 100)), (5, 0): spoil}
    job.trainer(tmp_path, 2, saved(), "fsdp:d2r2", harm=harm).fit()
    causes = [(one["event"], one["step"], one["rank"]) for one in events(tmp_path / "run") if "rank" in one]
    assert causes[:2] == [("nan_recomputed", 2, 1), ("worker_lost", 2, 1)] and causes[-1][1:] == (6, 0)
    assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


def test_a_machine_that_runs_short_of_memory_drops_its_copies_and_warns_once(tmp_path, calm, saved):
    def train(config):
        real = psutil.virtual_memory
        psutil.virtual_memory = lambda: real()._replace(available=0) if toy.notes(tmp_path, "step") else real()
        job.train(config)

    toy.trainer(tmp_path, 2, function=train, model=saved(), allocation="fsdp", faults=[Fault("backward", 6, 0)]).fit()
    (warning,) = events(tmp_path / "run", "shard_copies_dropped")
    assert "has only 0.00 GB of memory left" in warning["message"]
    assert sources(tmp_path)[-1] == "Training from step-00000004"
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


@pytest.mark.parametrize(
    ("allocation", "workers", "each", "engine"),
    [("fsdp:d4r2", 4, 1, {}), ("fsdp:d2r2t2", (2, 4), 1, {}), ("fsdp:t2", (2, 4), 2, {"lora_rank": 2})],
)
def test_a_lost_node_costs_no_replay(tmp_path, calm, saved, allocation, workers, each, engine):
    with LocalCluster(nodes=[]) as cluster:
        nodes = [cluster.add_node(cpus=each) for _ in range(4 // each)]
        trainer = job.trainer(tmp_path, workers, saved(), allocation, cluster=cluster, gates={2: "gate"}, engine=engine)
        with fitting(trainer) as fit:
            wait_for(lambda: status(tmp_path / "run")["step"] == 3 or fit.done(), "the gate to be reached")
            cluster.remove_node(nodes[1])
            if workers == 4:
                cluster.add_node(cpus=1)
            (tmp_path / "gate").touch()
            fit.result(120)
    assert_nothing_was_replayed(tmp_path)
    assert job.worlds(tmp_path)[job.STEPS - 1][0] == (4 if workers == 4 else 2)  # of three, one is a spare
    Outcome.of(tmp_path).assert_matches(calm(0.0, **engine), exact=False)


def test_a_run_below_its_minimum_saves_from_the_copies(tmp_path, calm, saved):
    run = tmp_path / "run"
    with LocalCluster(nodes=[]) as cluster:
        larger, _ = cluster.add_node(cpus=2), cluster.add_node(cpus=1)
        trainer = job.trainer(tmp_path, 3, saved(), "fsdp", cluster=cluster, gates={2: "gate"})
        with fitting(trainer) as fit:
            wait_for(lambda: len(job.worlds(tmp_path).get(2, ())) == 3 or fit.done(), "the gate to be reached")
            cluster.remove_node(larger)
            (tmp_path / "gate").touch()
            wait_for(lambda: events(run, "checkpoint") or fit.done(), "the save")
            trainer.stop()
            assert fit.result(60).checkpoint.path.endswith("step-00000003")
    job.trainer(tmp_path, 1, saved(), "fsdp").fit()
    assert_no_step_was_redone(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


@pytest.mark.parametrize(
    ("workers", "faults", "copies"),
    [
        (2, [Fault("forward", 5, 0, signal.SIGTERM)], True),
        (2, [Fault("forward", 5, 0, signal.SIGTERM)], False),
        ((1, 2), [Fault("forward", 5, 0, signal.SIGTERM), Fault("resharding", after=0)], False),
    ],
    ids=["in a copy", "in a checkpoint", "and a kill in the hand-over"],
)
def test_a_worker_with_notice_leaves_its_shard_behind(tmp_path, calm, saved, workers, faults, copies):
    with LocalCluster(nodes=[]) as cluster:
        cluster.add_node(cpus=2)
        engine = {"shard_copies": copies}
        job.trainer(tmp_path, workers, saved(), "fsdp", faults=faults, cluster=cluster, engine=engine).fit()
    assert len(list(tmp_path.glob("fault-*"))) == len(faults)
    assert bool(events(tmp_path / "run", "handing_over")) == (len(faults) == 2)
    if len(faults) == 1:
        assert_no_step_was_redone(tmp_path)
    if copies:
        assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)


def test_a_stop_and_a_break_save_and_the_other_engine_goes_on(tmp_path, calm, saved):
    trainer = job.trainer(tmp_path, 2, saved(), "megatron:t2", gates={1: "gate"}, scoring=True)
    with fitting(trainer) as fit:
        wait_for(lambda: status(tmp_path / "run")["step"] == 2 or fit.done(), "the gate to be reached")
        trainer.stop()
        wait_for(lambda: status(tmp_path / "run")["state"] == "stopping", "the stop")
        (tmp_path / "gate").touch()
        assert fit.result(60).checkpoint.path.endswith("step-00000003")
    assert job.trainer(tmp_path, 2, saved(), "fsdp", break_at=5).fit().checkpoint.path.endswith("step-00000006")
    checkpoint = job.trainer(tmp_path, 1, saved(), "megatron").fit().checkpoint
    assert_no_step_was_redone(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(), exact=False)

    engine = support.build(saved(), "fsdp")
    engine.load(checkpoint.path)
    support.assert_close(support.weights(engine), Outcome.of(tmp_path).weights, 0)
    engine.destroy()
    decaying = {"optimizer": OptimizerConfig(1e-3, schedule="cosine")}  # which must begin anew
    job.trainer(
        tmp_path / "next", 1, saved(), "fsdp", start_from=checkpoint.path, loop={"steps": 1}, engine=decaying
    ).fit()
    assert Outcome.of(tmp_path / "next").history[0]["loss"] < calm().history[0]["loss"] - 0.1
    assert Outcome.of(tmp_path / "next").history[0]["eval"] != Outcome.of(tmp_path).history[-1]["eval"]

    with pytest.raises(TrainingFailedError, match="started with a sharded engine"):
        toy.trainer(tmp_path, 1).fit()


class Examples(list):
    @property
    def lengths(self):
        return [sum(len(row["input_ids"]) for row in example) for example in self]


@pytest.mark.parametrize(
    ("rows_in_an_example", "cut", "rows_in_a_call"),
    [
        (1, {"micro_batch_size": 4}, [2, 2]),  # the engine's 32 tokens still bound the memory
        (1, {"micro_batch_tokens": 64}, [4]),
        (3, {"micro_batch_size": 2}, [6, 6]),
        (3, {"micro_batch_tokens": 16}, [3, 3, 3, 3]),
    ],
)
def test_a_cut_by_tokens_stands_and_no_example_is_parted(saved, rows_in_an_example, cut, rows_in_a_call):
    engine, calls = support.new_engine(saved(), "fsdp"), []
    examples = Examples([{"input_ids": torch.arange(16)}] * rows_in_an_example for _ in range(4))

    def loss_fn(logprobs, rows):
        calls.append(len(logprobs))
        return -torch.cat(logprobs).sum(), len(logprobs)

    list(ElasticLoop(engine, examples, loss_fn, global_batch_size=4, **cut))
    engine.destroy()
    assert calls == rows_in_a_call


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_model_that_runs_a_row_at_a_time_still_gets_whole_examples(saved, lora_rank):
    """The workers' micro-batches have different numbers of rows, and FSDP's collectives must match all the same."""
    folder, rows = saved("mamba"), job.dataset()
    examples = [rows[:1], rows[1:5], rows[5:7]]

    def spread(logprobs, rows):
        return torch.stack([row.sum() for row in logprobs]).logsumexp(0), 1

    def train():
        engine = support.new_engine(folder, "fsdp", lora_rank=lora_rank)
        steps = ElasticLoop(engine, examples, spread, global_batch_size=3, micro_batch_size=2, steps=2, shuffle=False)
        return [(step.loss, step.grad_norm) for step in steps]

    model = load_model(folder, device=torch.device("cpu"), dtype="float32", lora_rank=lora_rank)

    def whole_step(logprobs, batch):
        masked = [row * mask[1:] for row, mask in zip(logprobs, batch["loss_mask"], strict=True)]
        return spread(masked[:5], None)[0] + spread(masked[5:], None)[0], 2

    batch = {name: [row[name] for row in rows[:7]] for name in rows[0]}
    expected = reference.train(model, [batch] * 2, loss_fn=whole_step)
    assert support.on_workers(2, train)[0] == [pytest.approx(step, rel=1e-4) for step in expected]


def test_worker_counts_that_the_layout_does_not_divide_are_refused(tmp_path, saved):
    with pytest.raises(TrainingFailedError, match=r"multiple of 2 workers, and 1 .* Ask for 2"):
        job.trainer(tmp_path / "odd", 1, saved(), "fsdp:t2").fit()
    with fitting(job.trainer(tmp_path, 2, saved(), "fsdp:t2", gates={0: "gate"}, loop={"steps": 1})) as fit:
        wait_for(lambda: status(tmp_path / "run")["step"] or fit.done(), "the first step")
        with pytest.raises(ConfigError, match=r"multiple of 2 workers, and 3 .* Ask for 4"):
            rescale(str(tmp_path / "run"), 3, 3)
        (tmp_path / "gate").touch()
        fit.result(60)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"deterministic": True}, "whole model"), ({"max_grad_norm": 1.0}, "OptimizerConfig"), ({"dataset": None}, "own")],
)
def test_settings_that_are_the_engines_are_refused(saved, arguments, words):
    with pytest.raises(ConfigError, match=words):
        ElasticLoop(support.new_engine(saved(), "fsdp"), **{"dataset": job.dataset(), **arguments}, global_batch_size=4)
