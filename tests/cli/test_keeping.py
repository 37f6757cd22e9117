"""What becomes of a run's earlier export and of the user's files in it, and what an export says of this machine."""

import errno
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM, PeftModel

from shoal._base import earlier_exports as kept_exports
from shoal._base import export_record as exports
from shoal._base.paths import files_in
from shoal._lm.scrub_local_paths import remove_local_paths
from shoal._runs import retrying as _retrying
from shoal.errors import ConfigError
from shoal.recipes._run import publish
from tests.cli import first_scope, reference
from tests.engine import support
from tests.engine.sources import logits
from tests.engine.test_hub import COMMIT, NAME, hub  # noqa: F401
from tests.released import make
from tests.released.conftest import ARCHIVES, unpack
from tests.test_kills import STAYING, export_of, holds, save_and_publish, weights_of, write


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def base_of(export):
    return json.loads((export / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]


def test_a_users_files_stay_in_the_model_and_none_shadows_the_new_weights(sft, model, tmp_path):
    source, run = shutil.copytree(model, tmp_path / "source"), tmp_path / "run"
    write(source, {"README.md": "the source's card"})
    sft("--model", source, "--steps", 1)
    shadowing = {"adapter_config.json": "{}", "pytorch_model.bin": "", "generation_config.json": '{"top_k": 3}'}
    write(run / "model", STAYING | shadowing)
    (run / "model/link").symlink_to("q4.gguf")
    before = contents(run / "model")

    said = sft("--model", source, "--steps", 2).err
    assert "made for the earlier weights: .git/, README.md, adapter/, link, q4.gguf." in said
    assert "exports/step-1: adapter_config.json, generation_config.json, pytorch_model.bin." in said
    assert contents(run / "exports/step-1") == {k: v for k, v in before.items() if k not in {*STAYING, "link"}}
    assert holds(run / "model", STAYING) and (run / "model/link").is_symlink() and not (run / "model").is_symlink()
    assert reference.load(run / "model").generation_config.top_k != 3
    assert (run / "model/model.safetensors").read_bytes() != before["model.safetensors"]

    sft("--model", source, "--steps", 3)
    assert holds(run / "model", STAYING)
    assert [path.name for path in kept_exports.kept_exports(run / "model")] == ["step-2", "step-1"]


def test_an_adapter_goes_on_naming_its_base_when_that_run_is_extended(shoal, sft, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sft("--steps", 1, "--lr", 1e-2)
    words = ["grpo", "--model", "run/model", "--data", data, "--out", "rl", "--device", "cpu", "--lora", 2]
    shoal(*words, *first_scope.SAMPLING, "--batch-size", 2, "--lr", 1e-2, "--steps", 1)
    merged = logits(reference.load("rl/model"))
    sft("--steps", 3, "--lr", 1e-2)

    assert base_of(tmp_path / "rl/model") == "./run/exports/step-1"
    support.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained("rl/model/adapter")), merged)
    shoal(*words, *first_scope.SAMPLING, "--batch-size", 2, "--lr", 1e-2, "--steps", 2)
    adapted = AutoPeftModelForCausalLM.from_pretrained("rl/model/adapter")
    support.assert_close(logits(adapted), logits(reference.load("rl/model")))
    assert f'model = "{tmp_path}/run/exports/step-1"' in (tmp_path / "rl/config.toml").read_text()
    assert base_of(tmp_path / "rl/model") == "./run/exports/step-1"


def test_a_live_engine_keeps_its_base_and_cannot_export_over_a_runs_model(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 1, "--lr", 1e-2)
    engine, base = support.build(run / "model", "fsdp", lora_rank=2), reference.load(run / "model").state_dict()
    base = {name: tensor.clone() for name, tensor in base.items()}
    sft("--steps", 2, "--lr", 1e-2)
    engine.export(tmp_path / "out")
    with pytest.raises(ConfigError, match="is the model of a run"):
        engine.export(run / "model")
    engine.destroy()
    support.assert_close(reference.load(tmp_path / "out").state_dict(), base, 0)
    assert base_of(tmp_path / "out") == "../../run/exports/step-1"
    assert not any(bytes(tmp_path) in data for data in contents(tmp_path / "out").values())


def test_an_adapter_is_not_merged_into_a_base_that_changed_during_the_run(sft, model, tmp_path, at_step):
    base = shutil.copytree(model, tmp_path / "base")
    weights, flags = base / "model.safetensors", ["--model", base, "--lora", 2, "--steps", 2]
    original = weights.read_bytes()

    def replace_weights():
        (new := tmp_path / "new").write_bytes(original[:-4] + bytes(byte ^ 1 for byte in original[-4:]))
        new.replace(weights)

    at_step[1] = replace_weights
    assert "has changed since this run started" in sft(*flags, expect=2).err
    assert not (tmp_path / "run/model").exists()
    weights.write_bytes(original)
    sft(*flags)
    adapted = PeftModel.from_pretrained(reference.load(base), tmp_path / "run/model/adapter")
    support.assert_close(logits(adapted), logits(reference.load(tmp_path / "run/model")))


def test_the_first_releases_export_is_kept_too(shoal, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVES[0], tmp_path))
    name, (recipe, *words) = next(iter(make.RECIPES.items()))
    before, base = contents(model := tmp_path / name / "model"), kept_exports.lasting_name(model)
    write(model, STAYING)
    shoal(recipe, "--config", f"{name}/config.toml", *words, "--out", name, "--steps", 3)
    assert contents(base) == before and holds(model, STAYING) and not base.is_symlink()


def test_a_name_never_comes_to_mean_other_weights(tmp_path):
    save_and_publish(run := tmp_path / "run", 1)
    first = kept_exports.lasting_name(run / "model")
    (run / "model").rename(tmp_path / "moved")
    save_and_publish(run, 2)
    assert not first.exists()

    second = kept_exports.lasting_name(run / "model")
    for step in (3, 2, 3):  # as when the run is trained anew
        save_and_publish(run, step)
    assert not second.is_symlink() and holds(second, weights_of(2))
    assert sorted(os.listdir(run / "exports")) == ["step-2", "step-2-2", "step-3", "step-3-2"]  # noqa: PTH208


def test_a_disk_without_links_loses_nothing(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, refuse)
    save_and_publish(run := tmp_path / "run", 1)
    write(run / "model", STAYING)
    assert kept_exports.lasting_name(run / "model") == run / "model"
    with caplog.at_level(logging.WARNING):
        save_and_publish(run, 2)
    assert holds(run / "model", weights_of(2) | STAYING) and holds(run / "exports/step-1", weights_of(1))
    assert "made for the earlier weights: .git/" in caplog.text and "could change" not in caplog.text

    def copy_a_part(source, target):
        Path(target).write_text("cut")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copy2", copy_a_part)
    save_and_publish(run, 3)
    assert contents(run / "model").keys() == {exports.EXPORT_RECORD, *export_of(3)} and holds(
        run / "model", export_of(3)
    )
    assert holds(run / "exports/step-2", STAYING) and "exports/step-2: .git/, README.md" in caplog.text


def test_an_export_is_on_the_disk_before_it_appears_and_follows_the_umask(sft, tmp_path, monkeypatch):
    flushed, model = set(), tmp_path / "run/model"

    def fsync(descriptor):
        if not model.exists():
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    sft("--steps", 1, "--lora", 2)
    assert {path.stat().st_ino for path in (model, *model.rglob("*"))} <= flushed
    assert {(model / name).stat().st_mode for name in files_in(model)} == {
        (model.parent / "config.toml").stat().st_mode
    }


def test_an_export_is_completed_once_there_is_room_again(sft, tmp_path, monkeypatch):
    flush, model = exports.flush_to_disk, tmp_path / "run/model"

    def fail_once(_):
        monkeypatch.setattr(exports, "flush_to_disk", flush)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exports, "flush_to_disk", fail_once)
    assert "Trying again" in sft("--steps", 1, "--lora", 2).err
    record = exports.read_record(model)
    assert [name for name in files_in(model) if not exports.is_as_written(model, name, record)] == [
        exports.EXPORT_RECORD
    ]
    assert exports.EXPORT_RECORD not in record.files


def test_an_export_that_cannot_be_completed_is_kept_if_no_checkpoint_has_its_weights(sft, tmp_path, monkeypatch):
    run = tmp_path / "run"

    def fail(*_, **__):
        shutil.rmtree(run / "checkpoints", ignore_errors=True)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(publish, "copy_side_files", fail)
    monkeypatch.setattr(_retrying, "PATIENCE_S", 0.2)
    assert "kept in" in sft("--steps", 1, expect=2).err
    assert reference.load(run / "exports/step-1-unfinished") and not (run / "model").exists()


def test_an_export_of_a_local_model_names_no_local_path(sft, model, tmp_path):
    source, older = shutil.copytree(model, tmp_path / "source"), f"{tmp_path}/older base"
    settings = {
        "config.json": {"_name_or_path": older, "tower": {"pretrained": [{"path": f"{tmp_path}/clip"}]}},
        "tokenizer_config.json": {"name_or_path": str(source), "special_tokens_map_file": f"{source}/map.json"},
        "generation_config.json": {"_name_or_path": str(source), "stop_strings": ["/a/b"]},
    }
    for name, added in settings.items():
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | added))
    write(source, {"README.md": f"---\nbase_model: {tmp_path}/oldest\n---\nTuned from {tmp_path}/oldest and {older}."})
    arguments = {"output_dir": f"{tmp_path}/out", "datasets": [f"{tmp_path}/rows.jsonl"]}  # another trainer's
    write(source, {"args.json": json.dumps(arguments)})
    sft("--model", source, "--lora", 2, "--steps", 1)

    export = tmp_path / "run/model"
    assert json.loads((export / "args.json").read_text()) == {"output_dir": "out", "datasets": ["rows.jsonl"]}
    assert [name for name, data in contents(export).items() if tmp_path.name.encode() in data] == []
    assert (export / "adapter" / base_of(export)).resolve() == source
    assert reference.load(export).generation_config.stop_strings == ["/a/b"]
    assert all(exports.is_as_written(export, name, exports.read_record(export)) for name in settings)


@pytest.mark.parametrize(
    ("base", "final", "cwd", "name"),
    [
        ("/home/ann/models/base", "/scratch/run/model", "/", "./base"),
        ("/home/ann/models/base", "/home/bob/run/model", "/usr", "./base"),
        ("/usr/models/base", "/scratch/run/model", "/usr", "./models/base"),
        ("/home/ann/models/base", "/home/ann/run/model", "/usr", "../../../models/base"),
        (f"/home/ann/hub/models--org--a-b/snapshots/{COMMIT}", "/home/ann/run/model", "/", "org/a-b"),
    ],
)
def test_a_relative_path_does_not_spell_out_an_absolute_one(tmp_path, monkeypatch, base, final, cwd, name):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.chdir(cwd)
    write(tmp_path, {"adapter/adapter_config.json": json.dumps({"base_model_name_or_path": base})})
    remove_local_paths(tmp_path, Path(base), Path(final))
    assert base_of(tmp_path) == name and not any(b"ann" in data for data in contents(tmp_path).values())


def test_an_export_needs_no_working_directory(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    write(export := tmp_path / "model", {"adapter/adapter_config.json": '{"r": 2}'})
    remove_local_paths(export, tmp_path / "base", export)
    assert base_of(export) == "../../base"


def test_an_export_while_the_hub_is_down_has_the_pinned_commits_files(sft, model, hub, tmp_path):  # noqa: F811
    run, hub.files = tmp_path / "run", contents(model) | {"LICENSE": b"free"}
    sft("--model", NAME, "--lora", 2, "--steps", 1)
    before, hub.faults["all"], hub.asked = contents(run / "model"), 503, []
    sft("--model", NAME, "--lora", 2, "--steps", 2)
    assert not hub.asked  # so one that never answers holds up nothing either

    after = contents(run / "model")
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert changed - {"adapter/adapter_config.json"} == {
        exports.EXPORT_RECORD,
        "model.safetensors",
        "adapter/adapter_model.safetensors",
    }
    assert contents(run / "exports/step-1") == before and after["LICENSE"] == b"free"
    config = json.loads(after["adapter/adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, COMMIT)
