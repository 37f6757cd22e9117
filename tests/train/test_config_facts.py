"""A config's facts are the same for the same content, differ for any other, and hold no secret."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import msgspec
import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._runs.config_facts import facts_of_config
from shoal._runs.same_run import differences
from tests.data.tokenizers import family_tokenizer
from tests.support import ROOT, wait_for


@dataclasses.dataclass(frozen=True, slots=True)
class Optimizer:
    lr: float
    betas: tuple = (0.9, 0.99)


class Thing:
    def __init__(self, value):
        self._value, self.itself, self.names = value, self, {"a", "b", "c"}
        self._hash = hash("text")

    @functools.cached_property
    def cached(self):
        return id(self)


class Mode(enum.Enum):
    A, B = 1, 2


def samples(n):
    """Each value depends on `n`, which is 1 or 2."""
    torch.manual_seed(n)
    thing = Thing(n)
    assert thing.cached

    class Settings:
        lr = n

    return {
        "dataclass": Optimizer(n),
        "namespace": argparse.Namespace(lr=n, tags={"x", "y", "z"}),
        "class of settings": Settings,
        "its instance": Settings(),
        "named tuple": collections.namedtuple("Pair", "a b")(0, n),
        "path": Path(f"/data/{n}"),
        "set": {"a", "b", frozenset({"c", "d"}), n},
        "keys": {(1, "a"): 0, frozenset("abc"): n, None: float("nan")},
        "tensor": torch.cat([torch.zeros(9999), torch.tensor([n])]).bfloat16().view(100, 100).T,
        "sparse": torch.eye(3).mul(n).to_sparse(),
        "array": np.where(np.arange(5000) == 2500, n, 0),
        "objects": np.array([{"a", "b"}, n], dtype=object),
        "frame": pd.DataFrame({"text": ["a", None], "lists": [[1], [n]]}),
        "dataset": torch.utils.data.TensorDataset(torch.randn(4, 2)),
        "module": torch.nn.Sequential(torch.nn.Linear(2, 2)),
        "dtype": [torch.float32, torch.bfloat16][n - 1],
        "library class": [torch.optim.SGD, torch.optim.AdamW][n - 1],
        "library function": [torch.relu, torch.nn.functional.silu][n - 1],
        "namesake": [json.dumps, tomli_w.dumps][n - 1],
        "eos_token": f"<unused00000{n}>",
        "lambda": [lambda x: x in {"a", "b"}, lambda x: x not in {"a", "b"}][n - 1],
        "closure": lambda x: x * n,
        "partial": functools.partial(torch.optim.SGD, lr=n),
        "method": Thing(n).__init__,
        "object": thing,
        "enum": Mode(n),
        "pattern": re.compile(f"a{n}"),
        "date": datetime.date(2020, 1, n),
        "rows": [{"id": index, "text": "x" * (n if index == 500 else 1)} for index in range(1000)],
        "bytes": bytes(n),
        "odd text": "\ud800" * n,
        "huge": 10**5000 + n,
    }


def changed(before, after):
    return differences(facts_of_config(before), facts_of_config(after), str)


def test_every_kind_of_value_is_compared_by_its_content():
    assert changed(samples(1), samples(1)) == {}
    assert {name.partition("/")[0] for name in changed(samples(1), samples(2))} == samples(1).keys()


def test_the_facts_are_the_same_in_a_process_with_another_hash_seed():
    code = f"from {__name__} import *; sys.stdout.buffer.write(msgspec.json.encode(facts_of_config(samples(1))))"
    environment = {"PYTHONHASHSEED": "12345", "PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}
    other = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout
    assert msgspec.json.decode(other) == msgspec.to_builtins(facts_of_config(samples(1))) and len(other) < 20_000


def test_a_nested_key_is_named_with_both_values():
    before = {"optimizer": Optimizer(0.1), "layers": [{"width": 8}], "name": "adam", "gone": None}
    after = {"optimizer": Optimizer(0.2), "layers": [{"width": 9}], "name": "sgd", "new": (1, 2)}
    assert sorted(changed(before, after).values()) == [
        "gone was None, and is now not given",
        "layers/0/width was 8, and is now 9",
        "name was 'adam', and is now 'sgd'",
        "new was not given, and is now (1, 2)",
        "optimizer/lr was 0.1, and is now 0.2",
    ]


def test_other_spellings_of_a_value_and_what_is_new_at_each_start_are_the_same():
    def config(queue, sweep, **rest):
        return {"queue": f"shoal-queue://{queue}", "folder": f"{sweep}/trials/0123abcd_00001/out", **rest}

    before = config("127.0.0.1:1/a", "/old", a=(1, 2.0), b=Path("x"), c=np.float64(0.1), d={"x": 1, "y": 2})
    assert changed(before, config("127.0.0.1:2/b", "/new", a=[1.0, 2], b="x", c=0.1, d={"y": 2, "x": 1})) == {}


def test_a_tokenizer_is_the_same_once_it_has_been_used():
    tokenizer = copy.deepcopy(family_tokenizer("chatml"))
    before = facts_of_config({"tokenizer": tokenizer})
    tokenizer(["a b c", "d"], truncation=True, max_length=2, padding=True)
    assert facts_of_config({"tokenizer": tokenizer}) == before
    tokenizer.add_tokens(["<new>"])
    assert differences(before, facts_of_config({"tokenizer": tokenizer}), str).keys() == {"tokenizer"}


def test_a_shared_object_is_the_same_as_two_copies_and_a_cycle_is_read_once():
    shared = Optimizer(1)
    assert changed({"a": [shared, shared], "b": shared}, {"a": [Optimizer(1), Optimizer(1)], "b": Optimizer(1)}) == {}
    (cycle := [1]).extend([cycle] * 15)
    assert len(facts_of_config({"cycle": cycle})) == 16


def test_a_list_that_knows_its_parent_counts_by_its_items():
    class Widths(collections.UserList):  # as OmegaConf builds one
        def __init__(self, items, parent):
            super().__init__(items)
            self._parent = parent

    def config(epochs, width):
        parent = {"epochs": epochs}
        parent["widths"] = Widths([width], parent)
        return parent

    assert changed(config(1, 8), config(2, 8)).keys() == {"epochs"}
    assert changed(config(1, 8), config(1, 9)).keys() == {"widths/0"}


def test_a_config_that_is_slow_to_read_says_so(monkeypatch, caplog):
    class Slow:
        def __reduce__(self):
            wait_for(lambda: caplog.text)
            return "read"

    monkeypatch.setattr("shoal._runs.config_facts._QUIET_S", 0)
    facts_of_config({"rows": Slow()})
    assert "Waiting to read all the data in the config" in caplog.text


def test_a_function_counts_by_its_code_and_what_that_uses():
    def config(source):
        exec(source, module := {"__name__": "__main__"})
        return {"reward": module["f"]}

    first = "W = 2\nB = [4]\nreal = 5\nAPI_KEY = 'old'\ndef helper(x): return x.real * W + B[0] + len(API_KEY)\n"
    first += "def f(x): return helper(x) if x else round(x, ndigits=1)"
    tidied = first.replace("def f(x): ", '\n# A comment.\ndef f(x):\n    """Its docstring."""\n    ')
    assert changed(config(first), config(tidied)) == {}
    assert changed(config(first), config(first.replace("real = 5", "real = 6").replace("old", "new"))) == {}
    for old, new in [("W = 2", "W = 3"), ("[4]", "[5]"), ("* W", "+ W"), ("ndigits", "digits")]:
        assert changed(config(first), config(first.replace(old, new))) == {"reward": "reward has changed"}
    facts = facts_of_config(config(first))
    of_other_python = {"reward": msgspec.structs.replace(facts["reward"], value="other", python="3.0")}
    assert differences(of_other_python, facts, str) == {}


@pytest.mark.parametrize(
    ("make", "is_compared"),
    [
        (lambda secret: {"hf_token": f"hf_{secret * 3}"}, False),
        (lambda secret: {"db": argparse.Namespace(password=secret)}, False),
        (lambda secret: {"OPENAI_API_KEY": secret}, False),
        (lambda secret: {"hf_token": None if "22" in secret else f"hf_{secret * 3}"}, False),
        (lambda secret: {"judge": functools.partial(print, api_key=secret)}, False),
        (lambda secret: {"client": argparse.Namespace(_api_key=secret)}, False),
        (lambda secret: {"eos_token": secret}, True),
        (lambda secret: {"wandb": secret * 3}, True),
        (lambda secret: {"url": f"postgres://me:{secret}@host/db"}, True),
        (lambda secret: {"flags": ["--token", secret]}, True),
        (lambda secret: {"headers": [("X-Auth", secret)]}, True),
    ],
)
def test_a_secret_is_neither_stored_nor_shown(make, is_compared):
    found = changed(make("hunter22"), make("hunter33"))
    assert "hunter" not in f"{found} {facts_of_config(make('hunter22'))}" and bool(found) == is_compared


_LEAVES = st.none() | st.integers(2, 5) | st.sampled_from(["", "a", "a/b", "2"])
_TREES = st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_LEAVES, inner, max_size=3))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(_TREES, _TREES)
def test_two_configs_have_the_same_facts_only_if_they_are_equal(one, other):
    assert changed({"x": one}, pickle.loads(cloudpickle.dumps({"x": one}))) == {}
    assert bool(changed({"x": one}, {"x": other})) == (one != other)
