"""One driver for a run at a URL. An object store has no locks, so the driver holds a lease: it keeps rewriting `.lock`.

Each write is conditional on the version before it, so of two drivers that try, one fails. A lease has expired when
another machine has watched it stay the same for long enough. No machine's clock is compared with another's.

Checking the lease before a request is not enough, since a store may hold the request and apply it after another
driver has taken over. So each change is also conditional on the version of the file that this driver last saw, and
it accepts a version only if it still had the lease after seeing it. A late request then cannot undo a successor's work.
"""

import contextlib
import logging
import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from shoal._base import decode_json, write_atomically
from shoal._runs.buckets import ABSENT, UNKNOWN, Bucket, ConflictError, Entry, open_bucket
from shoal.errors import RunDirectoryError, StorageError

LOCK = ".lock"
RENEW_S = 2.0
_TIMEOUT_S = 4.0  # so that a renewal on a dead connection is tried again before the lease expires
_VALID_S = 8.0  # how long the holder trusts a renewal, from when it was sent
_EXPIRY_S = 12.0
_SETTLE_S = 1.0  # without conditional writes, how long a rival's write is given to arrive
_WRONG_VERSION = f'"{"0" * 32}"'
_NO_CONDITIONS = (
    "Shoal cannot make conditional %s at %s. It refuses a second driver, but one that stalls and is replaced could "
    "still damage the run. Start another only when this one has ended."
)

_log = logging.getLogger("shoal")


class _Record(msgspec.Struct):
    token: str
    """A random id of the driver."""
    holder: str
    time: float
    """The time of the renewal, which is only there for people to read."""
    live: bool
    renewal: int = 0


class _Found(NamedTuple):
    record: _Record | None
    version: str
    age_s: float | None


class Lease:
    def __init__(self, url: str, token_file: Path) -> None:
        """`token_file` is in the local copy, and names the driver whose copy it is."""
        self._bucket = open_bucket(url, _TIMEOUT_S)  # its own connections, so that no renewal waits behind an upload
        self._token_file, self._token = token_file, uuid.uuid4().hex
        self._has_copy = self._may_hold = False
        self._version, self._renewals = ABSENT, 0
        self.write_lock, self.released = threading.Lock(), threading.Event()
        self._valid_until = -math.inf
        self.answered_at = time.monotonic()
        self.is_conditional = True
        """Whether the store has been seen to honour conditional writes."""
        self.lost: RunDirectoryError | None = None

    def was_taken_here(self) -> bool | None:
        """Whether the last driver used this local copy. None if there has been no driver."""
        record = self._read().record
        return None if record is None else self._was_here(record)

    def look(self) -> tuple[bool, float | None]:
        """Whether a driver holds the lease, and the time of its last renewal if it has let the lease expire.

        If the store does not tell the lease's age, this waits for a renewal, and the time is by the driver's clock.
        """
        found = self._read()
        if found.record is None or not found.record.live:
            return False, None
        if found.age_s is not None:
            return (True, None) if found.age_s <= _EXPIRY_S else (False, time.time() - found.age_s)
        later = self._watch(found.record).record
        return (False, later.time) if later == found.record else (later is not None and later.live, None)

    def take(self) -> bool:
        """Take it and keep it renewed. Returns whether the local copy is the last driver's.

        The caller holds the local copy's own lock, so a driver that used the copy on this machine has ended.
        """
        found = self._read()
        if (last := found.record) is not None and last.live and not self._was_here(last):
            found = self._watch(last)
            if found.record not in (None, last) and found.record.live:
                raise self._already_live(found.record)
        if found.record is not None and self._had_this_copy(found.record):
            self.remember(found.record.token)  # both, since a crash may come before the next write or after it
        self._may_hold, self.answered_at = True, time.monotonic()
        self._version, started = found.version, time.monotonic()
        rival = self._write(is_trial=True)
        if rival is None:
            self.is_conditional = self.is_conditional and self._refuses_false_conditions()
            rival = self._write(is_trial=True) if self.is_conditional else None
        if rival is None and not self.is_conditional:
            time.sleep(max(_SETTLE_S, time.monotonic() - started))
            rival = self._renew()
        if rival is not None:
            raise self._already_live(rival)
        if not self.is_conditional:
            _log.warning(_NO_CONDITIONS, "writes", self._bucket.url)
        threading.Thread(target=self._keep_renewing, name="shoal-lease", daemon=True).start()
        return self._has_copy

    def remember(self, earlier_token: str = "") -> None:
        """Records that the local copy has all that the URL has, so that a driver on this machine may reuse it."""
        write_atomically(self._token_file, f"{self._token} {earlier_token}".encode())
        self._has_copy = True

    def forget(self) -> None:
        """Records that the local copy may not be reused."""
        self._has_copy = False
        self._token_file.unlink(missing_ok=True)

    def check(self) -> None:
        """Raise unless this driver may write. It asks the store only if the last renewal is too old to trust."""
        self._raise_if_lost()
        if time.monotonic() > self._valid_until:
            with self.write_lock:
                self._raise_if_lost()
                if time.monotonic() > self._valid_until:
                    self._lose_to(self._renew())
            self.confirm()

    def confirm(self) -> None:
        """Raise unless the store says now that no other driver has taken the lease."""
        self._raise_if_lost()
        self._lose_to(self._rival_in(self._read()))
        self._raise_if_lost()

    def release(self) -> None:
        """Stop writing, and let the next driver in at once. If the store cannot be reached, the lease expires."""
        self.released.set()
        if self._may_hold and time.monotonic() - self.answered_at < _EXPIRY_S:
            with self.write_lock, contextlib.suppress(StorageError):
                self._renew(live=False)

    def _keep_renewing(self) -> None:
        while not self.released.wait(RENEW_S) and self.lost is None:
            with self.write_lock, contextlib.suppress(StorageError, RunDirectoryError):
                self._raise_if_lost()
                self._lose_to(self._renew())

    def _renew(self, *, live: bool = True) -> _Record | None:
        """Returns the record of the driver that has the lease instead, if one has."""
        rival = None if self.is_conditional else self._rival_in(self._read())
        return rival or self._write(live=live)

    def _write(self, *, live: bool = True, is_trial: bool = False) -> _Record | None:
        for _ in range(5):
            sent_at = time.monotonic()
            try:
                self._version = self._put(self._version if self.is_conditional else None, live=live)
            except ConflictError:
                found = self._read()
                if is_trial and found.version == self._version:  # some stores refuse even a condition that holds
                    self.is_conditional = False
                elif (rival := self._rival_in(found)) is not None:
                    return rival
                self._version = found.version  # a write of ours may have arrived, though its answer did not
                if found.record is None or (found.record.token, found.record.renewal) != (self._token, self._renewals):
                    continue
            self._valid_until, self.answered_at = sent_at + _VALID_S, time.monotonic()
            return None
        raise StorageError(f"its {LOCK} keeps changing")

    def _refuses_false_conditions(self) -> bool:
        """Tests the store, since some ignore conditions silently."""
        if self._version == UNKNOWN:
            return False
        for version in (ABSENT, _WRONG_VERSION):
            with contextlib.suppress(ConflictError):
                self._put(version, live=True)
                return False
        return True

    def _put(self, expects: str | None, *, live: bool) -> str:
        self._renewals += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        record = _Record(self._token, holder, time.time(), live, self._renewals)
        return self._bucket.write(LOCK, msgspec.json.encode(record), expects)

    def _watch(self, record: _Record) -> _Found:
        """Waits until the lease changes or expires, and returns it."""
        started, has_told = time.monotonic(), False
        while True:
            time.sleep(RENEW_S / 4)
            watched_s = time.monotonic() - started  # before the request, whose answer may be late
            if (found := self._read()).record not in (None, record) or watched_s >= _EXPIRY_S:
                return found
            if watched_s > RENEW_S and not has_told:
                has_told, url = True, self._bucket.url
                _log.warning("Waiting up to %g s to see whether %s still writes %s.", _EXPIRY_S, record.holder, url)

    def _read(self) -> _Found:
        if (contents := self._bucket.get(LOCK)) is None:
            return _Found(None, ABSENT, None)
        try:
            return _Found(decode_json(contents.data, _Record), contents.version, contents.age_s)
        except ValueError:
            return _Found(None, contents.version, contents.age_s)

    def _had_this_copy(self, record: _Record) -> bool:
        try:
            return record.token in self._token_file.read_text().split()
        except OSError:
            return False

    def _was_here(self, record: _Record) -> bool:
        # A machine that was started from another's disk image has that one's token.
        return self._had_this_copy(record) and record.holder.endswith(f" on {socket.gethostname()}")

    def _rival_in(self, found: _Found) -> _Record | None:
        return None if found.record is None or found.record.token == self._token else found.record

    def _lose_to(self, rival: _Record | None) -> None:
        if rival is not None:
            self._may_hold = False
            self.lost = RunDirectoryError(f"Another driver ({rival.holder}) has taken over {self._bucket.url}.")

    def _raise_if_lost(self) -> None:
        if self.lost is None and self._has_copy and not self._token_file.exists():
            self.lost = RunDirectoryError(
                f"{self._token_file.parent}, the local copy of {self._bucket.url}, has been deleted. Run again, to "
                "resume from what is stored."
            )
        if self.lost is not None:
            raise self.lost
        if self.released.is_set():
            raise RunDirectoryError(f"This process no longer writes {self._bucket.url}.")

    def _already_live(self, rival: _Record) -> RunDirectoryError:
        self._may_hold = False
        return RunDirectoryError(
            f"A run is already live in {self._bucket.url} ({rival.holder}). Stop it first, or use another directory."
        )


class ConditionalBucket:
    """A bucket for the holder of the lease. Its calls raise `RunDirectoryError` once the lease is lost."""

    def __init__(self, bucket: Bucket, lease: Lease) -> None:
        self.url, self._bucket, self._lease = bucket.url, bucket, lease
        self._versions: dict[str, str] = {}
        self._unconditional: set[str] = set()
        """The kinds of change for which the store has refused a condition that was true."""

    def entries(self, folder: str = "") -> dict[str, Entry]:
        entries = self._bucket.entries(folder)
        self._lease.confirm()
        self._versions.update({name: entry.version for name, entry in entries.items()})
        return entries

    def read(self, name: str) -> bytes | None:
        return self._bucket.read(name)

    def write(self, name: str, data: bytes) -> None:
        self._change("writes", name, lambda expects: self._bucket.write(name, data, expects))

    def upload(self, source: Path, name: str) -> None:
        self._change("uploads", name, lambda expects: self._bucket.upload(source, name, expects))

    def copy(self, source: str, name: str) -> None:
        self._change("copies", name, lambda expects: self._bucket.copy(source, name, expects))

    def remove(self, name: str) -> None:
        self._change("removals", name, lambda seen: ABSENT if seen == ABSENT else self._bucket.remove(name, seen))
        self._versions.pop(name, None)

    def abort_uploads(self, is_ours: Callable[[str], bool]) -> None:
        """Drop the parts of unfinished uploads. A store bills them, and shows them in no listing of files."""
        if uploads := [(name, upload) for name, upload in self._bucket.unfinished_uploads() if is_ours(name)]:
            self._lease.confirm()
        for name, upload in uploads:
            self._bucket.abort_upload(name, upload)

    def _change(self, kind: str, name: str, request: Callable[[str | None], str]) -> None:
        for attempts_left in (2, 1, 0):
            self._lease.check()
            is_conditional = self._lease.is_conditional and kind not in self._unconditional
            expects = self._versions.get(name, ABSENT) if is_conditional else None
            try:
                self._versions[name] = request(expects)
                return
            except ConflictError:
                # If the lease is still ours, this met a late request, or its own first attempt.
                if name not in self.entries(name):
                    self._versions[name] = ABSENT
                if self._versions[name] == expects and kind not in self._unconditional:
                    self._unconditional.add(kind)
                    _log.warning(_NO_CONDITIONS, kind, self.url)
                if not attempts_left:
                    raise
