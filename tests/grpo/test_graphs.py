"""Decoding with CUDA graphs. On a CPU, a list of the step's operations plays the graph."""

import contextlib
import itertools
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal._lm import cuda_graphs, decoding
from shoal.rollouts import StopRule
from shoal.rollouts._model_sampler import ModelSampler
from tests.engine.device_use import DeviceUse
from tests.engine.models import tiny_model
from tests.grpo.conftest import sample
from tests.grpo.test_sampler import requests, tokens_of


class Recording(TorchDispatchMode):
    """As a graph does, it repeats the same operations on the same tensors, and runs none of the step's Python."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), options=None):
        if function.overloadpacket.__name__ in ("is_nonzero", "item", "_local_scalar_dense"):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **options or {})
        self.calls.append((function, args, options or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        with torch.autocast("cpu", enabled=False):
            for function, args, options, result in self.calls:
                given = {one.untyped_storage().data_ptr() for one in tree_leaves(args) if torch.is_tensor(one)}
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **options)), strict=True):
                    if torch.is_tensor(old) and old.untyped_storage().data_ptr() not in given:
                        old.copy_(new)


@pytest.fixture
def recorded_graphs(monkeypatch):
    @contextlib.contextmanager
    def capturing():
        with Recording() as recording:
            yield recording.replay

    monkeypatch.setattr(cuda_graphs, "_is_wanted", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "_capturing", capturing)
    monkeypatch.setattr(decoding, "_LEAST_ROWS", 4)
    monkeypatch.setattr(decoding, "_LEAST_LENGTH", 16)
    monkeypatch.setattr(Recording, "replays", 0)


def sampled(model, dtype="float32", *, graphs=True):
    """Rows end at different times, later ones take their slots, and longer ones make the cache grow."""
    sampler = ModelSampler(model, dtype, 8, 64)
    sampler._decoders._switch.is_on &= graphs  # noqa: SLF001
    short, long = (requests(lengths, new_tokens=20, stop=StopRule([3, 4, 5])) for lengths in ((2, 9), (20, 31)))
    return sample(sampler, short + long, one_at_a_time=True)


def assert_same(found, expected, tolerance=1e-4):
    assert tokens_of(found) == tokens_of(expected)
    ours, theirs = (
        [value for group in groups for one in group for value in one.logprobs] for groups in (found, expected)
    )
    assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize(
    "family", ["gemma2", *(pytest.param(one, marks=pytest.mark.slow) for one in ("llama", "gpt2"))]
)
def test_replayed_steps_give_the_eager_samples(recorded_graphs, family, caplog):
    model = tiny_model(family).eval()
    assert_same(sampled(model), sampled(model, graphs=False))
    assert Recording.replays > 10 and "CUDA graphs" not in caplog.text


def test_no_graph_is_dropped_while_another_is_in_use(recorded_graphs, monkeypatch):
    alive, seen, make = weakref.WeakSet(), [], cuda_graphs.GraphedStep

    def noted(switch):
        seen.append(len(alive))
        alive.add(step := make(switch))
        return step

    monkeypatch.setattr(decoding, "_GRAPHS_KEPT", 2)
    monkeypatch.setattr(decoding, "GraphedStep", noted)
    sampled(tiny_model().eval())
    assert len(seen) > 3 and all(after in (0, before + 1) for before, after in itertools.pairwise(seen))


@pytest.mark.slow
def test_under_autocast_replayed_steps_give_the_same_bits(recorded_graphs, monkeypatch, caplog):
    found = sampled(model := tiny_model("qwen3").eval(), "bfloat16")
    assert Recording.replays > 10 and "CUDA graphs" not in caplog.text
    monkeypatch.setattr(cuda_graphs, "_CALLS_BEFORE_CAPTURE", 1000)
    assert_same(found, sampled(model, "bfloat16"), 0)


@pytest.mark.parametrize("fault", ["does nothing", "has the first tokens built in", "cannot be captured"])
def test_a_graph_that_is_wrong_is_never_used_and_warned_of_once(recorded_graphs, fault, monkeypatch, caplog):
    model = tiny_model().eval()
    if fault == "does nothing":
        monkeypatch.setattr(Recording, "replay", lambda _: None)
    elif fault == "has the first tokens built in":
        model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: torch.tensor(inputs[0].tolist()))
    else:
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs if inputs[0].isfinite().all() else None)
    assert_same(sampled(model), sampled(model, graphs=False))
    assert caplog.text.count("without CUDA graphs") == 1


def test_a_graph_keeps_the_tensors_that_it_reads_and_not_those_that_it_makes():
    weights = [torch.ones(4)]
    with cuda_graphs._OutsideTensors() as used:  # noqa: SLF001
        (weights[0][:2] * 2).sum()
    assert list(used.by_address) == [weights.pop().data_ptr()]


def real_graphs_work():
    total = torch.zeros(1, device="cuda")
    with contextlib.suppress(RuntimeError):
        with cuda_graphs._capturing() as replay:  # noqa: SLF001
            total += 1
        replay()
        replay()
    return total.item() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_replays_graphs_and_gives_the_eager_samples(family, dtype, monkeypatch, caplog):
    if not real_graphs_work():
        pytest.skip("this device has no CUDA graphs")
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "1")
    model, replays, replay = tiny_model(family).eval().cuda(), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    found = sampled(model, dtype)
    assert len(replays) > 10 and "CUDA graphs" not in caplog.text
    monkeypatch.setattr(cuda_graphs, "_CALLS_BEFORE_CAPTURE", 1000)  # the same shapes, and so the same rounding
    assert_same(found, sampled(model, dtype), 0)


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_captured(monkeypatch, caplog):
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "1")
    model = tiny_model().eval().cuda()
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs if inputs[0].isfinite().all() else None)
    monkeypatch.setattr(cuda_graphs, "_capturing", None)
    assert_same(sampled(model), sampled(model, graphs=False))
    assert caplog.text.count("reads values from the GPU") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "launches"), [("float32", 150), ("bfloat16", 185)])
def test_a_token_takes_one_wait_for_the_gpu(dtype, launches, monkeypatch):
    monkeypatch.delenv("SHOAL_CUDA_GRAPHS", raising=False)
    sampler = ModelSampler(tiny_model("qwen3").eval().cuda(), dtype, 64, 64)

    def count(tokens, stop):
        with DeviceUse().counting() as use:
            groups = sample(sampler, requests(new_tokens=tokens, stop=stop))
        assert use.waits == max(len(one.tokens) for group in groups for one in group)
        return use.launches

    count(9, None)  # in which rows end early, and others move
    assert (count(6, StopRule([])) - count(2, StopRule([]))) / 4 <= launches
