"""The controller's side of the key-value store through which a generation's process groups connect."""

from collections import defaultdict

from shoal.train._messages import LASTING, StoreReply, StoreRequest


class Rendezvous:
    def __init__(self) -> None:
        self._generation = 0
        self._values: dict[str, bytes] = {}
        self._waiting: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)

    def begin(self, generation: int, address_of_rank_0: str) -> None:
        self._generation = generation
        self._values = {key: value for key, value in self._values.items() if key.startswith(LASTING)}
        self._values["address_of_rank_0"] = address_of_rank_0.encode()
        self._waiting.clear()

    def handle(self, worker: str, request: StoreRequest) -> list[tuple[str, StoreReply]]:
        """The replies that are now due, by worker. A `get` is answered once its key is set."""
        if request.generation != self._generation:
            return []
        key = request.key
        if request.operation == "check":
            return [(worker, StoreReply(request.request, b"1" if key in self._values else b""))]
        if request.operation == "set":
            if not (key.startswith(LASTING) and key in self._values):
                self._values[key] = request.value
        else:
            self._waiting[key].append((worker, request.request))
        if request.operation == "add":
            self._values[key] = b"%d" % (int(self._values.get(key, b"0")) + int(request.value))
        if key not in self._values:
            return []
        return [(name, StoreReply(number, self._values[key])) for name, number in self._waiting.pop(key, [])]
