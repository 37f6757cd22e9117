import contextlib
import re
import textwrap

import pytest
from transformers import TrainerState

from shoal._data.prompt_rows import PromptRow
from shoal.errors import ConfigError
from shoal.rollouts import parse_rewards
from shoal.rollouts._scoring.calls import Call, RewardContext
from shoal.rollouts._scoring.process import RewardProcess
from shoal.rollouts._scoring.texts import Reply
from tests.support import is_alive, wait_for

# A reward worker has no threads of torch's when it forks. This process does.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROW = PromptRow("1 + 1?", "2", {"question": "1 + 1?", "answer": 2, "tests": [1, 2]})


@pytest.fixture
def scored(tmp_path):
    """`scored(source, completions)` with the function `f` of that source, or with other rewards."""

    def run(source, completions, *rewards, timeout=60, row=ROW):
        (file := tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip())
        specs = [spec.located() for spec in parse_rewards(rewards or [f"{file}:f"])]
        context = RewardContext(list(row.columns), {"level": "Level"}, lambda step: TrainerState(global_step=step))
        with contextlib.closing(RewardProcess(specs, context, timeout, print)) as process:
            return process.score(Call([Reply(text, list(text.encode())) for text in completions], row))

    return run


def test_the_built_in_rewards(scored):
    rewards = ("exact", "number", r"regex:^\s*\d+$@0.1")
    assert [one.parts for one in scored("", [r"\sqrt{4}", "x + 2"], "math")] == [[1], [0]]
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
    assert [(one.parts, one.failed) for one in scores] == [([1], []), ([None], [0]), ([1], [])]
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
    texts = ["number", "regex:a@b@-0.5", "regex:@1@1.0", "dir@2/r.py:f@1e-1", "trl:r.py:f@2"]
    specs = parse_rewards(texts)
    assert [(one.name, one.pattern, one.weight) for one in specs] == [
        ("number", None, 1),
        ("regex", "a@b", -0.5),
        ("regex#2", "@1", 1),
        ("f", None, 0.1),
        ("f#2", None, 2),
    ]
    assert [one.portable for one in specs[3:]] == ["f@0.1", "trl:f@2.0"] and specs[4].file == "r.py"
    assert parse_rewards([str(one) for one in specs]) == specs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gsm8k", "nearest is number"),
        ("r.py", "must name a function"),
        ("trl:accuracy_reward", "as in trl:rewards.py:correct"),
        ("regex:(", "not valid"),
        ("exact@1e999", "finite"),
    ],
)
def test_a_malformed_reward_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_rewards([text])


CHAT = PromptRow([{"role": "user", "content": "1 + 1?"}], "2", {"prompt": "as it was", "solution": "2", "level": 3})
FOR_TRL = """
    import functools
    from shoal.rewards import from_trl

    def f(prompts, completions, completion_ids, solution, trainer_state, log_metric, log_extra, **kwargs):
        assert prompts == [[{"role": "user", "content": "1 + 1?"}]] * 2 and kwargs == {"Level": [3, 3]}
        assert completions == [[{"role": "assistant", "content": text}] for text in "23"]
        assert completion_ids == [[50], [51]] and trainer_state.global_step == 0 and trainer_state.log_history == []
        log_metric("tries", 1), log_metric("tries", 2), log_extra("seen", [{"a": 1}, None])
        return [float(one[0]["content"] == right) for one, right in zip(completions, solution)]

    async def later(**kwargs):
        return f(**kwargs)

    class Scaled:
        def __call__(self, scale=1, **kwargs):
            return [scale * one for one in f(**kwargs)]

    instance, bound, wrapped = Scaled(), functools.partial(Scaled(), scale=1), from_trl(f)
"""


@pytest.mark.parametrize("spec", ["trl:{}:f", "trl:{}:later", "trl:{}:instance", "trl:{}:bound", "{}:wrapped"])
def test_a_trl_reward_gets_what_trl_would_give_it(scored, tmp_path, spec):
    right, wrong = scored(FOR_TRL, ["2", "3"], spec.format(tmp_path / "mine.py"), row=CHAT)
    assert (right.error, right.parts, wrong.parts, right.logged) == (None, [1], [0], {"tries": 1.5})
    assert (right.extra, wrong.extra) == ({"seen": '{"a": 1}'}, {"seen": "null"})


def test_a_trl_reward_gets_texts_for_a_prompt_that_is_a_text(scored, tmp_path):
    source = "def f(completions, **k): return [one == 'a' and k['question'] == k['prompts'] for one in completions]"
    assert [one.parts for one in scored(source, ["a", "b"], f"trl:{tmp_path}/mine.py:f")] == [[1], [0]]


def test_a_reward_that_takes_a_text_for_messages_is_told_why(scored, tmp_path):
    source = "def f(completions, **_): return [one[0]['content'] for one in completions]"
    assert "put trl: before its file" in scored(source, ["a"], row=CHAT)[0].error
    assert "only if the file's prompts are" in scored(source, ["a"], f"trl:{tmp_path}/mine.py:f")[0].error


def test_a_trl_reward_that_needs_an_absent_column_is_refused(scored, tmp_path):
    with pytest.raises(ConfigError, match=r"mine.py, line 1: f needs 'solution'"):
        scored("def f(completions, solution, **_): ...", ["a"], f"trl:{tmp_path}/mine.py:f")


def test_shoals_own_rewards_get_the_tokens_only_if_they_name_them(scored):
    source = "def f(completion_ids, **more): return [completion_ids[0][0] * ('trainer_state' not in more)]"
    assert scored(source, ["a"])[0].parts == [97]
