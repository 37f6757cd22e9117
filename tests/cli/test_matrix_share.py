"""The count of a step's operations, against torch's own, and where a run shows its share of the limit."""

import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shoal._lm import DEFAULT_SCOPE, TargetLoss, load_model, measure_model
from shoal.recipes._run.loss import Row
from shoal.recipes._run.matrix_share import operations
from tests.cli.conftest import metrics, tiny_folder
from tests.grpo.conftest import SMALL, VARIETY, policy_folder


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_the_products_with_weights_are_counted_as_torch_counts_them(tmp_path, family):
    size = measure_model(folder := tiny_folder(tmp_path, family), DEFAULT_SCOPE)
    model = load_model(str(folder), device=torch.device("cpu"), dtype="float32")
    tails = np.random.default_rng(0).integers(10, 50, (3, 9))
    rows = [Row(np.r_[np.arange(10, 15), tail], np.arange(14) > 8) for tail in tails]
    scorer = TargetLoss(model, recompute=False)
    with FlopCounterMode(display=False) as counter:
        loss, _ = scorer(model, scorer.collate(rows))
        loss.backward()
    counted = counter.get_flop_counts()["Global"]
    theirs = sum(counted.get(name, 0) for name in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert operations(size._replace(query_width=0), rows, trains_all=True) == theirs
    keys = sum(range(1, 6)) + 3 * sum(range(6, 14))
    assert operations(size, rows, trains_all=True) - theirs == 12 * size.layers * size.query_width * keys


def test_a_token_passes_through_only_its_experts(tmp_path):
    few, many = (
        measure_model(tiny_folder(tmp_path / str(count), "mixtral", num_local_experts=count), DEFAULT_SCOPE)
        for count in (4, 8)
    )
    assert many.total > few.total and many.active - few.active == 4 * few.width * few.layers  # the routers'


def test_a_large_model_shows_its_share_and_a_small_one_has_none(sft, shoal, data, tmp_path):
    assert "matrix limit" not in sft("--steps", 1).out and not metrics(tmp_path / "run", "matrix_share")
    large = policy_folder(tmp_path / "large", hidden_size=512, intermediate_size=4096)
    shown = sft("--model", large, "--out", tmp_path / "sft", "--steps", 2).out
    assert re.search(r"step 2/2 .* tokens/s  \d+% of the matrix limit  1 worker", shown)
    shoal(
        "grpo", "--model", large, "--data", data, "--out", tmp_path / "grpo", "--reward", VARIETY, *SMALL, "--steps", 2
    )
    for run in ("sft", "grpo"):
        assert len(shares := metrics(tmp_path / run, "matrix_share")) == 2 and min(shares) > 0
    shoal("report", tmp_path / "sft", "--output", tmp_path / "report.html")
    assert "matrix_share" in (tmp_path / "report.html").read_text()
