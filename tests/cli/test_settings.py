"""Defaults, then TOML, then flags."""

import platform
import re
import subprocess
import sys
import tomllib

import pytest

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import settings_of
from shoal.recipes._run.config import TrainConfig, load_config
from tests.cli.conftest import metrics, tiny_folder, write_sums
from tests.support import ROOT

REQUIRED = {"model": "m", "data": "d", "out": "o"}


def from_toml(folder, text, encoding="utf-8", **flags):
    (folder / "run.toml").write_bytes(text.encode(encoding))
    return load_config(TrainConfig, folder / "run.toml", {**REQUIRED, **flags})


def test_flags_override_the_file_and_the_file_the_defaults(tmp_path):
    config = from_toml(tmp_path, "lr = 1\nseed = 5\nepochs = 2\nworkers = [1, 4]", seed=6, steps=3)
    assert (config.batch_size, config.lr, config.seed, config.workers) == (8, 1.0, 6, "1:4")
    assert (config.steps, config.epochs) == (3, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    assert from_toml(tmp_path, "\r\nBatch-Size = 4\r\n", encoding) == from_toml(tmp_path, "batch_size = 4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size = 4", "no setting 'bach_size'. The nearest is 'batch_size'"),
        ("learning_rate = 1e-4", "The nearest is 'lr'"),
        ("[train]\nlr = 1", "top level"),
        ("lr = 'fast'", "lr must be a number"),
        ("lr = nan", "lr must be a number"),
        ("steps = true", "steps must be a whole number"),
        ("batch_size = 0", "1 or more"),
        ("schedule = 'steps'", "one of cosine, linear, constant"),
        ("workers = '4:2'", "MIN <= MAX"),
        ("steps = 1\nepochs = 1", "not both"),
        ("lr: 1", "not valid TOML"),
        ("format_version = 2", "Upgrade Shoal"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        from_toml(tmp_path, text)


def test_an_unknown_or_missing_flag_is_named(shoal):
    assert "The nearest is --batch-size" in shoal("sft", "--batchsize=4", expect=2).err
    assert "The nearest is --dtype" in shoal("sft", "--bf16", expect=2).err
    assert "The nearest is --eval-every" in shoal("sft", "--eval_steps", 5, expect=2).err
    assert "--data and --out must be given" in shoal("sft", "--model", "m", expect=2).err


def test_a_run_is_repeated_from_its_resolved_config(shoal, sft, tmp_path):
    sft("--lora", 2)
    stored = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert (stored["format_version"], stored["lr"], stored["dtype"], stored["epochs"]) == (1, 2e-4, "float32", 1)
    shoal("sft", "--config", tmp_path / "run" / "config.toml", "--out", tmp_path / "again")
    assert metrics(tmp_path / "again", "loss") == metrics(tmp_path / "run", "loss")


def test_derived_defaults_follow_the_flags_that_override_a_runs_config(shoal, sft, tmp_path):
    def stored(run):
        return tomllib.loads((tmp_path / run / "config.toml").read_text())

    sft("--lora", 2, "--steps", 40, "--batch-size", 1)
    file = tmp_path / "run" / "config.toml"
    assert [stored("run")[name] for name in ("lr", "lora_alpha", "warmup_steps")] == [2e-4, 4, 1]
    shoal("sft", "--config", file, "--out", tmp_path / "wider", "--lora", 8, "--steps", 1)
    assert [stored("wider")[name] for name in ("lr", "lora_alpha", "warmup_steps")] == [2e-4, 16, 0]
    shoal("sft", "--config", file, "--out", tmp_path / "full", "--lora", 0, "--steps", 1)
    assert stored("full")["lr"] == 2e-5 and "lora_alpha" not in stored("full")

    edited = file.read_text().replace("\nlr = 0.0002", "\nlr = 0.5") + "checkpoint_every = 7\n"
    config = from_toml(tmp_path, edited, lora=8)
    assert (config.lr, config.checkpoint_every) == (0.5, 7)


def test_turning_lora_off_drops_the_files_alpha(tmp_path):
    assert from_toml(tmp_path, "lora = 2\nlora_alpha = 7", lora=0).lora_alpha is None


def test_settings_that_waste_a_run_are_warned_of(sft, tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.recipes._run.derived_defaults.cpu_has_bfloat16", lambda: False)
    done = sft("--data", write_sums(tmp_path / "one.jsonl", 1), "--steps", 2, "--warmup-steps", 2, "--dtype", "bf16")
    assert "never reaches --lr" in done.err and "far slower than float32" in done.err
    assert "2 steps of 1 row," in done.out


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only these CPUs default to bfloat16")
def test_a_wide_model_computes_in_bfloat16_on_a_cpu_that_has_it_unless_it_began_in_float32(
    sft, shoal, data, tmp_path, monkeypatch
):
    wide = ["--model", tiny_folder(tmp_path / "wide", hidden_size=512, num_hidden_layers=1), "--batch-size", 2]

    def dtype(out, *flags, has_bfloat16=True):
        monkeypatch.setattr("shoal.recipes._run.derived_defaults.cpu_has_bfloat16", lambda: has_bfloat16)
        sft("--out", tmp_path / out, *flags)
        return tomllib.loads((tmp_path / out / "config.toml").read_text())["dtype"]

    assert dtype("narrow", "--steps", 1) == "float32"
    assert dtype("new", *wide, "--steps", 1) == dtype("new", *wide, "--steps", 2) == "bfloat16"
    assert dtype("old", *wide, "--steps", 1, has_bfloat16=False) == dtype("old", *wide, "--steps", 2) == "float32"
    assert metrics(tmp_path / "new", "loss") == pytest.approx(metrics(tmp_path / "old", "loss"), rel=0.02)
    assert "cpu, float32" in shoal("eval", "--model", tmp_path / "new", "--data", data, "--device", "cpu").out


def test_the_manuals_config_is_valid(tmp_path):
    (text,) = re.findall("```toml(.*?)```", (ROOT / "docs" / "command.md").read_text(), re.S)
    assert from_toml(tmp_path, text).workers == "1:4"


def test_the_manual_names_every_flag():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("command.md", "swarm.md"))
    assert [setting.flag for setting in settings_of(TrainConfig).values() if f"`{setting.flag}" not in manual] == []


@pytest.mark.parametrize("words", [["--help"], ["sft", "--help"], ["status", "."]], ids=" ".join)
def test_quick_commands_import_nothing_slow(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "shoal", *words], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shoal.cli" in imported and not imported & {"torch", "transformers", "pandas", "pyarrow", "numpy"}
