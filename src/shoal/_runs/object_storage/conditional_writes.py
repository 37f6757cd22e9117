"""Makes each of a driver's writes at a URL conditional, so that a driver which was replaced cannot do damage.

Checking the lease before a request is not enough, since a store may hold the request and apply it after another
driver has taken over. So each change is also conditional on the version of the file that this driver last saw, and
it accepts a version only if it still had the lease after seeing it. A late request then cannot undo a successor's work.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from shoal._runs.buckets import ABSENT, Bucket, ConflictError, Entry
from shoal._runs.object_storage.lease import NO_CONDITIONS, Lease

_log = logging.getLogger("shoal")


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
        self._change(
            "removals", name, lambda expects: ABSENT if expects == ABSENT else self._bucket.remove(name, expects)
        )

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
                version = request(expects)
                break
            except ConflictError:
                # If the lease is still ours, this met a late request, or its own first attempt.
                if (found := self.entries(name).get(name)) is None:
                    self._versions.pop(name, None)
                if (found.version if found else ABSENT) == expects and kind not in self._unconditional:
                    self._unconditional.add(kind)
                    _log.warning(NO_CONDITIONS, kind, self.url)
                if not attempts_left:
                    raise
        if version == ABSENT:
            self._versions.pop(name, None)
        else:
            self._versions[name] = version
