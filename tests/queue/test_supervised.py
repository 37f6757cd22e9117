"""A process that waits for the queue is not taken for hung."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

from shoal._base import this_process
from shoal.queue import QueueDataset, connect
from shoal.train import DataParallelTrainer, FailureConfig, RunConfig, ScalingConfig, report
from tests.queue.rows import forks, read, rows, take
from tests.support import wait_for

pytestmark = forks


@pytest.fixture
def marks(monkeypatch):
    made = []
    monkeypatch.setattr(this_process, "mark_progress", lambda: made.append(None))
    return made


def test_a_worker_that_waits_for_rows_for_longer_than_a_step_is_not_evicted(queue, client, tmp_path):
    address = queue.address

    def train():
        with connect(address) as own:
            report({"rows": 0})
            report({"rows": len(own.get_meta(["n"], 2, "p", timeout=60))})

    failures = FailureConfig(max_failures=0, step_timeout_s=1.5)
    run = RunConfig(name="run", storage_path=tmp_path, failure_config=failures)
    with ThreadPoolExecutor() as pool:
        fit = pool.submit(DataParallelTrainer(train, scaling_config=ScalingConfig(1), run_config=run).fit)
        wait_for(lambda: client.stats().waiting_gets or fit.done(), "the worker to wait")
        with pytest.raises(TimeoutError):
            fit.result(3)
        client.put(rows(range(2)), "p")
        assert fit.result(60).metrics["rows"] == 2
    assert "No progress" not in (tmp_path / "run" / "events.jsonl").read_text()


def test_waiting_for_room_and_polling_are_progress_and_other_calls_are_not(start, marks):
    with connect(start(capacity_bytes=40).address) as client:
        meta = client.put(rows([0]), "p")
        marks.clear()
        assert read(client, meta) == [0] and client.stats().rows == 1 and not marks
        with pytest.raises(TimeoutError):
            take(client, 2, timeout=0)
        assert marks
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.put, rows([1]), "p", timeout=30)
            wait_for(lambda: len(marks) > 3, "marks during the wait", 30)
            client.clear_samples(meta)
            assert len(waiting.result(30)) == 1


def test_waiting_for_a_loaders_worker_that_waits_for_rows_is_progress(queue, client, marks):
    loader = DataLoader(QueueDataset(queue.address, ["n"], 1, "p", timeout=30), batch_size=None, num_workers=1)

    def seal_once_marked():
        wait_for(lambda: marks, "a mark during the wait", 20)
        client.seal("p")

    with ThreadPoolExecutor() as pool:
        sealing = pool.submit(seal_once_marked)
        assert list(loader) == []
        sealing.result()
