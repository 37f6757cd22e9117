"""An S3 server for the tests, behind a proxy through which a test can watch, delay or fail each request.

The server is SeaweedFS if `weed` is on the PATH and this user may make namespaces, and otherwise moto.
"""

import atexit
import contextlib
import functools
import http.client
import logging
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import fsspec
from aiobotocore.session import AioSession

from tests import isolation
from tests.support import wait_for

BUCKET = "runs"
KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing-secret"}
# It sees its own folder as /tmp, where it puts its sockets, and it ends when its standard input closes.
_WEED = """mount --bind "$0" /tmp && cd /tmp && {
  "$1" server -s3 -ip=127.0.0.1 -dir=/tmp -s3.localSocket=/tmp/s3.sock -s3.port.iceberg=0 -master.telemetry=false \
    -master.peers=none -master.electionTimeout=1s -master.volumeSizeLimitMB=64 -volume.max=40 -volume.minFreeSpace=0 &
  read -r _
}"""


class Seaweed:
    """It runs in a network namespace of its own, and only a Unix socket leads there."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="weed", dir="/tmp"))  # short, for the socket's path
        command = [*isolation.ENTER, "sh", "-c", _WEED, self._folder, shutil.which("weed")]
        with (self._folder / "log").open("w") as log:
            options = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "start_new_session": True}
            self._process = subprocess.Popen(command, env={"PATH": os.environ["PATH"], **KEYS}, **options)
        atexit.register(self._stop)
        wait_for((self._folder / "s3.sock").exists, f"SeaweedFS, whose log is in {self._folder}")

    def send(self, *request):
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(self._folder / "s3.sock"))
        return _exchange(connection, *request)

    def _stop(self):
        self._process.kill()
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


class Moto:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # One request at a time, since moto does not test a condition and write in one step.
        self._server = make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def send(self, *request):
        return _exchange(http.client.HTTPConnection("127.0.0.1", self._server.port), *request)


@functools.cache
def server():
    """One for all the tests of a process. Each has a prefix of its own."""
    return Seaweed() if shutil.which("weed") and not isolation.obstacle() else Moto()


@functools.cache
def _session():
    return AioSession()


def _exchange(connection, method, target, body, headers):
    with contextlib.closing(connection):
        connection.request(method, target, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.getheaders(), answer.read()


def error_answer(status, code):
    return status, [("Content-Type", "application/xml")], f"<Error><Code>{code}</Code></Error>".encode()


class Request(BaseHTTPRequestHandler):
    """What `S3.answer` is given. Its body is read from the client only when it is needed."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def key(self):
        return unquote(self.path.partition("?")[0])

    def body(self):
        if self.received is None:
            self.received = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return self.received

    def forward(self):
        """The server's answer: a status, headers and a body."""
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        return server().send(self.command, self.path, self.body(), headers)

    def _relay(self):
        self.received, s3 = None, self.server.s3
        answer = error_answer(500, "InternalError") if s3.refuses(self.command, self.key) else s3.answer(self)
        if answer is None:
            self.close_connection = True
            return
        self.body()
        status, headers, body = answer
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "content-length") or self.command == "HEAD":
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client has given up, or has been killed
            super().handle()


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256


class S3:
    def __init__(self):
        self.refuses = lambda method, key: False
        """Whether a request fails, as in an outage."""
        self.answer = Request.forward
        """Takes any other request, and returns its answer, or None to hang up."""
        self._proxy = _Proxy(("127.0.0.1", 0), Request)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, args=[0.02], daemon=True).start()
        self.environment = {
            **KEYS,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._proxy.server_port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        self.url = f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    @contextlib.contextmanager
    def serving(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        # Most of a new client's time would go into reading S3's description and the certificates.
        monkeypatch.setitem(fsspec.config.conf, "s3", {"session": _session(), "client_kwargs": {"verify": False}})
        try:
            server()
            self.fs = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
            with contextlib.suppress(FileExistsError):
                self.fs.mkdir(BUCKET)
                # A new SeaweedFS stalls on an early write while it makes volumes. A test's lease would time out.
                for number in range(3):
                    self.fs.pipe_file(f"{BUCKET}/ready-{number}", b"ready")
            yield self
        finally:
            self._proxy.shutdown()
            self._proxy.server_close()

    def names(self, folder):
        prefix = f"{self.url}/{folder}/".removeprefix("s3://")
        return sorted(path.removeprefix(prefix) for path in self.fs.find(prefix))

    def read(self, name):
        return self.fs.cat_file(f"{self.url}/{name}")

    def write(self, name, data):
        self.fs.pipe_file(f"{self.url}/{name}", data)
