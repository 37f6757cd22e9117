"""One writer for a run at a URL. An object store has no locks, so the writer keeps rewriting `.lock`."""

import logging
import os
import socket
import time
import uuid
from pathlib import Path

import msgspec

from shoal._base.formats import decode_json
from shoal.errors import RunDirectoryError
from shoal.train._stored.bucket import Bucket

NAME = ".lock"
RENEW_S = 2.0
_EXPIRY_S = 12.0  # as watched from here, so that clocks need not agree
_LONG_AGO_S = 90.0  # by the writer's clock


class _Record(msgspec.Struct):
    token: str
    holder: str
    time: float
    live: bool


class Lease:
    def __init__(self, bucket: Bucket, remembered: Path) -> None:
        """`remembered` keeps the token beside the local copy that it belongs to."""
        self._bucket, self._remembered = bucket, remembered
        self._token = remembered.read_text() if remembered.exists() else None

    def was_ours(self) -> bool | None:
        """Whether the last writer used this local copy. None if there has been no writer."""
        record = self._read()
        return None if record is None else record.token == self._token

    def seems_live(self) -> bool:
        record = self._read()
        return record is not None and record.live and time.time() - record.time < _LONG_AGO_S

    def take_over(self) -> None:
        if self.seems_live() and (first := self._read()) is not None:
            logging.getLogger("shoal").warning(
                "Waiting %g s to see whether %s still writes %s.", _EXPIRY_S, first.holder, self._bucket.url
            )
            deadline = time.monotonic() + _EXPIRY_S
            while (record := self._read()) == first and time.monotonic() < deadline:
                time.sleep(RENEW_S / 4)
            if record is not None and record != first and record.live:
                raise RunDirectoryError(
                    f"A run is already live in {self._bucket.url} ({record.holder}). Stop it first, or use another."
                )
        self._token = uuid.uuid4().hex
        self.write()

    def remember(self) -> None:
        """The local copy is now all that the URL holds, or more."""
        self._remembered.write_text(self._token or "")

    def check_copy(self) -> None:
        if not self._remembered.exists():
            raise RunDirectoryError(
                f"{self._remembered.parent}, the working copy of {self._bucket.url}, has been deleted. Run again, to "
                "resume from what is stored."
            )

    def check(self) -> None:
        record = self._read()
        if record is not None and record.token != self._token:
            raise RunDirectoryError(f"Another driver ({record.holder}) has taken over {self._bucket.url}.")

    def write(self, *, live: bool = True) -> None:
        record = _Record(self._token or "", f"process {os.getpid()} on {socket.gethostname()}", time.time(), live)
        self._bucket.write(NAME, msgspec.json.encode(record))

    def _read(self) -> _Record | None:
        try:
            return decode_json(self._bucket.read(NAME) or b"", _Record)
        except ValueError:
            return None
