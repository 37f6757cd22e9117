"""A trial's checkpoint is tried again when storage refuses it."""

import errno
import os
import resource
from pathlib import Path

from shoal import tune
from shoal._runs import checkpoint_store as _store
from shoal.train import Callback
from tests.support import events, first_time
from tests.train.test_last_save import UNLIMITED, refuse_writes


def test_a_trials_checkpoint_is_tried_again_by_the_trial_and_by_the_sweep(tuner, tmp_path, monkeypatch):
    def trial():
        (tmp_path / "pid").write_text(str(os.getpid()))
        (tmp_path / "state").mkdir()
        (tmp_path / "state/weights").write_text("trained")
        refuse_writes()
        tune.report({"loss": 1}, tune.Checkpoint.from_directory(tmp_path / "state"))

    class MakesRoom(Callback):
        def on_event(self, event):
            if event["event"] == "checkpoint_failed":
                resource.prlimit(int((tmp_path / "pid").read_text()), resource.RLIMIT_FSIZE, UNLIMITED)

    def full_once(*paths, move=_store.move_into_place):
        if first_time(tmp_path / "refused"):
            raise OSError(errno.ENOSPC, "No space left on device")
        move(*paths)

    monkeypatch.setattr(_store, "move_into_place", full_once)
    (result,) = tuner(trial, run={"callbacks": [MakesRoom()]}).fit()
    assert result.error is None and Path(result.checkpoint.path, "weights").read_text() == "trained"
    assert [("Trying again" in event["message"]) for event in events(tmp_path / "sweep", "checkpoint_failed")] == [
        True
    ] * 2
