"""Defaults, then TOML, then flags."""

import re
import subprocess
import sys
import tomllib

import pytest

from shoal.errors import ConfigError
from shoal.recipes._settings import settings_of
from shoal.recipes._sft.config import SFTConfig, load_config
from tests.cli.conftest import metrics
from tests.support import ROOT

REQUIRED = {"model": "m", "data": "d", "out": "o"}


def from_toml(folder, text, encoding="utf-8", **flags):
    (folder / "run.toml").write_bytes(text.encode(encoding))
    return load_config(SFTConfig, folder / "run.toml", {**REQUIRED, **flags})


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
    assert "--data and --out must be given" in shoal("sft", "--model", "m", expect=2).err


def test_a_run_is_repeated_from_its_resolved_config(shoal, sft, tmp_path):
    sft("--lora", 2)
    stored = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert (stored["format_version"], stored["lr"], stored["dtype"], stored["epochs"]) == (1, 2e-4, "float32", 1)
    shoal("sft", "--config", tmp_path / "run" / "config.toml", "--out", tmp_path / "again")
    assert metrics(tmp_path / "again", "loss") == metrics(tmp_path / "run", "loss")


def test_the_manuals_config_is_valid(tmp_path):
    (text,) = re.findall("```toml(.*?)```", (ROOT / "docs" / "command.md").read_text(), re.S)
    assert from_toml(tmp_path, text).workers == "1:4"


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs" / "command.md").read_text()
    assert [setting.flag for setting in settings_of(SFTConfig).values() if f"`{setting.flag}" not in manual] == []


@pytest.mark.parametrize("words", [["--help"], ["sft", "--help"], ["status", "."]], ids=" ".join)
def test_quick_commands_import_nothing_slow(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "shoal", *words], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shoal.cli" in imported and not imported & {"torch", "transformers", "pandas", "pyarrow", "numpy"}
