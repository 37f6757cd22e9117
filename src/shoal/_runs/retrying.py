"""Tries a write again that the run cannot go on without, such as its last checkpoint."""

import errno
import math
import time
from collections.abc import Callable

from shoal._base import this_process

PATIENCE_S = 60.0
_PAUSE_S = 1.0
_REMINDER_S = 20.0
_PERMANENT = (errno.EINVAL, errno.ENOENT, errno.ELOOP, errno.ENAMETOOLONG)


class WriteRetrier:
    """Tries a write again for up to `patience_s`, which is `PATIENCE_S` by default.

    Writes that follow each other share one wait: just after it has given up on one, the next gets a single attempt.
    `warn` gets the text of a warning that it is waiting. A process that waits here does not count as hung.
    """

    def __init__(self, warn: Callable[[str], None], patience_s: float | None = None) -> None:
        self._warn = warn
        self.patience_s = PATIENCE_S if patience_s is None else patience_s
        self._gave_up_at = -math.inf

    def run(
        self,
        attempt: Callable[[], None],
        *,
        unless: Callable[[], bool] = lambda: False,
        agree: Callable[[bool], bool] = lambda again: again,
    ) -> None:
        """Call `attempt` until it raises no `OSError`. Raises the last one once the time is up, or `unless` is true.

        Where several workers make each attempt together, `agree` turns their wishes to try again into one answer.
        """
        deadline = remind_at = None
        while True:
            error, again = None, False
            try:
                attempt()
            except OSError as raised:
                error, now = raised, time.monotonic()
                deadline = deadline or now + (self.patience_s if now - self._gave_up_at > self.patience_s else 0)
                again = _may_be_temporary(error) and not unless()
                if again and now >= deadline:
                    again, self._gave_up_at = False, now
                elif again and now >= (remind_at or now):
                    remind_at = now + _REMINDER_S
                    self._warn(f"{str(error).rstrip('.')}. Trying again for {deadline - now:.0f} s.")
            if not agree(again):
                break
            this_process.mark_progress()
            time.sleep(min(_PAUSE_S, self.patience_s / 4))
        if error is not None:
            raise error


def _may_be_temporary(error: OSError) -> bool:
    return getattr(error.__cause__ or error, "errno", None) not in _PERMANENT
