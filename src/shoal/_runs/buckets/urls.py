"""Tells a storage URL from a local path, and opens the bucket that suits a URL."""

import os
from urllib.parse import urlsplit

from shoal._runs.buckets.bucket import S3_SCHEMES, Bucket
from shoal._runs.buckets.s3 import S3Bucket
from shoal.errors import ConfigError


def url_of(location: str | os.PathLike[str]) -> str | None:
    """Returns the location as a URL with no trailing slash, or None if it is a local path."""
    text = os.fspath(location)
    if "://" not in text:  # A folder's name may have a colon.
        return None
    try:
        url = urlsplit(text)
    except ValueError as error:
        raise ConfigError(f"The storage URL is malformed: {error}.") from None
    if url.scheme == "file":
        return None
    if url.password is not None:
        raise ConfigError("A URL with a password would be written into logs. Put it in fsspec's configuration.")
    if not url.netloc and not url.path.strip("/"):
        raise ConfigError(f"The URL {text} names no place. Add one, as in s3://bucket/runs.")
    return text.rstrip("/")


def open_bucket(url: str, timeout_s: float | None = None) -> Bucket:
    """Returns a bucket with connections of its own. On S3, `timeout_s` is how long one of them may be silent."""
    return S3Bucket(url, timeout_s) if urlsplit(url).scheme in S3_SCHEMES else Bucket(url)
