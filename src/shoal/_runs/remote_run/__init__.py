"""A run directory at a URL. The driver works in a local copy, and a thread uploads what changes there.

So workers need no credentials, an evicted one cannot touch the storage, and an outage does not stop training.
"""

from shoal._runs.remote_run.directory import directory_at, open_for_reading
