"""The trainer on real GPUs: NCCL, bf16, aborts, and running out of memory."""

import signal

import pytest
import torch
import torch.distributed as dist

from shoal.errors import TrainingFailedError
from shoal.train import TorchTrainer, get_context, get_device, report
from tests.support import events
from tests.train import toy
from tests.train.toy import Fault, Outcome

WHOLE, SHARED = {"use_gpu": True}, {"use_gpu": True, "resources_per_worker": {"GPU": 0.5}}
# Two workers on one GPU talk over gloo, and on two over NCCL.
PAIRS = [
    pytest.param(SHARED, marks=pytest.mark.gpu, id="gloo"),
    pytest.param(WHOLE, marks=pytest.mark.gpu(2), id="nccl"),
]


def use_nccls_network(monkeypatch):
    """Only over the network does NCCL report a dead peer. The last variable asks the same of a stand-in for NCCL."""
    for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NULL_NCCL_NET"):
        monkeypatch.setenv(name, "1")


@pytest.mark.parametrize("scaling", PAIRS)
@pytest.mark.parametrize(
    "fault",
    [
        Fault("backward", 6, 0),
        Fault("reducing", 6, 1),
        Fault("reducing", 6, 1, signal.SIGSTOP),
        Fault("forward", 6, 0, signal.SIGTERM),
        Fault("saving", rank=0),
    ],
    ids=lambda fault: f"{fault.point}-{fault.signal.name}",
)
def test_a_fault_changes_nothing(tmp_path, exact, scaling, fault):
    options = {"loop": {"deterministic": exact}, "bf16": exact}
    toy.trainer(tmp_path / "calm", 1, scaling=WHOLE, **options).fit()
    toy.trainer(tmp_path / "rough", 2, scaling=scaling, faults=[fault], **options).fit()
    assert (tmp_path / "rough" / "fault-0").exists()
    assert all("live state" in event["message"] for event in events(tmp_path / "rough" / "run", "regrouped")[1:])
    Outcome.of(tmp_path / "rough").assert_matches(Outcome.of(tmp_path / "calm"), exact=exact)


@pytest.fixture(scope="module")
def calm_on_a_gpu(tmp_path_factory):
    toy.trainer(folder := tmp_path_factory.mktemp("calm"), 1, scaling=WHOLE).fit()
    return Outcome.of(folder)


@pytest.mark.gpu(3)
@pytest.mark.parametrize("point", ["connecting_nccl", "reducing"])
def test_a_second_worker_dies_while_the_rest_connect(tmp_path, calm_on_a_gpu, point):
    faults = [Fault("forward", 6, 2), Fault(point, rank=1, generation=3, delay=1)]
    toy.trainer(tmp_path, (1, 3), scaling=WHOLE, faults=faults).fit()
    assert toy.pause_after(tmp_path, 1) < 30
    assert len(events(tmp_path / "run", "worker_lost")) == 2
    assert all("live state" in event["message"] for event in events(tmp_path / "run", "regrouped")[1:])
    Outcome.of(tmp_path).assert_matches(calm_on_a_gpu, exact=False)


@pytest.mark.gpu(3)
def test_nccl_sees_a_loss_before_the_controller_tells_of_it(tmp_path, calm_on_a_gpu, monkeypatch):
    use_nccls_network(monkeypatch)
    faults = [Fault("forward", 6, 1, delay=1)]
    toy.trainer(tmp_path, (1, 3), function=toy.deaf_to_aborts(toy.train), scaling=WHOLE, faults=faults).fit()
    assert toy.pause_after(tmp_path, 0) < 30
    assert len(events(tmp_path / "run", "worker_lost")) == 1
    assert all("live state" in event["message"] for event in events(tmp_path / "run", "regrouped")[1:])
    Outcome.of(tmp_path).assert_matches(calm_on_a_gpu, exact=False)


@pytest.mark.gpu
def test_a_gpu_follows_the_cpu_and_resumes_its_checkpoint(tmp_path):
    toy.trainer(tmp_path / "cpu", 1, dropout=0).fit()
    toy.trainer(tmp_path / "both", 1, dropout=0, loop={"epochs": 1}).fit()
    toy.trainer(tmp_path / "both", 1, dropout=0, scaling=WHOLE).fit()
    torch.testing.assert_close(
        Outcome.of(tmp_path / "both").weights, Outcome.of(tmp_path / "cpu").weights, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("workers", [pytest.param(count, marks=pytest.mark.gpu(count)) for count in (1, 2)])
def test_each_worker_has_its_own_gpu_and_nccl(tmp_path, workers):
    def function():
        total, names = torch.tensor(get_context().get_world_rank() + 1.0, device=get_device()), [None] * workers
        dist.all_reduce(total)
        dist.all_gather_object(names, str(torch.cuda.get_device_properties(0).uuid))
        report({"total": total, "gpus": len(set(names)), "backend": dist.get_backend_config()})

    metrics = toy.trainer(tmp_path, workers, function=function, kind=TorchTrainer, scaling=WHOLE).fit().metrics
    assert metrics["total"] == workers * (workers + 1) / 2 and metrics["gpus"] == workers
    assert "cuda:nccl" in metrics["backend"]


@pytest.mark.gpu
def test_running_out_of_gpu_memory_names_the_setting(tmp_path):
    trainer = toy.trainer(tmp_path, 1, function=lambda: torch.empty(1 << 42, device=get_device()), scaling=WHOLE)
    with pytest.raises(TrainingFailedError, match=r"ran out of memory\. Lower micro_batch_size"):
        trainer.fit()
