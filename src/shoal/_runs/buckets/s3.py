"""What S3 can do beyond fsspec's common calls: conditional writes, and transfers in parts that are retried singly.

s3fs still makes the client, so the user's settings for it apply.
"""

import asyncio
import contextlib
import io
import math
import mimetypes
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from shoal._runs.buckets.bucket import ABSENT, Bucket, ConflictError, Contents, Entry, in_parallel
from shoal.errors import StorageError

_TIMEOUT_S = 20.0
_LONGEST_TIMEOUT_S = 180.0
_PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_TRANSFERS = 10  # at once, each with one part in memory
_REFUSALS = ("PreconditionFailed", "NoSuchKey", "NotImplemented", "InvalidArgument", "InvalidRequest", "412", "501")
"""How stores refuse a condition that is false, or one that they do not support."""

_Answer = Any  # botocore's nested dicts


class S3Bucket(Bucket):
    def __init__(self, url: str, timeout_s: float | None = None) -> None:
        super().__init__(url)
        self._timeout_s = timeout_s
        self._bucket, _, prefix = self._root.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        # s3fs and botocore would each repeat a failed request, on top of `_with_retries`.
        self._fs.retries = 1
        self._fs.config_kwargs = {
            "retries": {"total_max_attempts": 1},
            "read_timeout": timeout_s or _TIMEOUT_S,
            "max_pool_connections": 2 * _TRANSFERS,
            **self._fs.config_kwargs,
        }
        settings = self._fs.s3_additional_kwargs  # with the user's own encryption key, a copy needs it twice
        keys = {f"CopySource{name}": value for name, value in settings.items() if name.startswith("SSECustomer")}
        self._fs.s3_additional_kwargs = keys | settings
        self._transfers = threading.Semaphore(_TRANSFERS)
        self._sent_at = -math.inf

    def get(self, name: str) -> Contents | None:
        if (answer := self._unless_missing(lambda: self._request("get_object", name))) is None:
            return None
        try:
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            age_s = (now - answer["LastModified"]).total_seconds()
        except (KeyError, TypeError, ValueError):
            age_s = None
        return Contents(answer["Body"], answer["ETag"], age_s)

    def download(self, name: str, target: Path) -> bool:
        if (head := self._unless_missing(lambda: self._request("head_object", name))) is None:
            return False

        def get(part: range) -> None:
            with self._transfers, target.open("r+b") as file:
                file.seek(part.start)
                file.write(self._call("get_object", name, Range=_span(part), IfMatch=head["ETag"])["Body"])

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if len(parts := _parts(head["ContentLength"])) < 2:  # one request, so it may be any version
                target.write_bytes(self._call("get_object", name)["Body"])
            else:
                target.write_bytes(b"")
                in_parallel(get, parts, _TRANSFERS)
        except OSError as error:
            raise StorageError(error.strerror or str(error)) from error
        return True

    def write(self, name: str, data: bytes, expects: str | None = None) -> str:
        return str(self._call("put_object", name, expects, Body=data, **_content_type(name))["ETag"])

    def upload(self, source: Path, name: str, expects: str | None = None) -> str:
        if len(parts := _parts(source.stat().st_size)) < 2:
            with self._transfers:
                return self.write(name, source.read_bytes(), expects)

        def put(part: range, **place: Any) -> str:
            with source.open("rb") as file:
                file.seek(part.start)
                return str(self._call("upload_part", name, Body=file.read(len(part)), **place)["ETag"])

        return self._in_parts(name, parts, put, expects)

    def copy(self, source: str, name: str, expects: str | None = None) -> str:
        """The bytes go through this machine only if the store cannot copy them."""
        origin = {"Bucket": self._bucket, "Key": self._prefix + source}
        if len(parts := _parts(self._call("head_object", source)["ContentLength"])) < 2:
            if answer := _if_implemented(lambda: self._call("copy_object", name, expects, CopySource=origin)):
                return str(answer["CopyObjectResult"]["ETag"])
            return self.write(name, self._call("get_object", source)["Body"], expects)

        def put(part: range, **place: Any) -> str:
            arguments = {"CopySource": origin, "CopySourceRange": _span(part), **place}
            if answer := _if_implemented(lambda: self._call("upload_part_copy", name, **arguments)):
                return str(answer["CopyPartResult"]["ETag"])
            data = self._call("get_object", source, Range=_span(part))["Body"]
            return str(self._call("upload_part", name, Body=data, **place)["ETag"])

        return self._in_parts(name, parts, put, expects)

    def remove(self, name: str, expects: str | None = None) -> str:
        self._call("delete_object", name, expects)
        return ABSENT

    def unfinished_uploads(self) -> list[tuple[str, str]]:
        try:
            uploads = self._call("list_multipart_uploads", Prefix=self._prefix).get("Uploads", [])
        except StorageError:  # it takes a permission of its own
            return []
        ours = [upload for upload in uploads if upload["Key"].startswith(self._prefix)]
        return [(upload["Key"].removeprefix(self._prefix), upload["UploadId"]) for upload in ours]

    def abort_upload(self, name: str, upload: str) -> None:
        with contextlib.suppress(StorageError):
            self._call("abort_multipart_upload", name, UploadId=upload)

    def _list(self, folder: str) -> dict[str, Entry]:
        found, page = {}, {"Prefix": self._prefix + folder}
        while answer := self._unless_missing(lambda: self._request("list_objects_v2", None, **page)):
            for one in answer.get("Contents", []):
                name = one["Key"].removeprefix(self._prefix)
                if not folder or f"{name}/".startswith(f"{folder}/"):
                    found[name] = Entry(one["Size"], one["ETag"])
            if not answer.get("IsTruncated"):
                break
            page["ContinuationToken"] = answer["NextContinuationToken"]
        return found

    def _in_parts(self, name: str, parts: list[range], put: Callable[..., str], expects: str | None) -> str:
        upload = self._call("create_multipart_upload", name, **_content_type(name))["UploadId"]

        def send(number: int) -> str:
            with self._transfers:
                return put(parts[number - 1], UploadId=upload, PartNumber=number)

        try:
            tags = in_parallel(send, range(1, len(parts) + 1), _TRANSFERS)
            sent = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in sorted(tags.items())]}
            answer = self._call("complete_multipart_upload", name, expects, UploadId=upload, MultipartUpload=sent)
        except OSError:
            self.abort_upload(name, upload)
            raise
        return str(answer["ETag"])

    def _call(self, operation: str, name: str | None = None, expects: str | None = None, **arguments: Any) -> _Answer:
        condition = {} if expects is None else {"IfNoneMatch": "*"} if expects == ABSENT else {"IfMatch": expects}

        def attempt() -> _Answer:
            try:
                return self._request(operation, name, **arguments, **condition)
            except OSError as error:
                if condition and _code(error) in _REFUSALS:  # a 409 says only that two requests collided
                    raise ConflictError(f"{name} was changed by someone else") from error
                raise

        return self._with_retries(attempt)

    def _request(self, operation: str, name: str | None, **arguments: Any) -> _Answer:
        """One attempt. Its body, and that of the answer, are bytes."""
        from fsspec.asyn import sync

        place = {"Bucket": self._bucket} | ({} if name is None else {"Key": self._prefix + name})
        return sync(self._fs.loop, self._exchange, operation, self._fs.req_kw | place | arguments)

    async def _exchange(self, operation: str, arguments: dict[str, Any]) -> _Answer:
        """Each timeout lengthens the next, since a slow link behind large buffers looks like a stalled one."""
        settings, started = self._fs.config_kwargs, time.monotonic()
        limit_s = settings["read_timeout"] or math.inf
        try:
            return await (self._send if "Body" in arguments else self._receive)(operation, arguments)
        except Exception:
            may_grow = self._timeout_s is None and settings["read_timeout"] == limit_s < _LONGEST_TIMEOUT_S
            if may_grow and time.monotonic() - started >= limit_s:
                settings["read_timeout"] = min(3 * limit_s, _LONGEST_TIMEOUT_S)
                await self._fs.set_session(refresh=True)
            raise

    async def _receive(self, operation: str, arguments: dict[str, Any]) -> _Answer:
        answer = await self._fs._call_s3(operation, **arguments)  # noqa: SLF001
        if (body := answer.get("Body")) is not None:
            with contextlib.closing(body):
                answer["Body"] = await body.read()
        return answer

    async def _send(self, operation: str, arguments: dict[str, Any]) -> _Answer:
        """The client's timeout starts only when the body is sent, so this ends a request whose body has stopped.

        Bytes that any request sends count for all, since on a slow link each of them waits long for its turn.
        """
        limit_s = self._fs.config_kwargs["read_timeout"] or math.inf
        body = _WatchedBody(arguments["Body"], self._note_sending)
        request = asyncio.ensure_future(self._fs._call_s3(operation, **arguments | {"Body": body}))  # noqa: SLF001
        self._note_sending()
        while not (await asyncio.wait([request], timeout=min(limit_s / 4, 1)))[0]:
            if time.monotonic() - self._sent_at > limit_s:
                request.cancel()
                raise OSError(f"it took no data and gave no answer for {limit_s:g} s")
        return request.result()

    def _note_sending(self) -> None:
        self._sent_at = time.monotonic()


class _WatchedBody(io.BytesIO):
    def __init__(self, data: bytes, on_read: Callable[[], None]) -> None:
        super().__init__(data)
        self._on_read = on_read

    def read(self, size: int | None = -1) -> bytes:
        self._on_read()
        return super().read(size)


def _code(error: BaseException | None) -> str | None:
    """S3's name for the failure behind an error."""
    if isinstance(response := getattr(error, "response", None), dict):
        return str(response.get("Error", {}).get("Code"))
    return None if error is None else _code(error.__cause__)


def _if_implemented(call: Callable[[], _Answer]) -> _Answer | None:
    try:
        return call()
    except StorageError as error:
        if isinstance(error, ConflictError) or _code(error) not in ("NotImplemented", "501"):
            raise
        return None


def _parts(size: int) -> list[range]:
    step = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _span(part: range) -> str:
    return f"bytes={part.start}-{part.stop - 1}"


def _content_type(name: str) -> dict[str, str]:
    kind, _ = mimetypes.guess_type(name)
    return {} if kind is None else {"ContentType": kind}
