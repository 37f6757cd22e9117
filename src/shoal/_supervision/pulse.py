"""What a heartbeat says about its process: whether it has got anything done, and where it is."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import msgspec
import psutil

from shoal._supervision.exceptions import clipped

_BUSY_SHARE = 0.05  # of one core
_BUSY_BYTES_PER_S = 1 << 16
_STACK_AFTER_BEATS = 2
_LOOK_S = 1.0


class Pulse(msgspec.Struct, omit_defaults=True):
    marks: int = 0
    """A count that rises whenever the process begins or ends a piece of work that Shoal knows of."""
    working: bool = False
    """Whether it has shown other signs of work since the last heartbeat."""
    stack: str = ""
    """Where its main thread is, if it has been without a mark for a while, and has moved since it last said."""
    in_known_work: bool = False


class PulseTaker:
    """Tells a process that hangs from one that saves, evaluates or compiles for a long time.

    A process works if it reads or writes, if its children compute, or if it moves on to code that it has not been in
    since its last mark. Using a processor counts too, except where a wait or an endless loop would look the same.
    """

    def __init__(self) -> None:
        self.marks, self._in_known_work = 0, False
        self._marks_sent = self._beats_since_mark = 0
        self._places: set[int] = set()
        self._place = self._place_sent = 0
        self._was_new = False
        self._process = psutil.Process()
        self._usage: tuple[float, float, int] | None = None
        self._children_s = 0.0

    @contextlib.contextmanager
    def known_work(self) -> Iterator[None]:
        """For work whose length the supervisor has learnt, such as a micro-batch. An endless loop in it is a hang."""
        self.marks, self._in_known_work = self.marks + 1, True
        try:
            yield
        finally:
            self.marks, self._in_known_work = self.marks + 1, False

    def take(self) -> Pulse:
        """Call this for each heartbeat, in another thread than the main one."""
        if self.marks != self._marks_sent:
            self._marks_sent, self._beats_since_mark, self._place_sent, self._usage = self.marks, 0, 0, None
            self._places.clear()
            return Pulse(self._marks_sent, in_known_work=self._in_known_work)
        self._beats_since_mark += 1
        frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
        place, last_place = _place_of(frame), self._place
        computes, is_busy_otherwise = self._activity()
        # An endless loop is now and then caught at a rare line, so one new place alone is no move.
        is_new = place not in self._places
        has_moved_on = self._was_new and (place == last_place or (computes and is_new))
        may_spin = self._in_known_work or (place == last_place and _uses_gpu())  # A wait for the GPU spins.
        pulse = Pulse(self._marks_sent, is_busy_otherwise or has_moved_on or (computes and not may_spin))
        self._place, self._was_new, pulse.in_known_work = place, is_new, self._in_known_work
        self._places.add(place)
        if self._beats_since_mark >= _STACK_AFTER_BEATS and place != self._place_sent:
            self._place_sent, pulse.stack = place, _stack_of(frame)
        return pulse

    def _activity(self) -> tuple[bool, bool]:
        """Since the last call: whether the process has computed, and whether its children have or bytes have moved."""
        usage = time.monotonic(), *self._own_usage()
        seconds, own_s, moved = (now - then for now, then in zip(usage, self._usage or usage, strict=True))
        computes, children_before = own_s > _BUSY_SHARE * seconds, self._children_s
        # Finding the children reads a file for each process of the machine. Beside a thread that computes, each read
        # would wait for the GIL, and the heartbeat would be seconds late.
        if seconds and not computes:
            self._children_s = _cpu_of_children(self._process)
        self._usage = usage[0], *self._own_usage()  # Nor must that search count as work.
        children_compute = self._children_s - children_before > _BUSY_SHARE * seconds
        return computes, children_compute or moved > _BUSY_BYTES_PER_S * seconds

    def _own_usage(self) -> tuple[float, int]:
        try:
            io = self._process.io_counters()
        except (AttributeError, ValueError, RuntimeError, OSError, psutil.Error):  # Some sandboxes keep no such counts.
            return time.process_time(), 0
        return time.process_time(), io.read_chars + io.write_chars


class ProcessorWatch:
    """Tells from outside whether a process of this machine computes, in any of its threads or children."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._last: tuple[float, float] | None = None

    def has_computed(self, now: float) -> bool:
        """Whether it has since the last look. That reads many files, so a call soon after one does not look."""
        if self._last is not None and now - self._last[0] < _LOOK_S:
            return False
        try:
            process = psutil.Process(self._pid)
            used_s = sum(process.cpu_times()[:2]) + _cpu_of_children(process)
        except psutil.Error:  # It has just ended.
            return False
        last, self._last = self._last, (now, used_s)
        return last is None or used_s - last[1] > _BUSY_SHARE * (now - last[0])


def _cpu_of_children(process: psutil.Process) -> float:
    own = process.cpu_times()
    of_children = own.children_user + own.children_system
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):  # It has just ended.
            of_children += sum(child.cpu_times()[:4])
    return float(of_children)


def _place_of(frame: FrameType | None) -> int:
    return hash(tuple((one.f_code.co_filename, line) for one, line in traceback.walk_stack(frame))) if frame else 0


def _stack_of(frame: FrameType | None) -> str:
    """Without the frames of the fork server, which every supervised process has."""
    entries = traceback.format_stack(frame)
    first = max((index + 1 for index, entry in enumerate(entries) if "/cluster/_fork_server/" in entry), default=0)
    return clipped("".join(entries[first:]))


def _uses_gpu() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())
