"""`loader_workers=`: the same bits as without them, and no hang and no process left when something fails."""

import enum
import os
import random
import signal
import threading

import numpy as np
import psutil
import pytest
import torch

from shoal.errors import ConfigError, DataError
from shoal.train import BatchSource, get_context
from tests.support import events, first_time, is_alive, wait_for
from tests.train import real_loop, toy
from tests.train.real_loop import BATCH, STEPS, assert_same_bits, local_loop


class Watched(real_loop.Samples):
    """Calls `before` with each index that it loads."""

    def __init__(self, before):
        super().__init__(0.1)
        self.before = before

    def __getitem__(self, index):
        self.before(index)
        return super().__getitem__(index)


@pytest.fixture(autouse=True)
def no_loader_is_left_behind():
    def forks():
        return {one for one in psutil.Process().children() if not is_alive(one.pid) or one.cmdline() == own}

    own = psutil.Process().cmdline()
    before = forks()
    yield
    assert forks() <= before


def outcome(**options):
    def loss_fn(model, batch):  # Like dropout, it goes on with the streams that the dataset has drawn from.
        loss, weight, sums = real_loop.loss_fn(model, batch)
        return loss * (1 + random.random() + np.random.rand()), weight, sums

    model, loop = local_loop(loss_fn, eval_dataset=real_loop.Samples(0.1), eval_every=2, **options)
    return [[step.loss, step.eval_loss or 0.0] for step in loop], model.state_dict()


@pytest.mark.parametrize("count", [1, 3])
def test_the_bits_are_the_same_and_each_sample_is_loaded_once_in_a_loader(tmp_path, count):
    dataset = Watched(lambda index: toy.note(tmp_path, "loaded"))
    assert_same_bits(outcome(dataset=dataset, loader_workers=count), outcome())
    pids = [note["pid"] for note in toy.notes(tmp_path, "loaded")]
    assert len(pids) == STEPS * BATCH and len(set(pids)) == count and os.getpid() not in pids


def test_the_next_step_is_loaded_before_it_begins_and_a_break_ends_the_loaders(tmp_path):
    dataset = Watched(lambda index: toy.note(tmp_path, "loaded", index=index))
    for _ in local_loop(dataset=dataset, shuffle=False, loader_workers=2)[1]:
        wait_for(lambda: len(toy.notes(tmp_path, "loaded")) == 2 * BATCH, "the second step's samples", 30)
        break
    assert sorted(note["index"] for note in toy.notes(tmp_path, "loaded")) == list(range(2 * BATCH))


def test_a_class_in_a_batch_is_the_functions_own():
    class Task(enum.Enum):
        A = 1

    def loss_fn(model, batch):
        assert batch is Task.A
        return model[0].bias.sum(), 1

    assert len(list(local_loop(loss_fn, collate_fn=lambda samples: Task.A, loader_workers=1)[1])) == STEPS


def test_a_view_is_sent_without_the_rest_of_its_tensor():
    whole, sizes = torch.zeros(10_000, 4), []

    def loss_fn(model, batch):
        sizes.append(batch.untyped_storage().nbytes())
        return model(batch).sum(), len(batch)

    list(local_loop(loss_fn, steps=1, collate_fn=lambda items: whole[:3], loader_workers=1)[1])
    assert sizes == [3 * 4 * 4] * 4


def test_a_loader_that_dies_is_replaced(tmp_path, caplog):
    dataset = Watched(lambda index: index == 20 and first_time(tmp_path / "died") and os.kill(os.getpid(), 9))
    assert_same_bits(outcome(dataset=dataset, loader_workers=2), outcome())
    assert "A loader process was ended by signal 9" in caplog.text


class NeedsMore(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("harm", "kind", "words"),
    [
        (lambda: throw(KeyError("no such image")), KeyError, r"(?s)no such image.*In a loader process.*in throw"),
        (lambda: throw(NeedsMore("labels.csv", 3)), DataError, r"raised NeedsMore: labels\.csv:3"),
        (lambda: os._exit(7), DataError, r"status 7 while loading the samples \[18, 19, 20\] of dataset"),
    ],
    ids=["raises", "raises what cannot be rebuilt", "always dies"],
)
def test_a_bad_sample_fails_the_step_that_has_it(harm, kind, words):
    _, loop = local_loop(dataset=Watched(lambda index: index == 20 and harm()), shuffle=False, loader_workers=2)
    with pytest.raises(kind, match=words):
        list(loop)
    assert loop.steps_done == 1


def test_what_cannot_work_is_refused():
    with pytest.raises(DataError, match=r"cannot be sent from a loader process.*loader_workers=0"):
        list(local_loop(collate_fn=lambda items: threading.Lock(), loader_workers=1)[1])
    with pytest.raises(ConfigError, match="With a BatchSource, leave out loader_workers"):
        local_loop(dataset=BatchSource(), global_batch_size=None, loader_workers=1)
    with pytest.raises(ConfigError, match="loader_workers must be a whole number, 0 or more"):
        local_loop(loader_workers=-1)
    with pytest.raises(ConfigError, match=r"collate_fn is also state\['mix'\]"):
        local_loop(collate_fn=(mix := torch.nn.Identity()), state={"mix": mix}, loader_workers=1)


def test_killing_a_loader_and_a_worker_changes_no_bit_and_leaves_no_process(tmp_path):
    def body(loop, step, folder):
        loaders = [child.pid for child in psutil.Process().children()]
        toy.note(folder, "loaders", pids=loaders)
        if get_context().get_world_rank() == 1 and step.index in (1, 4) and first_time(folder / f"kill-{step.index}"):
            os.kill(loaders[0] if step.index == 1 else os.getpid(), signal.SIGKILL)

    calm = real_loop.trainer(tmp_path / "calm", 1, loop={"deterministic": True}).fit()
    result = real_loop.trainer(tmp_path, 2, loop={"deterministic": True, "loader_workers": 2}, body=body).fit()
    assert result.history == calm.history
    assert_same_bits(real_loop.final(tmp_path), real_loop.final(tmp_path / "calm"))
    assert len(events(result.path, "loader_lost")) == len(events(result.path, "worker_lost")) == 1
    loaders = {pid for note in toy.notes(tmp_path, "loaders") for pid in note["pids"]}
    assert len(loaders) == 3 * 2 + 1
    wait_for(lambda: not any(map(is_alive, loaders)), "the loaders to be gone", 30)
