"""A client with the further calls that `QueueDataset` needs under a `DataLoader`."""

import contextlib
import os
from collections.abc import Iterator

from shoal.errors import QueueClosedError, StaleMetaError
from shoal.queue import _protocol as p
from shoal.queue._client.batch_meta import BatchMeta
from shoal.queue._client.client import QueueClient


class LoaderClient(QueueClient):
    _is_known_to_ack = True  # The dataset does so for the user.

    @property
    def id(self) -> int:
        return self._transport.link.client

    def lease_for(self, holder: int) -> None:
        """Become that client's helper. It gets the leases of the rows that this one takes."""
        self._call(p.LeaseFor(holder))

    def finish(self, meta: BatchMeta, *, clear: bool) -> None:
        self.ack(meta)
        if clear:
            self.clear_samples(meta)

    def release_all(self) -> int:
        """End every lease without counting a failure, and return how many there were."""
        return self._call(p.ReleaseAll(), int)

    def give_back(self, meta: BatchMeta) -> None:
        """Release the rows as failed, if this process still holds them."""
        if not self._is_exiting() and self._current.pid == os.getpid():
            with contextlib.suppress(QueueClosedError, StaleMetaError):
                self.release(meta)

    def fail(self) -> None:
        """Close, and count a failure against every row that is leased."""
        self._close(failed=True)

    @contextlib.contextmanager
    def awaiting_helpers(self) -> Iterator[None]:
        """During the block, this process is not taken for hung while one of its helpers waits for rows."""
        link = self._transport.link
        link.awaits_helpers = True
        try:
            yield
        finally:
            link.awaits_helpers = False
