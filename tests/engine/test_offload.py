"""Offload on a CPU, in worker processes, whose allocator keeps freed memory unless it is told otherwise."""

import ctypes
import os
import resource
import signal

import psutil
import pytest
import torch

from shoal.engine import Transfer, current_platform
from shoal.errors import OffloadError, UsageError
from tests.engine import reference, support
from tests.engine.support import assert_close, build, on_workers, own_rows

BATCHES = [reference.make_batch(seed) for seed in range(3)]
ENGINES = ["fsdp", "megatron"]
WIDE = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128}  # 6 million parameters


def resident():
    current_platform.empty_cache("cpu")
    return current_platform.device_memory_used("cpu")


@pytest.mark.parametrize("allocation", ENGINES)
def test_resident_memory_falls_by_the_states_size_and_returns(saved, tmp_path, allocation):
    folder = saved("qwen3", **WIDE)
    (figures,) = on_workers(1, lambda: support.offload_figures(folder, allocation, offload_dir=tmp_path))
    before, freed, offloaded, taken, restored = figures
    # Weights and two moments. Megatron also keeps a buffer for gradients.
    state = reference.load(folder).num_parameters() * 4 * (4 if allocation == "megatron" else 3)
    assert freed.bytes == taken.bytes == pytest.approx(state, rel=0.001) and freed.seconds > 0
    assert before - offloaded >= 0.9 * state
    assert abs(restored - before) <= 0.1 * state


@pytest.mark.parametrize("allocation", ENGINES)
def test_a_hundred_cycles_leak_nothing(saved, tmp_path, allocation):
    folder = saved("qwen3", hidden_size=256, intermediate_size=512)

    def cycle():
        engine, process, marks = build(folder, allocation, offload_dir=tmp_path), psutil.Process(), []
        for turn in range(105):
            engine.offload()
            engine.onload()
            if turn % 20 == 4:
                engine.train_batch(BATCHES[0])
                marks.append((resident(), process.num_fds(), process.num_threads()))
        return marks

    ((first, *_, last),) = on_workers(1, cycle)
    assert last[0] - first[0] < 5 << 20 and last[1:] == first[1:]  # the state is over 10 MB
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("allocation", "settings"),
    [
        ("fsdp:d2", {}),
        ("fsdp:d1", {"lora_rank": 2, "dtype": "bfloat16"}),
        ("megatron:p2", {}),
        ("megatron:d1", {"dtype": "bfloat16"}),
    ],
)
def test_training_goes_on_bit_for_bit_and_saving_works_while_offloaded(saved, tmp_path, allocation, settings):
    folder = saved()

    def train():
        outcomes = []
        for offloading in (False, True):
            engine, steps = build(folder, allocation, offload_dir=tmp_path, **settings), []
            for batch in BATCHES:
                steps.append(engine.compute_gradients(own_rows(engine, batch)))
                if offloading:
                    assert engine.offload().bytes == engine.onload().bytes > 0  # with gradients waiting
                engine.apply_gradients()
                if offloading:
                    engine.offload()
                    engine.save(tmp_path / "saved")
                    engine.onload()
            if offloading:
                engine.offload()
                engine.export(tmp_path / "exported")
                assert engine.is_offloaded
            outcomes.append((steps, support.weights(engine)))
            engine.destroy()
        engine = build(folder, allocation, **settings)
        engine.load(tmp_path / "saved")
        return *outcomes, support.weights(engine), engine.forward_batch(BATCHES[0])

    calm, offloaded, loaded, scores = on_workers(allocation, train)[0]
    assert calm[0] == offloaded[0]
    assert_close(offloaded[1], calm[1], 0)
    assert_close(loaded, calm[1], 0)
    exported = reference.log_probabilities(reference.load(tmp_path / "exported"), BATCHES[0])
    assert_close(exported, scores, 0.1 if settings else 1e-5)


@pytest.mark.parametrize("allocation", ENGINES)
def test_calls_are_idempotent_and_computing_while_offloaded_is_refused(saved, tmp_path, allocation):
    engine = build(saved(), allocation, offload_dir=tmp_path)
    engine.save(tmp_path / "saved")
    assert engine.onload() == Transfer(0, 0) and engine.offload().bytes and engine.offload() == Transfer(0, 0)
    for call, argument in (
        (engine.train_batch, BATCHES[0]),
        (engine.forward_batch, BATCHES[0]),
        (engine.load, tmp_path),
    ):
        with pytest.raises(UsageError, match=r"offloaded\. Call onload"):
            call(argument)
    engine.destroy()
    engine.destroy()
    assert not torch.distributed.is_initialized()
    with pytest.raises(UsageError, match="destroyed"):
        engine.onload()


@pytest.mark.parametrize("allocation", ENGINES)
def test_without_room_the_state_is_kept_and_the_call_can_be_tried_again(saved, tmp_path, allocation):
    folder = saved("qwen3", **WIDE)

    def limited(kind, amount, call):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (amount, before[1]))
        try:
            with pytest.raises(OffloadError) as caught:
                call()
        finally:
            resource.setrlimit(kind, before)
        return str(caught.value)

    def attempt():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        ctypes.CDLL(None).mallopt(-1, 0)  # M_TRIM_THRESHOLD: a freed heap shrinks, and so must grow again
        engine = build(folder, allocation, offload_dir=tmp_path)
        engine.train_batch(BATCHES[0])
        scores = [engine.forward_batch(BATCHES[1])]
        texts = [limited(resource.RLIMIT_FSIZE, 30 << 20, engine.offload)]
        scores.append(engine.forward_batch(BATCHES[1]))
        engine.offload()

        def crowded_onload():
            ballast = []
            with pytest.raises(RuntimeError):
                while True:  # whatever the heap has free
                    ballast.append(torch.empty(1 << 20))
            del ballast[-3:]  # room for a part of the state
            engine.onload()

        texts.append(limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms, crowded_onload))
        assert engine.is_offloaded and engine.onload().bytes
        return [*scores, engine.forward_batch(BATCHES[1])], texts

    (((first, *later), texts),) = on_workers(1, attempt)
    assert_close(later, [first, first], 0)
    assert "File too large. The engine is as it was" in texts[0] and "still offloaded, and whole" in texts[1]


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_in_memory_is_refused(saved):
    engine = build(saved(), "fsdp", offload_dir="/dev/shm")
    with pytest.raises(OffloadError, match=r"nothing would be freed.*offload_dir"):
        engine.offload()
    engine.destroy()
