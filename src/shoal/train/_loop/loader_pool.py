"""`loader_workers=`: processes that load a worker's micro-batches before it needs them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from shoal.errors import DataError
from shoal.train._loop.loader_process import LoaderProcess, Request, unpack
from shoal.train._loop.micro_batcher import MicroBatcher

_AHEAD = 8  # micro-batches for each process


class LoaderPool:
    """A micro-batch depends only on its `Request`. So a wrong guess of what is needed costs time, and nothing else."""

    def __init__(self, size: int, batchers: Iterable[MicroBatcher], on_death: Callable[[str], None]) -> None:
        self._size, self._on_death = size, on_death
        self._batchers: Mapping[str, MicroBatcher] = {batcher.name: batcher for batcher in batchers}
        self._processes: list[LoaderProcess] = []
        self._expected: dict[Request, None] = {}  # in order
        self._answers: dict[Request, bytes] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            for _ in range(self._size):
                self._processes.append(LoaderProcess(self._batchers))
            yield
        finally:
            while self._processes:
                self._processes.pop().close()
            self._expected, self._answers = {}, {}

    def serves(self, batcher: MicroBatcher) -> bool:
        return self._batchers.get(batcher.name) is batcher

    def expect(self, requests: Iterable[Request]) -> None:
        """These will probably be loaded next, in this order. Whatever else has been loaded ahead is dropped."""
        self._expected = dict.fromkeys(requests)
        self._answers = {request: answer for request, answer in self._answers.items() if request in self._expected}
        self._ask_ahead()

    def load(self, request: Request) -> Any:
        """A process that dies is replaced. If the new one dies too, the micro-batch is taken to be the cause."""
        if request not in self._expected:
            self._expected = {request: None} | self._expected
        deaths = 0
        while request not in self._answers:
            process = self._ask(request)
            try:
                self._receive(process)
            except EOFError:
                deaths += process.owed[0] == request
                how = self._replace(process)
                if deaths > 1:
                    raise DataError(
                        f"A loader process {how} while loading the samples {list(request.samples)} of "
                        f"{request.dataset}, and the one before it died there too. If memory is short, lower "
                        "loader_workers. With loader_workers=0, the worker loads them itself."
                    ) from None
                self._on_death(f"A loader process {how}. A new one loads its micro-batches.")
        del self._expected[request]
        answer = self._answers.pop(request)
        self._ask_ahead()
        return unpack(answer)

    def _ask_ahead(self) -> None:
        for process in self._processes:
            with contextlib.suppress(EOFError):  # `load` replaces it, once it needs it.
                while process.owed and process.has_answer():
                    self._receive(process)
        for request in islice(self._expected, _AHEAD * self._size):
            if request not in self._answers:
                self._ask(request)

    def _ask(self, request: Request) -> LoaderProcess:
        """Returns the process that is to load it."""
        if (process := next((one for one in self._processes if request in one.owed), None)) is None:
            process = min(self._processes, key=lambda one: len(one.owed))
            process.ask(request)
        return process

    def _receive(self, process: LoaderProcess) -> None:
        request, answer = process.receive()
        if request in self._expected:
            self._answers[request] = answer

    def _replace(self, process: LoaderProcess) -> str:
        self._processes.remove(process)
        how = process.close()
        self._processes.insert(0, LoaderProcess(self._batchers))  # first, so that it is the next to be asked
        return how
