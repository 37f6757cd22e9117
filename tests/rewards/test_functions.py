"""`shoal.rewards`, as a program calls it."""

import asyncio
import multiprocessing
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal import rewards
from shoal.errors import ConfigError
from shoal.rewards import _math_process
from shoal.rollouts import parse_rewards

CHAT = [{"role": "user", "content": "Well?"}]


def test_importing_and_calling_them_loads_nothing_heavy():
    calls = "r.number(['1'], ['1']), r.from_trl(r.regex('1'))(['1'])"
    code = f"import sys, shoal.rewards as r; {calls}; print({{'torch', 'transformers', 'sympy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_exact_and_regex():
    assert rewards.exact(completions=[" 2\n", "2.", "2", "2"], answer=["2 ", "2", 2, None], level=[1] * 4) == [
        1,
        0,
        1,
        None,
    ]
    reward = pickle.loads(pickle.dumps(rewards.regex(r"^\d+$")))
    assert reward(completions=["12", "a12"], answer=[None, None], pattern=["a column"] * 2) == [1, 0]
    with pytest.raises(ConfigError, match="not valid"):
        rewards.regex("(")


@pytest.mark.parametrize("reward", [rewards.exact, rewards.number, rewards.math])
@pytest.mark.parametrize(
    ("completions", "answer"), [("12", ["1", "2"]), (["1", "2"], "12"), (["1"], []), ([CHAT], ["1"])]
)
def test_what_is_not_a_list_for_each_completion_is_refused(reward, completions, answer):
    with pytest.raises(ConfigError, match="must be a list"):
        reward(completions=completions, answer=answer)


MATH = [  # an answer, completions that are right, and completions that are wrong
    (r"\frac{\sqrt{3}}{2}", [r"So \boxed{\frac{\sqrt3}{2}}.", r"\sqrt{3}/2", r"It is $\frac12\sqrt{3}$."], ["2", "3"]),
    ("x^2 + 2x + 1", [r"\boxed{(x+1)^2}", "The answer is (1 + x)^2."], ["1", r"\boxed{(x-1)^2}"]),
    ("(3, 7)", [r"\boxed{\left(3,7\right)}", "(3,7)"], ["7", r"\boxed{(7, 3)}"]),
    (
        "2",
        ["2", "So she has 2 pens.", r"<think>\boxed{3}</think>It is 2.", "<answer>2</answer>"],
        ["2x", r"\boxed{2x}", ""],
    ),
    ("9 * 2 = <<9*2=18>>18 eggs in 3 days\n#### 18", ["18", "#### 18\nIn 3 days.", "She earns $18.", "$18"], ["3"]),
    (r"Adding 1 gives $\boxed{[0, \infty)}$.", [r"\boxed{[0,\infty)}"], [r"\boxed{(0,\infty)}", "1"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"], ["2"]),
    (r"2\pi", [r"\boxed{2 \pi}"], ["2"]),
    (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}"], [r"\boxed{\text{Carla}}"]),
    (0.75, [r"\boxed{\frac34}", "3/4"], ["4"]),
    (1e-05, ["0.00001"], ["1", "5"]),
    ("1/3", ["0.3333333"], ["0.3333"]),
    ("3", [r"\sqrt{9}"], ["答案是-3", "3 or 4"]),
    ("1,200", ["1200", r"\boxed{1.2 \times 10^3}"], ["200"]),
    ("-3", ["\N{MINUS SIGN}3", "答案是-3"], ["3"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), MATH)
def test_math(answer, right, wrong):
    assert rewards.math(right + wrong, [answer] * len(right + wrong)) == [1] * len(right) + [0] * len(wrong)


def test_math_does_not_apply_without_an_answer_that_it_can_read():
    assert rewards.math(["1", "1"], [None, "Nobody knows the answer."]) == [None, None]


def test_math_gives_up_on_a_tower_of_powers_in_any_thread_and_leaves_the_callers_alarm(monkeypatch, caplog):
    monkeypatch.setattr(_math_process, "_CPU_SECONDS", 1.0)
    texts = [r"\boxed{9^{9^{9^{9}}}}", *(rf"\sqrt{{{n * n}}}" for n in range(6))]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda text: rewards.math([text], ["4"])[0], texts)) == [0, 0, 0, 0, 0, 1, 0]
    assert "took over 1 s" in caplog.text
    earlier = signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        assert rewards.math(["x"], ["x"]) == [1] and signal.getitimer(signal.ITIMER_REAL)[0] > 500
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_math_works_on_both_sides_of_a_fork():
    texts = ["xyz"[n % 3] for n in range(30)]
    assert rewards.math(["x"], ["x"]) == [1]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        theirs = pool.apply_async(rewards.math, (texts, ["x"] * 30))
        assert rewards.math(texts, ["y"] * 30) == [0, 1, 0] * 10 and theirs.get(120) == [1, 0, 0] * 10
    assert rewards.math(["x"], ["x"]) == [1]


def test_math_names_its_extra(monkeypatch):
    monkeypatch.setattr("shoal._base.extras.find_spec", lambda _: None)
    for use in (lambda: rewards.math(["1"], ["1"]), parse_rewards(["math"])[0].located):
        with pytest.raises(ConfigError, match=r"shoal\[math\]"):
            use()


def test_from_trl_can_be_called_with_texts_alone():
    def seen(completions, prompts, completion_ids, trainer_state, log_metric, level):
        log_metric("step", trainer_state.global_step)
        return completions

    async def later(**kwargs):
        return kwargs["completion_ids"]

    reward = rewards.from_trl(seen)
    found = reward(completions=["a", "b"], prompts=[CHAT, "Well?"], level=[1, 2], unused=[0, 0])
    assert found == [[{"role": "assistant", "content": "a"}], "b"] and reward.__name__ == "seen"
    assert asyncio.run(rewards.from_trl(later)(completions=["a"], completion_ids=[[5]])) == [[5]]
    with pytest.raises(ConfigError, match="takes a reward function"):
        rewards.from_trl("an/org-reward-model")
