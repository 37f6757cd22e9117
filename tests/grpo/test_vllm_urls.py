"""Servers that the user has started, with a real vLLM. Most tests share one, which keeps what each has left on it."""

import asyncio
import dataclasses
import json
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.errors import ConfigError
from shoal.rollouts import Request, SamplerLost, StopRule
from shoal.rollouts._model_sampler import keep_top_p
from shoal.rollouts._vllm.client import Client
from shoal.rollouts._vllm.completions import complete_all
from shoal.rollouts._vllm.updates import Updater
from tests.cli.conftest import metrics
from tests.grpo.conftest import SMALL, FixedRequests
from tests.grpo.test_faults import STEPS, Gates, assert_each_prompt_once, beside, pids
from tests.grpo.vllm_support import LARGE_STEPS, NEEDS_VLLM, ROUTES, SUITABLE, Server, assert_on_policy, hostile_policy
from tests.support import events, send, wait_for

pytestmark = NEEDS_VLLM
KEY = "a-key-for-the-tests"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return hostile_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module")
def shared(policy):
    with Server(policy, [*SUITABLE, "--api-key", KEY]) as server:
        yield server.wait()


@pytest.fixture
def server(shared, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    return shared


@pytest.fixture
def on(server):
    return ["--sampler-url", f"{server.url}/v1/", "--max-staleness", 0, *LARGE_STEPS]


@pytest.fixture
def updater(server, policy):
    vocabulary = json.loads((policy / "config.json").read_text())["vocab_size"]
    return Updater(Client("It", server.url, key=KEY), 0, vocabulary, str(policy))


@pytest.fixture
def served(updater, policy):
    return updater.update(lambda: None, checkpoint=policy, adapter=None)


def complete(served, *asked, rows=8):
    asyncio.run(complete_all(served, requests := FixedRequests(asked, one_at_a_time=True), rows))
    return list(requests.completions.values())


def test_whole_weights_and_then_another_runs_adapters_on_the_same_server(grpo, on, server, tmp_path):
    grpo(*on, "--steps", 4)
    assert_on_policy(tmp_path / "run", 4)
    assert all(KEY.encode() not in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())

    # The server still has that run's weights, and is left paused.
    server.call("/pause", {})
    grpo(*on, "--steps", 4, "--lora", 3, "--lora-alpha", 7.5, "--out", tmp_path / "lora")
    assert_on_policy(tmp_path / "lora", 4)

    # Weights that are one step old are far beyond the bound of those checks.
    grpo(*on, "--steps", 8, "--lora", 3, "--lora-alpha", 7.5, "--out", tmp_path / "lora", "--max-staleness", 1)
    resumed = zip(metrics(tmp_path / "lora", "staleness"), metrics(tmp_path / "lora", "logprob_gap_max"), strict=True)
    gaps = {gap > 0.05 if staleness else gap < 1e-3 for staleness, gap in resumed}
    assert gaps == {True} and any(metrics(tmp_path / "lora", "staleness"))


def test_top_p_stop_texts_and_seeds_against_transformers(served, policy):
    tokenizer, model = AutoTokenizer.from_pretrained(policy), AutoModelForCausalLM.from_pretrained(policy)
    seeds = [[7, 1 << 40, number] for number in range(12)]
    free = Request(list(range(60, 70)), seeds, 0.7, 0.8, 24, StopRule([]))
    greedy = dataclasses.replace(free, temperature=0.0, top_p=1.0, seeds=seeds[:1])
    drawn, (best,) = complete(served, free, greedy)

    def logits(tokens):
        with torch.no_grad():
            return model(torch.tensor([free.prompt + tokens])).logits[0, len(free.prompt) - 1 : -1]

    assert best.tokens == logits(best.tokens).argmax(1).tolist()
    # Neither the model's own stop tokens nor its limit of 2 tokens has ended any.
    assert {len(one.tokens) for one in drawn} == {24} and len({tuple(one.tokens) for one in drawn}) == 12
    assert any(20 <= token < 50 for one in drawn for token in one.tokens[:-1])
    for one in drawn:
        expected = keep_top_p((logits(one.tokens) / 0.7).log_softmax(1), torch.tensor([[0.8]]))
        torch.testing.assert_close(torch.tensor(one.logprobs), expected[range(24), one.tokens], rtol=0, atol=1e-3)
        assert one.entropy == pytest.approx(-sum(one.logprobs))

    pairs = (tokenizer.decode(one.tokens[start : start + 2]) for one in drawn[:6] for start in range(3, 20, 8))
    for stop in StopRule([], [text for text in pairs if text.isascii()], tokenizer), StopRule(range(20, 50)):
        (cut,) = complete(served, dataclasses.replace(free, stop=stop))
        ends = [next((n for n in range(1, 24) if stop.is_met(one.tokens[:n])), 24) for one in drawn]
        assert [one.tokens for one in cut] == [one.tokens[:end] for one, end in zip(drawn, ends, strict=True)]
        assert min(ends) < 24


def test_nothing_is_delivered_once_another_run_has_updated_the_server(served, updater, policy):
    updater.update(lambda: None, checkpoint=policy, adapter=None)
    requests = FixedRequests([Request([60], [[0]], 1.0, 1.0, 4, StopRule([]))])
    with pytest.raises(SamplerLost, match="is used by another run"):
        asyncio.run(complete_all(served, requests, 8))
    assert requests.unfinished == 1


def test_requests_are_aborted_when_the_work_ends(served, server):
    def count(name):
        lines = server.call("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    class Interrupted(FixedRequests):
        def take(self, timeout):
            if count("num_requests_running"):
                raise KeyboardInterrupt
            return super().take(timeout)

    before = count("generation_tokens_total")
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(complete_all(served, Interrupted([Request([60], [[0]] * 16, 1.0, 1.0, 250, StopRule([]))]), 16))
    wait_for(lambda: not count("num_requests_running"), "the requests to end")
    assert count("generation_tokens_total") - before < 16 * 250


def test_a_server_that_cannot_read_the_files_gets_its_own_model_back(served, updater, tmp_path):
    request = Request([60], [[0]], 1.0, 1.0, 8, StopRule([]))
    before = complete(served, request)
    with pytest.raises(ConfigError, match=r"cannot load the weights in .* --sampler-folder"):
        updater.update(lambda: None, checkpoint=tmp_path, adapter=None)
    version = updater.client.call("/weight_info", lambda: None)["weight_version"]
    assert complete(dataclasses.replace(served, version=version), request) == before


def test_distillation(shoal, on, policy, data, tmp_path):
    teacher, run = hostile_policy(tmp_path / "teacher", num_hidden_layers=1), tmp_path / "run"
    (folder := tmp_path / "shared").mkdir()
    common = ["--model", policy, "--data", data, "--out", run, "--device", "cpu", "--sampler-folder", folder]
    shoal("distill", *common, *SMALL, *on, "--teacher", teacher, "--steps", 3)
    assert_on_policy(run, 3)
    wait_for(lambda: not any(folder.iterdir()), "the weights to be removed", 30)


def test_a_server_that_does_not_suit_is_refused_and_left_as_it_was(grpo, on, server, policy, tmp_path, monkeypatch):
    def refusal(*words):
        error = grpo(*on, *words, expect=2).err
        assert not metrics(tmp_path / "run", "step")
        shutil.rmtree(tmp_path / "run")
        return " ".join(error.split())

    before = server.call("/weight_info")
    assert "has another model" in refusal("--model", hostile_policy(tmp_path / "other", rms_norm_eps=1e-3))
    other = shutil.copytree(policy, tmp_path / "swapped")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "has another tokenizer" in refusal("--model", other)
    assert "has a context of 256 tokens" in refusal("--max-new-tokens", 250)
    error = refusal("--lora", 9)
    assert "only up to rank 8" in error and f"vllm serve {policy} " in error and "--max-lora-rank 16" in error
    assert "are the same server" in refusal("--sampler-url", server.url.replace("127.0.0.1", "localhost"))
    monkeypatch.delenv("VLLM_API_KEY")
    assert "VLLM_API_KEY" in refusal()
    assert server.call("/weight_info") == before


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
def test_sharded_weights(grpo, on, tmp_path, engine):
    grpo(*on, "--steps", 4, "--engine", engine, "--workers", 2)
    assert_on_policy(tmp_path / "run", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "variables", "reason"),
    [([], {}, "lacks routes that Shoal needs"), (["--enable-scale-out"], ROUTES, "gives raw_logprobs")],
    ids=["routes", "logprobs"],
)
def test_a_server_with_vllms_defaults_is_refused(grpo, policy, arguments, variables, reason):
    with Server(policy, arguments, variables) as plain:
        error = " ".join(grpo("--sampler-url", plain.wait().url, expect=2).err.split())
    assert reason in error and "VLLM_SERVER_DEV_MODE=1 vllm serve" in error


@pytest.mark.slow
def test_the_run_goes_on_without_one_server_and_uses_it_again_when_it_is_back(grpo, on, server, policy, tmp_path):
    run, gates = tmp_path / "run", Gates(tmp_path)

    def disturb():
        with gates.at(1):
            second.kill()
        with gates.at(4):
            wait_for(lambda: second.url in json.dumps(events(run, "waiting")), "the run to say what it waits for")
            second.start()
            second.wait()
            wait_for(lambda: "shoal-" in second.call("/weight_info"), "the server to be used again")
        with gates.at(7):
            send(signal.SIGKILL, pids(run, "sampler"))

    gates.shut(1, 4, 7)
    with Server(policy) as second, beside(disturb):
        grpo(*gates.flags, *on, "--sampler-url", second.wait().url, "--lora", 4)
    assert_on_policy(run, STEPS)
    assert_each_prompt_once(run)
    assert len(events(run, "stage_lost")) == 2 and "another run" not in json.dumps(events(run))
