import contextlib
import json
import re
import textwrap
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.errors import ConfigError
from shoal.recipes._data.prompts import PromptRow
from shoal.recipes._grpo import verifiers
from shoal.recipes._grpo.judge import Judge
from shoal.recipes._grpo.reward_specs import parse_rewards
from shoal.recipes._grpo.scoring import score
from tests.support import GSM8K, is_alive, wait_for

# A reward worker has no threads of torch's when it forks its judge. This process does.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROW = PromptRow("1 + 1?", "2", {"question": "1 + 1?", "answer": 2, "tests": [1, 2]})


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("First 12.\n#### 1,234\nThat took 2 steps.", 1234),
        ("#### Step 1\nSo it is 18", 18),
        ("#### -5", -5),
        (r"So \boxed{1{,}000}, after 3 tries", 1000),
        (r"\boxed{2} or rather \boxed{\text{about } -3.50}", -3.5),
        (r"\boxed{\frac{1}{4}}", 0.25),
        ("It lost -$2,500.00.", -2500),
        ("\N{MINUS SIGN}8 degrees", -8),
        ("10-3", 3),
        ("1,2,3", 3),
        ("It is .5", 0.5),
        (r"\boxed{none} of 3", None),
        (r"\boxed{2\frac{1}{2}}", 2.5),
        (r"-1 \frac{1}{4}", -1.25),
        ("1e-05", Fraction(1, 100_000)),
        ("#### 1. Add them\nSo \\boxed{x = 42}", 42),
        ("#### Answer: 42\nChecked in 2 ways", 42),
        ("#### 18.\nThat is 3 more.", 18),
        (r"\boxed{90^\circ}", 90),
        (r"\boxed{2^{10}}", None),
        (r"\boxed{\sqrt{3}}", None),
        (r"2\sqrt{3}", None),
        ("no digits", None),
        ("1/0", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_final_number(text, number):
    assert verifiers.final_number(text) == number


@given(st.integers(-(10**12), 10**12), st.sampled_from(["It is {}.", "1 #### {}", r"\boxed{{{}}} 2"]), st.text())
def test_any_number_is_read_back_with_or_without_commas_after_any_text(number, form, noise):
    verifiers.final_number(noise)
    for spelled in (str(number), f"{number:,}", f"{number}.0"):
        assert verifiers.final_number(form.format(spelled)) == Fraction(number)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
def test_every_answer_of_gsm8k_is_read():
    for line in (GSM8K / "test.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        assert verifiers.final_number(answer) == int(answer.rpartition("#### ")[2].replace(",", ""))


@pytest.fixture
def scored(tmp_path):
    """`scored(source, completions)` with the function `f` of that source, or with other rewards."""

    def run(source, completions, *rewards, timeout=60, row=ROW):
        (file := tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip())
        specs = [spec.located() for spec in parse_rewards(rewards or [f"{file}:f"])]
        with contextlib.closing(Judge(specs, list(row.columns), timeout, print)) as judge:
            return score(judge, specs, completions, row)

    return run


def test_the_built_in_rewards(scored):
    rewards = ("exact", "number", r"regex:^\s*\d+$@0.1")
    assert [one.parts for one in scored("", [" 2\n", "So 2.0", "3"], *rewards)] == [[1, 1, 1], [0, 1, 0], [0, 0, 1]]
    assert scored("", ["2"], *rewards, row=PromptRow("?", None, {"prompt": "?"}))[0].parts == [None, None, 1]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, **_): return [len(one) or None for one in completions]",
        "async def f(completions): return [len(one) or None for one in completions]",
        "def f(completions): return (len(one) or None for one in completions)",
        "import numpy\ndef f(completions): return [numpy.float32(2), None]",
        "def f(prompts, completions, answer, tests): return [answer[0], None] * (prompts == ['1 + 1?'] * 2)",
        "def f(**columns): columns['tests'][0].clear(); return [columns['tests'][1][1], None]",
    ],
)
def test_a_function_gets_the_columns_that_it_names_and_gives_numbers_or_none(scored, source):
    assert [(one.parts, one.error) for one in scored(source, ["ab", ""])] == [([2], None), ([None], None)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef f(:", r"mine.py, line 2: the reward is not Python"),
        ("x = 1\nimport absent_module", r"mine.py, line 2: the reward does not import: ModuleNotFoundError"),
        ("raise SystemExit(3)", r"mine.py, line 1: the reward does not import"),
        ("import os; os._exit(3)", r"Importing \S+mine.py ended the process \(status 3\)"),
        ("def g(completions): ...", r"mine.py has no function f. It defines: g"),
        ("\n#\ndef f(completions, solution): ...", r"mine.py, line 2: f needs 'solution'.* answer, tests"),
        ("def f(completions): return 1.0", r"mine.py, line 1: f returned 1.0 for 2 completions"),
        ("def f(completions): return [1]", r"line 1: f returned 1 values for 2"),
        ("def f(completions): return completions", r"line 1: f returned 'a' for a completion"),
        ("def f(completions): return [[1], [2]]", r"line 1: f returned \[1\] for a completion"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_with_its_file_and_line(scored, source, message):
    with pytest.raises(ConfigError, match=message):
        scored(source, ["a", "b"])


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("1 / 0", r"f raised ZeroDivisionError: division by zero \(\S+mine.py, line 3\)"),
        ("float('nan')", "f returned nan"),
        ("10 ** 999", "f returned inf"),
        ("sys.exit()", "f raised SystemExit"),
        ("os.kill(os.getpid(), 9)", r"f ended its process \(Killed\)"),
    ],
)
def test_a_fault_costs_only_its_own_sample(scored, fault, error):
    source = f"import os, sys\ndef f(completions):\n  return [{fault} if one == 'bad' else 1 for one in completions]"
    scores = scored(source, ["good", "bad", "fine"])
    assert [one.parts for one in scores] == [[1], [None], [1]]
    assert re.match(error, scores[1].error) and scores[0].error is scores[2].error is None


def test_a_call_that_is_killed_is_repeated_on_the_whole_group(scored, tmp_path):
    source = f"""
        import os, pathlib
        def f(completions):
            if not (mark := pathlib.Path("{tmp_path}/called")).exists():
                mark.touch()
                os.kill(os.getpid(), 9)
            return [sorted(completions).index(one) for one in completions]
    """
    assert [one.parts for one in scored(source, ["c", "a", "b"])] == [[2], [0], [1]]


def test_one_completions_reward_may_be_squeezed(scored):
    assert scored("import numpy\ndef f(completions): return numpy.ones(1).squeeze()", ["a"])[0].parts == [1]


def test_a_hang_is_ended_with_the_processes_that_it_started(scored, tmp_path):
    source = f"""
        import subprocess
        def f(completions):
            if "bad" in completions:
                child = subprocess.Popen(["sleep", "600"])
                open(f"{tmp_path}/{{child.pid}}.pid", "w").close()
                child.wait()
            return [1] * len(completions)
    """
    good, bad = scored(source, ["good", "bad"], timeout=1.5)
    assert (good.parts, bad.error) == ([1], "f took over --reward-timeout 1.5")
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    wait_for(lambda: pids and not any(map(is_alive, pids)), "the reward's processes to end")


def test_rewards_have_weights_and_distinct_names_and_are_spelled_back():
    texts = ["number", "regex:a@b@-0.5", "regex:@1@1.0", "dir@2/r.py:f@1e-1"]
    specs = parse_rewards(texts)
    assert [(one.name, one.pattern, one.weight) for one in specs] == [
        ("number", None, 1),
        ("regex", "a@b", -0.5),
        ("regex#2", "@1", 1),
        ("f", None, 0.1),
    ]
    assert parse_rewards([str(one) for one in specs]) == specs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gsm8k", "nearest is number"),
        ("r.py", "must name a function"),
        ("regex:(", "not valid"),
        ("exact@1e999", "finite"),
    ],
)
def test_a_malformed_reward_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_rewards([text])
