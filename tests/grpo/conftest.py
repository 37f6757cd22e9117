import json
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.conftest import at_step, data, shoal, tiny_folder  # noqa: F401
from tests.support import ROOT, read_lines

VARIETY = f"{ROOT}/benchmarks/sides/variety.py:variety"
STOPS = list(range(20, 50))
SMALL = ["--batch-size", 4, "--group-size", 4, "--max-new-tokens", 8, "--temperature", 0.7, "--lr", 1e-3]


def policy_folder(folder, family="llama", **overrides):
    """A tiny model with many stop tokens, so that its completions differ in length."""
    tiny_folder(folder, family, **overrides)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS, "top_k": 1, "do_sample": True}))
    return folder


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return policy_folder(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def flags(policy, data, tmp_path):  # noqa: F811
    return ["grpo", "--model", policy, "--data", data, "--out", tmp_path / "run", "--device", "cpu", *SMALL]


def joined(flags, *words):
    """A second --data would add a source, so one in `words` takes the place of that in `flags`."""
    return [*flags[:3], *flags[5:], *words] if "--data" in words else [*flags, *words]


@pytest.fixture
def grpo(shoal, flags):  # noqa: F811
    """`shoal grpo` on the tiny model, into `tmp_path / "run"`. Later flags override these."""

    def run(*words, expect=0):
        return shoal(*joined(flags, *([] if "--reward" in words else ["--reward", VARIETY]), *words), expect=expect)

    return run


def reward(folder, body):
    (folder / "mine.py").write_text(f"def f(completions, prompts):\n    {body}\n")
    return "--reward", f"{folder}/mine.py:f"


def fixes_error(code, before, error):
    return code.changed_only_in(before, code.blamed(before, error))


def samples(run):
    """By step."""
    return [read_lines(path) for path in sorted(Path(run, "samples").glob("step-*.jsonl"))]


def assert_same_weights(run, other, atol):
    ours, theirs = (load_file(Path(one, "model/model.safetensors")) for one in (run, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)


class FixedRequests:
    """A sampler's work, in which nothing follows a completion."""

    def __init__(self, asked, one_at_a_time=False):
        self._waiting, self._most = list(asked), 1 if one_at_a_time else len(asked)
        self.completions = {request: [None] * len(request.seeds) for request in asked}
        self.unfinished = sum(len(request.seeds) for request in asked)

    def take(self, timeout):
        taken, self._waiting = self._waiting[: self._most], self._waiting[self._most :]
        time.sleep(0 if taken else timeout)
        return taken

    def deliver(self, request, number, completion):
        assert self.completions[request][number] is None
        self.completions[request][number], self.unfinished = completion, self.unfinished - 1

    def check(self):
        pass


def sample(sampler, asked, one_at_a_time=False):
    """The completions of each request."""
    sampler.sample(requests := FixedRequests(asked, one_at_a_time))
    assert requests.unfinished == 0
    return list(requests.completions.values())
