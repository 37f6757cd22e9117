"""A reward that is the function object itself, as a script or a notebook gives it."""

import dataclasses
import functools
import re
import threading

import pytest

from shoal import rewards
from shoal._runs import ErrorStatus
from shoal.errors import ConfigError
from shoal.rollouts import columns_in_use, parse_rewards, read_code
from tests.grpo.conftest import fixes_error
from tests.grpo.test_rewards import CHAT, pytestmark, scored  # noqa: F401

CELL = """
import functools
from shoal import rewards

weights = {"a": 1, "b": 2}

@functools.cache
def count(text):
    return sum(weights.get(letter, 0) for letter in text)

def make(scale):
    def closure(completions):
        return [scale * count(text) for text in completions]
    return closure

def scaled(completions, tests=1, **_):
    return [tests * count(text) for text in completions]

class Counter:
    def __init__(self, scale):
        self.scale = scale
    def __call__(self, completions):
        return self.method(completions)
    def method(self, completions):
        return [self.scale * count(text) for text in completions]

def for_trl(completions, **kwargs):
    return [2 * count(messages[0]["content"]) for messages in completions]
"""
FORMS = {
    "closure": "make(2)",
    "lambda": "lambda completions: [2 * count(text) for text in completions]",
    "scaled": "functools.partial(scaled, tests=2)",  # which is also the name of a column
    "Counter": "Counter(2)",
    "method": "Counter(2).method",
    "for_trl": "rewards.from_trl(for_trl)",
}


def in_a_notebook(expression, cell=CELL):
    namespace = {"__name__": "__main__"}
    exec(compile(cell, "<cell>", "exec"), namespace)
    return eval(expression, namespace)


def fact_of(reward):
    return read_code(parse_rewards([reward])).fact.value


def test_every_kind_of_callable_is_named_and_called(scored):  # noqa: F811
    given = [*map(in_a_notebook, FORMS.values()), rewards.regex("b"), (rewards.regex("c"), 0.5), rewards.exact]
    specs = parse_rewards(given)
    assert [spec.name for spec in specs] == [*FORMS, "regex", "regex#2", "exact"] and parse_rewards(specs) == specs
    assert [str(spec) for spec in specs[-3:]] == ["python:regex", "python:regex@0.5", "exact"]
    (score,) = scored("", ["ab"], *given, row=dataclasses.replace(CHAT, columns={"prompt": "", "tests": 100}))
    assert (score.error, score.parts) == (None, [6] * len(FORMS) + [1, 0, 0])


def test_it_has_the_checks_and_the_timeout_of_a_reward_in_a_file(scored):  # noqa: F811
    def given(body, parameters="completions"):
        return in_a_notebook("f", f"import time\ndef f({parameters}):\n    return {body}")

    with pytest.raises(ConfigError, match=r"<cell>, line 2: f needs 'solution'"):
        scored("", ["a"], given("[1]", "solution"))
    with pytest.raises(ConfigError, match=r"<cell>, line 2: f returned 1 for 2"):
        scored("", ["a", "b"], given("1"))
    assert re.match(r"f raised ZeroDivisionError.*<cell>, line 3", scored("", ["a"], given("1 / 0"))[0].error)
    assert scored("", ["a"], given("time.sleep(600)"), timeout=0.5)[0].error == "f took over --reward-timeout 0.5"


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            functools.partial(lambda completions, lock: [], lock=threading.Lock()),
            "reward lambda .*cannot be sent.*lock",
        ),
        (3, "takes a text, a function, or a pair"),
        ((len, float("nan")), "a finite weight"),
        (dict, "Give an instance"),
        ("python:closure@0.5", "repeat that call.*--may-change reward"),
    ],
)
def test_what_cannot_be_a_reward_is_refused_at_once(reward, message):
    with pytest.raises(ConfigError, match=message):
        parse_rewards([reward])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_fact_follows_code_and_captured_values_and_not_comments(form):
    fact = fact_of(in_a_notebook(form))
    assert fact_of(in_a_notebook(form, f"# A comment.\nunused = 3\n{CELL}")) == fact
    assert fact_of(in_a_notebook(form, CELL.replace('"b": 2', '"b": 3'))) != fact
    assert fact_of(in_a_notebook(form, CELL.replace("sum(", "max("))) != fact
    assert fact_of(in_a_notebook(form.replace("2", "3"), CELL.replace("2 * count", "3 * count"))) != fact


def test_the_fact_follows_the_users_modules_that_it_calls(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_scoring.py").write_text("SCALE = 1")
    reward = in_a_notebook("f", "def f(completions):\n    import my_scoring\n    return [my_scoring.SCALE]")
    fact = fact_of(reward)
    (tmp_path / "my_scoring.py").write_text("SCALE = 2")
    assert fact_of(reward) != fact != fact_of(rewards.regex("a")) != fact_of(rewards.regex("b"))


def test_a_reward_that_stopped_the_run_may_be_mended():
    def code(first, second):
        return read_code(parse_rewards([in_a_notebook(f"make({first})"), in_a_notebook(f"Counter({second})")]))

    error = ErrorStatus("", "DataError", "Rewards failed on most samples: 9 of the last 9. Most often, closure raised")
    assert fixes_error(code(2, 1), code(1, 1).fact, error) and not fixes_error(code(1, 2), code(1, 1).fact, error)


@pytest.mark.parametrize(
    ("expression", "columns"),
    [
        ("lambda completions, Level: 0", {"completions", "level"}),
        ("rewards.from_trl(for_trl)", {"completions"}),
        ("rewards.regex('a')", {"completions"}),
        ("lambda **row: row['level']", None),
        ("lambda **row: [row[key] for key in 'ab']", None),
        ("lambda **row: locals()", None),
        ("functools.wraps(scaled)(lambda **row: scaled(**row))", None),
    ],
)
def test_a_column_is_left_out_only_if_it_cannot_read_it(expression, columns):
    assert columns_in_use(parse_rewards([in_a_notebook(expression)])) == columns
