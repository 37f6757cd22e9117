"""One fork of a worker, which loads the micro-batches that it is asked for, in order."""

import contextlib
import gc
import io
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import psutil
import torch

from shoal._base import follow_parent, kill_tree
from shoal.errors import DataError
from shoal.train._loop.micro_batcher import MicroBatcher
from shoal.train._loop.randomness import host_randomness, seed_everything, set_host_randomness

_POLL_S = 0.2
# Every class that existed at a fork, by its id, which is the same in both processes.
_classes = weakref.WeakValueDictionary[int, type]()


class Request(NamedTuple):
    """A micro-batch: the name of its dataset, the seed of its random draws, and its samples."""

    dataset: str
    seed: int
    samples: tuple[int, ...]


class LoaderProcess:
    """Loads from the datasets as they were when it was made.

    Attributes:
        owed: What it has been asked for, and `receive` has not yet returned.
    """

    def __init__(self, batchers: Mapping[str, MicroBatcher]) -> None:
        self.owed = deque[Request]()
        self._pipe, theirs = Pipe()
        parent = os.getpid()
        _note_classes()
        _flush_output()  # or else both processes would print what is buffered
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a fork beside threads
            if not (pid := os.fork()):
                _serve(theirs, batchers, parent)
        self._process = psutil.Process(pid)

    def ask(self, request: Request) -> None:
        self.owed.append(request)
        with contextlib.suppress(OSError):  # It has died, which `receive` finds.
            self._pipe.send(request)

    def has_answer(self) -> bool:
        return self._pipe.poll()

    def receive(self) -> tuple[Request, bytes]:
        """The next answer, for `unpack`. Raises `EOFError` if the process has died."""
        try:
            while not self._pipe.poll(_POLL_S):  # A process that the dataset has forked may keep the pipe open.
                if self._process.status() == psutil.STATUS_ZOMBIE and not self._pipe.poll():
                    raise EOFError
            answer = self._pipe.recv_bytes()
        except (OSError, psutil.NoSuchProcess):
            raise EOFError from None
        return self.owed.popleft(), answer

    def close(self) -> str:
        """End the process, and whatever it has started. Returns how it ended."""
        kill_tree(self._process)
        code = int(self._process.wait() or 0)
        self._pipe.close()
        return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


def unpack(answer: bytes) -> Any:
    """Do what loading the micro-batch here would do: leave the random streams where it would, and return or raise."""
    result = pickle.loads(answer)
    if isinstance(result, BaseException):
        raise result
    batch, randomness = result
    set_host_randomness(randomness)
    return batch


def _serve(pipe: Connection, batchers: Mapping[str, MicroBatcher], parent: int) -> NoReturn:
    try:
        gc.freeze()  # The worker's garbage is not for this process to finalize.
        follow_parent(parent)
        torch.set_num_threads(1)  # The worker's pool of threads did not survive the fork.
        answers = queue.SimpleQueue[bytes]()

        def send() -> None:
            while True:
                pipe.send_bytes(answers.get())

        threading.Thread(target=send, daemon=True).start()  # so that a full pipe does not hold up the loading
        while True:
            request = pipe.recv()
            answer = _answer(batchers[request.dataset], request)
            _flush_output()
            answers.put(answer)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer(batcher: MicroBatcher, request: Request) -> bytes:
    seed_everything(request.seed, torch.device("cpu"))
    try:
        batch = batcher.load(list(request.samples))
    except Exception as error:
        return _pickled_error(error)
    try:
        return _pickled((batch, host_randomness()))
    except Exception as error:  # Pickling runs the batch's own code, which may raise anything.
        text = (
            f"A micro-batch of {request.dataset} cannot be sent from a loader process: {error}. "
            "Have collate_fn return what can be pickled, or use loader_workers=0."
        )
        return pickle.dumps(DataError(text))


def _pickled_error(error: Exception) -> bytes:
    note = f"In a loader process:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    try:
        pickle.loads(answer := _pickled(error))
    except Exception:  # as for a class whose constructor needs more than a message
        substitute = DataError(f"Loading a micro-batch raised {type(error).__name__}: {error}")
        substitute.add_note(note)
        return pickle.dumps(substitute)
    return answer


def _note_classes() -> None:
    found, waiting = set[int](), [object]
    while waiting:
        if id(kind := waiting.pop()) not in found:
            found.add(id(kind))
            _classes[id(kind)] = kind
            waiting += type.__subclasses__(kind)


def _class_of(key: int) -> type:
    return _classes[key]


def _pickled(value: object) -> bytes:
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle would copy a class from the user's function, and an Enum's member would no longer equal itself.
        if isinstance(value, type) and id(value) in _classes:
            return _class_of, (id(value),)
        # torch pickles a view with all the memory that it is a part of, which may be the whole dataset.
        is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
        if is_dense and isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is missing, broken or closed.
            stream.flush()
