"""Fetching a model from a small Hub of the test's own, which can fail."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http
from safetensors.numpy import save

from shoal._lm.source import describe_model, fetch_weights
from shoal.errors import ConfigError

NAME, COMMIT, CUT_SHORT = "org/model", "a" * 40, 200
WANTED = {
    "config.json": b'{"model_type": "llama"}',
    "model.safetensors": save({"w": np.zeros(64)}),
    "generation_config.json": b'{"eos_token_id": [2, 7]}',
    "LICENSE": b"free",
    "assets/notes.txt": b"notes",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, faults = self.server.files, self.server.faults
        name = "listing" if "/tree/" in self.path else self.path.split("/", 5)[-1]
        listing = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
        data = json.dumps(listing).encode() if name == "listing" else files.get(name)
        fault = faults.get(name) or faults.get("all")
        self.server.asked.append(self.path)
        if fault not in (None, CUT_SHORT):
            data = b""
        self.send_response(fault or (404 if data is None else 200))
        if fault in (None, CUT_SHORT):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(*(("ETag", hashlib.sha1(data).hexdigest()) if data else ("X-Error-Code", "EntryNotFound")))
        self.send_header("Content-Length", len(data or b""))
        self.end_headers()
        if self.command == "GET" and fault != CUT_SHORT:
            self.wfile.write(data or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults = WANTED | {"q4.gguf": b"old", "onnx/model.onnx": b"older"}, {}
        server.asked = []
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        # The client waits between its retries.
        no_wait = SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None})
        monkeypatch.setattr(_http, "time", no_wait)
        monkeypatch.setattr("huggingface_hub.file_download.time", no_wait)
        yield server
        server.shutdown()


def fetch(revision=None):
    source = describe_model(NAME, revision)
    fingerprint, folder = fetch_weights(NAME, source), source.folder
    return fingerprint, {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_side_files_are_fetched_with_the_weights_and_other_formats_are_not(hub):
    assert fetch()[1] == WANTED.keys()


@pytest.mark.parametrize("fault", [403, 429, 503, 520, CUT_SHORT])
@pytest.mark.parametrize("file", ["model.safetensors", "generation_config.json", "LICENSE"])
def test_a_failure_is_not_taken_for_a_missing_file(hub, file, fault):
    hub.faults[file] = fault
    with pytest.raises(ConfigError, match=f"Cannot fetch {file} of --model {NAME} from the Hub"):
        fetch()
    hub.faults.clear()
    assert fetch()[1] == WANTED.keys()


def test_a_file_is_missing_if_the_hub_says_so(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(ConfigError, match="has no weights"):
        fetch()


def test_a_model_that_was_fetched_needs_no_hub(hub, caplog, monkeypatch, tmp_path):
    del hub.files["generation_config.json"]
    first = fetch()
    hub.faults["all"], hub.asked = 503, []
    assert fetch(COMMIT) == first and not hub.asked
    shutil.rmtree(tmp_path / "cache")  # as if another program had fetched it
    assert fetch(COMMIT) == first and "does not list the files" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == first
