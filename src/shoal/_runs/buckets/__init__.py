"""Reading and writing single files at a URL: on S3, or on any other store that fsspec can open."""

from shoal._runs.buckets.bucket import ABSENT, UNKNOWN, Bucket, ConflictError, Entry, in_parallel, is_safe_name
from shoal._runs.buckets.urls import open_bucket, url_of
