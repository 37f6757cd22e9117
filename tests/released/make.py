"""Writes an archive of all that Shoal stores: `python -m tests.released.make NAME`.

Add one whenever a format changes. Never replace one: each stands for what users already have.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from shoal import tune
from shoal.cli import main
from shoal.queue import SampleQueue, connect
from shoal.train import Checkpoint, CheckpointConfig, DataParallelTrainer, RunConfig, get_checkpoint, report
from tests.cli.conftest import tiny_folder, write_sums

_COMMON = ["--model", "model", "--data", "sums.jsonl", "--device", "cpu", "--batch-size", "2", "--lr", "1e-2"]
RECIPES = {
    "sft": ["sft", *_COMMON, "--deterministic"],
    "lora": ["sft", *_COMMON, "--lora", "2"],
    "fsdp": ["sft", *_COMMON, "--engine", "fsdp:d2"],
    "grpo": ["grpo", *_COMMON, "--reward", "regex:[a-m]", "--group-size", "4", "--max-new-tokens", "4"],
}


def count(config):
    """Reports 1, 2, ... times its `factor`, from where its checkpoint left off."""
    done = int(Path(checkpoint.path, "count").read_text()) if (checkpoint := get_checkpoint()) else 0
    for number in range(done + 1, config["until"] + 1):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "count").write_text(str(number))
            report({"score": number * config["factor"]}, Checkpoint.from_directory(folder))


def counter(until, factor=1):
    config = RunConfig("plain", ".", checkpoint_config=CheckpointConfig(2))
    values = {"until": until, "factor": factor}
    return DataParallelTrainer(count, train_loop_config=values, run_config=config, may_change=["until"])


def tuner(samples, until=2):
    space = {"until": until, "factor": tune.grid_search([1, 3]), "noise": tune.loguniform(0.1, 1), "shape": (1, "x")}
    config = tune.TuneConfig("score", "max", num_samples=samples)
    return tune.Tuner(count, param_space=space, tune_config=config, run_config=RunConfig("sweep", "."))


def rows():
    return {
        "dense": torch.arange(8, dtype=torch.bfloat16).view(4, 2),
        "more": {"jagged": torch.nested.nested_tensor([torch.arange(n) for n in range(4)], layout=torch.jagged)},
        "objects": ["é", None, (1, 2**70), {"a": [b"b", 0.5]}],
    }


def write_all():
    tiny_folder(Path("model"), hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)
    write_sums(Path("sums.jsonl"), 8)
    for name, words in RECIPES.items():
        assert main([*words, "--out", name, "--steps", "2"]) == 0
        shutil.copytree(name, "further")
        assert main([*words, "--out", "further", "--steps", "4"]) == 0
        shutil.copy("further/model/model.safetensors", f"{name}-at-step-4.safetensors")
        shutil.rmtree("further")
    counter(3).fit()
    tuner(1).fit()
    with SampleQueue.start(2, 1 << 20, max_attempts=1) as queue, connect(queue.address) as client:
        client.put(rows(), "rows", tags={"version": 3})
        client.ack(client.get_meta(["dense"], 1, "rows", "train", 30))
        client.release(client.get_meta(["dense"], 1, "rows", "train", 30))
        client.seal("rows")
        client.kv_put("key", {"value": torch.ones(1, 2)}, "keyed")
        client.snapshot("queue.snapshot")


def _anonymous(member):
    return None if member.name.endswith(".log") else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_all()
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(".", filter=_anonymous)
