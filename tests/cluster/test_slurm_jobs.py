"""Jobs that join, are preempted and run out of time on a real Slurm. `make test-slurm` runs these."""

import fcntl
import json
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.cluster.slurm_jobs import (
    BLOCKS,
    COUNTING,
    ON_SLURM,
    assert_no_step_was_computed_twice,
    nodes_in,
    shoals_processes,
    trains_on,
)
from tests.support import events, is_alive, read_lines, status, wait_for

pytestmark = ON_SLURM


def test_further_jobs_join_leave_and_take_over_and_no_step_is_computed_twice(slurm):
    run, first = Path("runs/first"), slurm.submit(COUNTING, "--nodelist=n1")
    trains_on(first, run, "n1")
    Path("train.sh").write_text(f"#!/bin/bash\n{COUNTING}\n")
    second = slurm.job(slurm.run("bash", "-c", BLOCKS[2]).split()[-1])
    second.until(lambda: len(nodes_in(run)) == 2, "it has joined")
    trains_on(second, run, "n1", joined := f"{second.field('NodeList')}@{second.id}")

    invitation = run / ".slurm"
    secrets = [json.loads(invitation.read_text())["address"]["secret"]]
    secrets.append(json.loads((run / ".control").read_text())["secret"])
    assert {stat.S_IMODE(path.stat().st_mode) for path in (invitation, run / ".control")} == {0o600}
    shown = [str(one.info) for one in psutil.process_iter(["cmdline", "environ"])]
    files = [path for folder in (Path(), slurm.folder) for path in folder.rglob("*") if path.is_file()]
    shown += [path.read_text(errors="replace") for path in files if path.stat().st_mode & 0o077]
    assert not any(secret in text for secret in secrets for text in shown)

    other = slurm.submit(f"{COUNTING} --lr 0.5")
    assert other.wait() == ("FAILED", 1) and "train_loop_config/lr was 0.1, and is now 0.5" in other.output
    assert f"  {joined}  " in slurm.run("bash", "-ec", BLOCKS[3])  # which asks for 1 to 2 workers
    slurm.run("scancel", second.id)
    trains_on(first, run, "n1")
    assert [one["node"] for one in events(run, "worker_draining")] == [joined] and not events(run, "worker_lost")

    third = slurm.submit(COUNTING, "--nodelist=n3")
    trains_on(third, run, "n1", f"n3@{third.id}")
    urgent = slurm.submit("sleep 600", "--partition=urgent", "--nodelist=n1", "--exclusive")
    trains_on(third, run, "n3")
    slurm.run("scancel", urgent.id)
    first.release()
    trains_on(first, run, "n3", f"n1@{first.id}")
    Path("finish").touch()
    first.succeeds(), third.succeeds()
    assert_no_step_was_computed_twice()
    assert all(f"It ended at step {status(run)['step']}." in job.output for job in (first, third))
    assert not invitation.exists()


def test_jobs_that_meet_their_time_limits_resume_where_they_stopped(slurm):
    """Slurm's shortest limit is a minute, so the three ways to meet it run side by side."""
    jobs = {}
    for name, node, flags in [("silent", "n1", []), ("script", "n2", ["B:USR1"]), ("steps", "n3", ["USR1"])]:
        Path(name).mkdir()
        flags = ["--time=1", "--requeue", f"--nodelist={node}", *(f"--signal={one}@5" for one in flags)]
        jobs[name] = slurm.submit(f"{COUNTING} --pause 0.5", *flags, cwd=name)
    for name in ("script", "steps"):
        jobs[name].until(lambda name=name: jobs[name].field("Restarts") == "1", "it was requeued")
    assert jobs["silent"].wait()[0] == "TIMEOUT"
    jobs["silent"] = slurm.submit(f"{COUNTING} --pause 0.5", cwd="silent")
    for name, job in jobs.items():
        (stopped,) = wait_for(lambda name=name: events(f"{name}/runs/first", "run_stopped"), "the run to stop")
        if name != "silent":
            job.release()
        job.until(lambda name=name, at=stopped["step"]: status(f"{name}/runs/first")["step"] > at > 0, "more steps")
        Path(name, "finish").touch()
        job.succeeds()
        computed = [row["step"] for row in read_lines(f"{name}/steps.jsonl")]
        assert computed == list(range(len(computed)))


def test_a_warned_job_is_not_requeued_if_it_has_saved_nothing_or_is_then_cancelled(slurm):
    idle = slurm.submit(f"{COUNTING} --idle --storage idle", "--requeue")
    cancelled = slurm.submit(f"{COUNTING} --linger", "--requeue")
    idle.until(lambda: nodes_in("idle/first"), "it has a worker")
    cancelled.until(lambda: status("runs/first")["step"], "a step")
    slurm.run("scancel", "--batch", "--signal=USR1", idle.id, cancelled.id)
    assert idle.wait() == ("FAILED", 143) and "not requeued. It saved nothing" in idle.output
    cancelled.until(Path("lingering").exists, "it has saved")
    slurm.run("scancel", cancelled.id)
    Path("lingering").unlink()
    assert cancelled.wait()[0] == "CANCELLED" and "back into the queue" not in cancelled.output


def test_slurms_commands_may_fail_or_lag_and_a_killed_agent_is_replaced(slurm):
    """Each command fails twice, and `srun` is then slow. Later `scontrol` fails, which no worker notices."""
    Path("bin").mkdir()
    for name, pause in (("srun", 3), ("scontrol", 0)):
        Path("bin", name).write_text(
            f"#!/bin/sh\necho >> {name}.calls\n"
            f"if [ $(wc -l < {name}.calls) -le 2 ] || [ -e {name}.down ]; then\n"
            "  echo 'error: Socket timed out on send/recv operation' >&2; exit 1\nfi\n"
            f'sleep {pause}; PATH=${{PATH#*:}} exec {name} "$@"\n'
        )
        Path("bin", name).chmod(0o755)
    run, job = "runs/first", slurm.submit(f"PATH=$PWD/bin:$PATH {COUNTING}", "--nodes=2", "--no-kill")
    trains_on(job, run, "n1", "n2")
    assert "Socket timed out" in job.output and events(run, "group_started")[0]["world_size"] == 2
    Path("scontrol.down").touch()
    stays, goes = (worker["pid"] for worker in status(run)["workers"])
    psutil.Process(goes).parent().parent().kill()
    trains_on(job, run, "n1")
    Path("scontrol.down").unlink()
    trains_on(job, run, "n1", "n2")
    assert is_alive(stays) and len(events(run, "worker_lost")) == 1


def test_a_killed_driver_leaves_no_process_and_a_lock_that_outlives_it_is_named(slurm):
    job = slurm.submit(f"({COUNTING}); until [ -e go ]; do sleep 0.1; done; {COUNTING}", "--nodes=2")
    trains_on(job, "runs/first", "n1", "n2")
    psutil.Process(int((lock := Path("runs/first/.lock")).read_text().split()[0])).kill()
    job.until(lambda: not shoals_processes(), "the agents and the workers have gone")
    with lock.open() as held:  # as NFSv3 keeps the lock of a node that has died
        fcntl.flock(held, fcntl.LOCK_EX)
        job.until(lambda: time.time() - Path("runs/first/.heartbeat").stat().st_mtime > 5, "the heartbeat is old")
        Path("go").touch()
        job.until(lambda: f"If its node has died, delete {lock.absolute()}." in job.output, "it says what it waits for")
        lock.unlink()
        job.until(lambda: len(events("runs/first", "regrouped")) == 2, "the run has resumed")
    Path("finish").touch()
    job.succeeds()


def test_an_arrays_tasks_make_up_the_minimum_together_and_fail_together(slurm):
    array = slurm.submit(f"{COUNTING} --workers 2", "--array=0-1")
    tasks = [slurm.job(f"{array.id}_{task}") for task in range(2)]
    tasks[0].until(lambda: status("runs/first")["step"], "a step")
    Path("fail").touch()
    assert [task.wait() for task in tasks] == [("FAILED", 1)] * 2 and len(events("runs/first", "run_started")) == 1


def test_a_grace_time_is_used_to_save_and_the_job_is_requeued(slurm):
    run, job = "runs/first", slurm.submit(COUNTING, "--partition=graceful", "--nodelist=n1,n2", "--nodes=2")
    trains_on(job, run, "n1", "n2")
    urgent = slurm.submit("true", "--partition=urgent", "--nodelist=n1", "--exclusive")
    job.release()
    urgent.succeeds()
    assert "is being preempted, so it goes back" in job.output and len(events(run, "worker_started")) >= 2
    job.until(lambda: len(events(run, "regrouped")) == 2, "the run has resumed")
    trains_on(job, run, "n1", "n2")
    assert_no_step_was_computed_twice()


def test_the_pages_program_runs_in_the_shell_of_salloc(slurm):
    Path("train.py").write_text(
        "import os, socket\nfrom shoal.train import *\n"
        "def train_fn():\n"
        "    open('seen', 'a').write(os.environ['SLURMD_NODENAME'] + ':' + os.environ['CUDA_VISIBLE_DEVICES'] + ' ')\n"
        "    assert 'SLURM_PROCID' not in os.environ\n" + BLOCKS[1]
    )
    done = subprocess.run(
        ["salloc", "--nodes=2", "--ntasks=3", "--gpus=3", sys.executable, "train.py"],
        env=slurm.environment,
        capture_output=True,
    )
    assert done.returncode == 0, done
    assert sorted(Path("seen").read_text().split()) == ["n1:0", "n2:0", "n2:1"]
