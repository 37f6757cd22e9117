"""The engines on real GPUs. Each test computes in fresh worker processes."""

import signal

import pytest
import torch

from shoal.cli._bench.offload import save_random_model
from shoal.engine import ModelAllocation, current_platform
from shoal.errors import OffloadError
from tests.engine import job, reference, support
from tests.engine.support import assert_close, build, on_workers
from tests.engine.test_elastic import assert_nothing_was_replayed
from tests.engine.test_numbers import BATCHES, LAYOUTS, compare, exercise
from tests.support import events
from tests.train import toy
from tests.train.test_gpu import WHOLE, use_nccls_network
from tests.train.toy import Fault, Outcome

pytestmark = pytest.mark.gpu
engines_and_modes = pytest.mark.parametrize(
    ("allocation", "memory_saver"), [(engine, mode) for engine in ("fsdp", "megatron") for mode in (False, True)]
)


def needing_gpus(*allocations):
    sizes = (ModelAllocation.from_str(allocation).parallel.world_size for allocation in allocations)
    return [pytest.param(one, marks=pytest.mark.gpu(size)) for one, size in zip(allocations, sizes, strict=True)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A random model of Qwen3-0.6B's shape."""
    return save_random_model(tmp_path_factory.mktemp("large"), "cuda")


@engines_and_modes
def test_the_drivers_figure_falls_by_the_states_size_and_returns(large, allocation, memory_saver):
    settings = {"device": "cuda", "dtype": "bfloat16", "memory_saver": memory_saver}
    (figures,) = on_workers(1, lambda: support.offload_figures(large, allocation, **settings), use_gpu=True)
    before, freed, offloaded, taken, restored = figures
    assert freed.bytes == taken.bytes >= 12 * 596e6
    assert before - offloaded >= 0.95 * freed.bytes
    assert abs(restored - before) <= 0.1 * freed.bytes


@engines_and_modes
def test_an_onload_with_no_room_can_be_tried_again(large, tmp_path, allocation, memory_saver):
    def attempt():
        engine = build(large, allocation, device="cuda", dtype="bfloat16", memory_saver=memory_saver)
        scores, size = engine.forward_batch(BATCHES[0]), engine.offload().bytes
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - size // 2, dtype=torch.uint8, device="cuda")
        with pytest.raises(OffloadError, match="still offloaded"):
            engine.onload()
        del ballast
        current_platform.empty_cache()
        engine.save(tmp_path / "saved")
        engine.onload()
        again = engine.forward_batch(BATCHES[0])
        engine.load(tmp_path / "saved")
        return scores, again, engine.forward_batch(BATCHES[0])

    ((scores, *later),) = on_workers(1, attempt, use_gpu=True)
    assert_close(later, [scores, scores], 0)


@pytest.mark.parametrize("allocation", needing_gpus(*LAYOUTS))
def test_float32_matches_transformers(saved, tmp_path, allocation):
    folder = saved("qwen3")
    ranks = on_workers(allocation, lambda: exercise(folder, allocation, tmp_path, device="cuda"), use_gpu=True)
    compare(ranks, reference.load(folder), tmp_path)


@pytest.mark.parametrize("allocation", needing_gpus("fsdp", "megatron", "fsdp:d2", "megatron:t2"))
def test_bfloat16_follows_float32(saved, tmp_path, allocation):
    folder, settings = saved(), {"device": "cuda", "dtype": "bfloat16"}
    found = on_workers(allocation, lambda: exercise(folder, allocation, tmp_path, **settings), use_gpu=True)[0]
    losses = [loss for loss, _ in reference.train(reference.load(folder), BATCHES)]
    assert [step["loss"] for step in found["steps"]] == pytest.approx(losses, abs=0.05)


@pytest.mark.parametrize(
    "allocation", needing_gpus("fsdp", "megatron", "fsdp:d2", "fsdp:d2r2", "megatron:d2", "megatron:p2")
)
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_fault_changes_nothing(saved, tmp_path, allocation, sent):
    workers, options = ModelAllocation.from_str(allocation).parallel.world_size, {"engine": {"device": "cuda"}}
    job.trainer(tmp_path / "calm", 1, saved(), "fsdp").fit()
    faults = [Fault("backward", 6, int(allocation.endswith("p2")), sent)]  # only the last stage has the loss
    job.trainer(
        tmp_path / "rough", workers, saved(), allocation, scaling={"use_gpu": True}, faults=faults, **options
    ).fit()
    assert (tmp_path / "rough" / "fault-0").exists()
    if workers > 1:
        assert_nothing_was_replayed(tmp_path / "rough")
    Outcome.of(tmp_path / "rough").assert_matches(Outcome.of(tmp_path / "calm"), exact=False)


def assert_recovers_in_time(tmp_path, model, allocation, function, faults):
    workers = ModelAllocation.from_str(allocation).parallel.world_size
    job.trainer(tmp_path / "calm", 1, model, "fsdp").fit()
    options = {"model": model, "allocation": allocation, "engine": {"device": "cuda"}, "faults": faults}
    toy.trainer(rough := tmp_path / "rough", (1, workers), function=function, scaling=WHOLE, **options).fit()
    assert toy.pause_after(rough, len(faults) - 1) < 30
    assert len(events(rough / "run", "worker_lost")) == len(faults)
    Outcome.of(rough).assert_matches(Outcome.of(tmp_path / "calm"), exact=False)


@pytest.mark.parametrize("allocation", needing_gpus("fsdp:d3", "megatron:d3", "fsdp:d2t2"))
def test_a_second_worker_dies_while_the_rest_connect(saved, tmp_path, allocation):
    if allocation.endswith("t2"):  # only groups of some of the workers have communicators of their own
        faults = [Fault("connecting_subgroup", rank=1, delay=1)]
    else:
        faults = [Fault("backward", 6, 2), Fault("connecting_nccl", rank=1, generation=3, delay=1)]
    assert_recovers_in_time(tmp_path, saved(), allocation, job.train, faults)


@pytest.mark.parametrize("allocation", needing_gpus("fsdp:d3", "megatron:d3"))
def test_nccl_sees_a_loss_before_the_controller_tells_of_it(saved, tmp_path, allocation, monkeypatch):
    use_nccls_network(monkeypatch)
    faults = [Fault("backward", 6, 1, delay=1)]
    assert_recovers_in_time(tmp_path, saved(), allocation, toy.deaf_to_aborts(job.train), faults)
