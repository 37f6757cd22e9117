"""The recipes on a real Slurm, as docs/slurm.md describes them. `make test-slurm` runs these."""

import json
import re
import shlex
from pathlib import Path

import pytest

from shoal import tune
from shoal.cluster import SlurmCluster
from shoal.errors import ClusterError
from tests.cli.conftest import dropout_model, metrics, model, shoal, write_sums  # noqa: F401
from tests.cluster.slurm_jobs import BLOCKS, COUNTING, ON_SLURM, command, nodes_in, trains_on
from tests.grpo.conftest import SMALL, VARIETY, assert_same_weights, policy  # noqa: F401
from tests.support import ROOT, events, status, wait_for

pytestmark = ON_SLURM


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
