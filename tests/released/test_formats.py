"""What users have stored opens whole. The archives beside this file are never rewritten."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shoal import train, tune
from shoal._lm.weights_fingerprint import fingerprint
from shoal.engine import OptimizerConfig
from shoal.errors import CheckpointError, ConfigError, EndOfPartition
from shoal.queue import SampleQueue, connect
from shoal.train import Result
from shoal.tune._search.stored_space import decode
from tests.cli.test_same_run import flip
from tests.released import make
from tests.released.conftest import OTHER_TOKENS, unpack
from tests.support import events, read_lines


@pytest.mark.parametrize("name", make.RECIPES)
def test_a_recipes_run_goes_on_to_the_weights_that_its_writer_reached(stored, shoal, name):
    before, (recipe, *words) = read_lines(f"{name}/metrics.jsonl"), make.RECIPES[name]
    assert "finished" in shoal("status", name).out
    shoal("report", name)
    shoal(recipe, "--config", f"{name}/config.toml", *words, "--out", name, "--steps", 4)
    assert "step-00000002" in events(name, "regrouped")[-1]["message"] and not events(name, "checkpoint_damaged")
    assert (after := read_lines(f"{name}/metrics.jsonl"))[:2] == before and len(after) == 4
    weights = load_file(f"{name}/model/model.safetensors"), load_file(f"{name}-at-step-4.safetensors")
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", make.RECIPES)
def test_a_recipes_checkpoint_is_exported_as_its_writer_exported_it(stored, shoal, name):
    shoal("export", name, "--to", "again", "--model", "model")
    weights = load_file("again/model.safetensors"), load_file(f"{name}/model/model.safetensors")
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_a_run_resumes_on_the_tokens_that_it_began_with(shoal, tmp_path, monkeypatch, recipe):
    """Today its rows give other tokens: they have a context, a bad label, a special token and too long an answer."""
    monkeypatch.chdir(unpack(OTHER_TOKENS, tmp_path))
    held_out = ["--eval-data", "held-out.jsonl"] * (recipe == "sft")
    words = [recipe, "--config", f"{recipe}/config.toml", "--model", "model", "--data", "rows.jsonl", *held_out]
    before = sorted(tmp_path.glob(f"{recipe}/.tokens/*/rows-*"))
    assert "holds another run" in shoal(*words, "--out", recipe, "--max-length", 40, "--steps", 4, expect=2).err
    shoal(*words, "--out", recipe, "--steps", 4)
    assert sorted(tmp_path.glob(f"{recipe}/.tokens/*/rows-*")) == before
    weights = load_file(f"{recipe}/model/model.safetensors"), load_file(f"{recipe}-at-step-4.safetensors")
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    if recipe == "sft":
        assert "line 4: the row has" in shoal(*words, "--out", "anew", expect=2).err


def test_a_run_is_held_to_what_it_recorded_and_then_to_every_byte_of_its_base(stored, shoal):
    words, weights = [*make.RECIPES["lora"], "--out", "lora", "--steps", 3], stored / "model/model.safetensors"
    assert "--dtype was float32" in shoal(*words, "--dtype", "bfloat16", expect=2).err
    flip(weights, -3)
    assert "--model was" in shoal(*words, expect=2).err
    flip(weights, -3)
    shoal(*words)
    assert fingerprint(stored / "model") in (stored / "lora/identity.json").read_text()


def test_a_plain_functions_run_is_read_and_resumed(stored):
    result = Result.from_path("plain")
    assert result.metrics == {"score": 3} and [one["score"] for _, one in result.best_checkpoints] == [2, 3]
    assert make.counter(5).fit().metrics_dataframe["score"].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ConfigError, match="factor was 1, and is now 2"):  # since that resume has recorded it
        make.counter(5, factor=2).fit()


def test_a_sweep_is_read_restored_and_extended(stored, shoal):
    best = tune.ResultGrid.from_path("sweep").get_best_result()
    assert (best.config["factor"], best.config["shape"], best.metrics["score"]) == (3, (1, "x"), 6)
    assert (stored / best.checkpoint.path / "count").read_text() == "2"
    shoal("report", "sweep")
    assert tune.Tuner.restore("sweep", make.count).fit().get_best_result().config == best.config
    with pytest.raises(ConfigError, match="another sweep:\n  until was 2, and is now 3\nTo"):
        make.tuner(2, until=3).fit()
    assert [one.state for one in make.tuner(2).fit()] == ["finished"] * 4
    assert len(events("sweep", "trial_started")) == 4


def test_a_snapshot_gives_its_rows_and_progress(stored):
    with SampleQueue.start(1, 1 << 20, restore="queue.snapshot") as queue, connect(queue.address) as client:
        meta, expected = client.get_meta(["dense", "more", "objects"], 4, "rows", "new", 30), make.rows()
        data = client.get_data(meta)
        assert torch.equal(data["dense"], expected["dense"]) and data.get("objects").tolist() == expected["objects"]
        assert [row.tolist() for row in data["more", "jagged"].unbind()] == [list(range(n)) for n in range(4)]
        assert meta.tags == [{"version": 3}] * 4 and client.kv_get("key", "keyed")["value"].tolist() == [[1, 1]]
        assert len(client.task_status("rows", "train").set_aside) == 1
        assert client.get_meta(["dense"], 4, "rows", "train", 30).row_ids == meta.row_ids[2:]
        with pytest.raises(EndOfPartition):
            client.get_meta(["dense"], 4, "rows", "train", 30)


@pytest.mark.parametrize(
    "file",
    [
        "sft/status.json",
        "sft/identity.json",
        "sft/config.toml",
        "sft/model/.shoal-model.json",
        "sft/checkpoints/step-00000002/.shoal-checkpoint.json",
        "sweep/sweep.json",
    ],
)
def test_a_newer_format_is_refused_and_left_whole(stored, shoal, file):
    def contents():
        kept = (path for path in stored.rglob("*") if path.is_file() and path.name != ".lock")
        return {path: path.read_bytes() for path in kept}

    newer = re.sub(r'(format(?:_version)?"? ?[:=] ?)\d+', r"\g<1>999", (stored / file).read_text(), count=1)
    (stored / file).write_text(newer.replace('"step"', '"renamed"'))
    before, resume = contents(), [*make.RECIPES["sft"], "--config", "sft/config.toml", "--out", "sft", "--steps", 4]
    refusal = shoal(*(resume if file.startswith("sft") else ["status", "sweep"]), expect=2).err
    assert "has format 999" in refusal and "Upgrade Shoal" in refusal and contents() == before


def test_a_stored_setting_that_this_shoal_does_not_know_stops_a_resume(stored, shoal):
    (path := stored / "sft/identity.json").write_text(path.read_text().replace('"weight_decay"', '"other_decay"'))
    assert "--other-decay was" in shoal(*make.RECIPES["sft"], "--out", "sft", "--steps", 4, expect=2).err


def test_a_newer_snapshot_is_refused(stored):
    (path := stored / "queue.snapshot").write_bytes(path.read_bytes().replace(b"\n\1\0\0\0", b"\n\xe7\3\0\0", 1))
    with pytest.raises(CheckpointError, match=r"has format 999.*Upgrade Shoal"):
        SampleQueue.start(1, 1 << 20, restore=path)


def test_a_sweep_finds_the_objects_that_version_1_pickled_under_other_modules():
    stored = json.loads(Path(__file__).with_name("pickled-values-1.json").read_text())
    *configs, nested = decode(stored, unpickle=True)
    assert configs == [
        train.ScalingConfig(2),
        train.CheckpointConfig(3),
        OptimizerConfig(0.5),
        train.report,
        tune.get_context,
    ]
    assert nested.a == tune.uniform(0, 1)
