"""How often a recipe's training step waits for the GPU, and how many operations it launches there."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
import torch

from shoal._lm import TargetLoss, pack
from shoal._lm._forward import packed_attention
from shoal.recipes import Learner, run_recipe
from shoal.recipes._api import RECIPES
from shoal.recipes._dpo.recipe import dpo_loss
from shoal.recipes._grpo.algorithm import grpo_loss
from shoal.train import ElasticLoop
from tests.cli.conftest import tiny_folder, write_rows, write_sums
from tests.engine.device_use import DeviceUse, Reads
from tests.engine.models import tiny_model
from tests.grpo.conftest import VARIETY


def train_and_count(train, *arguments):
    """A worker's function. It counts from the step's first micro-batch to its report, which leaves out sampling."""
    compute, report, counts = ElasticLoop._compute_and_commit, Learner.report, []  # noqa: SLF001

    def start(loop, turn, group, assignment, batch):
        counts.append((counting.enter_context(DeviceUse().counting()), assignment.count))
        return compute(loop, turn, group, assignment, batch)

    def end(learner, step, **own):
        counting.close()
        use, micro_batches = counts.pop()
        report(learner, step, **own, waits=use.waits, launches=use.launches, micro_batches=micro_batches)

    with (
        contextlib.ExitStack() as counting,
        mock.patch.object(ElasticLoop, "_compute_and_commit", start),
        mock.patch.object(Learner, "report", end),
    ):
        train(*arguments)


def data_settings(recipe, folder):
    if recipe == "dpo":
        pairs = [{"prompt": f"{n} + 1", "chosen": f"it is {n + 1}", "rejected": f"not {n}"} for n in range(32)]
        return {"data": write_rows(folder / "pairs.jsonl", pairs), "batch_size": 16, "micro_batch_tokens": 250}
    data = write_sums(folder / "sums.jsonl", 32)
    if recipe == "grpo":
        sizes = {"batch_size": 4, "group_size": 4, "max_new_tokens": 4, "micro_batch_tokens": 48}
        return {"data": data, "reward": [VARIETY], "kl": 0.1, **sizes}
    return {"data": data, "batch_size": 16, "micro_batch_tokens": 250}


# Replicas wait for their own losses, for the sum of the gradients, for its norm, and for the checksum of their weights.
@pytest.mark.parametrize(
    ("recipe", "settings", "waits", "launches"),
    [
        pytest.param("sft", {}, 1, 540, marks=pytest.mark.gpu, id="sft"),
        pytest.param("sft", {"lora": 4}, 1, 675, marks=pytest.mark.gpu, id="lora"),
        pytest.param("sft", {"batch_size": 4, "micro_batch_tokens": 8}, 1, 515, marks=pytest.mark.gpu, id="lone-rows"),
        pytest.param("sft", {"workers": 2}, 4, 550, marks=pytest.mark.gpu(2), id="sft-2"),
        pytest.param("sft", {"workers": 2, "lora": 4}, 4, 700, marks=pytest.mark.gpu(2), id="lora-2"),
        pytest.param("dpo", {}, 1, 585, marks=pytest.mark.gpu, id="dpo"),
        pytest.param("grpo", {}, 1, 600, marks=pytest.mark.gpu, id="grpo"),
    ],
)
def test_the_waits_of_a_step_and_the_launches_of_a_micro_batch(tmp_path, recipe, settings, waits, launches):
    if not packed_attention.has_flash_kernel(*[torch.empty(8, dtype=torch.bfloat16, device="cuda")] * 2):
        pytest.skip("the counts are those of flash attention")
    counted = dataclasses.replace(RECIPES[recipe], train=functools.partial(train_and_count, RECIPES[recipe].train))
    usual = {"model": tiny_folder(tmp_path / "model", "qwen3"), "out": tmp_path / "run", "steps": 2, "workers": 1}
    step = run_recipe(counted, **usual | data_settings(recipe, tmp_path) | settings, device="cuda").history[1]
    assert step["micro_batches"] >= 4 and step["waits"] == waits
    assert step["launches"] * step["workers"] / step["micro_batches"] <= launches


def rows_with_a_prompt(count):
    return pack([(np.array([5, 6, 7, 8 + row, 9, 10]), np.arange(6) > 3) for row in range(count)])


def test_with_flash_attention_a_packs_launches_do_not_grow_with_its_rows(monkeypatch):
    model = tiny_model()
    criterion = TargetLoss(model)
    monkeypatch.setattr(packed_attention, "has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(packed_attention, "varlen_attn", lambda q, k, v, *_, **__: q + k + v)

    def launches(count):
        batch = rows_with_a_prompt(count)
        model.zero_grad()
        with DeviceUse("cpu").counting() as use:
            criterion(model, batch)[0].backward()
        return use.launches

    assert launches(12) - launches(2) <= 10  # Making the indices takes the host an operation for each row.


@pytest.mark.parametrize("recipe", ["sft", "dpo", "grpo"])
def test_a_micro_batch_reads_nothing_from_the_device(recipe, monkeypatch):
    monkeypatch.setattr("shoal._lm._forward.packed_attention.LONGEST_ROW", 0)  # so that it attends as a GPU would
    model, batch = tiny_model(), rows_with_a_prompt(4)
    criterion, episode = TargetLoss(model), mock.Mock(logprobs=[-1.0] * 2, reference=[-2.0] * 2)
    rows = [mock.Mock(episode=episode, reference=-3.0, advantage=1.0, weight=2, proximal=None, metrics={})] * 4
    losses = {
        "dpo": functools.partial(dpo_loss, beta=0.1),
        "grpo": functools.partial(grpo_loss, clip_low=0.2, clip_high=0.2, max_importance=2.0, kl=0.1),
    }
    with Reads() as reads:
        scores = criterion.score(model, batch, summed=recipe == "sft")
        (scores if recipe == "sft" else losses[recipe](list(scores.split(batch.counts)), rows)[0]).backward()
    assert not reads.seen
