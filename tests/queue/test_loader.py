"""`QueueDataset` under a `DataLoader`."""

import contextlib
import gc
import inspect
import os
import pickle
import runpy
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from shoal.queue import QueueDataset, QueueTimeoutError, connect
from shoal.queue._loader import wrap_data_loaders
from tests.queue.rows import WIDE, forks, numbers_in, rows, take
from tests.support import is_alive, wait_for

pytestmark = forks
ALL = list(range(40))


@pytest.fixture
def queue(start):
    return start(max_attempts=2)


@pytest.fixture
def dataset(queue, client):
    client.put(rows(ALL), "p")
    client.seal("p")
    return QueueDataset(queue.address, ["n", "x"], 4, "p", "t", timeout=30)


def loader_of(dataset, **options):
    return DataLoader(dataset, **{"batch_size": None, "num_workers": 2, **options})


def numbers(batches):
    return sorted(number for batch in batches for number in batch["n"].flatten().tolist())


def counts(client):
    status = client.task_status("p", "t")
    return status.waiting, status.leased, status.acked


def test_a_loaders_workers_share_a_task(queue, client):
    text = torch.nested.nested_tensor([torch.full([n], n) for n in range(21)], layout=torch.jagged)
    client.put({**rows(range(21), WIDE // 2), "text": text, "name": [*map(str, range(21))]}, "p")
    client.seal("p")
    dataset = QueueDataset(queue.address, ["n", "x", "text", "name"], 4, "p", timeout=30, clear=True)
    seen = []
    for batch in loader_of(dataset, timeout=60):
        seen += (numbers := numbers_in(batch))
        assert [row.tolist() for row in batch["text"].unbind()] == [[n] * n for n in numbers]
        assert batch["name"] == [*map(str, numbers)]
    assert sorted(seen) == list(range(21)) and client.stats().rows == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 2}, {"batch_size": 2, "num_workers": 0}, {"persistent_workers": True, "prefetch_factor": 3}],
    ids=str,
)
def test_only_the_batches_that_the_loop_has_finished_are_acknowledged(dataset, client, options):
    loader = loader_of(dataset, **options)
    next(iter(loader))
    assert counts(client) == (40, 0, 0)
    client.reset_task("p", "t")
    batches = iter(loader)
    done = numbers([next(batches)])
    next(batches)
    del batches
    assert counts(client) == (40 - len(done), 0, len(done))
    assert sorted(done + numbers(loader)) == ALL
    assert counts(client) == (0, 0, 40)


def test_a_break_counts_only_against_the_batch_in_hand(dataset, client):
    in_hand = []
    for _ in range(2):
        for batch in loader_of(dataset):
            wait_for(lambda: counts(client)[1] >= 16, "the workers to read ahead", 30)
            in_hand.append(set(numbers([batch])))
            break
    assert set(client.task_status("p", "t").set_aside) == in_hand[0] & in_hand[1]


def test_persistent_workers_stay_between_whole_epochs_and_keep_the_loaders_functions(dataset, client):
    def init(worker):
        get_worker_info().dataset.origin = os.getpid()

    def collate(batch):
        return get_worker_info().dataset.origin, batch

    loader = loader_of(dataset, num_workers=1, persistent_workers=True, worker_init_fn=init, collate_fn=collate)
    unfinished, workers = iter(loader), set()
    next(unfinished)
    for _ in range(2):
        origins, batches = zip(*loader, strict=True)
        assert numbers(batches) == ALL
        workers.update(origins)
        client.reset_task("p", "t")
    assert len(workers) == 1 and loader.collate_fn is collate


def test_rows_that_drop_last_leaves_out_stay_in_the_queue(dataset, client):
    loader = loader_of(dataset, num_workers=1, batch_size=3, drop_last=True, persistent_workers=True)
    assert numbers(loader) == ALL[:36]
    assert counts(client) == (4, 0, 36)
    client.reset_task("p", "t")
    assert numbers(loader) == ALL[:36]


def test_a_killed_consumers_rows_go_to_a_loop_that_was_at_its_end(dataset, client, spawn):
    def consume():
        for _ in loader_of(dataset):
            time.sleep(60)

    def kill_it_at_the_end():
        try:
            wait_for(lambda: counts(client) == (0, 20, 20) and client.stats().waiting_gets, "the end", 30)
        finally:
            process.kill()

    process = spawn(consume)
    wait_for(lambda: counts(client) == (20, 20, 0), "the workers to read ahead", 30)
    orphans = psutil.Process(process.pid).children()
    try:
        with ThreadPoolExecutor() as pool:
            killing = pool.submit(kill_it_at_the_end)
            assert numbers(loader_of(dataset)) == ALL
            killing.result()
    finally:
        for orphan in orphans:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()


def test_a_killed_worker_loses_no_row(dataset, client):
    seen = []
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        for batch in loader_of(dataset, num_workers=1, collate_fn=lambda batch: {**batch, "pid": os.getpid()}):
            if seen:
                os.kill(batch["pid"], signal.SIGKILL)
                time.sleep(30)  # torch raises from its handler of SIGCHLD
            seen += numbers([batch])
    assert counts(client) == (36, 0, 4)


def test_a_break_does_not_wait_for_workers_that_wait_for_rows(queue, client):
    client.put(rows(range(4)), "p")
    batches = iter(loader_of(QueueDataset(queue.address, ["n", "x"], 4, "p", "t")))
    assert numbers_in(next(batches)) == [0, 1, 2, 3]
    wait_for(lambda: client.stats().waiting_gets == 2, "both workers to wait", 30)
    workers = {child for child in psutil.Process().children() if child.name() == "pt_data_worker"}
    started = time.monotonic()
    del batches
    assert time.monotonic() - started < 5  # after which torch would kill the first worker
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert len(take(client, 4)) == 4


@pytest.mark.parametrize(
    ("timeout", "options", "error"),
    [(0, {"num_workers": 0}, QueueTimeoutError), (0, {}, QueueTimeoutError), (None, {"timeout": 0.1}, RuntimeError)],
)
def test_a_timeout_counts_against_no_row_and_leaves_no_worker(start, timeout, options, error):
    queue = start(max_attempts=1)
    with connect(queue.address) as client:
        client.put(rows(range(4)), "p")
        with pytest.raises(error, match=r"No batch|timed out"):
            list(loader_of(QueueDataset(queue.address, ["n"], 4, "p", "t", timeout), batch_size=2, **options))
        assert counts(client) == (4, 0, 0)
    assert not [child for child in psutil.Process().children() if child.name() == "pt_data_worker"]


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_persistent_workers_end_with_their_loader(dataset, is_in_a_cycle, monkeypatch):
    class Owner:
        def collate(self, batch):
            return os.getpid()

    owner = Owner()
    loader = loader_of(dataset, num_workers=1, persistent_workers=True, collate_fn=owner.collate)
    (worker,) = set(loader)
    owner.loader = loader if is_in_a_cycle else None
    del owner, loader
    if is_in_a_cycle:
        monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)  # torch then kills the worker
        gc.collect()
    wait_for(lambda: not is_alive(worker), "the worker to end", 30)


def test_loaders_are_wrapped_once_and_only_when_a_dataset_is_made_or_unpickled(monkeypatch):
    pickled = pickle.dumps(QueueDataset("", ["n"], 1, "p"))
    monkeypatch.setattr(DataLoader, "__iter__", original := DataLoader.__iter__.__wrapped__)
    wrap_data_loaders.cache_clear()
    runpy.run_path(inspect.getfile(QueueDataset))  # as an import would
    is_untouched = DataLoader.__iter__ is original
    pickle.loads(pickled)
    assert is_untouched and DataLoader.__iter__.__wrapped__ is original
    QueueDataset("", ["n"], 1, "p")
    assert DataLoader.__iter__.__wrapped__ is original


def test_other_datasets_get_torchs_iterator_even_if_they_refer_to_each_other():
    QueueDataset("", ["n"], 1, "p")
    parent = ChainDataset([])
    parent.children = [ChainDataset([parent]) for _ in range(1000)]
    for other in (parent, [1, 2]):
        assert type(iter(DataLoader(other))).__module__ == DataLoader.__module__


class Splitting(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return ({"n": number} for batch in self.inner for number in batch["n"])


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 3}, {"batch_size": 2, "num_workers": 0}, {"batch_size": 2, "persistent_workers": True}],
    ids=str,
)
def test_a_dataset_that_splits_batches_loses_no_part(dataset, client, options):
    loader = loader_of(Splitting(dataset), **options)
    for items in (1, 5, 12):
        batches = iter(loader)
        done = numbers(next(batches) for _ in range(items))
        next(batches)
        del batches
        _, leased, acked = counts(client)
        rest = numbers(loader)
        assert sorted({*done, *rest}) == ALL and (leased, len(rest)) == (0, 40 - acked)
        assert acked >= len(done) - 16  # Each worker may be in one batch, and just past another.
        assert counts(client) == (0, 0, 40)
        client.reset_task("p", "t")


def test_a_split_batch_is_acknowledged_while_the_loop_waits_for_the_next(queue, client):
    def put_one_by_one():
        for first in range(0, 12, 4):
            client.put(rows(range(first, first + 4)), "p")
            wait_for(lambda: client.stats().rows == 0, "the batch to be cleared", 30)
        client.seal("p")

    with ThreadPoolExecutor() as pool:
        batches = iter(loader_of(Splitting(QueueDataset(queue.address, ["n"], 4, "p", "t", 30, clear=True))))
        client.put(rows([12, 13, 14, 15]), "p")
        first = next(batches)  # The workers are forked before there is another thread.
        putting = pool.submit(put_one_by_one)
        assert numbers([first, *batches]) == list(range(16))
        putting.result()


def test_a_dataset_inside_another_loses_no_row_and_a_hidden_one_warns(dataset, client, caplog):
    class Hiding(IterableDataset):
        def __iter__(self):
            return ({**batch, "log": caplog.text} for batch in dataset)

    next(iter(loader_of(ChainDataset([dataset]))))
    assert counts(client) == (40, 0, 0)
    batches = list(loader_of(Hiding()))
    assert numbers(batches) == ALL and "hidden from its loader" in batches[0]["log"]


def test_accelerates_look_ahead_acknowledges_the_batch_in_hand_and_no_other(dataset, client):
    from accelerate.data_loader import prepare_data_loader

    for step, batch in enumerate(prepare_data_loader(loader_of(dataset, num_workers=0), dispatch_batches=False), 1):
        assert counts(client) == (36 - 4 * step, 4, 4 * step) and batch["n"][0] == 4 * step - 4
        if step == 2:
            break
    wait_for(lambda: counts(client) == (32, 0, 8), "the batch that was read ahead to come back")
    assert numbers(prepare_data_loader(loader_of(dataset), dispatch_batches=False)) == ALL[8:]
