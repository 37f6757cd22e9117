"""A SIGKILL at any write of a save, an export or an extension loses nothing. This file must not import torch."""

import functools
import itertools
import random
import shutil

import pytest

from shoal._base.earlier_exports import lasting_name
from shoal._base.export_record import EXPORT_RECORD, read_record, write_record
from shoal._base.paths import files_in
from shoal._runs.checkpoint_staging import StagingFolder
from shoal._runs.checkpoint_store import CheckpointStore, find_checkpoints
from shoal._runs.run_directory import RunDirectory
from shoal.engine._state.export_folder import ExportFolder
from shoal.train import CheckpointConfig
from tests.killing import in_a_small_process, killed_at

STAYING = {"README.md": "my card", ".git/HEAD": "ref", "q4.gguf": "GGUF", "adapter/notes.txt": "notes"}
SHADOWING = {"mine.safetensors": "tensors", "generation_config.json": '{"temperature": 0.5}'}


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def holds(folder, contents):
    return all((folder / name).is_file() and (folder / name).read_text() == text for name, text in contents.items())


def export_of(step, shards=1):
    weights = ["model.safetensors"] if shards == 1 else [f"model-{n}-of-{shards}.safetensors" for n in range(shards)]
    same = dict.fromkeys(["config.json", "generation_config.json", "README.md"], "{}")
    return same | dict.fromkeys([*weights, "adapter/adapter_model.safetensors"], f"step {step}")


def weights_of(step, shards=1):
    return {name: text for name, text in export_of(step, shards).items() if name.endswith("safetensors")}


def whole_checkpoints(run):
    """Their steps."""
    return [stored.manifest.step for stored in find_checkpoints(run / "checkpoints")[0] if stored.damage() is None]


def save_and_publish(run, step):
    """What a driver does as its run ends, with a few bytes for weights."""
    with RunDirectory(run) as directory:
        write(run, {"identity.json": "{}", "config.toml": ""})
        store = CheckpointStore(directory, CheckpointConfig(num_to_keep=1), pytest.fail)
        if step not in whole_checkpoints(run):
            with StagingFolder(directory.staging, "worker", lambda: None) as stage, stage.create("state.pt") as file:
                file.write(b"step %d" % step)
            store.publish([stage.staged], f"step-{step}", {}, step=step)
        store.close()
        if (record := read_record(directory.model)) is None or record.step != step:
            write(new := directory.staging / "model", export_of(step))
            write_record(new, step)
            directory.replace_model(new)


@pytest.mark.parametrize("nfs", [False, True], ids=["ext4", "nfs"])
@in_a_small_process
def test_a_kill_at_every_write_of_a_save_and_an_export_loses_nothing(tmp_path, nfs):
    chance, start = random.Random(0), tmp_path / "start"
    save_and_publish(start, 1)
    write(start / "model", STAYING | SHADOWING)
    (start / "model/.git/refs").mkdir()

    for number in itertools.count():
        run = shutil.copytree(start, tmp_path / str(number), symlinks=True)
        model, base, extend = run / "model", lasting_name(run / "model"), functools.partial(save_and_publish, run, 2)
        was_killed = killed_at(run, number, extend, nfs=nfs)
        for again in (chance.randrange(20), None):  # the command that recovers is killed too
            if nfs and not model.exists():  # between two renames
                assert holds(run / ".model-outgoing", weights_of(1) | STAYING)
            else:
                assert holds(model, weights_of(read_record(model).step) | STAYING)
                assert holds(model, SHADOWING) or not (model / "mine.safetensors").exists()
            assert any(holds(path.parent, weights_of(1) | SHADOWING) for path in run.rglob(EXPORT_RECORD))
            assert holds(base, weights_of(1)) or not base.exists()
            assert whole_checkpoints(run)
            extend() if again is None else killed_at(run, again, extend, nfs=nfs)

        assert set(files_in(model)) == {EXPORT_RECORD, *export_of(2), *STAYING} and holds(model, export_of(2) | STAYING)
        assert holds(base, weights_of(1) | SHADOWING) and not (base / "q4.gguf").exists()
        assert (model / ".git/refs").is_dir() and whole_checkpoints(run) == [2] and not list(run.glob(".model*"))
        if not was_killed:
            break
    assert number > 40


@pytest.mark.parametrize(
    ("mine", "nfs", "shards"),
    [
        ({}, False, (2, 2)),
        ({}, True, (1, 1)),
        (STAYING, False, (1, 1)),
        (STAYING, False, (2, 2)),
        (STAYING, False, (1, 2)),
    ],
)
@in_a_small_process
def test_a_kill_at_every_write_of_an_engines_export_loses_nothing(tmp_path, mine, nfs, shards):
    write(source := tmp_path / "source", {"config.json": "{}"})

    def export(folder, step):
        (target := ExportFolder(folder, source)).begin()
        write(target.partial, export_of(step, shards[step - 1]))
        target.publish(step)
        target.clean()

    old, new = weights_of(1, shards[0]), weights_of(2, shards[1])
    for number in itertools.count():
        export(folder := tmp_path / str(number) / "model", 1)
        write(folder, mine)
        was_killed = killed_at(folder.parent, number, functools.partial(export, folder, 2), nfs=nfs)

        assert holds(folder, mine)
        if nfs and not folder.exists():
            assert holds(folder.parent / ".replaced-model", old)
        elif not (holds(folder, old) or holds(folder, new)):  # Files move in one at a time among the user's.
            assert mine and all(
                holds(folder, {k: v}) or holds(folder / ".shoal-incoming", {k: v}) for k, v in new.items()
            )
            assert shards == (1, 1) or not (folder / "config.json").exists()

        export(folder, 2)
        assert set(files_in(folder)) == {EXPORT_RECORD, *export_of(2, shards[1]), *mine} and holds(folder, new | mine)
        assert list(folder.parent.iterdir()) == [folder]
        if not was_killed:
            break
    assert number > 15
