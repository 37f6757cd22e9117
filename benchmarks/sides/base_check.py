"""Times the fingerprint of a model that is in the Hub's cache: `python -m benchmarks.sides.base_check NAME`."""

import json
import os
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from shoal._lm.source import files_to_load
from shoal._lm.weights_fingerprint import fingerprint


def main(name: str) -> dict[str, float]:
    folder = Path(hf_hub_download(name, "config.json", local_files_only=True)).parent
    for file in files_to_load(folder):
        with (folder / file).open("rb") as opened:
            os.fsync(opened.fileno())  # only clean pages can be dropped
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    figures = {}
    for figure in ("disk", "cached"):
        started = time.perf_counter()
        fingerprint(folder)
        figures[figure] = time.perf_counter() - started
    return figures


if __name__ == "__main__":
    Path("figures.json").write_text(json.dumps(main(sys.argv[1])))
