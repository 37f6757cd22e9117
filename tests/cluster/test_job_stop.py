"""`ray job stop` sends SIGTERM to the driver, and SIGKILL 3 s later."""

import json
import os
import secrets
import subprocess
import sys

import psutil
import pytest

from tests.cluster import jobs
from tests.cluster.worlds import ray_head
from tests.support import events, status, wait_for
from tests.train import toy

pytestmark = [pytest.mark.isolated, pytest.mark.slow]


@pytest.fixture(scope="module")
def head():
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with ray_head(num_cpus=1, include_dashboard=True) as started:
        yield started


def ray_job(verb, *words):
    done = subprocess.run(
        ["ray", "job", verb, "--address=http://127.0.0.1:8265", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def shoals_processes():
    """Drivers, actors, fork servers with the workers and queues that they fork, and the workers' children."""
    marks = "ray::Shoal", "_fork_server", jobs.__name__
    found = (process.info for process in psutil.process_iter(["cmdline", "ppid"]))
    lines = (" ".join(one["cmdline"] or ()) for one in found if one["ppid"] != os.getpid())  # `calm` has a fork server
    return [line for line in lines if any(mark in line for mark in marks)]


@pytest.mark.parametrize("kind", ["run", "sweep"])
@pytest.mark.parametrize("waits", [False, True], ids=["killed_while_saving", "given_longer"])
def test_a_stopped_job_leaves_no_process_and_resumes(head, tmp_path, calm, kind, waits):
    import ray

    run, name = tmp_path / "run", secrets.token_hex(4)
    entrypoint = "--", sys.executable, "-m", jobs.__name__, kind, str(tmp_path)
    runtime_env = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "200"} if waits else {}})
    ray_job("submit", "--no-wait", f"--submission-id={name}", f"--runtime-env-json={runtime_env}", *entrypoint)
    wait_for(lambda: status(run)["step"] == jobs.GATE + 1 and events(run, "checkpoint"), "the gate")
    assert len(shoals_processes()) > 5

    (tmp_path / "slow").write_text("4" if waits else "1000")
    ray_job("stop", "--no-wait", name)
    wait_for(lambda: events(run, "stopping") or not shoals_processes(), "the signal")
    (tmp_path / "open").touch()
    wait_for(lambda: not shoals_processes(), "every process to go", 60)
    wait_for(lambda: ray.available_resources().get("CPU") == 1, "the CPU to be free")
    assert bool(events(run, "run_stopped")) is waits
    saved = events(run, "checkpoint")[-1]["step"]
    assert saved > jobs.GATE if waits else saved == 4

    (tmp_path / "slow").unlink()
    ray_job("submit", *entrypoint)
    assert f"from step-{saved:08}" in events(run, "regrouped")[-1]["message"]
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)
    wait_for(lambda: not shoals_processes(), "every process to go", 60)
