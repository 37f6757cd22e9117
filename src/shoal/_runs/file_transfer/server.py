"""The driver's side: it serves checkpoints and a run's inputs, and receives files into `.staging/`."""

import contextlib
import errno
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from shoal._base import fault_point, files_in, flush_to_disk
from shoal._runs.file_transfer import protocol as p
from shoal._runs.run_directory import RunDirectory
from shoal.wire import Stream

Inputs = Mapping[str, Sequence[str]]
"""The folders that workers read, and the files of each that they need."""


class FileServer:
    def __init__(self, directory: RunDirectory, inputs: Inputs, host: str, *, encrypt_bulk: bool) -> None:
        self._checkpoints, self._staging, self._inputs = directory.checkpoints, directory.staging, inputs
        (marker := self._staging / f"shared-disk-{secrets.token_hex(8)}").touch()
        self._socket = socket.create_server((host, 0), backlog=1024)
        self.file_server = p.FileServerAddress(
            host, self._socket.getsockname()[1], secrets.token_hex(16), encrypt_bulk, str(marker)
        )
        self._serving: dict[threading.Thread, socket.socket] = {}
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="shoal-files", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Once this returns, nothing more is written."""
        self._closed.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()
        for thread, connection in self._serving.copy().items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = self._socket.accept()[0]
            except OSError:  # closed, or out of descriptors for now
                self._closed.wait(0.1)
                continue
            thread = threading.Thread(target=self._serve, args=[connection], name="shoal-files", daemon=True)
            self._serving[thread] = connection
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            stream = Stream.accept(connection, self.file_server.secret)
            while True:
                request = stream.receive(p.REQUESTS)
                try:
                    self._handle(stream, request)
                except ConnectionError:
                    raise
                except OSError as error:
                    stream.send(p.Answer(errno=error.errno, error=error.strerror or str(error)))
        del self._serving[threading.current_thread()]

    def _handle(self, stream: Stream, request: p.List | p.Get | p.Put | p.Finish) -> None:
        fault_point("file_request", request)
        match request:
            case p.List(folder):
                stream.send(p.Answer({name: p.version_of(Path(folder, name).stat()) for name in self._offered(folder)}))
            case p.Get(folder, name):
                self._send_file(stream, folder, name)
            case p.Put(folder, name):
                self._receive_file(stream, folder, name)
                stream.send(p.Answer())
            case p.Finish(folder, keep, rename):
                self._finish(_inside(self._staging, folder), keep, rename)
                stream.send(p.Answer())

    def _offered(self, folder: str) -> Sequence[str]:
        if folder in self._inputs:
            return self._inputs[folder]
        if not self._checkpoint(folder).is_dir():
            raise OSError(errno.ENOENT, f"{folder} is gone")
        return files_in(Path(folder))

    def _checkpoint(self, folder: str) -> Path:
        if Path(folder).parent != self._checkpoints:
            raise OSError(errno.EACCES, f"{folder} is not one of the run's folders")
        return _inside(self._checkpoints, Path(folder).name)

    def _send_file(self, stream: Stream, folder: str, name: str) -> None:
        is_input = name in self._inputs.get(folder, ())
        with (Path(folder, name) if is_input else _inside(self._checkpoint(folder), name)).open("rb") as file:
            stream.send(p.Answer({name: (version := p.version_of(os.fstat(file.fileno())))}))
            left = version[0]
            with contextlib.suppress(OSError):
                while left and (chunk := file.read(min(left, p.CHUNK))):
                    stream.send_bytes([chunk])
                    left -= len(chunk)
            if left:
                raise ConnectionError("the file was cut short")  # too late for an answer

    def _receive_file(self, stream: Stream, folder: str, name: str) -> None:
        chunks = iter(lambda: _receive_chunk(stream), b"")
        try:
            path = _inside(self._staging, f"{folder}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(chunks)
        finally:
            for _ in chunks:  # the worker hears of a full disk only when it has sent all
                pass

    def _finish(self, folder: Path, keep: bool, rename: str | None) -> None:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
            return
        folder.mkdir(exist_ok=True)
        flush_to_disk([folder / name for name in files_in(folder)])
        if rename is not None and not (target := _inside(self._staging, rename)).exists():
            folder.rename(target)


def _receive_chunk(stream: Stream) -> bytearray:
    if not 0 <= (size := stream.receive(p.CHUNK_SIZES)) <= p.CHUNK:
        raise ConnectionError("a chunk is over the limit")
    stream.receive_bytes([chunk := bytearray(size)])
    return chunk


def _inside(folder: Path, name: str) -> Path:
    if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise OSError(errno.EINVAL, f"{name!r} is not a file's name")
    return folder / name
