"""The examples, the manual, and `shoal data --prompts`."""

import json
import re
import subprocess
import sys

import pytest

from shoal.recipes._grpo.config import GRPOConfig
from shoal.recipes._parse_settings import settings_of
from shoal.recipes._run.config import TrainConfig, load_config
from shoal.rewards import number
from shoal.rewards._final_number import final_number
from tests.support import ROOT, read_lines

MANUAL = (ROOT / "docs" / "grpo.md").read_text()
REWARDS = (ROOT / "docs" / "rewards.md").read_text()


def test_the_manual_names_every_flag_that_sft_lacks_or_has_otherwise():
    shared = settings_of(TrainConfig)
    own = [setting.flag for name, setting in settings_of(GRPOConfig).items() if shared.get(name) != setting]
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("grpo.md", "agents.md", "vllm.md"))
    assert own and [flag for flag in own if f"`{flag}" not in pages] == []


def test_the_manuals_rewards_run_and_the_manual_names_what_is_recorded(grpo, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in re.findall("```python\n(.*?)```", REWARDS, re.S):
        if named := re.match(r"# (\w+\.py)", code):
            (tmp_path / named[1]).write_text(code)
        else:
            exec(code, {})
    data.write_text(json.dumps({"prompt": [{"role": "user", "content": "1 + 1?"}], "answer": 2}))
    grpo(*" ".join(re.findall(r"^shoal grpo \.\.\. (.*)", REWARDS, re.M)).split(), "--kl", 0.1)
    (line,), (sample, *_) = (read_lines(tmp_path / "run" / n) for n in ("metrics.jsonl", "samples/step-00000001.jsonl"))
    assert sample["rewards"]["brief"] == -len(sample["completion"]) / 1000 and line["reward/tagged"] == 0
    manuals = MANUAL + (ROOT / "docs" / "run-directory.md").read_text()
    assert [key for key in [*line, *sample] if f"`{key.partition('/')[0]}`" not in manuals] == []


def test_the_manuals_examples_of_numbers_are_read_as_it_says():
    results, forms, refused = re.split(
        "These are read|Values are compared", REWARDS[REWARDS.index("The result is |") :]
    )
    results, forms = (re.findall("`(.*?)`", "".join(re.findall(r"\| (`.*`) \|$", t, re.M))) for t in (results, forms))
    refused = re.findall("`(.*?)`", re.search("gets 0: (.*)", refused)[1])
    assert len(results) > 5 and number(results, ["18"] * len(results)) == [1] * len(results)
    assert len(forms) > 20 and all(map(final_number, forms)) and refused and not any(map(final_number, refused))


def test_the_shipped_config_is_valid():
    assert load_config(GRPOConfig, ROOT / "examples" / "gsm8k.toml", {}).rewards[0].name == "number"


def test_data_shows_prompts_as_a_run_would_read_them(shoal, policy, tmp_path):
    rows = [{"problem": "1+1?", "Level": 2, "solution": "2"}, {"problem": "?" * 99}, {"problem": "Why?"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "run.toml").write_text("reward = ['exact']\nmax_length = 50\nmax_new_tokens = 10")
    words = ["data", tmp_path / "rows.jsonl", "--model", policy, "--config", tmp_path / "run.toml", "--prompts"]
    out = shoal(*words).out
    assert "2 prompts from problem, 1 with an answer" in out and "completions, prompts, level, solution." in out
    assert re.search(r"Dropped 1 row \(line 2\).* leaves 40 tokens", out)
    first, second = json.loads(shoal(*words, "--json").out)["examples"]
    assert "1+1?" in first["text"] and (first["answer"], second["answer"]) == ("2", None)
    assert "needs --prompts" in shoal("data", "--max-new-tokens", 3, expect=2).err


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_learns(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "digits.py", "--folder", tmp_path], check=True)
    steps = read_lines(tmp_path / "digits-run" / "metrics.jsonl")
    assert steps[-1]["eval_reward/exact"] >= steps[0]["initial_eval_reward/exact"] + 0.4
