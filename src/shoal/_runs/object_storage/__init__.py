"""A run directory at a URL. The driver works in a local copy, and a thread keeps the URL in step with it.

So workers need no credentials, an evicted one cannot touch the storage, and an outage does not stop training.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._runs.object_storage.bucket import Bucket, each, is_plain, url_of
    from shoal._runs.object_storage.directory import directory_at, reading
    from shoal._runs.object_storage.seals import listed_files
else:
    __getattr__ = lazy_exports(__name__)
