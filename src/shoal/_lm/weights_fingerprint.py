"""Tells one model's weights from another's."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import xxhash

from shoal._lm.source import STANDARD_WEIGHTS, weight_files
from shoal.errors import ConfigError

_CHUNK_BYTES = 32 << 20  # Stored fingerprints depend on it.
_READ_BYTES = 1 << 20
_THREADS = 8
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14
_QUIET_S, _REMINDER_S = 5.0, 60.0

_log = logging.getLogger("shoal")


def fingerprint(folder: Path) -> str:
    """A hash of a model's config and of every byte of its weights, wherever they are."""
    try:
        files = weight_files(folder)
        chunks = [(file, start) for file in files for start in range(0, file.stat().st_size, _CHUNK_BYTES)]
        digest = xxhash.xxh3_128((folder / "config.json").read_bytes())
        threads = ThreadPoolExecutor(_THREADS, "shoal-fingerprint")
        tell_at = time.monotonic() + _QUIET_S
        try:
            for done, part in enumerate([threads.submit(_hash_chunk, *chunk) for chunk in chunks]):
                while not wait([part], max(tell_at - time.monotonic(), 0)).done:
                    text = "Waiting to read all the weights in %s, by which a run knows its model: %d%% so far."
                    _log.warning(text, folder, 100 * done // len(chunks))
                    tell_at = time.monotonic() + _REMINDER_S
                digest.update(part.result())
        finally:
            threads.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest of a large model
    except OSError as error:
        raise ConfigError(f"Cannot read the model in {folder}: {error}.") from error
    return digest.hexdigest()


def sampled_fingerprint(folder: Path, *, standard_names: bool = False) -> str | None:
    """What runs stored before `fingerprint`: a hash of the config and of 256 samples of each file of weights.

    With `standard_names`, a file that the config names is passed over, as the first release did.
    """
    try:
        digest = xxhash.xxh3_128((folder / "config.json").read_bytes())
        for path in weight_files(folder, STANDARD_WEIGHTS if standard_names else None):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except (OSError, ValueError):
        return None
    return digest.hexdigest()


def _hash_chunk(path: Path, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_CHUNK_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
