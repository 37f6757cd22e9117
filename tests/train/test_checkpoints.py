"""Which checkpoints there are, when they count, and what happens when storage misbehaves."""

import contextlib
import errno
import json
import math
import os
import random
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._base import atomic_writes, files_in
from shoal._runs import retrying
from shoal._runs.checkpoint_manifest import MANIFEST
from shoal._runs.checkpoint_staging import StagedFiles, StagingFolder, SummingWriter
from shoal._runs.checkpoint_store import CheckpointStore
from shoal._runs.run_directory import RunDirectory
from shoal.errors import RunDirectoryError, TrainingFailedError
from shoal.train import (
    Callback,
    Checkpoint,
    CheckpointConfig,
    ElasticLoop,
    Result,
    TorchTrainer,
    get_checkpoint,
    get_context,
    report,
)
from shoal.train._loop import checkpoint_files as _snapshot
from shoal.train._messages import Report
from shoal.train._rules.report_ledger import Announce, Discard, Publish, Refuse, ReportLedger, Retract
from tests.support import events, first_time, run_with_own_mounts, wait_for
from tests.train import toy
from tests.train.test_trainer import report_epoch, resumed_epoch


def files_of(checkpoint):
    return {path.name: path.read_text() for path in Path(checkpoint.path).glob("[!.]*")}


def names(result):
    return [Path(checkpoint.path).name for checkpoint, _ in result.best_checkpoints]


@pytest.mark.parametrize("fatal_epoch", [1, 3])
@pytest.mark.parametrize("inside_report", [False, True])
def test_a_checkpoint_of_every_rank_counts_only_once_it_is_whole(tmp_path, fatal_epoch, inside_report):
    def function():
        start = resumed_epoch()
        toy.note(tmp_path, "entered", files=get_checkpoint() and files_of(get_checkpoint()))
        for epoch in range(start + 1, 5):
            dist.barrier()
            if (epoch, get_context().get_world_rank()) == (fatal_epoch, 2) and first_time(tmp_path / "struck"):
                wait_for(lambda: len(toy.notes(tmp_path, f"reported-{fatal_epoch}")) == 2, "the others to report")
                if not inside_report:
                    os._exit(1)
                SummingWriter.flush = SummingWriter.write = lambda *_: os._exit(1)
            report_epoch(epoch)
            toy.note(tmp_path, f"reported-{epoch}")

    result = toy.trainer(tmp_path, 3, function=function, kind=TorchTrainer).fit()
    before = {f"epoch-{rank}": "2" for rank in range(3)} if fatal_epoch == 3 else None
    assert toy.notes(tmp_path, "entered")[-1]["files"] == before
    assert [files_of(checkpoint) for checkpoint, _ in result.best_checkpoints] == [
        {f"epoch-{rank}": str(epoch) for rank in range(3)} for epoch in range(1, 5)
    ]


@pytest.mark.parametrize("fatal_epoch", [1, 3])
def test_rank_0_may_report_alone(tmp_path, fatal_epoch):
    def function():
        for epoch in range(resumed_epoch() + 1, 5):
            if get_context().get_world_rank() == 0:
                report_epoch(epoch)
                if epoch == fatal_epoch:
                    os._exit(1)
            dist.barrier()

    result = toy.trainer(tmp_path, 2, function=function, kind=TorchTrainer).fit()
    assert list(result.metrics_dataframe["epoch"]) == [1, 2, 3, 4] and files_of(result.checkpoint) == {"epoch-0": "4"}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_rank_dies_before_it_is_known_whether_it_gives_files(tmp_path, sharded):
    def function():
        rank, checkpoint = get_context().get_world_rank(), get_checkpoint()
        toy.note(tmp_path, "entered", resumed=checkpoint is not None)
        if rank == 1 and first_time(tmp_path / "struck"):
            wait_for(lambda: events(tmp_path / "run", "checkpoint"), "rank 0's files to be published alone")
            os._exit(1)
        if checkpoint is not None:
            Path(checkpoint.path, f"epoch-{rank * sharded}").read_text()
        elif rank == 0 or sharded:
            report_epoch(1)
        dist.barrier()

    result = toy.trainer(tmp_path, 2, function=function, kind=TorchTrainer, failure={"max_failures": 1}).fit()
    assert toy.notes(tmp_path, "entered")[-1]["resumed"] != sharded
    assert [len(files_of(checkpoint)) for checkpoint, _ in result.best_checkpoints] == [1 + sharded]


def test_a_loops_own_checkpoints_do_not_displace_those_reported(tmp_path):
    def function():
        model, optimizer, _, dataset = toy.build()
        for step in ElasticLoop(model, optimizer, dataset, toy.loss_fn, global_batch_size=10, checkpoint_every=1):
            report_epoch(step.index, name=str(step.index), score=-abs(step.index - 2))

    result = toy.trainer(tmp_path, 1, function=function, run={"checkpoint_config": CheckpointConfig(1, "score")}).fit()
    assert names(result) == ["2"] and files_of(result.checkpoint) == {"epoch-0": "4"}
    assert (tmp_path / "run" / "checkpoints" / "step-00000005").exists()


def test_ranks_may_report_in_any_numbers(tmp_path):
    def function():
        rank = get_context().get_world_rank()
        for epoch in range([3, 0, 50][rank]):
            report_epoch(epoch, save=rank == 0 and epoch == 1, rank=rank)

    result = toy.trainer(tmp_path, 3, function=function).fit()
    assert result.metrics_dataframe.to_dict("list") == {"epoch": [0, 1, 2], "rank": [0, 0, 0]}
    assert [metrics for _, metrics in result.best_checkpoints] == [{"epoch": 1, "rank": 0}]


@given(st.permutations([0, 1, 2] * 4), st.integers(0, 12), st.floats(0, 5), st.sets(st.integers(0, 2)))
def test_once_a_second_rank_has_given_files_only_whole_rounds_stand(order, cut, pace, lost):
    ledger, standing, announced, settled = ReportLedger(), {}, [], set()
    ledger.begin(3)
    outcomes = []
    for turn, rank in enumerate(order[:cut]):
        outcomes += ledger.staging(rank)
        outcomes += ledger.report(rank, Report({}, None, StagedFiles(f"{rank}.{turn}", {}), None), turn * pace)
    for outcome in outcomes + ledger.close(frozenset(lost)):
        match outcome:
            case Publish(one):
                assert standing.setdefault(one.number, one) is one
                settled.add(one.number)
            case Retract(one):
                del standing[one.number]
            case Discard(one):
                assert one.number not in standing
                settled.add(one.number)
            case Announce(one):
                announced.append(one.number)
    counts = [order[:cut].count(rank) for rank in range(3)]
    assert announced == list(range(1, counts[0] + 1)) and settled == set(range(1, max(counts) + 1))
    if any(counts[1:]):
        assert {number: len(one.parts) for number, one in standing.items()} == dict.fromkeys(
            range(1, min(counts) + 1), 3
        )


@settings(max_examples=300)
@given(st.randoms(), st.booleans(), st.floats(0, 3))
def test_further_reports_by_rank_0_never_part_a_checkpoints_files(chance, third_gives, pace):
    programs = [[], [], []]
    for epoch in range(3):
        shared = chance.randrange(3)
        for rank, program in enumerate(programs):
            program += [None] * (shared + (rank == 0) * chance.randrange(3))
            program.append(epoch if rank < 2 or third_gives else None)
    ledger, standing, announced, now, reports = ReportLedger(), {}, [], 0, len(programs[0])
    ledger.begin(3)

    def carry_out(outcomes):
        for outcome in outcomes:
            assert not isinstance(outcome, Refuse | Discard)
            if isinstance(outcome, Publish):
                standing[outcome.round] = [part.folder for part in outcome.round.parts]
            elif isinstance(outcome, Retract):
                del standing[outcome.round]
            elif isinstance(outcome, Announce):
                announced.append(outcome.round.number)

    while any(programs):
        rank, now = chance.choice([rank for rank in range(3) if programs[rank]]), now + pace
        staged = None if (epoch := programs[rank].pop(0)) is None else StagedFiles(f"{epoch}-{rank}", {})
        if staged is not None:
            carry_out(ledger.staging(rank))
        carry_out(ledger.report(rank, Report({}, None, staged, None), now))
        if not programs[rank]:
            ledger.returned(rank)
    carry_out(ledger.close(frozenset()))
    assert list(standing.values()) == [[f"{epoch}-{rank}" for rank in range(2 + third_gives)] for epoch in range(3)]
    assert announced == list(range(1, reports + 1))


def test_rank_0s_files_join_those_that_were_published_while_it_reported_metrics(tmp_path):
    def function():
        for epoch in range(3):
            if get_context().get_world_rank() == 0:
                report({"loss": 1})
                wait_for(lambda: events(tmp_path / "run", "checkpoint"), "the others' files to be published")
            report_epoch(epoch)

    result = toy.trainer(tmp_path, 3, function=function).fit()
    assert [(files_of(checkpoint), metrics) for checkpoint, metrics in result.best_checkpoints] == [
        ({f"epoch-{rank}": str(epoch) for rank in range(3)}, {"epoch": epoch}) for epoch in range(3)
    ]


def test_a_stop_waits_for_rank_0s_part_of_the_first_checkpoint(tmp_path):
    class Stopper(Callback):
        def on_event(self, event):
            if event["event"] == "checkpoint":
                trainer.stop()

    def function():
        if get_context().get_world_rank() == 0:
            report({"loss": 1})
            wait_for(lambda: events(tmp_path / "run", "stopping"), "the stop")
        for epoch in range(2):
            report_epoch(epoch)
            dist.barrier()

    trainer = toy.trainer(tmp_path, 2, function=function, kind=TorchTrainer, run={"callbacks": [Stopper()]})
    assert files_of(trainer.fit().checkpoint) == {"epoch-0": "0", "epoch-1": "0"}


@pytest.mark.parametrize(
    ("programs", "why"),
    [
        ([["a", "best", "b"], ["a", "b"]], "different names: 'best' on rank 0, 'b' on rank 1"),
        ([["a", "b"], ["a"]], "rank 1 returned without giving its part"),
        ([["a"], ["a", "b"]], "rank 1 gave files after rank 0's last report"),
    ],
)
def test_reports_that_do_not_belong_together_fail_the_run(tmp_path, programs, why):
    def function():
        for name in programs[get_context().get_world_rank()]:
            report_epoch(name, name=name)

    with pytest.raises(TrainingFailedError, match=f"{why}. Call report"):
        toy.trainer(tmp_path, 2, function=function).fit()
    assert files_of(Result.from_path(tmp_path / "run").checkpoint) == {"epoch-0": "a", "epoch-1": "a"}
    assert "b" in texts_in(tmp_path / "run/damaged").values()


def test_a_resume_never_gets_a_checkpoint_that_another_ranks_further_reports_have_mixed(tmp_path):
    def function():
        if get_context().get_world_rank() == 1:
            report({"ready": True})
        for name in "abc":
            report_epoch(name)

    with pytest.raises(TrainingFailedError, match="rank 1 gave files after rank 0's last report"):
        toy.trainer(tmp_path, 2, function=function).fit()
    kept = Result.from_path(tmp_path / "run").best_checkpoints
    assert all(len(set(files_of(checkpoint).values())) == 1 for checkpoint, _ in kept)
    assert sorted(texts_in(tmp_path / "run/damaged").values())[-4:] == list("bbcc")


def play(*programs, ledger=None, **options):
    """The ranks report in turn. A report is "name=content ...", or "-" without files. Returns what stands.

    `options` make the `name` or the `metrics` of a report from its rank and its files.
    """
    ledger, standing, outcomes = ledger or ReportLedger(), {}, []
    ledger.begin(len(programs))
    for turn in range(max(map(len, programs)) + 1):
        for rank, program in enumerate(programs):
            if turn == len(program):
                ledger.returned(rank)
            elif turn < len(program) and program[turn] == "-":
                outcomes += ledger.report(rank, Report({}, None, None, None), 0)
            elif turn < len(program):
                given = dict(file.split("=") for file in program[turn].split())
                made = {"metrics": {}, "name": None} | {key: make(rank, given) for key, make in options.items()}
                outcomes += ledger.staging(rank)
                outcomes += ledger.report(rank, Report(made["metrics"], None, StagedFiles("", given), made["name"]), 0)
    for outcome in outcomes + ledger.close(frozenset()):
        if isinstance(outcome, Refuse):
            return outcome.why
        if isinstance(outcome, Publish):
            merged = {name: text for part in outcome.round.parts[::-1] for name, text in part.files.items()}
            standing[outcome.round] = " ".join(f"{name}={text}" for name, text in sorted(merged.items()))
        elif isinstance(outcome, Retract):
            del standing[outcome.round]
    return list(standing.values())


LACKS_A_PART = "rank 1 returned without giving its part"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["m=1", "m=2"], ["m=1"], ["m=1", "m=2"]),
        (["m=1"], ["m=1", "m=2"], ["m=1", "m=2"]),
        (["m=1", "m=best", "m=2"], ["m=1", "m=2"], ["m=1", "m=best", "m=2"]),
        (["m=1", "-", "m=3", "-"], ["-", "m=2", "-", "m=4"], ["m=1", "m=2", "m=3", "m=4"]),
        (["-", "-"], ["m=1", "m=2"], ["m=1", "m=2"]),
        (["m=1", "m=2 s0=2"], ["-", "s1=2"], ["m=1", "m=2 s0=2 s1=2"]),
        (["m=1 s0=1", "m=2"], ["s1=1"], ["m=1 s0=1 s1=1", "m=2"]),
        (["s0=1", "s0=2 notes=2"], ["s1=1"], LACKS_A_PART),
        (["s0-e1=1", "s0-e2=2"], ["s1-e1=1"], LACKS_A_PART),
    ],
)
def test_only_reports_that_lack_a_part_are_refused(first, second, expected):
    assert play(first, second) == expected


def test_ranks_that_give_the_same_files_may_name_them_differently():
    assert play(["m=1", "m=2"], ["m=1", "m=2"], name=lambda rank, _: f"rank-{rank}") == ["m=1", "m=2"]


def test_parts_from_different_epochs_are_refused():
    why = play(["s0=1", "s0=2"], ["-", "s1=1"], metrics=lambda _, given: {"epoch": int(*given.values())})
    assert why == "they have different epochs: 2 on rank 0, 1 on rank 1"


def test_the_last_rank_may_give_the_checkpoints_of_a_run_that_grows_from_one_worker():
    ledger = ReportLedger()
    assert play(["m1=1"], ledger=ledger) == ["m1=1"]
    assert play(["-", "-"], ["m2=2", "m3=3"], ledger=ledger) == ["m2=2", "m3=3"]


def test_files_that_come_very_late_join_the_checkpoint(tmp_path):
    def function():
        if get_context().get_world_rank() == 1:
            wait_for(lambda: events(tmp_path / "run", "checkpoint"), "rank 0's files to be published alone")
        report_epoch(1, name="only")

    assert files_of(toy.trainer(tmp_path, 2, function=function).fit().checkpoint) == {"epoch-0": "1", "epoch-1": "1"}


@pytest.mark.parametrize(("order", "kept"), [("max", ["3", "1"]), ("min", ["4", "0"])])
def test_the_best_and_the_latest_are_kept(tmp_path, order, kept):
    def function():
        for epoch, score in enumerate([1, 9, math.nan, 7, 2, 5]):
            report_epoch(epoch, name=str(epoch), score=score)

    config = CheckpointConfig(2, "score", order)
    result = toy.trainer(tmp_path, 1, function=function, run={"checkpoint_config": config}).fit()
    assert names(result) == names(Result.from_path(result.path)) == kept
    assert Path(result.checkpoint.path).name == "5" and len(list(tmp_path.glob("run/checkpoints/*"))) == 3


@contextlib.contextmanager
def store_in(folder, *config):
    with RunDirectory(folder) as directory:
        store = CheckpointStore(directory, CheckpointConfig(*config), lambda name, damage: pytest.fail(damage))
        yield store
        store.close()


def publish(store, metrics, *ranks, name=None, **options):
    """Each of `ranks` has the text of its files by name."""
    parts = []
    for rank, texts in enumerate(ranks or [{"weights": str(metrics)}]):
        with StagingFolder(store.staging, "worker", lambda: None) as stage:
            for file, text in texts.items():
                with stage.create(file) as writer:
                    writer.write(text.encode())
        parts.append(StagedFiles(stage.staged.folder, stage.staged.files, rank))
    stored = store.publish(parts, name, metrics, **options)
    store.prune()
    return stored


def texts_in(folder):
    return {name: (folder / name).read_text() for name in files_in(folder) if not name.endswith(MANIFEST)}


@pytest.mark.parametrize("seed", range(20))
def test_the_best_checkpoint_survives_any_names_and_any_shape_of_score(tmp_path, seed):
    chance, best = random.Random(seed), None
    with store_in(tmp_path, chance.choice([1, 2, None]), "eval/loss", "min") as store:
        for loss in chance.sample(range(100), 8):
            scored = [{"eval": {"loss": loss}}, {"eval/loss": loss}, {"eval": {"loss": [loss]}}]
            metrics = chance.choice([*scored, {"eval": {"loss": math.nan}}, {"eval/loss": "text"}, {}])
            latest = publish(store, metrics, {"weights": str(loss)}, name=chance.choice(["latest", "other", None]))
            best = loss if metrics in scored and (best is None or loss < best) else best
            assert texts_in(latest.path) == {"weights": str(loss)}
            assert best is None or texts_in(store.ranked()[-1].path) == {"weights": str(best)}


def test_nothing_is_pruned_until_a_checkpoint_has_the_score(tmp_path, caplog):
    with store_in(tmp_path, 1, "accuracy") as store:
        for value in (3, 2, 1):
            publish(store, {"eval": {"accuracy": value}})
        assert len(store.stored) == 3 and caplog.text.count("['eval/accuracy']") == 1
        for value in (True, False, False):
            publish(store, {"accuracy": value})
        assert [stored.manifest.sequence for stored in store.ranked()] == [6, 4]


def test_a_users_files_and_folders_among_the_checkpoints_are_never_deleted(tmp_path):
    folder = tmp_path / "checkpoints"
    with store_in(tmp_path, 1) as store:
        (publish(store, {}, name="first").path / "notes").write_text("on the first")
        (publish(store, {}, name="latest").path / "notes").write_text("on the latest")
        for name in ("mine", "taken"):
            (folder / name).mkdir()
            (folder / name / "model").write_text(name)
        (folder / "link").symlink_to("latest")
    with store_in(tmp_path, 1) as store:
        assert [stored.path.name for stored in store.stored] == ["latest"]
        publish(store, {}, name="latest")
        publish(store, {"last": 1}, name="taken")
    assert texts_in(folder) == {
        "first/notes": "on the first",
        "latest-000002/notes": "on the latest",
        "mine/model": "mine",
        "taken-000004/model": "taken",
        "taken/weights": "{'last': 1}",
    }


def test_different_files_with_one_name_are_all_kept(tmp_path, caplog):
    with store_in(tmp_path) as store:
        stored = publish(store, {}, *({"config": "same", "state": text} for text in "aba"))
    assert texts_in(stored.path) == {"config": "same", "state": "a", "rank-1/state": "b"} and not stored.damage()
    assert "different files named state" in caplog.text


def test_a_checkpoint_is_flushed_before_the_one_that_it_displaces_is_touched(tmp_path, monkeypatch):
    flushed = {}
    with store_in(tmp_path, 1) as store:
        old = publish(store, {}).path
        monkeypatch.setattr(os, "fsync", lambda fd: flushed.update({os.fstat(fd).st_ino: old.exists()}))
        new = publish(store, {}).path
    assert all(flushed[path.stat().st_ino] for path in (new / "weights", new / MANIFEST, new, new.parent))
    assert not old.exists()


def test_a_repeated_name_is_replaced_and_never_missing(tmp_path):
    def function():
        for epoch in range(40):
            report_epoch(epoch, name="latest")

    target, looks, done = tmp_path / "run" / "checkpoints" / "latest", [], threading.Event()

    def look():
        wait_for(target.exists, "the first checkpoint")
        while not done.wait(0.0002):
            looks.append(target.exists())

    threading.Thread(target=look, daemon=True).start()
    result = toy.trainer(tmp_path, 2, function=function).fit()
    done.set()
    assert looks and all(looks) and names(result) == ["latest"]
    assert files_of(result.checkpoint) == {"epoch-0": "39", "epoch-1": "39"}


def test_a_replacement_that_a_crash_cut_short_is_undone(tmp_path):
    (tmp_path / ".replaced-latest").mkdir()
    atomic_writes.finish_interrupted_moves(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["latest"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state.pt", flip_a_bit),
        ("state.pt", lambda path: os.truncate(path, 100)),
        ("optimizer-00000.pt", Path.unlink),
        (MANIFEST, flip_a_bit),
        (MANIFEST, Path.unlink),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, calm, caplog, file, damage):
    result = toy.trainer(tmp_path, 1, loop={"deterministic": True}).fit()
    damage(Path(result.checkpoint.path, file))
    toy.trainer(tmp_path, 2, loop={"deterministic": True}).fit()
    assert "step-00000015 is damaged" in caplog.text
    assert "step-00000012" in events(result.path, "regrouped")[-1]["message"]
    assert len(list(Path(result.path, "damaged").iterdir())) == 1
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)


@pytest.mark.parametrize("file", ["status.json", f"checkpoints/step-00000015/{MANIFEST}"])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, file):
    path = Path(toy.trainer(tmp_path, 1).fit().path, file)
    path.write_text(newer := json.dumps({"format": 2, "state": ["something", "new"]}))
    with pytest.raises(RunDirectoryError, match=r"has format 2.*Upgrade Shoal"):
        toy.trainer(tmp_path, 1).fit()
    assert path.read_text() == newer


def slow_disk(config):
    create, patch = StagingFolder.create, pytest.MonkeyPatch()
    patch.setattr(_snapshot, "_PART_BYTES", 600)
    patch.setattr(_snapshot, "_OWN_PAGES_BYTES", 100)

    def late(stage, name):
        if name == config["stalls_at"]:
            wait_for(lambda: len(toy.notes(config["folder"], "step")) >= 7, "training to go on")
        return create(stage, name)

    StagingFolder.create = late
    toy.train(config)


@pytest.mark.parametrize("file", ["state.pt", "optimizer-00001.pt"])
def test_a_background_save_holds_its_own_step_while_training_goes_on(tmp_path, file):
    toy.trainer(tmp_path / "slow", 1, function=slow_disk, stalls_at=file).fit()
    toy.trainer(tmp_path / "short", 1, loop={"epochs": None, "steps": 4}).fit()
    assert (tmp_path / "slow/run/checkpoints/step-00000004/optimizer-00002.pt").exists()
    slow, short = (_snapshot.read(tmp_path / name / "run/checkpoints/step-00000004") for name in ("slow", "short"))
    assert len(slow["optimizer"]["state"]) == 7
    torch.testing.assert_close(slow["model"], short["model"], rtol=0, atol=0)
    torch.testing.assert_close(slow["optimizer"]["state"], short["optimizer"]["state"], rtol=0, atol=0)


def test_checkpoints_can_be_due_by_minutes(tmp_path):
    assert (
        len(names(toy.trainer(tmp_path / "a", 1, loop={"checkpoint_every": None, "checkpoint_minutes": 1e-9}).fit()))
        == 15
    )
    assert (
        len(names(toy.trainer(tmp_path / "b", 1, loop={"checkpoint_every": None, "checkpoint_minutes": 60}).fit())) == 1
    )


FULL_DISK = """
import os, subprocess, sys
from pathlib import Path
from shoal._runs import retrying
from shoal.errors import TrainingFailedError
from shoal.train import Callback
from tests.train import toy

folder = Path(sys.argv[1])
(folder / "run").mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder / "run"], check=True)

retrying.PATIENCE_S = 0.2

class Filler(Callback):
    def on_end(self, result):
        self.result = result

    def on_event(self, event):
        if event["event"] == "checkpoint" and event["step"] == 4:
            subprocess.run(["dd", "if=/dev/zero", f"of={folder}/run/filler"], capture_output=True)
            (folder / "full").touch()

filler = Filler()
try:
    toy.trainer(folder, 2, loop={"deterministic": True}, gates={6: "full"}, run={"callbacks": [filler]}).fit()
    sys.exit("The run did not fail.")
except TrainingFailedError as error:
    assert "The steps after 4 could not be saved" in str(error), error
result = filler.result
assert result.metrics["index"] == 14 and result.checkpoint.path.endswith("step-00000004"), result
os.unlink(folder / "run/filler")
toy.trainer(folder, 1, loop={"deterministic": True}).fit()
subprocess.run(["cp", "-r", folder / "run", folder / "kept"], check=True)
"""


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_the_run_going_until_its_end(tmp_path, calm):
    done = run_with_own_mounts(FULL_DISK, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Step 8 was not saved" in done.stderr and os.strerror(errno.ENOSPC) in done.stderr
    (tmp_path / "kept").replace(tmp_path / "run")
    assert "step-00000004" in events(tmp_path / "run", "regrouped")[-1]["message"]
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)


def test_a_report_that_cannot_be_written_raises_and_spares_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "PATIENCE_S", 0.2)

    def function():
        report_epoch(1, name="latest")
        (tmp_path / "big").mkdir()
        (tmp_path / "big" / "weights").write_bytes(bytes(1 << 20))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        report({}, Checkpoint.from_directory(tmp_path / "big"), "latest")

    with pytest.raises(TrainingFailedError, match="CheckpointError: Cannot write a checkpoint"):
        toy.trainer(tmp_path, 1, function=function).fit()
    assert files_of(Result.from_path(tmp_path / "run").checkpoint) == {"epoch-0": "1"}
