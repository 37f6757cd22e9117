"""Makes `print` drop what cannot be written, so that a closed pipe or a full disk does not end a run."""

import contextlib
import io
import sys
from typing import Any


class _LossyFile(io.FileIO):
    pipe_closed = False

    def write(self, data: Any, /) -> int:
        view = rest = memoryview(data).cast("B")
        try:
            while rest and (written := super().write(rest)):
                rest = rest[written:]
        except OSError as error:
            self.pipe_closed |= isinstance(error, BrokenPipeError)
        return len(view)


def never_fail_to_print() -> None:
    """From now on, what a full disk or a closed pipe refuses is dropped, and `print` does not raise."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # else somebody captures it
            with contextlib.suppress(OSError):
                stream.flush()
            file = _LossyFile(stream.fileno(), "w", closefd=False)
            file.name = stream.name
            lossy = io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True)
            setattr(sys, name, lossy)
            setattr(sys, f"__{name}__", lossy)


def reader_has_gone() -> bool:
    """Whether standard output has dropped text because its pipe was closed."""
    file = getattr(sys.stdout, "buffer", None)
    return isinstance(file, _LossyFile) and file.pipe_closed
