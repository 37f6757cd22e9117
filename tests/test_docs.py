"""The code blocks of the README and the manual, with a tiny model in place of the one that they name."""

# ruff: noqa: SLF001  (argparse has no public way to list a parser's flags)

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml

from shoal import train
from shoal.cli._flags import build_parser
from shoal.errors import ConfigError
from tests import reference
from tests.cli.conftest import at_step, shoal, write_sums  # noqa: F401
from tests.grpo.conftest import VARIETY, policy  # noqa: F401
from tests.support import ROOT, events, read_lines, status

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# What is run by a test in another file. All else but `text`, which is a picture or a synopsis, is run here.
ELSEWHERE = {
    ("README", "python"): (2, "train/test_trainer.py"),  # the first is run here
    ("agents", "python"): (2, "grpo/test_agents.py"),
    ("agents", "sh"): (2, "grpo/test_agents.py"),
    ("distillation", "sh"): (1, "grpo/test_distill.py"),
    ("dpo", "sh"): (1, "cli/test_dpo.py"),
    ("fine-tuning", "sh"): (5, "cli/test_results.py"),
    ("results", "sh"): (1, "cli/test_results.py"),
    ("sources", "sh"): (1, "data/test_sources.py"),
    ("command", "toml"): (1, "cli/test_settings.py"),
    ("engines", "python"): (3, "engine/test_real_use.py"),
    ("migrating", "python"): (3, "cluster/test_ray.py"),
    ("models", "sh"): (1, "cli/test_exports.py"),
    ("object-storage", "sh"): (1, "train/test_storage.py"),
    ("queue", "python"): (1, "queue/test_calls.py"),
    ("recipes", "python"): (1, "api/test_manual.py"),
    ("rewards", "python"): (4, "grpo/test_manual.py"),
    ("rewards", "sh"): (2, "grpo/test_manual.py"),
    ("rollouts", "python"): (2, "grpo/test_from_python.py"),
    ("slurm", "sh"): (3, "cluster/test_slurm.py"),
    ("slurm", "python"): (1, "cluster/test_slurm.py"),
    ("swarm", "python"): (1, "swarm/test_strategy.py"),
    ("tuning", "python"): (1, "tune/test_trainers.py"),
    ("vllm", "sh"): (1, "grpo/test_vllm.py"),
}
HERE = {
    **{("README", "sh"): 3, ("benchmarks", "sh"): 1, ("data", "sh"): 1, ("grpo", "sh"): 1, ("migrating", "diff"): 3},
    **{("clusters", "sh"): 3, ("clusters", "python"): 1, ("clusters", "yaml"): 1, ("swarm", "console"): 1},
    **{("trainer", "python"): 2, ("tuning", "toml"): 1, ("resuming", "sh"): 1, ("resuming", "python"): 1},
    **{("elastic-loop", "python"): 3, ("guarantees", "python"): 1, ("own-recipe", "python"): 2, ("gpus", "sh"): 1},
    **{("command", "sh"): 1, ("run-directory", "python"): 1, ("frameworks", "python"): 2},
}
EXAMPLES = {"calculator.py", "demo.py", "digits.py", "gsm8k.toml", "noisy_labels.py", "sweep.toml", "three_stages.py"}
EXAMPLES |= {"image_classifier.py"}


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [body for kind, body in fenced(page) if kind == language]


def commands(page, program):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[0] == program]


def tiny(words, model):
    return [model if before == "--model" else word for before, word in zip(["", *words], words, strict=False)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("train", 16), ("held-out", 2), ("test", 2)):
        write_sums(tmp_path / f"{name}.jsonl", rows)


def test_no_block_and_no_example_is_without_its_test():
    found = Counter((page, kind) for page in PAGES for kind, _ in fenced(page) if kind != "text")
    assert found == HERE | {key: count for key, (count, _) in ELSEWHERE.items()}
    assert all(f"{page}.md" in (ROOT / "tests" / file).read_text() for (page, _), (_, file) in ELSEWHERE.items())
    assert {path.name for path in ROOT.glob("examples/*.*")} == EXAMPLES


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in anchors(path)), f"{page.name}: {target}#{anchor}"


def test_a_synopsis_has_only_flags_that_exist():
    lines = [line for page in PAGES for block in blocks(page, "text") for line in block.splitlines()]
    synopses = [line.split() for line in lines if re.match(r"shoal \w+ ", line)]
    parsers = build_parser()[1]
    assert {words[1] for words in synopses} == set(parsers)
    for _, name, *words in synopses:
        parser = parsers[name]._actions[-1].choices[words[0]] if name == "bench" else parsers[name]
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(parser._option_string_actions)


def test_make_knows_each_target():
    for words in [*commands("README", "make"), *commands("benchmarks", "make")]:
        assert ".venv/bin/" in subprocess.check_output(["make", "--dry-run", *words], cwd=ROOT, text=True)


def test_the_readmes_commands(shoal, at_step, policy):  # noqa: F811
    data, sft, scale, report, grpo = (tiny(words, policy) for words in commands("README", "shoal"))
    assert "[[" in shoal(*data).out and [data] == [tiny(words, policy) for words in commands("data", "shoal")]

    def from_another_terminal():
        at_step["child"] = subprocess.Popen([sys.executable, "-m", "shoal", *scale])

    def until_it_is_heard():
        if events("runs/first", "rescaled"):
            raise ConfigError("enough")
        at_step[len(read_lines("runs/first/metrics.jsonl")) + 1] = until_it_is_heard

    at_step[1], at_step[2] = from_another_terminal, until_it_is_heard
    assert "enough" in shoal(*sft, "--steps", 100_000, expect=2).err
    shoal(*sft, "--steps", status("runs/first")["step"] + 1)
    assert at_step.pop("child").wait(60) == 0 and events("runs/first", "rescaled")
    shoal(*report)
    assert Path("runs/first/report.html").exists() and Path("runs/first/model/config.json").exists()

    assert [grpo] == [tiny(words, policy) for words in commands("grpo", "shoal")]
    shoal(*grpo, "--reward", VARIETY, "--steps", 1, "--max-new-tokens", 4)  # a random model is never right
    assert "reward/number" in read_lines("runs/rl/metrics.jsonl")[0]


@pytest.mark.parametrize("text", [*blocks("tuning", "toml"), (ROOT / "examples/sweep.toml").read_text()], ids="01")
def test_a_sweeps_file(shoal, policy, text):  # noqa: F811
    Path("sweep.toml").write_text(text.replace(tomllib.loads(text)["model"], str(policy)))
    shoal("tune", "sweep.toml")
    assert len(list(Path("runs/sweep/trials").iterdir())) == 6 and not events("runs/sweep", "trial_failed")


def test_the_gsm8k_config(shoal, policy):  # noqa: F811
    smaller = ["--model", policy, "--steps", 1, "--max-length", 128, "--max-new-tokens", 4]
    shoal("grpo", "--config", ROOT / "examples/gsm8k.toml", *smaller, "--reward", "number", "--reward", VARIETY)
    assert "eval_reward/number" in read_lines("runs/gsm8k/metrics.jsonl")[0]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_learns_through_its_kill():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    before, after = map(int, re.findall(r"(\d+) of 12 held-out", printed))
    assert (before, "A new worker joined" in printed) == (0, True) and after >= 8


def test_the_porting_guides_imports():
    for block in blocks("migrating", "diff"):
        exec("\n".join(line[1:] for line in block.splitlines() if line.startswith("+")), names := {})
        assert "tq" in names or names["TorchTrainer"] is train.TorchTrainer


@pytest.mark.parametrize("script", blocks("frameworks", "python"), ids=["transformers", "lightning"])
def test_the_frameworks_page(script):
    exec(script, names := {"__name__": "__main__"})
    assert 0 < names["result"].metrics["loss"] < 4 and not events(names["result"].path, "worker_failed")


def test_the_trainers_page():
    plain, nodes = blocks("trainer", "python")
    exec(plain, names := {})
    assert names["result"].metrics["loss"] < 1e-3 and torch.load(f"{names['result'].checkpoint.path}/model.pt")[0] == 5
    exec(nodes, names)
    assert names["node"].resources == {"licence": 1} and not names["cluster"].nodes


def test_the_elastic_loops_page(capsys):
    script, real, source = blocks("elastic-loop", "python")
    exec(script, {})
    assert eval(capsys.readouterr().out)["loss"] < 0.5 and torch.load("final.pt").keys() == {"weight", "bias"}
    exec(real, names := {})
    assert names["loop"].steps_done < len(names["loop"]) and names["accuracy"] > 0.9
    exec(source, names := {})
    assert names["losses"][-1] < 0.01


def test_the_guarantees_example():
    exec(*blocks("guarantees", "python"), names := {})
    assert len(names["killed"].history) == 8 and "worker_lost" in Path(names["killed"].path, "events.jsonl").read_text()


def test_the_pages_on_the_command_and_the_run_directory(shoal, policy, capsys):  # noqa: F811
    *_, shown = [shoal(*tiny(words, policy)) for words in commands("command", "shoal")]
    assert "finished" in shown.out
    exec(*blocks("run-directory", "python"), {})
    assert capsys.readouterr().out.splitlines()[1] == "2"
    Path("train.jsonl").rename("rows.jsonl")
    shoal(*tiny(*commands("gpus", "shoal"), policy), "--steps", 1)
    assert Path("runs/a/model/config.json").exists()


def test_the_readmes_call_of_sft(policy):  # noqa: F811
    exec(blocks("README", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(policy)), names := {})
    assert Path(names["run"].model, "config.json").exists()


def test_the_page_on_your_own_recipe(policy):  # noqa: F811
    focal, longer = blocks("own-recipe", "python")
    exec(focal.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(policy)), names := {})
    assert 0 <= names["run"].metrics["likely"] <= 1
    exec(longer, names)
    assert names["run_recipe"](names["recipe"], model=policy, data="train.jsonl", out="b", steps=1).metrics["rows"] == 8


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_recipe_withstands_wrong_labels():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/noisy_labels.py"], text=True)
    plain, robust = map(float, re.findall(r"\d\.\d+$", printed, re.MULTILINE)[-2:])
    assert robust > plain


def test_the_reference_has_every_public_name_and_is_current():
    text, undocumented = reference.make()
    assert undocumented == []
    assert text == reference.PAGE.read_text(), "Write it again: python -m tests.reference"


def test_the_page_on_resuming(shoal, policy):  # noqa: F811
    first, second = (tiny(words, policy) for words in commands("resuming", "shoal"))
    shoal(*first, "--steps", 1)
    assert blocks("resuming", "text")[0].replace("/home/me", str(Path.cwd())) in shoal(*second, expect=2).err
    Path("runs").rename("of-the-command")
    exec(*blocks("resuming", "python"), {})
    assert read_lines("runs/first/metrics.jsonl") == [{"epochs": 2}, {"epochs": 4}]


def test_the_kuberay_spec_gives_ray_its_notice_before_the_pod_ends():
    """There is no Kubernetes here to give it to."""
    pod = yaml.safe_load(*blocks("clusters", "yaml"))["workerGroupSpecs"][0]["template"]["spec"]
    assert int(pod["containers"][0]["env"][0]["value"]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.slow
@pytest.mark.isolated
def test_the_swarms_two_lines(policy):  # noqa: F811
    command, _, shown = blocks("swarm", "console")[0].splitlines()
    words = [*tiny(shlex.split(command)[2:], policy), "--steps", "4", "--swarm-min-peers", "2"]
    with subprocess.Popen(["shoal", *words], stdout=subprocess.PIPE, text=True) as founder:
        try:
            line = next(line for line in founder.stdout if line.startswith("  shoal "))
            assert set(re.findall(r"--[\w-]+", shown)) <= set(line.split())
            Path("swarm.secret").write_bytes(Path("runs/mine/swarm/secret").read_bytes())
            Path("swarm.secret").chmod(0o600)
            subprocess.run(line, shell=True, check=True)
            assert founder.wait(60) == 0
        finally:
            founder.kill()
    assert len({path.read_bytes() for path in Path().glob("runs/*/model/model.safetensors")}) == 1


@pytest.mark.slow
@pytest.mark.isolated
@pytest.mark.timeout(600)
def test_the_clusters_page(policy, s3, monkeypatch):  # noqa: F811
    """Ray's daemons end with the test's namespace."""

    def filled(words, out):
        settings = ["--model", str(policy), "--data", "train.jsonl", "--device", "cpu", "--out", out]
        words = [word.replace("HEAD", "127.0.0.1") for word in tiny(words, str(policy))]
        return [*(word for word in words if word != "..."), *settings]

    (token, head, node, job), (to_s3, on_head) = commands("clusters", "ray"), commands("clusters", "shoal")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for words in (token, head):
        subprocess.run(["ray", *words], check=True, stdout=subprocess.DEVNULL)
    with contextlib.ExitStack() as stack:
        # On a shared disk, a node would unpack the job's folder over the head's copy.
        apart = 'mount -t tmpfs tmpfs "$RAY_TMPDIR/ray/session_latest/runtime_resources" && exec ray "$@" --num-gpus=2'
        joining = ["unshare", "--mount", "sh", "-c", apart, "sh", *filled(node, "")[: len(node)]]
        stack.callback(subprocess.Popen(joining).terminate)
        subprocess.run(["shoal", *filled(to_s3, f"{s3.url}/first")], check=True)
        assert "config.json" in s3.names("first/model")
        subprocess.run(["shoal", *filled(on_head, "on-head")], check=True)
        subprocess.run(["ray", *filled(job, str(Path("job").absolute()))], check=True)
        assert status("on-head")["state"] == status("job")["state"] == "finished"

        exec(
            *blocks("clusters", "python"),
            {name: getattr(train, name) for name in train.__all__}
            | {"train_fn": lambda: train.report({"pid": os.getpid()})},
        )
        assert read_lines(*Path().glob("runs/*/metrics.jsonl"))[0]["pid"] != os.getpid()
