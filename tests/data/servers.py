"""A small Hub for datasets on loopback, which also serves plain files, and can cut a download short."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
from huggingface_hub import constants, hf_api

NAME, TOKEN = "org/sums", "hf_secret"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        hub.asked.append((self.command, path, self.headers.get("Range")))
        if hub.is_down:
            return self.send(503)
        if path in hub.plain:
            return self.send_file(hub.plain[path])
        match = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)(?:/(\w+)(?:/(.*))?)?)?", path)
        if not match:
            return self.send(404, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = [*hub.commits][-1] if revision in (None, "main") else revision
        if (files := hub.commits.get(commit)) is None:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        if action in ("auth-check", "resolve") and hub.is_gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send(401, {"X-Error-Code": "GatedRepo"})
        entries = {one: {"type": "file", "path": one, "size": len(data), "oid": "0"} for one, data in files.items()}
        folders = {one.rpartition("/")[0] for one in files} - {""}
        entries |= {one: {"type": "directory", "path": one, "oid": "0"} for one in folders}
        if action == "resolve" and name in files:
            return self.send_file(files[name], {"X-Repo-Commit": commit})
        if action == "resolve" or (action == "tree" and name and name not in folders):
            return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "tree":
            is_deep, start = "recursive=true" in self.path.lower(), f"{name}/" if name else ""
            below = (one for one in entries if one.startswith(start) and (is_deep or "/" not in one[len(start) :]))
            answer = [entries[one] for one in below]
        elif action == "paths-info":
            answer = [entry for one, entry in entries.items() if one in re.findall("paths=([^&]*)", unquote(body))]
        else:
            answer = {"id": NAME, "sha": commit, "gated": hub.is_gated and "manual"}
        return self.send(200, {}, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, data, headers=None):
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', **(headers or {})}
        headers |= {"Content-Type": "text/html"} if data.startswith(b"<html") else {}
        ranged = self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(ranged[1]), int(ranged[2] or len(data)) + 1) if ranged else (0, len(data))
        self.send(206 if ranged else 200, headers, data[start:end], max(self.server.cut_at - start, 0))

    def send(self, code, headers=None, data=b"", limit=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else data[:limit])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """`commits` has each commit's files, the newest last, and `plain` has other files by their URL's path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits, hub.plain, hub.asked, hub.url = {}, {}, [], f"http://127.0.0.1:{hub.server_port}"
        hub.is_down, hub.is_gated, hub.takes_ranges, hub.cut_at = False, False, True, 1 << 40
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings["HF_TOKEN_PATH"] = str(folder / "token")
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": folder / "datasets"}.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        try:
            yield hub
        finally:
            hub.shutdown()
