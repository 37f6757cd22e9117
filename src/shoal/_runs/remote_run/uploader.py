"""The thread that uploads the changes in a run's local copy, and keeps trying through an outage."""

import math
import threading
import time
from collections.abc import Callable

from shoal._base import this_process
from shoal._runs.remote_run.lease import Lease
from shoal._runs.remote_run.mirror import Mirror
from shoal.errors import RunDirectoryError

PATIENCE_S = 300.0
"""How long an outage may last once nothing else can go on without the storage."""
_EVERY_S = 2.0
_RETRY_S = (0.25, 8.0)
_UNANSWERED_S = 20.0  # a transfer may rightly take longer, but not the lease's renewal
_REMINDER_S = 60.0
SLOW_S = 10.0
"""A wait for a healthy transfer is announced once it has lasted this long."""


class Uploader:
    """It writes nothing until it is first asked to."""

    def __init__(self, url: str, mirror: Mirror, lease: Lease, tell: Callable[[str, str, bool], None]) -> None:
        self._url, self._mirror, self._lease, self._tell = url, mirror, lease, tell
        self._changed = threading.Condition()
        self._asked = self._done = 0
        self._failure: Exception | None = None
        self._ended = False
        self.given_up = False
        """Setting it ends the wait in `flush`. That is safe in a signal handler."""
        self._failed_at = self._told_at = -math.inf
        self._waiting_since: float | None = None

    @property
    def busy(self) -> bool:
        """Whether a requested upload is under way, and the store is answering."""
        return self._done < self._asked and self._problem is None

    @property
    def has_begun(self) -> bool:
        return self._asked > 0

    def request_upload(self) -> None:
        with self._changed:
            if not self.has_begun:
                threading.Thread(target=self._push, name="shoal-uploader", daemon=True).start()
            self._asked += 1
            self._changed.notify_all()

    def flush(self) -> str | None:
        """Waits until all that is here now is uploaded. If it gives up, it returns the reason."""
        self.request_upload()
        tell_at = time.monotonic() + SLOW_S
        with self._changed:
            while self._done < self._asked and self._fatal_error is None:
                problem, now = self._problem, time.monotonic()
                if self.given_up:
                    return problem or "the upload was stopped"
                if problem is None:
                    self._waiting_since = None
                    if now >= tell_at:
                        tell_at = math.inf
                        self._tell("waiting", f"Waiting for the upload to {self._url} to finish.", True)
                elif self._waiting_since is None:
                    self._waiting_since = now
                    text = f"Cannot write {self._url}: {problem}. Waiting up to {PATIENCE_S:g} s for it to come back."
                    self._tell("waiting", text, True)
                elif (now if self._is_silent else self._failed_at) - self._waiting_since >= PATIENCE_S:
                    return problem  # never in the middle of an attempt that is getting somewhere
                this_process.mark_progress()  # A trial that waits for its trainer's upload is not hung.
                self._changed.wait(0.1)
        if self._fatal_error is not None:
            raise self._fatal_error
        return None

    def close(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def check(self) -> None:
        """Begins to upload, and raises if this driver may write nothing more. It warns of an outage once a minute.

        The controller calls it, since the upload's own thread may be stuck in a request.
        """
        if self._fatal_error is not None:
            raise self._fatal_error
        if not self.has_begun:
            self.request_upload()
        now, problem = time.monotonic(), self._problem
        if problem is None and self._told_at > -math.inf:
            self._told_at = -math.inf
            self._tell("storage_back", f"{self._url} can be written again.", False)
        elif problem is not None and now - self._told_at >= _REMINDER_S:
            self._told_at = now
            text = f"Cannot write {self._url}: {problem}. Its checkpoints are whole. New ones wait on this disk."
            self._tell("storage_failed", text, True)

    @property
    def _fatal_error(self) -> RunDirectoryError | None:
        return self._lease.lost or (self._failure if isinstance(self._failure, RunDirectoryError) else None)

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._lease.answered_at > _UNANSWERED_S

    @property
    def _problem(self) -> str | None:
        failure = self._failure
        return str(failure) if failure is not None else "it does not answer" if self._is_silent else None

    def _push(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or (self._done < self._asked and not self._failure), pause)
                if self._ended or self._fatal_error is not None:
                    return
                asked, started = self._asked, time.monotonic()
            try:
                self._mirror.push(self._on_stored, verify=self._done < asked)
                # Growing files are sent whole, so a long run sends them less often.
                failure, pause = None, min(max(_EVERY_S, 10 * (time.monotonic() - started)), 60)
            except Exception as error:  # whatever it is, `flush` must hear of it rather than wait for ever
                failure, self._failed_at = error, time.monotonic()
                pause = _RETRY_S[0] if self._failure is None else min(2 * pause, _RETRY_S[1])
            with self._changed:
                self._failure, self._done = failure, asked if failure is None else self._done
                self._changed.notify_all()

    def _on_stored(self, folder: str) -> None:
        if folder.startswith("checkpoints/"):
            self._tell("checkpoint_stored", f"Stored {self._url}/{folder}.", False)
