"""A fault costs only the lost work: late kills, slow workers, newcomers and short notices, with real processes."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from shoal.cluster import LocalCluster
from shoal.errors import TrainingFailedError, UsageError
from shoal.train import BatchSource, Callback, Checkpoint, ElasticLoop, get_checkpoint, get_context, report
from shoal.train._worker.context import current_call
from tests.support import events, first_time, fitting, wait_for
from tests.train import toy


def rank():
    return get_context().get_world_rank()


def counted(config):
    """Each sample is a micro-batch. `config["before"]` gets the step as one begins, and how many came before."""
    folder, begun = Path(config["folder"]), Counter()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    model[3].add_module("second_name", model[1])
    dataset, optimizer = torch.randn(config["size"], 3, 4), torch.optim.AdamW(model.parameters(), lr=0.05)

    def loss_fn(model, batch):
        step = loop.steps_done
        toy.note(folder, "begun", step=step, rank=rank())
        begun[step] += 1
        config.get("before", lambda *_: None)(folder, step, begun[step] - 1)
        return model(batch[0]).square().sum(), 3

    options = {"global_batch_size": config["size"], "micro_batch_size": 1, "steps": config["steps"]}
    loop = ElasticLoop(model, optimizer, dataset, loss_fn, deterministic=True, **options)
    for step in loop:
        toy.note(folder, "step", index=step.index)
    report({name: value.tolist() for name, value in model.state_dict().items()})


def run(folder, workers, **config):
    return toy.trainer(folder / str(workers), workers, function=counted, **config).fit()


def begun_by_rank(result, step):
    return Counter(one["rank"] for one in toy.notes(Path(result.path).parent, "begun") if one["step"] == step)


@pytest.mark.parametrize("others", ["computing", "reducing"])
def test_only_a_dead_workers_micro_batches_are_computed_again(tmp_path, others):
    def before(folder, step, done):
        if (step, done, rank()) == (1, 6, 2) and first_time(folder / "struck"):
            if others == "reducing":
                wait_for(lambda: len(toy.notes(folder, "begun")) == 32 + 31, "the others to finish")
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 1 and others == "computing" and done == 3 and rank() != 2:
            wait_for(lambda: current_call().controller.aborted or (folder / "struck").exists(), "the kill")

    calm, rough = run(tmp_path, 1, size=32, steps=3), run(tmp_path, 4, size=32, steps=3, before=before)
    assert rough.metrics == calm.metrics  # BatchNorm's statistics too
    assert begun_by_rank(rough, 1).total() == 32 + 7
    (recovered,) = events(rough.path, "recovered")
    assert recovered["steps_replayed"] == 0 and 0 < recovered["micro_batches_kept"] <= 24


def test_work_on_a_batch_that_its_source_has_replaced_is_not_kept(tmp_path):
    def function():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)

        class Source(BatchSource):
            def batch(self, turn):
                return [torch.tensor([3.0 if turn.gather((tmp_path / "struck").exists())[0] else 1.0])] * 4

        def loss_fn(model, batch):
            if rank() == 1 and not (tmp_path / "struck").exists():
                wait_for(lambda: len(toy.notes(tmp_path, "begun")) == 2, "the other's work")
                (tmp_path / "struck").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            toy.note(tmp_path, "begun")
            return model(batch).sum(), 1

        list(ElasticLoop(model, torch.optim.SGD(model.parameters(), 1), Source(), loss_fn, steps=1))
        report({"weight": model.weight.item()})

    assert toy.trainer(tmp_path, 2, function=function).fit().metrics == {"weight": -3}


def test_a_slow_worker_hands_over_what_it_has_not_begun_and_is_then_dealt_less(tmp_path):
    def before(folder, step, done):
        time.sleep(0.25 if rank() == 0 and step >= 1 else 0.02)

    calm, rough = run(tmp_path, 1, size=18, steps=8), run(tmp_path, 3, size=18, steps=8, before=before)
    assert rough.metrics == calm.metrics
    shares = [begun_by_rank(rough, step) for step in range(8)]
    assert [share.total() for share in shares] == [18] * 8
    assert shares[0][0] == 6 and min(shares[1][0], shares[2][0]) < 6 and max(share[0] for share in shares[4:]) <= 2
    assert [(event["rank"], event["cause"]) for event in events(rough.path, "worker_slow")] == [(0, "slow")]


def test_the_others_compute_while_a_newcomer_takes_its_state(tmp_path):
    def function():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_fn(model, batch):
            if get_context().get_world_size() == 2 and (tmp_path / "struck").exists():
                toy.note(tmp_path, "begun")
            return model(batch).sum(), 1

        if (tmp_path / "struck").exists():
            optimizer.register_load_state_dict_pre_hook(
                lambda *_: wait_for(lambda: toy.notes(tmp_path, "begun"), "the survivor to compute") and None
            )
        for step in ElasticLoop(model, optimizer, torch.ones(12, 1), loss_fn, global_batch_size=4):
            if step.index == 0 and rank() == 1 and first_time(tmp_path / "struck"):
                os.kill(os.getpid(), signal.SIGKILL)
            elif step.index == 0:
                wait_for(lambda: current_call().controller.aborted, "the kill")

    result = toy.trainer(tmp_path, 2, function=function).fit()
    assert len(events(result.path, "worker_lost")) == 1 and result.checkpoint.path.endswith("step-00000003")


def test_a_notice_that_is_shorter_than_a_micro_batch_replays_no_step(tmp_path):
    def before(folder, step, done):
        if step == 2 and not (folder / "killed").exists():
            os.kill(os.getpid(), signal.SIGTERM)
            wait_for((folder / "run/checkpoints/step-00000002").exists, "the save")
            toy.note(folder, "going")
            wait_for(lambda: len(toy.notes(folder, "going")) == 2, "the other")
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    calm = run(tmp_path, 1, size=4, steps=4)
    rough = run(tmp_path, 2, size=4, steps=4, before=before, failure={"max_failures": 0})
    assert rough.metrics == calm.metrics
    assert Counter(note["index"] for note in toy.notes(tmp_path / "2", "step")) == dict.fromkeys(range(4), 2)
    assert [event["cause"] for event in events(rough.path, "worker_left")] == ["notice"] * 2
    assert [(event["cause"], event["steps_replayed"]) for event in events(rough.path, "recovered")] == [("failure", 0)]


def changing(config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Dropout(0), nn.Dropout(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model[3].parameters(), 1e-2)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    scheduler = torch.optim.lr_scheduler.ChainedScheduler([decay])
    options = {"global_batch_size": 8, "steps": 9, "checkpoint_every": 5, "deterministic": True, "scheduler": scheduler}
    for step in ElasticLoop(model, optimizer, torch.randn(32, 8), lambda m, x: (m(x).square().sum(), 1), **options):
        if step.index == 2:
            optimizer.add_param_group({"params": list(model[0].requires_grad_(True).parameters()), "lr": 1e-3})
            decay.base_lrs.append(1e-3)
            decay.lr_lambdas.append(config.get("function", decay.lr_lambdas[0]))
            model[1].p = 0.4
            model[2].eval()
        if rank() in config["kills"].get(step.index, ()) and first_time(f"{config['folder']}/{step.index}-{rank()}"):
            os.kill(os.getpid(), signal.SIGKILL)
    report({name: value.tolist() for name, value in model.state_dict().items()})


def test_what_the_body_changes_reaches_a_newcomer_and_a_resume(tmp_path):
    calm = toy.trainer(tmp_path / "calm", 1, function=changing, kills={}).fit()
    rough = toy.trainer(tmp_path / "rough", 2, function=changing, kills={3: [1], 7: [0, 1]}).fit()
    assert rough.metrics == calm.metrics and not events(rough.path, "replicas_differ")
    assert "step-00000005" in events(rough.path, "regrouped")[-1]["message"]


def test_a_schedule_function_that_a_newcomer_could_not_know_is_refused(tmp_path):
    def function(config):
        changing(config | {"function": lambda step: 1})

    with pytest.raises(TrainingFailedError, match="a schedule function of its own"):
        toy.trainer(tmp_path, 2, function=function, kills={3: [1]}).fit()


def test_a_parameter_that_a_newcomer_could_not_have_is_refused(tmp_path):
    def function():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in ElasticLoop(model, optimizer, torch.ones(2, 1), lambda m, x: (m(x).sum(), 1), global_batch_size=1):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})

    with pytest.raises(TrainingFailedError, match=f"{UsageError.__name__}.*Add it to the model before the loop"):
        toy.trainer(tmp_path, 1, function=function).fit()


class BadNodes(Callback):
    """After the fifth report, the first node and the fourth kill every worker that is on them."""

    def __init__(self, cluster):
        self.bad, self.started, self.broken = {cluster.nodes[0].id, cluster.nodes[3].id}, [], False

    def on_event(self, event):
        if event["event"] == "worker_started":
            self.started.append(event)
            if self.broken and event["node"] in self.bad:
                os.kill(event["pid"], signal.SIGKILL)

    def on_report(self, metrics, checkpoint):
        if metrics["index"] == 4 and not self.broken:
            self.broken = True
            os.kill(next(event["pid"] for event in self.started if event["node"] in self.bad), signal.SIGKILL)


def test_a_run_moves_away_from_nodes_that_kill_its_workers(tmp_path, calm):
    with LocalCluster(nodes=[{"cpus": 1}] * 5) as cluster:
        nodes = BadNodes(cluster)
        toy.trainer(tmp_path, 3, cluster=cluster, loop={"deterministic": True}, run={"callbacks": [nodes]}).fit()
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)
    avoided = events(tmp_path / "run", "node_avoided")
    assert {event["node"] for event in avoided} == nodes.bad and all(event["lost_s"] == 0 for event in avoided)
    assert len(nodes.started) == 3 + 1 + 2 + 1


def test_a_newcomer_that_keeps_failing_is_tried_ever_more_rarely(tmp_path):
    def function():
        if not first_time(tmp_path / "first"):
            os._exit(1)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in ElasticLoop(model, optimizer, torch.ones(1, 1), lambda m, x: (m(x).sum(), 1), global_batch_size=1):
            wait_for(lambda: len(events(tmp_path / "run", "worker_lost")) >= 4, "four crashes")

    cluster = LocalCluster(nodes=[{"cpus": 1}])
    with cluster, fitting(toy.trainer(tmp_path, (1, 2), function=function, cluster=cluster)) as fit:
        wait_for(lambda: events(tmp_path / "run", "regrouped"), "the loop")
        for _ in range(3):
            cluster.add_node(cpus=1)
        fit.result(120)
    lost, started = (
        [event["time"] for event in events(tmp_path / "run", name)] for name in ("worker_lost", "worker_started")
    )
    assert started[3] - lost[1] >= 0.9 and started[4] - lost[2] >= 1.9


@pytest.mark.parametrize("resumes", ["never", "and does its epoch again", "from its checkpoint", "from its own file"])
def test_a_plain_function_is_restarted_only_while_it_gets_further(tmp_path, resumes):
    def function():
        toy.note(tmp_path, "entered")
        done = len(toy.notes(tmp_path, "entered")) - 1
        if resumes != "never":
            get_checkpoint()
        if resumes == "from its own file":
            report({"step": done})
        else:
            epoch = {"epoch": 3} if "again" in resumes else {}
            report({"loss": time.time(), **epoch}, checkpoint=Checkpoint.from_directory(tmp_path / "state"))
        if done < 11:
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "file").touch()
    if resumes.startswith("from"):
        toy.trainer(tmp_path, 1, function=function).fit()
    else:
        with pytest.raises(TrainingFailedError, match=r"(?s)10 times without getting past step [12].*SIGKILL"):
            toy.trainer(tmp_path, 1, function=function).fit()
    assert len(toy.notes(tmp_path, "entered")) == {"never": 10, "and does its epoch again": 11}.get(resumes, 12)
