"""A real S3 server on loopback (moto's), whose requests a test can watch and make fail."""

import contextlib
import logging
import threading
import uuid

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.refuses = lambda method, path: False
        self.refused = 0
        self._app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._handle, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        self.url = f"s3://bucket-{uuid.uuid4().hex[:8]}"

    @contextlib.contextmanager
    def serving(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        try:
            self.fs = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
            self.fs.mkdir(self.url)
            yield self
        finally:
            self._server.shutdown()
            self._server.server_close()

    def names(self, folder):
        prefix = f"{self.url}/{folder}/".removeprefix("s3://")
        return sorted(path.removeprefix(prefix) for path in self.fs.find(prefix))

    def read(self, name):
        return self.fs.cat_file(f"{self.url}/{name}")

    def _handle(self, environ, start_response):
        if not self.refuses(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            return self._app(environ, start_response)
        self.refused += 1
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>We encountered an internal error</Message></Error>"]
