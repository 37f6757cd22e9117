"""Whole runs with environments and tools."""

import dataclasses
import functools
import itertools
import json
import re
import signal
import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from shoal import recipes
from shoal.errors import ConfigError, TrainingFailedError
from shoal.recipes import GRPOSetup
from tests.cli.conftest import metrics
from tests.cli.reference import load
from tests.data.tokenizers import real_tokenizer
from tests.engine.models import save_tiny_model
from tests.grpo import reference
from tests.grpo.conftest import STOPS, joined, samples
from tests.grpo.scripted import FOR_TRL, GAMES, Scripted, call
from tests.grpo.test_faults import STEPS, Gates, assert_calm, assert_each_prompt_once, beside, pids
from tests.grpo.test_reward_objects import in_a_notebook
from tests.grpo.test_training import complete, text_of
from tests.support import ROOT, events, read_lines, send, wait_for

ECHO = ["--env", f"{GAMES}:Echo"]


@pytest.fixture
def agent(shoal, flags):
    return lambda *words, expect=0: shoal(*joined(flags, "--reward-workers", 1, *words), expect=expect)


def train_plainly(folder, data, steps):
    """`Echo`'s three turns under the tiny model's template, with the chat's tokens written out by hand."""
    model, tokenizer = load(folder).eval(), AutoTokenizer.from_pretrained(folder)
    optimizer, rewards = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    stops, questions = {*STOPS, 2, tokenizer.eos_token_id}, [row["question"] for row in read_lines(data)]
    for step in range(steps):
        rows = []
        for place, question in enumerate(questions[4 * step : 4 * step + 4]):
            chat, group = [{"role": "user", "content": question}], []
            for number in range(4):
                ids, turns = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False), []
                for turn, reply in enumerate(("Again.", "Once more.", "")):
                    stream = np.random.RandomState([0, 0, 0, step, place, number, *([turn] if turn else [])])
                    turns.append({"prompt": ids, "tokens": (tokens := complete(model, ids, stream, stops))})
                    closing = "" if tokens[-1] == tokenizer.eos_token_id else "<close>"
                    after = f"{closing}\n<open>user\n{reply}<close>\n<open>assistant\n"
                    ids = ids + tokens + tokenizer.encode(after, add_special_tokens=False)
                texts = (text_of(tokenizer, [token for token in one["tokens"] if token not in stops]) for one in turns)
                rewards.append(sum(len(set(text)) / 10 for text in texts))
                group.append(turns)
            for turns, advantage in zip(group, reference.advantages(rewards[-4:]), strict=True):
                rows += [{**turn, "advantage": advantage} for turn in turns]
        reference.backward(model, rows, 0.7)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), rewards


@pytest.mark.parametrize("words", [[], ["--engine", "fsdp:d2", "--samplers", 1, "--max-staleness", 0]], ids=str)
def test_episodes_of_three_turns_train_as_in_plain_pytorch(agent, policy, data, tmp_path, words):
    run = tmp_path / "run"
    done = agent(*ECHO, "--steps", 2, "--no-shuffle", *words)
    weights, rewards = train_plainly(policy, data, 2)
    assert [row["reward"] for step in samples(run) for row in step] == pytest.approx(rewards)
    torch.testing.assert_close(load(run / "model").state_dict(), weights, rtol=0, atol=1e-4)
    assert max(metrics(run, "logprob_gap_max")) < 1e-4 and metrics(run, "turns") == [3, 3] and "turns 3.0" in done.out
    assert [turn["role"] for turn in samples(run)[0][0]["transcript"]] == ["assistant", "user"] * 2 + ["assistant"]


def test_killing_environments_a_sampler_and_a_worker_changes_no_bit(agent, tmp_path):
    run, gates = tmp_path / "run", Gates(tmp_path)
    common = [*gates.flags, "--env", f"{GAMES}:Gated", "--env-timeout", 600, "--deterministic", "--sampler-rows", 16]
    common[common.index("--reward") + 1] = "regex:a"

    def kill():
        with gates.at(1):
            wait_for(lambda: len(list(tmp_path.glob("1.*.pid"))) == 16, "every episode to be in mid-turn")
            send(signal.SIGKILL, [int(path.suffixes[0][1:]) for path in tmp_path.glob("1.*.pid")])
        with gates.at(3):
            send(signal.SIGKILL, pids(run, "sampler"))
        with gates.at(5):
            send(signal.SIGKILL, pids(run, "worker")[:1])

    gates.shut(1, 3, 5)
    with beside(kill):
        agent(*common, "--workers", 2, "--samplers", 1)
    assert len(events(run, "stage_lost")) == 1 and len(events(run, "worker_lost")) == 1
    agent(*common, "--out", tmp_path / "calm")
    assert_each_prompt_once(run)
    assert_calm(run, tmp_path / "calm", 0)
    assert metrics(run, "failed") == [0] * STEPS


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    tokenizer, folder = real_tokenizer("qwen3"), tmp_path_factory.mktemp("tool-user")
    save_tiny_model(folder, "llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder


def scripted(by_episode, settings, _):
    tokenizer = settings.load_tokenizer()
    return Scripted(lambda _, number, turn: tokenizer.encode(by_episode[number][turn] + tokenizer.eos_token))


def follow_script(patch, *by_episode):
    settings, sampler = GRPOSetup.rollout_settings, functools.partial(scripted, by_episode)
    patch.setattr(GRPOSetup, "rollout_settings", lambda *it: dataclasses.replace(settings(*it), make_sampler=sampler))


def test_an_environment_a_tool_and_a_reward_written_for_trl_run_unchanged(
    agent, tool_user, data, tmp_path, monkeypatch
):
    two, three = (call("increment", step=step) for step in (2, 3))
    follow_script(
        monkeypatch, [call("multiply", a=2, b=2), two, two, two, "4"], [three, "3"], ["No."], [two + three, ""]
    )
    data.write_text(json.dumps({"prompt": [{"role": "user", "content": "Play."}], "Target": 4}))
    code = ["--env", f"{FOR_TRL}:Counter", "--tool", f"{FOR_TRL}:multiply", "--reward", f"trl:{FOR_TRL}:counted"]
    agent("--model", tool_user, "--max-new-tokens", 200, *code)
    (rows,), (line,) = samples(tmp_path / "run"), read_lines(tmp_path / "run/metrics.jsonl")
    assert [list(row["rewards"].values()) for row in rows] == [[4.4, 1], [3.1, 0], [0, 0], [5.2, 0]]
    results = [(turn["name"], turn["content"]) for turn in rows[0]["transcript"] if turn["role"] == "tool"]
    assert results == [
        ("multiply", "4"),
        ("increment", "2"),
        ("increment", "4"),
        ("increment", "{'error': 'Game over.'}"),
    ]
    assert (rows[0]["prompt"][0]["content"], rows[0]["completion"], rows[0]["reward"]) == (
        "Play. Count to 4.",
        "4",
        5.4,
    )
    assert (line["reward/Counter"], line["tool_calls"], line["tool_errors"], line["failed"]) == (0.25, 1.75, 1, 0)
    assert line["grad_norm"] > 0
    manuals = "".join((ROOT / "docs" / name).read_text() for name in ("grpo.md", "run-directory.md"))
    assert [key for key in [*line, *rows[0]] if f"`{key.partition('/')[0]}`" not in manuals] == []


def test_the_manuals_agents_run(shoal, tool_user, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/agents.md").read_text()
    for code in re.findall("```python\n(.*?)```", page, re.S):
        (tmp_path / re.match(r"# (\w+\.py)", code)[1]).write_text(code)
    (tmp_path / "games.jsonl").write_text(re.search(r"`(\{.*secret.*\})`", page)[1])
    (tmp_path / "sums.jsonl").write_text(json.dumps({"prompt": "6 * 7?", "answer": 42}))
    scripts = [
        [["5", "Eight", "8", "7"], ["1"] * 4],
        [[call("multiply", a=6, b=7), call("note", text="42"), "42"], ["4"]],
    ]
    for command, script in zip(re.findall("```sh\nshoal (.*)\n```", page), scripts, strict=True):
        with monkeypatch.context() as patch:
            follow_script(patch, *script)
            shoal(*command.split(), "--model", tool_user, "--group-size", 2, "--device", "cpu", "--reward-workers", 1)
    assert [row["reward"] for run in ("guess", "tools") for row in samples(f"runs/{run}")[0]] == [0.9, 0, 1.1, 0]
    assert samples("runs/guess")[0][0]["prompt"] == "Guess my number.\n\nIt is between 1 and 9."


def test_failed_episodes_are_counted_and_if_most_fail_the_run_stops_until_the_code_is_mended(agent, tmp_path):
    def write(condition, remark=""):
        (tmp_path / "e.py").write_text(
            f"import random\nclass E:\n  '''{remark}'''\n  def step(self, text):\n"
            f"    assert {condition}, 'No luck.'\n    return 'Fine.', len(text), True\n"
            "def f(completions):\n  return [0] * len(completions)\n"
        )

    run, words = (
        tmp_path / "run",
        ["--env", f"{tmp_path}/e.py:E", "--reward", f"{tmp_path}/e.py:f", "--steps", 3, "--group-size", 8],
    )
    write("random.random() < 0.1")
    error = agent(*words, "--batch-size", 8, expect=2).err
    assert re.search(r"Episodes failed on most samples.*E.step raised AssertionError: No luck. \(.*e.py, line 5", error)
    write("random.random() < 0.8")
    assert "An episode failed: E.step raised" in agent(*words, "--batch-size", 8).err
    for count, rows in zip(metrics(run, "failed"), samples(run), strict=True):
        assert 0 < count == sum(row["advantage"] is None for row in rows) == sum(bool(row["error"]) for row in rows)
    write("random.random() < 0.8", "The model may read this.")
    assert "--may-change env" in agent(*words, "--batch-size", 8, "--steps", 4, expect=2).err


def test_a_tool_that_rejects_most_episodes_calls_stops_the_run(tool_user, data, tmp_path, monkeypatch):
    follow_script(monkeypatch, *[[call("broken", a=1), word] for word in "ab"])
    tool = in_a_notebook("broken", 'def broken(a: int):\n  """Fails.\n\n  Args:\n    a: Any.\n  """\n  int("x")')
    given = {"reward": "regex:a", "steps": 1, "group_size": 2, "reward_workers": 1, "device": "cpu"}
    with pytest.raises(
        TrainingFailedError, match=r"Most often, broken raised ValueError: invalid literal.*can return a text"
    ):
        recipes.grpo(model=tool_user, data=data, out=tmp_path / "run", tool=tool, **given)

    # One call that works shows that the others were the model's mistakes.
    given |= {"model": tool_user, "data": data, "out": tmp_path / "other", "tool": f"{GAMES}:obey", "group_size": 3}
    follow_script(monkeypatch, *[[call("obey", order=order), order] for order in ("reject", "reject", "a")])
    assert recipes.grpo(**given).metrics["tool_errors"] == 16


def test_only_an_environment_can_stand_in_for_a_prompt(shoal, agent, tool_user, data):
    data.write_text(json.dumps({"task": "Add."}))
    shown = ["data", data, "--prompts", "--model", tool_user]
    assert "--prompt-column" in shoal(*shown, "--tool", f"{GAMES}:obey", expect=2).err
    assert "1 prompt" in shoal(*shown, *ECHO).out
    assert "its row has no prompt, and `reset` returned none" in agent(*ECHO, expect=2).err


def test_an_environment_from_a_notebook_needs_no_prompts(shoal, policy, tmp_path):
    code = """
class Game:
    def reset(self, level):
        self.level, self.said = level, []
        return f"Level {level}."
    async def step(self, text):
        self.said.append(text)
        return "Go on.", None, False
"""
    reward = in_a_notebook("lambda environments: [one.level + len(''.join(one.said)) for one in environments]")
    given = {"model": policy, "data": [{"level": 100}], "out": tmp_path / "run", "reward": reward, "device": "cpu"}
    given |= {"max_turns": 2, "max_new_tokens": 4, "group_size": 4, "reward_workers": 1}
    recipes.grpo(env=in_a_notebook("Game", code), **given)
    for row in samples(tmp_path / "run")[0]:
        said = "".join(turn["content"] for turn in row["transcript"] if turn["role"] == "assistant")
        assert row["reward"] == 100 + len(said) and "Level 100." in str(row["prompt"])
    assert recipes.grpo(env=in_a_notebook("Game", code), **given).metrics["step"] == 1
    with pytest.raises(ConfigError, match="the code of `env` was Game"):
        recipes.grpo(env=in_a_notebook("Game", code.replace("Go on", "Halt")), **given)
    assert "--env python:Game stands for" in shoal("grpo", "--config", tmp_path / "run/config.toml", expect=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--reward", "exact", "--max-turns", 2], "--max-turns needs --env or --tool"),
        (["--reward", "exact", "--env-timeout", 2], "--env-timeout needs --env or --tool"),
        ([*ECHO, *ECHO], "--env is given twice"),
        (["--env", "games.py"], "--env games.py must name a class and its file"),
        (["--env", "nowhere.py:Game"], "Cannot read --env nowhere.py"),
        (["--tool", f"{GAMES}:obey"], "Give a --reward"),
        (["--reward", "exact", "--top-p", 0], "--top-p must be above 0"),
        (["--reward", "exact", "--stop", ""], "--stop is empty"),
    ],
)
def test_settings_that_cannot_work_are_refused(agent, words, message):
    assert message in agent(*words, expect=2).err


def test_stop_texts_top_p_and_leaving_out_truncated_completions(grpo, tmp_path):
    run, words = tmp_path / "run", ["--stop", "e", "--stop", "s", "--top-p", 0.9, "--drop-truncated", "--steps", 2]
    grpo(*words)
    for line, rows in zip(read_lines(run / "metrics.jsonl"), samples(run), strict=True):
        assert 0 < line["truncated"] < 1 and 0.05 < line["logprob_gap_max"] <= -np.log(0.9) + 1e-4
        assert line["target_tokens"] == sum(row["tokens"] for row in rows if not row["truncated"])
        for _, group in itertools.groupby(rows, lambda row: row["row"]):
            group = list(group)
            for row, advantage in zip(group, reference.advantages([one["reward"] for one in group]), strict=True):
                assert row["advantage"] == (None if row["truncated"] else pytest.approx(advantage))
    stopped = [row for step in samples(run) for row in step if re.search("[es]", row["completion"])]
    assert stopped and not any(row["truncated"] for row in stopped)
    assert "--top-p was 0.9" in grpo(*words, "--top-p", 1, "--steps", 3, expect=2).err


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_example_learns_to_use_its_calculator(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "calculator.py", "--folder", tmp_path], check=True)
    first, last = (read_lines(path) for path in sorted(tmp_path.glob("calculator-run/samples/eval-*")))
    before, after = (statistics.fmean(row["reward"] >= 1 for row in rows) for rows in (first, last))
    assert after >= before + 0.4
