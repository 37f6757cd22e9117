"""Runs and sweeps on a real Slurm, as docs/slurm.md describes them. `make test-slurm` runs these."""

import fcntl
import json
import re
import shlex
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from shoal import tune
from shoal.cluster import SlurmCluster
from shoal.errors import ClusterError
from tests.cli.conftest import dropout_model, metrics, model, shoal, write_sums  # noqa: F401
from tests.cluster.slurm import obstacle, started_slurm
from tests.grpo.conftest import SMALL, VARIETY, assert_same_weights, policy  # noqa: F401
from tests.support import ROOT, events, is_alive, read_lines, status, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.isolated, pytest.mark.skipif(bool(obstacle()), reason=obstacle() or "")]

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)
COUNTING = f"exec {sys.executable} {Path(__file__).with_name('counting.py')}"


@pytest.fixture(scope="module")
def started():
    with started_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield started
    started.reset()
    wait_for(lambda: not shoals_processes(), "the jobs' processes to be gone", timeout=60)


def shoals_processes():
    """Those in jobs, and so not the fork server of this process."""
    found = (one.info for one in psutil.process_iter(["cmdline", "environ"]))
    in_jobs = (one for one in found if "SLURM_JOB_ID" in (one["environ"] or ()))
    return [one["cmdline"] for one in in_jobs if "shoal.cluster" in " ".join(one["cmdline"] or ())]


def command(*words):
    return f"exec {shlex.join(['shoal', *map(str, words)])} --cluster slurm"


def nodes_in(run):
    return sorted(worker["node"] for worker in status(run)["workers"])


def trains_on(job, run, *nodes):
    """Waits until the run has taken a step on exactly these nodes."""
    job.until(lambda: nodes_in(run) == sorted(nodes), f"the run is on {nodes}")
    step = status(run)["step"]
    job.until(lambda: status(run)["step"] > step + 1, "further steps")


def assert_no_step_was_computed_twice():
    computed = [row["step"] for row in read_lines("steps.jsonl")]
    assert computed == list(range(len(computed))) and computed


def test_the_pages_script_loses_a_node_is_requeued_and_ends_with_a_calm_runs_bits(slurm, shoal, dropout_model):  # noqa: F811
    run, flags = Path("runs/first"), ["--steps", "150", "--batch-size", "6", "--micro-batch-tokens", "64"]
    flags.append("--deterministic")
    write_sums(Path("train.jsonl"), 40)
    script = BLOCKS[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", " ".join([str(dropout_model), *flags]))
    job = slurm.submit(script)
    trains_on(job, run, "n1", "n2", "n3")
    slurm.lose("n3")
    trains_on(job, run, "n1", "n2")
    slurm.run("scontrol", "requeue", job.id)
    job.release()
    job.succeeds()

    (stopped,), restarted = events(run, "run_stopped"), events(run, "run_started")
    assert 0 < stopped["step"] < 150 and len(restarted) == 2
    resumed = next(one for one in events(run, "regrouped") if one["time"] > restarted[1]["time"])
    assert resumed["step"] == stopped["step"]
    assert [one["node"] for one in events(run, "worker_lost")] == ["n3"]
    shoal("sft", "--model", dropout_model, "--data", "train.jsonl", "--out", "calm", *flags)
    assert_same_weights(run, "calm", 0)
    assert metrics(run, "loss") == metrics("calm", "loss")


def test_further_jobs_join_leave_and_take_over_and_no_step_is_computed_twice(slurm, shoal):  # noqa: F811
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


def test_grpo_runs_across_nodes_and_saves_when_it_is_requeued(slurm, policy):  # noqa: F811
    data = write_sums(Path("train.jsonl"), 20)
    flags = "--reward", VARIETY, *SMALL, "--steps", 25, "--workers", 2, "--samplers", 1, "--out", "run"
    job = slurm.submit(command("grpo", "--model", policy, "--data", data, *flags), "--nodes=3")
    job.until(lambda: status("run")["step"], "a step")
    samplers = [stage["node"] for stage in status("run")["stages"] if stage["role"] == "sampler"]
    assert sorted(nodes_in("run") + samplers) == ["n1", "n2", "n3"]
    slurm.run("scontrol", "requeue", job.id)
    job.release()
    job.succeeds()
    (stopped,) = events("run", "run_stopped")
    assert stopped["step"] in [event["step"] for event in events("run", "checkpoint")]
    assert metrics("run", "step") == list(range(1, 26)) and Path("run/model/model.safetensors").exists()


def test_an_fsdp_run_across_nodes_trains_as_one_worker_does(slurm, shoal, model):  # noqa: F811
    flags = "sft", "--model", model, "--data", write_sums(Path("train.jsonl"), 20), "--steps", 4
    job = slurm.submit(command(*flags, "--engine", "fsdp:d2", "--out", "run"), "--nodes=2")
    shoal(*flags, "--out", "calm")
    job.succeeds()
    assert sorted(event["node"] for event in events("run", "worker_started")) == ["n1", "n2"]
    assert_same_weights("run", "calm", 1e-5)


def test_a_sweep_runs_across_the_nodes_of_two_jobs_and_resumes_after_a_requeue(slurm, model):  # noqa: F811
    write_sums(Path("train.jsonl"), 20)
    Path("sweep.toml").write_text(
        f'model = "{model}"\ndata = "train.jsonl"\nout = "out"\ncluster = "slurm"\nsteps = 60\n'
        "lr = { grid = [1e-3, 2e-3, 3e-3, 4e-3] }\n"
    )
    first = slurm.submit("exec shoal tune sweep.toml", "--nodelist=n1,n2", "--nodes=2")
    first.until(Path("out/.slurm").exists, "the sweep has begun")
    second = slurm.submit("exec shoal tune sweep.toml", "--nodelist=n3")

    def used():
        return {event["node"] for run in Path("out/trials").glob("*/run") for event in events(run, "worker_started")}

    first.until(lambda: used() == {"n1", "n2", f"n3@{second.id}"}, "all three nodes have had a worker")
    first.until(lambda: any(status(run)["step"] for run in Path("out/trials").glob("*/run")), "a step")
    slurm.run("scontrol", "requeue", first.id)
    first.release()
    first.succeeds(), second.succeeds()
    results = tune.ResultGrid.from_path("out")
    assert [one.state for one in results] == ["finished"] * 4 and not events("out", "trial_failed")
    assert all([row["step"] for row in one.history] == list(range(1, 61)) for one in results)
    assert all("The best trial is" in job.output for job in (first, second))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nodes=3", {"n1": [1, []], "n2": [1, []], "n3": [1, []]}),
        ("--nodelist=n2 --ntasks=2 --gpus-per-task=1", {"n2": [2, ["0", "1"]]}),
        ("--nodes=2 --ntasks=3 --gpus=3", {"n1": [1, ["0"]], "n2": [2, ["0", "1"]]}),
        ("--nodelist=n2 --cpus-per-task=2 --gres=gpu:a100:1 --export=NONE --array=7", {"n2": [2, ["0"]]}),
    ],
)
def test_it_finds_the_jobs_cpus_and_gpus_whichever_flags_asked_for_them(slurm, flags, expected):
    variables = " ".join(f"{name}={shlex.quote(slurm.environment[name])}" for name in ("PATH", "SLURM_CONF"))
    slurm.submit(f"export {variables} PYTHONPATH={ROOT}/src; {COUNTING} --describe", *flags.split())
    assert (
        json.loads(wait_for(lambda: Path("nodes.json").exists() and Path("nodes.json").read_text(), "it")) == expected
    )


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


def test_what_can_never_work_is_refused_with_its_cause_and_fix(slurm, model, monkeypatch):  # noqa: F811
    sft = "sft", "--model", model, "--data", "missing.jsonl", "--out"
    write_sums(Path("missing.jsonl"), 4)
    cases = {
        f"{COUNTING} --workers 4": "at least 4 x 1 CPU, and Slurm job \\d+ has room for 3: it has 3 CPU on 3 nodes",
        f"{COUNTING} --storage {slurm.unshared}": "/first is not shared with n3, .* Choose a folder on a file system",
        COUNTING.replace("exec", "srun"): "`srun` has started several copies of this, .* Leave `srun` out",
        f"SHOAL_INTERFACE=eth9 {COUNTING}": "There is no network interface that matches 'eth9'",
        command(*sft, "run", "--device", "cuda"): "at least 1 x 1 GPU, .* it has 3 CPU, 0 GPU .* --gpus-per-node",
    }
    for script, error in cases.items():
        job = slurm.submit(script, "--nodes=3")
        assert job.wait()[0] == "FAILED" and re.search(error, job.output), job.output

    monkeypatch.setenv("SLURM_CONF", slurm.environment["SLURM_CONF"])
    for number in (job.id, "99999"):
        monkeypatch.setenv("SLURM_JOB_ID", number)
        with pytest.raises(ClusterError, match=f"names job {number}, which is not running. Start this from a batch"):
            SlurmCluster()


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
