"""`shoal sft` when storage refuses its last checkpoint or its export."""

import resource

import pytest

from shoal._runs import retrying as _retrying
from shoal.recipes._progress import Display
from tests.support import events, status

UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


@pytest.fixture
def limits(monkeypatch, tmp_path):
    """`limits[event] = size` limits the size of the workers' files at that event. None lifts the limit."""
    sizes, on_event = {}, Display.on_event

    def hooked(display, event):
        on_event(display, event)
        if event["event"] in sizes:
            size = sizes.pop(event["event"])
            for worker in events(tmp_path / "run", "worker_started"):
                resource.prlimit(worker["pid"], resource.RLIMIT_FSIZE, (size, UNLIMITED[1]) if size else UNLIMITED)

    monkeypatch.setattr(Display, "on_event", hooked)
    return sizes


@pytest.mark.parametrize("flags", [(), ("--engine", "fsdp", "--workers", 2)], ids=["whole", "sharded"])
def test_an_export_is_tried_again(sft, limits, tmp_path, flags):
    limits.update(checkpoint=4096, checkpoint_failed=None)
    done = sft("--steps", 2, *flags)
    assert "Cannot write the model" in done.err and "Trying again" in done.err and "Done." in done.out
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_a_run_whose_last_step_is_not_stored_fails(sft, limits, tmp_path, monkeypatch):
    monkeypatch.setattr(_retrying, "PATIENCE_S", 0.2)
    limits.update(regrouped=4096)
    done = sft("--steps", 2, expect=1)
    assert "The steps after 0 could not be saved" in done.err and "Traceback" not in done.err
    assert "Done" not in done.out and "Saved" not in done.out and status(tmp_path / "run")["state"] == "failed"
