import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from shoal.cli import main
from shoal.recipes._progress import Display
from tests.data.tokenizers import family_tokenizer
from tests.engine.models import save_tiny_model
from tests.support import read_lines


def tiny_folder(folder, family="llama", **overrides):
    tokenizer = family_tokenizer("chatml")
    save_tiny_model(folder, family, vocab_size=len(tokenizer), **overrides)
    tokenizer.save_pretrained(folder)
    return folder


def write_sums(path, count, seed=0):
    chance = random.Random(seed)
    terms = [[chance.randrange(100) for _ in range(chance.randint(2, 6))] for _ in range(count)]
    rows = [{"question": " + ".join(map(str, row)), "answer": f"the answer is {sum(row)}" * len(row)} for row in terms]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def dropout_model(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("model"), "gpt2", resid_pdrop=0.1, attn_pdrop=0.1)


@pytest.fixture
def data(tmp_path):
    return write_sums(tmp_path / "sums.jsonl", 20)


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def shoal(capsys):
    """Runs the command in this process, whose fork server stays warm between tests."""

    def run(*words, expect=0):
        capsys.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as error:
            code = error.code
        done = Done(code, *capsys.readouterr())
        assert code == expect, done
        return done

    return run


@pytest.fixture
def sft(shoal, model, data, tmp_path):
    """`shoal sft` on the tiny model, into `tmp_path / "run"`. Later flags override these."""

    def run(*words, expect=0):
        defaults = ["--model", model, "--out", tmp_path / "run", "--device", "cpu"]
        return shoal("sft", *defaults, *([] if "--data" in words else ["--data", data]), *words, expect=expect)

    return run


@pytest.fixture
def at_step(monkeypatch):
    """`at_step[n] = action` calls it once, after step n is reported. The run commits nothing meanwhile."""
    actions, on_report = {}, Display.on_report

    def hooked(display, metrics, checkpoint):
        on_report(display, metrics, checkpoint)
        if action := actions.pop(metrics["step"], None):
            action()

    monkeypatch.setattr(Display, "on_report", hooked)
    yield actions
    assert not actions, "a step was never reached"


def metrics(run, name):
    return [row[name] for row in read_lines(Path(run, "metrics.jsonl")) if name in row]
