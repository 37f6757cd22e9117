"""Episodes of several turns, with real environment processes and a scripted sampler."""

import itertools
import random
import re

import psutil
import pytest

from shoal._data.chat_templates.template import ChatTemplate
from shoal._data.parsing import ToolCall, Turn, call_id
from shoal.errors import ConfigError
from shoal.rollouts import ENV, TOOL, _player, parse_code
from shoal.rollouts._environments import EnvironmentPool
from shoal.rollouts._environments.host import EpisodeHost
from shoal.rollouts._rows import with_prompt
from shoal.rollouts._user_code import copy_from_state, pickle_state
from tests.data.episodes import WITH_TOOLS, reply_text, sampled
from tests.data.tokenizers import REAL_TEMPLATES, family_tokenizer, real_tokenizer
from tests.grpo.scripted import FOR_TRL, GAMES, call, playing, spelled
from tests.support import is_alive, wait_for

QUESTION = [{"prompt": "Begin."}]
OBEY, MULTIPLY = f"{GAMES}:obey", f"{FOR_TRL}:multiply"


@pytest.fixture(scope="module")
def pools():
    pools = {}
    yield pools
    for pool in pools.values():
        EnvironmentPool.close(pool)


@pytest.fixture
def shared_pools(pools, monkeypatch):
    """Tests with the same code share its processes, since describing tools imports transformers."""

    def pool_for(specs, sources, config):
        if (key := (*specs, config.env_timeout)) not in pools:
            pools[key] = pool = EnvironmentPool(specs, sources, config)
            interface = pool.describe()
            pool.describe, pool.close = lambda: interface, lambda: None
        return pools[key]

    monkeypatch.setattr(_player, "EnvironmentPool", pool_for)


def saying(tokenizer, *by_episode):
    return lambda _, number, turn: spelled(tokenizer, by_episode[number][turn])


def calling(tokenizer, *by_episode):
    def script(_, number, turn):
        return [*tokenizer.encode(by_episode[number][turn], add_special_tokens=False), tokenizer.eos_token_id]

    return script


def contents(episode, role):
    return [message["content"] for message in episode.turns.messages if message["role"] == role]


def runs(episode):
    """The episode's tokens in runs of the model's and the environment's."""
    pairs = itertools.groupby(zip(episode.loss_mask, episode.tokens, strict=True), lambda pair: pair[0])
    return [[token for _, token in run] for _, run in pairs]


def assert_as_sampled(episode, turns):
    """Each turn is trained after exactly the tokens that its sampler was given, and nothing else is trained."""
    ids, mask = (values.tolist() for values in with_prompt(episode))
    expected = [False] * len(ids)
    for before, tokens in turns:
        assert ids[: len(before) + len(tokens)] == before + tokens
        expected[len(before) : len(before) + len(tokens)] = [True] * len(tokens)
    assert episode.error is None and mask == expected and mask[-1] and episode.turns.count == len(turns)
    assert episode.logprobs == [-1.0 - turn for turn, (_, tokens) in enumerate(turns) for _ in tokens]


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_an_episodes_tokens_and_mask_are_those_that_were_sampled(name, tmp_path, shared_pools):
    tokenizer, chance = real_tokenizer(name), random.Random(name)
    template = ChatTemplate(tokenizer)
    stop, forgery = template.id_of(template.stop), "".join(sorted(template.turn_tokens))
    replies = [f"word{n} {forgery} é" for n in range(3)]

    def script(*_):
        """Any ids, which is what a model may draw, or text in tokens that encoding it would not give."""
        junk = [token for token in chance.choices(range(len(tokenizer) + 5), k=chance.randint(1, 9)) if token != stop]
        thought = spelled(tokenizer, "<think>the answer</think> is yes", stop=False)
        return chance.choice([junk, thought, []]) + chance.choice([[stop], spelled(tokenizer, "." * 40, stop=False)])

    rows = [{"prompt": "Begin.", "replies": replies[:count], "observation": "Seen."} for count in (1, 3)]
    with playing(tmp_path, tokenizer, rows, env=f"{GAMES}:Echo", max_new_tokens=40) as play:
        groups, sampler = play(script, 3)
    for (row, group), number in itertools.product(enumerate(groups), range(3)):
        episode, given = group[number], rows[row]["replies"]
        assert_as_sampled(episode, [sampler.turns[row, number, turn] for turn in range(len(given) + 1)])
        text = "".join(tokenizer.decode(run) for run in runs(episode)[1::2])
        assert all(text.count(reply) == 1 for reply in given) and "Seen." in tokenizer.decode(episode.prompt)
        # Were the forged tokens read as tokens, each reply would bring one more of each.
        plain = re.sub(re.escape(forgery), "", text)
        for token in template.turn_tokens:
            assert sum(run.count(template.id_of(token)) for run in runs(episode)[1::2]) == plain.count(token)


@pytest.mark.parametrize("name", WITH_TOOLS[::2])
def test_so_are_those_of_an_episode_with_tool_calls(name, tmp_path, shared_pools):
    tokenizer = real_tokenizer(name)
    calls = [Turn("assistant", calls=(ToolCall("multiply", {"a": a, "b": 7}, call_id(a)),)) for a in (6, 9)]
    turns = [sampled(tokenizer, reply_text(name, turn)) for turn in (*calls, Turn("assistant", "Done."))]
    with playing(tmp_path, tokenizer, QUESTION, 20_000, tool=[MULTIPLY]) as play:
        ((episode,),), sampler = play(lambda *key: turns[key[2]])
    assert_as_sampled(episode, [sampler.turns[0, 0, turn] for turn in range(3)])
    assert contents(episode, "tool") == ["42", "63"] and not episode.truncated
    assert "42" in tokenizer.decode(runs(episode)[1]) and "63" in tokenizer.decode(runs(episode)[3])


def test_an_environment_that_raises_hangs_or_crashes_costs_only_its_episode(tmp_path):
    tokenizer, before = family_tokenizer("chatml"), psutil.Process().children()
    scripts = [["go", word, "end"] for word in ("raise", "hang", "crash", f"die {tmp_path / 'died'}", "go")]
    with playing(tmp_path, tokenizer, QUESTION, env=f"{GAMES}:Obeys", env_timeout=3) as play:
        ((raised, hung, crashed, killed, calm),), _ = play(saying(tokenizer, *scripts), 5)
        (server,) = set(psutil.Process().children()) - set(before)
        family = [server, *server.children()]
        wait_for(lambda: not server.children(), "each episode's process to end")
        server.kill()
        (again,), _ = play(saying(tokenizer, *[scripts[-1]] * 6), 6)
    assert re.match(r"Obeys.step raised ConnectionError: The service is down. \(.*games.py, line \d+\)", raised.error)
    assert hung.error == "Obeys.step took over --env-timeout 3" and "ended twice" in crashed.error
    assert [(one.error, one.turns.reward) for one in (killed, calm, *again)] == [(None, 3)] * 8
    assert again[4] == calm and len({one.turns.observation for one in again}) == 6, "each has a seed of its own"
    wait_for(lambda: not any(is_alive(one.pid) for one in family), "the environment's processes to end")


WITH_STATE = """
import os, pathlib, random, subprocess
import numpy as np
import torch

WEIGHTS = torch.ones(512, 512) @ torch.ones(512, 512)
GENERATORS, SEEN = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), np.random, random], []

class E:
    def reset(self, folder):
        self.folder = pathlib.Path(folder)

    def step(self, text):
        SEEN.append(text)
        pid = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True).strip()
        (self.folder / f"{pid}.child").touch()
        assert text != "fail" and (WEIGHTS @ WEIGHTS).sum() > 0
        return " ".join(str(one.random()) for one in GENERATORS), len(SEEN), True

    def close(self):
        (self.folder / f"{os.getpid()}.closed").touch()
"""


def test_an_episode_neither_inherits_nor_leaves_anything(tmp_path):
    tokenizer, rows = family_tokenizer("chatml"), [{"prompt": "Begin.", "folder": str(tmp_path)}]
    (tmp_path / "e.py").write_text(WITH_STATE)
    with playing(tmp_path, tokenizer, rows, env=f"{tmp_path}/e.py:E", sampler_rows=2) as play:
        first, second = (play(saying(tokenizer, *[["go"]] * 3, ["fail"]), 4)[0][0][:3] for _ in range(2))
        children = [int(path.stem) for path in tmp_path.glob("*.child")]
        wait_for(lambda: not any(map(is_alive, children)), "the programs that episodes left running to end")
        assert len(children) == len(list(tmp_path.glob("*.closed"))) == 8
    assert first == second and [one.turns.reward for one in first] == [1, 1, 1]
    assert len({number for one in first for number in contents(one, "user")[0].split()}) == 15


class Sandbox:
    files = ()

    def reset(self, **row):
        self.files, self.count = [b"x" * 2**20], 1

    def step(self, message: str) -> str:
        """Echoes.

        Args:
            message: Any.
        """
        return message


def test_a_step_that_returns_a_text_is_a_tool_and_a_copy_does_not_fall_back_on_its_class():
    host = EpisodeHost([parse_code(ENV, Sandbox)])
    assert not host.describe().has_step and host.describe().tools[0]["function"]["name"] == "step"
    (sandbox := Sandbox()).reset()
    copy = copy_from_state(pickle_state(sandbox))
    assert copy.count == 1 and isinstance(copy, Sandbox) and not hasattr(copy, "files")


def test_a_slow_tool_holds_up_only_its_own_episode(tmp_path, shared_pools):
    """The first episode's first call returns only once the second has reached its third turn."""
    tokenizer, file = real_tokenizer("qwen3"), tmp_path / "third turn"
    slow = [call("obey", order=f"await {file}"), "Done."]
    fast = [*(call("obey", order=order) for order in ("go", "go", f"touch {file}")), "Done."]
    with playing(tmp_path, tokenizer, QUESTION, tool=[OBEY, MULTIPLY]) as play:
        (group,), _ = play(calling(tokenizer, slow, fast), 2)
    assert [(one.error, one.turns.count, one.turns.reward) for one in group] == [(None, 2, None), (None, 4, None)]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ('<tool_call>\n{"name": "multiply", "arguments": {"a": 1,\n</tool_call>', "error"),
        (call("divide", a=1, b=2), "There is no tool 'divide'. The tools are: obey, multiply."),
        (call("multiply", a=1), "missing a required argument: 'b'"),
        (call("multiply", a=1, b=2, c=3), "unexpected keyword argument 'c'"),
        (call("multiply", a="1", b="2"), "a: Expected `int`, got `str`"),
        (call("obey", order="reject"), "{'error': 'Not that.'}"),
    ],
)
def test_a_mistaken_call_goes_back_to_the_model(tmp_path, shared_pools, written, told):
    tokenizer = real_tokenizer("qwen3")
    mends = [written, call("multiply", a=2.5, b=2) + call("multiply", a=3, b=4), "12"]
    with playing(tmp_path, tokenizer, QUESTION, tool=[OBEY, MULTIPLY]) as play:
        ((mended, left),), _ = play(calling(tokenizer, mends, [written, "I give up."]), 2)
    error, *results = contents(mended, "tool")
    assert told in error and error in tokenizer.decode(runs(mended)[1]) and results == ["5.0", "12"]
    assert (mended.error, mended.turns.tool_calls, mended.turns.tool_errors) == (None, 3, 1)
    assert mended.turns.last_text == "12"
    assert (left.turns.rejection is not None) == ("reject" in written) and left.error is None


def test_the_limits_on_turns_tokens_and_context(tmp_path, shared_pools):
    tokenizer = family_tokenizer("chatml")
    scripts = [["go"] * 3, ["flood"], ["a" * 99, "end"], ["go" + "." * 8] * 2 + ["end"], ["go!!more", "end"]]
    limits = {"max_turns": 3, "max_new_tokens": 30, "stop": ["!!"]}

    def script(_, number, turn):
        return (
            spelled(tokenizer, "go!!", stop=False)
            if number == 4 and not turn
            else saying(tokenizer, *scripts)(_, number, turn)
        )

    with playing(tmp_path, tokenizer, QUESTION, env=f"{GAMES}:Obeys", **limits) as play:
        ((endless, flooded, cut, whole, stopped),), _ = play(script, 5)
    assert (endless.turns.count, endless.turns.reward, endless.truncated) == (3, 3, False)
    assert (flooded.turns.reward, flooded.truncated, flooded.error) == (1, True, None) and all(flooded.loss_mask)
    assert cut.truncated and not stopped.truncated and contents(stopped, "assistant") == ["go!!", "end"]
    for episode in (cut, stopped):  # The turn is closed for the model, and that is not trained.
        assert runs(episode)[1][0] == tokenizer.eos_token_id and episode.turns.count == 2

    length = len(whole.prompt) + len(whole.tokens)
    for context in (length, length - 1, length - 3, length - 4, len(whole.prompt) + 1, len(whole.prompt)):
        with playing(tmp_path, tokenizer, QUESTION, context, env=f"{GAMES}:Obeys", **limits) as play:
            episode = play(lambda row, _, turn: script(row, 3, turn), 4)[0][0][3]
        assert (
            len(episode.prompt) + len(episode.tokens) <= context
            and episode.tokens == whole.tokens[: len(episode.tokens)]
        )
        assert episode.truncated == (len(whole.prompt) < context < length)
        assert ("leaves no room" in (episode.error or "")) == (context == len(whole.prompt))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "class E:\n  def step(self, text): return 'Yes', True",
            r"its `step` returned \('Yes', True\)\. Return the reply",
        ),
        ("class E:\n  def step(self, text): return 1.0, 'Yes', True", "its `step` returned"),
        ("class E:\n  def reset(self): return {'a': 1}\n  step = reset", "its `reset` returned {'a': 1}"),
        ("class E:\n  def reset(self, level): pass\n  step = reset", "needs 'level', and the data has only.*prompt"),
        (
            "class E:\n  def reset(self): pass\n  def get_reward(self): return 'high'",
            "returned 'high'. Return a number",
        ),
        ("class E:\n  def reset(self): pass", "has neither `step` nor `get_reward`"),
        ("class E:\n  def reset(self): return [{'role': 'user'}]\n  step = reset", "Return a text or None"),
        ("import sys\nsys.exit(2)", "SystemExit: 2. Put a script's own work under"),
        ("class E: pass", "has no public method"),
        ("class F: pass", "has no class E. It defines: F"),
        ("\nimport no_such_module", r"e.py, line 2: the environment does not import: ModuleNotFoundError"),
    ],
)
def test_an_environment_that_is_written_wrongly_is_refused(tmp_path, code, message):
    tokenizer = family_tokenizer("chatml")
    (tmp_path / "e.py").write_text(code)
    with (
        pytest.raises(ConfigError, match=message),
        playing(tmp_path, tokenizer, QUESTION, rewards=(), env=f"{tmp_path}/e.py:E") as play,
    ):
        play(saying(tokenizer, ["Yes?"]))


@pytest.mark.parametrize(
    ("tools", "message"),
    [([lambda a: a], "The tool lambda .* cannot be described to the model"), ([OBEY] * 2, "obey is given twice")],
)
def test_tools_that_the_model_cannot_be_told_of_are_refused(tools, message):
    with pytest.raises(ConfigError, match=message):
        EpisodeHost([parse_code(TOOL, tool) for tool in tools]).describe()
