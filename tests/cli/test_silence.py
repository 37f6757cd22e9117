"""What `shoal status` says of a driver that is frozen, and of one that only looks so."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import pytest

from shoal._runs import RunDirectory, Status, driver_lock
from shoal._runs.remote_run import lease
from tests.support import wait_for

DRIVER = """
import sys, time
from shoal import tune
from shoal._runs import driver_lock
from shoal.train import Callback, DataParallelTrainer, RunConfig

class Slow(Callback):
    def on_start(self, path):
        print("in the callback", flush=True)
        time.sleep(600)

driver_lock._BEAT_S = 0.05
config = RunConfig(sys.argv[1], sys.argv[2], callbacks=[Slow()])
(tune.Tuner if config.name == "sweep" else DataParallelTrainer)(lambda: None, run_config=config).fit()
"""


@contextlib.contextmanager
def in_a_callback(name, storage):
    command = [sys.executable, "-c", DRIVER, name, str(storage)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"in the callback\n"
            yield driver
        finally:
            driver.kill()


@pytest.fixture
def silent_since(shoal, monkeypatch):
    """Every beat looks old, as it does by a clock that is wrong. So the command must watch for the next one."""
    monkeypatch.setattr(driver_lock, "_FRESH_S", 0)

    def ask(location, watch_s=0.1):
        monkeypatch.setattr(driver_lock, "_WATCH_S", watch_s)
        return json.loads(shoal("status", location, "--json").out)["silent_since"]

    return ask


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_frozen_driver_is_silent_and_a_busy_one_is_not(shoal, silent_since, tmp_path, name):
    folder = tmp_path / name
    with in_a_callback(name, tmp_path) as driver:
        before = time.time()
        assert silent_since(folder, 120) is None
        driver.send_signal(signal.SIGSTOP)
        assert before - 0.1 < wait_for(lambda: silent_since(folder), "the silence") < time.time()
        text = shoal("status", folder).out
        assert "has been silent since" in text and text.startswith("silent at step 0" if name == "run" else "The")
        shoal("report", folder)
        assert "has been silent since" in (folder / "report.html").read_text()
        driver.send_signal(signal.SIGCONT)
        assert silent_since(folder, 120) is None
    assert silent_since(folder) is None


def test_a_driver_of_an_earlier_release_has_no_heartbeat_and_is_not_silent(shoal, silent_since, tmp_path):
    with RunDirectory(tmp_path) as directory:
        directory.write_status(Status(state="running"))
        (tmp_path / ".heartbeat").unlink()
        assert silent_since(tmp_path) is None and shoal("status", tmp_path).out == "running at step 0\n"


def test_at_a_url_a_frozen_driver_is_silent_from_any_machine(shoal, silent_since, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "this machine"))
    url = f"local://{tmp_path}/store/run"
    with in_a_callback("run", url.removesuffix("/run")) as driver:
        wait_for((tmp_path / "store/run/status.json").exists, "the first upload")
        driver.send_signal(signal.SIGSTOP)
        since = wait_for(lambda: silent_since(url), "the silence")
        assert shoal("status", url).out.startswith("silent at step 0")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
        monkeypatch.setattr(lease, "_EXPIRY_S", 0.1)
        assert wait_for(lambda: silent_since(url), "the lease to expire") == pytest.approx(since, abs=10)
        assert "It is dead, frozen, or cut off" in shoal("status", url).out
