"""A user's own recipe: examples/noisy_labels.py, and what a loss may and may not do."""

import ast
import dataclasses
import functools
import os
import runpy
import signal
import threading
from types import SimpleNamespace

import pytest
import torch

from shoal import recipes
from shoal._lm import Scope
from shoal._runs import Fact
from shoal.errors import ConfigError, ShoalError, UsageError
from shoal.recipes import GRPOSetup, Job, Learner, Recipe, Row, cross_entropy, run_recipe
from shoal.recipes._run.loss_metrics import with_checks
from shoal.recipes._run.swarm import Member
from shoal.train import BatchSource, Callback
from tests.cli import reference
from tests.cli.conftest import data, metrics, model, shoal, tiny_folder, write_sums  # noqa: F401
from tests.support import ROOT, events, status

EXAMPLE = ROOT / "examples/noisy_labels.py"
Q, STEPS, RATE = 0.3, 6, 1e-3


@pytest.fixture(scope="module")
def robust():
    """As in a script, workers cannot import its loss or its settings."""
    return runpy.run_path(EXAMPLE)["ROBUST"]


@pytest.fixture
def train(model, data, tmp_path):  # noqa: F811
    defaults = {"model": model, "data": data, "out": tmp_path / "run", "device": "cpu", "steps": 2, "shuffle": False}
    return functools.partial(run_recipe, **defaults, lr=RATE, schedule="constant", micro_batch_tokens=150)


class KillAfter(Callback):
    def __init__(self, step, run):
        self.step, self.run = step, run

    def on_report(self, metrics, checkpoint):
        if metrics["step"] == self.step:
            self.step = None
            os.kill(status(self.run)["workers"][0]["pid"], signal.SIGKILL)


def target_logprobs(plain, rows):
    return [
        -torch.nn.functional.cross_entropy(plain(ids[None]).logits[0, :-1], labels[1:], reduction="none")[
            labels[1:] >= 0
        ]
        for ids, labels in rows
    ]


def train_plainly(plain, rows):
    """Each step's loss and mean probability."""
    optimizer, figures = torch.optim.AdamW(plain.parameters(), RATE, weight_decay=0), []
    for step in range(STEPS):
        probabilities = torch.cat(target_logprobs(plain, rows[step % 3 * 8 :][:8])).exp()
        (loss := ((1 - probabilities**Q) / Q).mean()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        figures.append((loss.item(), probabilities.mean().item()))
    return zip(*figures, strict=True)


def test_the_example_has_at_most_60_lines_and_only_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 60
    nodes = list(ast.walk(ast.parse(source)))
    (imported,) = [
        node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and "shoal" in ast.dump(node)
    ]
    assert imported.module == "shoal.recipes" and {alias.name for alias in imported.names} <= set(recipes.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]


@pytest.mark.parametrize("layout", [{"workers": 2}, {"engine": "fsdp:d2"}], ids=["whole", "fsdp"])
def test_the_example_survives_a_kill_and_matches_plain_pytorch(robust, train, model, data, tmp_path, layout):  # noqa: F811
    held_out = write_sums(tmp_path / "held-out.jsonl", 5, seed=1)
    settings = {"q": Q, "steps": STEPS, "checkpoint_every": 2, "eval_data": held_out, **layout}
    calm = train(robust, out=tmp_path / "calm", **settings)
    run = train(robust, callbacks=[KillAfter(3, tmp_path / "run")], **settings)
    assert any("was killed by SIGKILL" in event["message"] for event in events(run.path))

    plain, rows = reference.load(model), reference.encode(model, held_out)
    before = torch.cat(target_logprobs(plain, rows)).exp().mean().item()
    losses, probabilities = train_plainly(plain, reference.encode(model, data))
    after = torch.cat(target_logprobs(plain, rows)).exp().mean().item()
    expected = {"loss": losses, "probability": probabilities}
    expected |= {"initial_eval_probability": [before], "eval_probability": [after]}
    for name, values in expected.items():
        assert metrics(run.path, name) == pytest.approx(metrics(calm.path, name), rel=1e-5)
        assert metrics(run.path, name) == pytest.approx(list(values), rel=1e-4)
    for other in (reference.load(calm.model), plain):
        torch.testing.assert_close(reference.load(run.model).state_dict(), other.state_dict(), rtol=0, atol=2e-5)


def test_a_run_resumes_only_with_its_own_loss_and_settings(robust, train, shoal, tmp_path):  # noqa: F811
    def other(logprobs, rows, q):
        return cross_entropy(logprobs, rows)

    first = train(robust)
    with pytest.raises(ConfigError, match=r"`q` was 0\.7, and is now 0\.5"):
        train(robust, q=0.5)
    for loss in (other, cross_entropy):
        with pytest.raises(ConfigError, match="the recipe's loss was the function generalized_cross_entropy"):
            train(dataclasses.replace(robust, loss=loss))

    again = runpy.run_path(EXAMPLE)["ROBUST"]
    finished = train(again)
    assert (finished.model, finished.metrics) == (first.model, first.metrics)
    assert list(train(again, steps=3).metrics_dataframe["step"]) == [1, 2, 3]
    assert "finished at step 3" in shoal("status", first.path).out
    shoal("report", first.path, "--output", tmp_path / "report.html")
    assert "probability" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_loss_that_calls_cross_entropy_trains_as_sft_and_cannot_take_over_its_run(train, tmp_path, family):
    def wrapped(logprobs, rows):
        return *cross_entropy(logprobs, rows), {"targets": sum(row.loss_mask.sum() for row in rows)}

    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5} if family == "mixtral" else {}
    train = functools.partial(train, model=tiny_folder(tmp_path / "model", family, **balancing))
    fused, own = train(Recipe("sft", cross_entropy)), train(Recipe("own", wrapped), out=tmp_path / "own")
    for name in ("loss", "grad_norm"):
        assert metrics(own.path, name) == pytest.approx(metrics(fused.path, name), rel=1e-5)
    assert metrics(own.path, "weight") == metrics(fused.path, "target_tokens")
    assert metrics(own.path, "targets") == [1, 1]
    with pytest.raises(ConfigError, match="the recipe's loss was not given"):
        train(Recipe("sft", wrapped), steps=3)


@pytest.mark.parametrize("layout", [{"workers": 2}, {"engine": "fsdp:t2"}], ids=["whole", "tensor-parallel"])
def test_the_rows_of_an_example_are_never_parted(train, model, data, layout):  # noqa: F811
    def preference(logprobs, rows):
        margins = torch.stack(
            [first.mean() - second.mean() for first, second in zip(*[iter(logprobs)] * 2, strict=True)]
        )
        return -torch.nn.functional.logsigmoid(margins).sum(), len(margins), {"margin": margins.sum()}

    def on_pairs(job):
        class Pairs(list):
            lengths = (10_000,) * 3

        class Source(BatchSource):
            def batch(self, turn):
                return Pairs([Row(*learner.rows[index]), Row(*learner.rows[index + 1])] for index in (0, 2, 4))

        learner = Learner(job)
        for step in learner.steps(Source()):
            learner.report(step)
        learner.export([])

    run = train(Recipe("pairs", preference, train=on_pairs), steps=1, micro_batch_tokens=10, **layout)
    loss, pairs, sums = preference(target_logprobs(reference.load(model), reference.encode(model, data, 6)), None)
    assert run.metrics["loss"] == pytest.approx(loss.item() / pairs, abs=1e-5)
    assert run.metrics["margin"] == pytest.approx(sums["margin"].item() / pairs, abs=1e-5)


@pytest.mark.parametrize(
    ("code", "invitation"),
    [
        ({}, "shoal robust --swarm /there --steps 4 --model m --data d --drop tools --q 0.3 --out runs/peer"),
        (
            {"own/loss": Fact("0123456789", "the function f")},
            "run_recipe(recipe, swarm='/there', steps=4, model='m', data='d', drop=['tools'], q=0.3, out='runs/peer')",
        ),
    ],
    ids=["command", "call"],
)
def test_a_swarms_peers_must_share_the_loss_and_are_told_how_to_join(robust, code, invitation):
    agreed, said = {}, []
    links = SimpleNamespace(addresses=["/there"])
    service = SimpleNamespace(links=links, address=None, enter=lambda plan, facts, **_: agreed.update(facts))
    config = robust.config(model="m", data="d", out="o", swarm="new", drop=("tools",), q=Q)
    unset = dict.fromkeys(field.name for field in dataclasses.fields(Job))
    job = Job(**unset | {"recipe": "robust", "config": config, "steps": 4, "scope": Scope()})
    member = Member(service, None, threading.Event(), is_newcomer=False, seed=0)
    member.enter(job, config, "weights", code, said.append)
    assert said[0].endswith(f"\n  {invitation}")
    assert agreed["--q"] == Q and agreed.get("the recipe's loss") == ("the function f (01234567)" if code else None)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda logprobs, rows: torch.cat(logprobs).mean(), r"must return \(summed_loss, weight\)"),
        (lambda logprobs, rows: (torch.cat(logprobs).sum(), 1, {"lr": 1}), "a metric named 'lr'"),
    ],
)
def test_a_run_with_a_bad_loss_fails_at_once_and_says_why(train, tmp_path, loss, words):
    with pytest.raises(ShoalError, match=words):
        train(Recipe("bad", loss))
    assert not metrics(tmp_path / "run", "loss") and not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda x: None, r"It returned \(NoneType\)"),
        (lambda x: (x.sum().item(), 3), r"It returned \(float, int\)"),
        (lambda x: (x.sum(), 3, 0.5), r"It returned \(Tensor, int, float\)"),
        (lambda x: (x, 3), r"shape \(3,\). Return its sum"),
        (lambda x: (x.sum().detach(), 3), "has no gradient"),
        (lambda x: (x.sum(), x), "one number as the weight"),
        (lambda x: (x.sum(), -1), "a weight of -1"),
        (lambda x: (x.sum(), 3, {"each": x}), "one number as the metric 'each'"),
        (lambda x: (x.sum(), 3, {"eval_sum": 1}), "cannot name a metric 'eval_sum'"),
    ],
)
def test_a_wrong_result_is_explained(result, words):
    with pytest.raises(UsageError, match=words):
        with_checks(lambda logprobs, rows: result(logprobs[0]))([torch.ones(3, requires_grad=True)], [])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "two words"}, "must be one word"),
        ({"name": "trainer"}, "other than trainer"),
        ({"loss": None}, r"a function of \(logprobs, rows\)"),
        ({"loss": lambda logprobs: 0}, r"a function of \(logprobs, rows\)"),
        ({"loss": lambda logprobs, rows, beta: 0}, "takes beta, and TrainConfig has no such setting"),
        ({"loss": lambda logprobs, rows, seed=1: 0}, "its own default would never be used"),
        ({"config": dict}, "extends TrainConfig"),
        ({"train": "mine:train"}, "train must be a function"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_as_it_is_made(fields, words):
    with pytest.raises(ConfigError, match=words):
        Recipe(**{"name": "mine", "loss": cross_entropy} | fields)


def test_a_setting_may_have_the_name_of_a_field_of_the_rollouts(model):  # noqa: F811
    mine = [("reference", str, "mine"), ("queue", str, "mine")]
    kind = dataclasses.make_dataclass("Mine", mine, bases=(recipes.GRPOConfig,), frozen=True, kw_only=True)
    config = kind(model=str(model), data="d", out="o", reward=("exact",))
    unset = dict.fromkeys(field.name for field in dataclasses.fields(Job))
    rows = SimpleNamespace(summary=SimpleNamespace(stop_ids=[]), lengths=torch.ones(1))
    job = Job(**unset | {"config": config, "rows": rows, "model_folder": model})
    source, tokenizer = SimpleNamespace(context=64), SimpleNamespace(eos_token_id=1)
    (setup := GRPOSetup(source, tokenizer, None, 0, False)).own_facts(job)
    settings = setup.rollout_settings(job)
    assert (settings.reference, settings.queue, settings.config.reference) == (False, "", "mine")
