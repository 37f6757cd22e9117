"""`--keep-best`, `shoal export`, `shoal eval` and `shoal chat`, against transformers and peft."""

import io
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal import recipes
from shoal._base import fault_points
from shoal.errors import ConfigError
from shoal.train import Result
from tests.cli import reference
from tests.cli.conftest import metrics, write_rows, write_sums
from tests.support import events, first_time, read_lines
from tests.test_docs import blocks

# On these, the held-out loss falls and then rises.
OVERFIT = ["--lr", 2e-2, "--steps", 24, "--schedule", "constant", "--eval-every", 2, "--keep-best"]
LORA = ["--lora", 4, "--train-module", "lm_head"]  # Adapters alone cannot overfit a random model.


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def held_out(tmp_path):
    return write_rows(
        tmp_path / "test.jsonl", [{"question": "Why?", "answer": f"the way is {word}"} for word in ("up", "far")]
    )


def plain_loss(folder, rows):
    return torch.no_grad()(reference.mean_loss)(reference.load(folder), reference.encode(folder, rows))


def best_of(run):
    return min((row["eval_loss"], row["step"]) for row in read_lines(Path(run, "metrics.jsonl")) if "eval_loss" in row)


def kept(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def test_the_guide_from_parquet_files_and_chats_to_an_answer(shoal, model, tmp_path):
    """Every command of fine-tuning.md that is Shoal's."""
    for index in range(2):
        rows = read_lines(write_sums(tmp_path / "rows", 20, seed=index))
        write_rows(Path(f"tickets/part-{index}.parquet"), []).write_bytes(pd.DataFrame(rows).to_parquet())
    chats = [[{"role": "user", "content": f"Hi {n}"}, {"role": "assistant", "content": "Hello"}] for n in range(10)]
    write_rows(Path("chats.jsonl"), [{"messages": chat} for chat in chats])
    write_sums(Path("test.jsonl"), 3, seed=7)
    text = (
        "".join(blocks("fine-tuning", "sh"))
        .replace("\\\n", "")
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    )
    said = {}
    for program, *words in map(shlex.split, text.splitlines()):
        if program == "shoal":
            more = {"sft": ["--lr", 1e-2, "--epochs", 2], "chat": ["--max-new-tokens", 12]}.get(words[0], [])
            said[words[0]] = shoal(*words, *more).out
    loss, step = best_of("runs/support")
    assert (
        f"The best step is {step}, with eval_loss {loss:.4f}" in said["sft"] and f"Step {step} is in" in said["export"]
    )
    assert {one.dtype for one in load_file("support-model/model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained("support-model").dtype == torch.bfloat16
    assert f"loss: {plain_loss('support-model', Path('test.jsonl')):.4f}" in said["eval"]

    tokenizer, question = AutoTokenizer.from_pretrained("support-model"), shlex.split(text.partition("--prompt")[2])[0]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    written = reference.load("support-model").generate(**prompt, max_new_tokens=12, do_sample=False)
    answer = tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert answer and said["chat"] == answer + "\n"


@pytest.mark.parametrize(
    "flags",
    [[], LORA, ["--engine", "fsdp:d2", *LORA], ["--engine", "megatron:t2"]],
    ids=["whole", "lora", "fsdp", "megatron"],
)
def test_the_best_step_is_kept_and_exported_and_the_last_is_the_runs_own(sft, shoal, held_out, flags):
    sft(*OVERFIT, "--eval-data", held_out, "--keep-checkpoints", 1, *flags)
    loss, step = best_of("run")
    assert 0 < step < 24 and kept("run") == [step, 24]
    shoal("export", "run", "--to", "best", "--step", "best")
    assert plain_loss("best", held_out) == pytest.approx(loss, abs=1e-4)

    shoal("export", "run", "--to", "best")  # which replaces the earlier export
    for path in Path("run/model").rglob("[!.]*.*"):
        assert path.read_bytes() == Path("best", path.relative_to("run/model")).read_bytes() or "adapter" in path.parts
    assert (
        f"has not kept step 1. Those that are kept are {step}, 24."
        in shoal("export", "run", "--to", "x", "--step", 1, expect=2).err
    )


@pytest.mark.parametrize("engine", [None, "fsdp"])
def test_the_best_step_is_kept_although_its_writer_is_killed(model, data, held_out, tmp_path, engine):
    def train(job):
        def kill():
            if first_time(tmp_path / f"killed-at-{loop.steps_done}"):
                os.kill(os.getpid(), signal.SIGKILL)

        learner = recipes.Learner(job)
        loop, fault_points.fault_hooks["saving"] = learner.steps(), lambda: loop.steps_done < 8 and kill()
        for step in loop:
            learner.report(step)
        learner.export(())

    given = {"model": model, "data": data, "eval_data": held_out, "lr": 2e-2, "steps": 8, "eval_every": 4, "workers": 2}
    recipe = recipes.Recipe("killed", recipes.cross_entropy, train=train)
    recipes.run_recipe(recipe, **given, out="run", keep_best=True, engine=engine, device="cpu", progress=False)
    assert len(events("run", "worker_lost")) == 1 and kept("run") == [4, 8]


def test_a_run_that_is_still_going_is_exported(sft, shoal, held_out, at_step):
    at_step[1] = lambda: at_step.update(early=shoal("export", "run", "--to", "live", expect=2))
    at_step[5] = lambda: shoal("export", "run", "--to", "live", "--step", "best")
    sft(*OVERFIT, "--steps", 6, "--eval-data", held_out)
    assert "has saved no step yet. Wait for" in at_step.pop("early").err
    assert plain_loss("live", held_out) == pytest.approx(min(metrics("run", "eval_loss")[:2]), abs=1e-4)


def test_an_adapter_alone_loads_with_peft_and_is_evaluated(sft, shoal, model, held_out):
    sft("--lora", 4, "--lr", 1e-2, "--eval-data", held_out)
    loss = pytest.approx(metrics("run", "eval_loss")[-1], abs=1e-4)
    folder = Path(recipes.export("run", to="adapter", adapter=True))
    assert not (folder / "config.json").exists() and str(model) not in (folder / "adapter_config.json").read_text()
    attached = PeftModel.from_pretrained(reference.load(model), folder)
    assert torch.no_grad()(reference.mean_loss)(attached, reference.encode(folder, held_out)) == loss
    assert json.loads(shoal("eval", "--model", folder, "--data", held_out, "--json").out) == {"loss": loss, "rows": 2}

    shutil.rmtree("run/checkpoints")  # as people do when a run has finished
    recipes.export("run", to="again", adapter=True), recipes.export("run", to="half", dtype="float16")
    assert load_file("again/adapter_model.safetensors").keys() == load_file(folder / "adapter_model.safetensors").keys()
    assert plain_loss("half", held_out) == pytest.approx(loss.expected, abs=0.01)


def test_what_cannot_be_exported(sft, shoal, model, held_out, tmp_path):
    def refusal(*words, run="run", to="new"):
        return shoal("export", run, "--to", to, *words, expect=2).err

    base = shutil.copytree(model, tmp_path / "base")
    sft("--model", base, "--steps", 1)
    assert "has evaluated no step" in refusal("--step", "best") and "must be best, last or" in refusal("--step", "-1")
    assert "it has no adapter" in refusal("--adapter") and "is not a run directory" in refusal(run=base)
    assert all("a run's own folder" in refusal(to=to) for to in ("run", "run/model", "run/checkpoints/x", held_out))
    assert "the model that the training began with" in refusal(to=base) and "not as Shoal wrote them" in refusal(
        to=model
    )
    base.rename("moved")
    assert "needs the model that the run began with" in refusal()
    assert "is not the model that run began with" in refusal("--model", "run/model")
    shoal("export", "run", "--to", "new", "--model", "moved")
    sft(*OVERFIT[:-1], "--eval-data", held_out, "--out", "other")
    assert "and it is not kept" in refusal("--step", "best", run="other")
    assert "--keep-best needs --eval-data" in sft("--keep-best", expect=2).err


def test_a_run_on_s3_is_exported(sft, shoal, held_out, s3):
    sft("--out", f"{s3.url}/run", *OVERFIT, "--eval-data", held_out)
    history = Result.from_path(f"{s3.url}/run").history
    shoal("export", f"{s3.url}/run", "--to", "best", "--step", "best")
    assert plain_loss("best", held_out) == pytest.approx(min(row.get("eval_loss", 99) for row in history), abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"workers": 2}, {"engine": "fsdp:d2"}], ids=["one", "two", "fsdp"])
def test_a_base_models_loss(model, data, settings):
    figures = recipes.evaluate(model=model, data=read_lines(data), device="cpu", **settings)
    assert figures == {"loss": pytest.approx(plain_loss(model, data), abs=1e-5), "rows": 20}


def test_the_pages_commands_and_a_runs_reward(shoal, model, data):
    """Those of results.md, on a run whose best step has the highest reward."""
    shutil.copy(data, "test.jsonl")
    settings = {
        "reward": lambda completions: [len({*text}) / 10 for text in completions],
        "max_new_tokens": 4,
        "data": data,
    }
    run = recipes.grpo(model=model, **settings, eval_data=data, out="runs/a", steps=3, lr=1e-2, lora=2, keep_best=True)
    rewards = metrics(run.path, "eval_reward")
    assert recipes.evaluate(model=run.path, step="best", **settings)["reward"] == pytest.approx(max(rewards))
    assert recipes.evaluate(model=model, **settings)["reward"] == pytest.approx(
        *metrics(run.path, "initial_eval_reward")
    )
    with pytest.raises(ConfigError, match="`max_new_tokens` needs `reward` or `env`"):
        recipes.evaluate(model=model, data=data, max_new_tokens=4)
    for line in "".join(blocks("results", "sh")).splitlines():
        words = shlex.split(line, comments=True)[1:]
        assert shoal(*words, *["--max-new-tokens", 4] * ("chat" in words or "--reward" in words)).out


def test_a_conversation_on_standard_input(shoal, model, monkeypatch):
    def chat(text, *words, expect=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return shoal("chat", model, "--max-new-tokens", 6, *words, expect=expect)

    first, again = chat("one\n").out, chat("two\n").out
    assert chat("one\n\n/new\ntwo\n").out == first + again
    long = "x" * 300  # Two of these fit in the model's positions only if the first is forgotten.
    assert chat(f"{long}\n/new\n{long}").out and "512 positions" in chat(f"{long}\n{long}", expect=2).err
    assert chat("one", "--temperature", 1).out == chat("one", "--temperature", 1).out != first
    assert "--step is for a run's directory" in chat("", "--step", "best", expect=2).err
