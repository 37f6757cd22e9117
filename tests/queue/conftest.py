import contextlib
import multiprocessing
import os

import pytest
import torch

from shoal.queue import SampleQueue, connect


@pytest.fixture
def start():
    """Starts queues that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(SampleQueue.start(**{"capacity_bytes": 256 << 20, **options}))


@pytest.fixture
def queue(start):
    return start()


@pytest.fixture
def client(queue):
    with connect(queue.address) as client:
        yield client


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def spawn():
    """Runs a function in a forked process, which is killed with the test at the latest."""
    processes = []

    def run(function, *args):
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        function(*args)
        os._exit(0)

    def spawn(function, *args):
        processes.append(process := multiprocessing.get_context("fork").Process(target=run, args=(function, *args)))
        process.start()
        return process

    yield spawn
    for process in processes:
        process.kill()
        process.join()
