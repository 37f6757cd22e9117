"""The programs in the manual of version 1 still run.

Most are in today's manual word for word, so tests/test_docs.py runs them. The others run here.
"""

import re
import tempfile
import tomllib
from pathlib import Path

import torch

from shoal import train
from tests.cli.conftest import write_sums
from tests.grpo.conftest import VARIETY, policy  # noqa: F401
from tests.support import read_lines
from tests.test_docs import PAGES, fenced

PROGRAMS = tomllib.loads(Path(__file__).with_name("programs-1.toml").read_text())
(BRIEF,) = (block for block in PROGRAMS["grpo"] if block.startswith("def brief"))


def left_to_the_reader():
    """The names that the trainer's page uses and does not define."""
    inputs = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))

    def train_one_epoch(model, loader):
        for batch, labels in loader:
            (loss := torch.nn.functional.cross_entropy(model(batch), labels)).backward()
        return loss.item()

    return {name: getattr(train, name) for name in train.__all__} | {
        **{"torch": torch, "tempfile": tempfile, "DataLoader": torch.utils.data.DataLoader, "dataset": dataset},
        **{"Model": lambda: torch.nn.Linear(4, 4), "load_dataset": lambda: dataset, "train_one_epoch": train_one_epoch},
        "cross_entropy": torch.nn.functional.cross_entropy,
    }


def without_comments(program):
    return re.sub(r"  +# .*", "", program)


def test_each_program_is_still_in_the_manual_or_runs_here():
    tested = {body for page in PAGES for _, body in fenced(page)} | {*PROGRAMS["trainer"], BRIEF}
    tested = {without_comments(block) for block in tested}
    assert [block for blocks in PROGRAMS.values() for block in blocks if without_comments(block) not in tested] == []


def test_the_trainers_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit, elastic, source, plain, nodes = PROGRAMS["trainer"]
    exec(elastic + fit, names := left_to_the_reader())
    assert len(names["result"].metrics_dataframe) == 4 and torch.load("final.pt").keys() == {"weight", "bias"}
    exec(plain + fit.replace('"first"', '"second"'), names)
    assert torch.load(f"{names['result'].checkpoint.path}/model.pt")[0] == 10

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    names |= {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "play": lambda model, seed: seed[1],
    }
    names["loss_fn"] = lambda model, games: ((model(games[:, None] / 64) - 1).square().sum(), len(games))
    exec(source, names)
    losses = [step.loss for step, _ in zip(names["loop"], range(50), strict=False)]
    assert losses[-1] < losses[0] / 10
    exec(nodes, names)
    assert names["node"].resources == {"licence": 1} and not names["cluster"].nodes


def test_the_reward_on_the_page_of_grpo(shoal, policy, tmp_path):  # noqa: F811
    (tmp_path / "mine.py").write_text(BRIEF)
    write_sums(data := tmp_path / "train.jsonl", 8)
    rewards = ["--reward", f"{tmp_path / 'mine.py'}:brief", "--reward", VARIETY]
    shoal(
        "grpo",
        "--model",
        policy,
        "--data",
        data,
        "--out",
        tmp_path / "run",
        *rewards,
        "--steps=1",
        "--max-new-tokens=4",
    )
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["reward/brief"] < 0
